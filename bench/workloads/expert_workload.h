#pragma once

#include <span>
#include <vector>
#include <xfer/xfer.hpp>

#include "command/options.h"
#include "workloads/bench_buffer.h"
#include "workloads/lossy_data.h"

namespace xfer::bench {

/// One row of a table of dispatch or combine. A dispatch includes its route, since each step of a
/// model has other ids.
class ExpertWorkload {
 public:
  ExpertWorkload(Communicator& comm, const Options& options, const Variant& variant,
                 uint64_t tokens, BufferLocation input, BufferLocation output);

  const Communicator& comm() const { return comm_; }
  const ExpertOptions& mixture() const { return mixture_; }
  const Variant& variant() const { return variant_; }
  bool dispatches() const { return dispatches_; }
  /// What this rank's experts get.
  uint64_t rows() const { return sources_.size(); }
  std::span<const int64_t> ids() const { return ids_; }
  std::span<const float> weights() const { return weights_; }
  bool is_input_on_device() const { return is_input_on_device_; }
  bool is_output_on_device() const { return is_output_on_device_; }
  // Without the rows that a capacity leaves unused.
  std::span<std::byte> input() { return input_.span().first(used_bytes(!dispatches_)); }
  std::span<std::byte> output() { return output_.span().first(used_bytes(dispatches_)); }

  void fill(const LossyData& data);
  void run();
  /// Without compression, only `wrong` is set: the elements that differ in any bit.
  Accuracy judge(const LossyData& data);

 private:
  size_t row_bytes() const { return impl::bytes_of(variant_.output, mixture_.hidden); }
  size_t used_bytes(bool of_experts) const { return (of_experts ? rows() : tokens_) * row_bytes(); }
  void route();
  void dispatch(const void* send, void* recv, uint64_t hidden, const xfer_compression* how);
  /// What a row of the experts holds, in a dispatch's output or in a combine's input.
  LossyData::Term term_of(const xfer_row_source& source) const;

  Communicator& comm_;
  ExpertOptions mixture_;
  Variant variant_;
  bool dispatches_;
  bool is_input_on_device_;
  bool is_output_on_device_;
  uint64_t tokens_;
  std::vector<int64_t> ids_;
  std::vector<float> weights_;
  std::vector<xfer_row_source> sources_;  ///< Found from all ranks' ids, without the library.
  detail::Owner<xfer_routing, xfer_routing_destroy> routing_;
  BenchBuffer input_;
  BenchBuffer output_;
  BenchBuffer placed_weights_;
};

}  // namespace xfer::bench
