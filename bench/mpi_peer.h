#pragma once

#include "quant/kernels.h"
#include "storage.h"
#include "workload.h"

namespace xfer::bench {

/// Does a workload's job with MPI, on the same buffers. MPI knows neither quantized types, 16-bit
/// floats nor these devices, so xfer's own kernels convert, and device memory is copied.
class MpiPeer {
 public:
  /// `placement` is that of the buffers that it needs besides.
  MpiPeer(Workload& workload, Placement placement);

  /// What run() does, in words.
  static std::string describe(Operation operation);

  void run(bool in_place);

 private:
  /// The array itself, or else `copy`, brought up to date.
  static std::byte* on_host(Storage& array, Storage& copy);
  void convert(const impl::Encoding& from, xfer_dtype to, impl::Source source, std::byte* output,
               uint64_t count) const;
  void communicate(const std::byte* send, std::byte* recv) const;

  Workload& workload_;
  impl::Kernels kernels_;
  uint64_t streaming_size_;
  int rank_ = 0;
  int ranks_ = 0;
  xfer_dtype wire_type_;  ///< What MPI works on.
  Storage elements_;      ///< Host copies of device arrays.
  Storage scales_;
  Storage output_;
  Storage widened_input_;  ///< Where the output cannot serve.
  Storage widened_output_;
};

}  // namespace xfer::bench
