#pragma once

#include <cstdint>
#include <xfer/xfer.hpp>

#include "options.h"
#include "storage.h"

namespace xfer::bench {

/// One row of a table: an operation on buffers of one size, type and schema.
class Workload {
 public:
  /// `bytes` is rounded down to whole elements, and to equal parts where the operation has them.
  Workload(Communicator& comm, Operation operation, const impl::Reduction& reduction,
           uint64_t bytes, Placement input, Placement output);

  Operation operation() const { return operation_; }
  const impl::Reduction& reduction() const { return reduction_; }
  uint64_t input_count() const { return input_count_; }
  uint64_t output_count() const { return output_count_; }
  /// The size of the input's elements, without scales.
  uint64_t bytes() const { return elements_.size(); }
  /// nccl-tests' factor from algorithm bandwidth to bus bandwidth.
  double bus_factor() const;
  bool can_run_in_place() const;

  Storage& elements() { return elements_; }
  Storage& scales() { return scales_; }
  Storage& output() { return output_; }

  /// Gives this rank new random input. In place, that goes into the output.
  void fill(uint64_t seed, bool in_place);
  void run(bool in_place);
  /// How many elements of this rank's output differ in any bit from the reference's.
  uint64_t count_wrong(uint64_t seed);

 private:
  std::vector<std::byte> expected_block(uint64_t seed, uint64_t block, uint64_t count) const;

  Communicator& comm_;
  int rank_;
  int ranks_;
  Operation operation_;
  impl::Reduction reduction_;
  uint64_t output_count_;
  uint64_t input_count_;
  Storage elements_;
  Storage scales_;
  Storage output_;
};

}  // namespace xfer::bench
