#pragma once

#include <cstddef>
#include <cstdint>

#include "device/strided.h"
#include "quant/kernels.h"

namespace xfer::impl {

/// Does the work on one kind of memory, in the order given. It may finish later: operands must
/// stay valid, and results are not there, until an event recorded afterwards is reached. One
/// thread uses it at a time.
class Executor {
 public:
  using Event = uint64_t;

  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  /// A device's executor copies to, from and within device memory.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) = 0;
  /// All operands are in the executor's own kind of memory. The job itself is not kept.
  virtual void reduce(const ReduceJob& job) = 0;
  virtual void encode(const EncodeJob& job) = 0;
  virtual void copy_strided(const StridedJob& job) = 0;
  virtual void zero(std::byte* to, size_t bytes) = 0;

  /// Marks the end of the work given so far.
  virtual Event record() = 0;
  virtual bool reached(Event event) = 0;
  virtual void synchronize() = 0;
};

}  // namespace xfer::impl
