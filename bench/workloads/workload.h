#pragma once

#include <cstdint>
#include <span>
#include <xfer/xfer.hpp>

#include "command/options.h"
#include "workloads/bench_buffer.h"
#include "workloads/layout.h"
#include "workloads/lossy_data.h"

namespace xfer::bench {

/// One row of a table: an operation on buffers of one size, type and schema.
class Workload {
 public:
  /// A call's buffers.
  struct Arrays {
    std::span<std::byte> input, scales, output;
  };

  Workload(Communicator& comm, const Operation& operation, const Variant& variant, uint64_t bytes,
           BufferLocation input, BufferLocation output);

  /// The same call, on new user buffers.
  Workload on_user_buffers() const;

  const Communicator& comm() const { return *comm_; }
  const Operation& operation() const { return operation_; }
  const Variant& variant() const { return variant_; }
  const CallLayout& layout() const { return layout_; }
  BufferLocation input_placement() const { return input_placement_; }
  BufferLocation output_placement() const { return output_placement_; }

  /// The size of the longest array's elements, without scales.
  uint64_t bytes() const { return variant_.input.element_bytes(layout_.total); }
  bool can_run_in_place() const;
  const Arrays& arrays(bool in_place) const { return in_place ? in_place_ : out_of_place_; }

  /// Gives this rank new random input.
  void fill(uint64_t seed, bool in_place);
  void run(bool in_place) { check(call(arrays(in_place), nullptr)); }
  /// Posts the call so many times, and then waits for all.
  void run_together(bool in_place, int64_t calls);
  /// The arrays that are in host memory. The others are empty.
  Arrays host_arrays(bool in_place) const;
  /// How many elements of this rank's output differ in any bit from the reference's.
  uint64_t count_wrong(uint64_t seed, bool in_place) const;

  // fill() and count_wrong() for a compressed call.
  void fill(const LossyData& data, bool in_place);
  Accuracy judge(const LossyData& data, bool in_place) const;
  /// Repeated in-place sums would grow to infinity, which is faster to encode than finite values.
  void zero_input(bool in_place);

 private:
  xfer_status call_compressed(const Arrays& arrays, xfer_stream* stream) const;
  xfer_status call(const Arrays& arrays, xfer_stream* stream) const;
  xfer_status call_quantized(const Arrays& arrays, xfer_stream* stream) const;
  xfer_status call_varying(const Arrays& arrays, xfer_stream* stream) const;
  std::vector<std::byte> expected_block(uint64_t seed, int source, uint64_t block,
                                        uint64_t count) const;

  Communicator* comm_;
  int rank_;
  int ranks_;
  Operation operation_;
  Variant variant_;
  CallLayout layout_;
  BufferLocation input_placement_;
  BufferLocation output_placement_;
  BenchBuffer elements_;
  BenchBuffer scales_;
  BenchBuffer output_;
  Arrays out_of_place_;
  Arrays in_place_;  ///< Input and output both lie in the longer buffer.
};

}  // namespace xfer::bench
