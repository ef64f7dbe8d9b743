#pragma once

#include <cstddef>
#include <cstdint>

#include "device/strided.h"
#include "quant/kernels.h"

namespace xfer::impl {

/// An in-order queue of copies and kernels on one kind of memory. Work may complete asynchronously:
/// until an event recorded after it is reached, its operands must stay valid and its results are
/// not ready. Only one thread may use an executor at a time.
class Executor {
 public:
  using Event = uint64_t;

  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  /// A device's executor copies to, from and within device memory.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) = 0;
  /// All operands must be in the executor's kind of memory. `job` may be destroyed on return.
  virtual void reduce(const ReduceJob& job) = 0;
  virtual void encode(const EncodeJob& job) = 0;
  virtual void copy_strided(const StridedJob& job) = 0;
  virtual void encode_rows(const RowEncodeJob& job) = 0;
  virtual void sum_rows(const RowSumJob& job) = 0;
  virtual void fill(std::byte* to, size_t bytes, std::byte value) = 0;

  /// Takes now all that later work may need, so that the work never waits for the whole device. It
  /// also pins `host`, which is the library's memory, if it can.
  virtual void prepare(std::span<const std::byte> /*host*/) {}

  /// Marks the end of the work submitted so far.
  virtual Event record() = 0;
  virtual bool reached(Event event) = 0;
  virtual void synchronize() = 0;
};

}  // namespace xfer::impl
