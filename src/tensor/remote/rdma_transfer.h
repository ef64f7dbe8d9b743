#pragma once

#include <deque>

#include "tensor/copy_plan.h"
#include "tensor/remote/remote_key.h"
#include "transport/link/resumable_connection.h"

namespace xfer::impl::tensor {

/// Moves a plan's data by RDMA reads or writes of the target's memory, so that the target's
/// processor takes no part. It never blocks. Its arguments must outlive it.
class RdmaTransfer {
 public:
  enum class Step : uint8_t {
    kWaiting,
    kMoved,
    kDone,
    kFailed,  ///< Any part of the data may have moved, and none is moving any more.
  };

  /// Whether RDMA can move the plan, and is faster than frames, into which short runs are packed.
  static bool suits(ResumableConnection& connection, const RemoteKey& rkey, const CopyPlan& plan,
                    const BufferView& local);

  RdmaTransfer(ResumableConnection& connection, const RemoteKey& rkey, const CopyPlan& plan,
               const BufferView& local, bool is_write)
      : connection_(connection), rkey_(rkey), cursor_(plan), local_(local), is_write_(is_write) {}

  Step advance();

 private:
  struct Run {
    Row start;
    uint64_t bytes;
  };

  void add_runs(Row start, uint64_t bytes, std::span<const Axis> axes);

  ResumableConnection& connection_;
  const RemoteKey& rkey_;
  PlanCursor cursor_;
  BufferView local_;
  bool is_write_;
  std::deque<Run> runs_;  ///< Taken from the cursor, and not started.
  bool has_failed_ = false;
};

}  // namespace xfer::impl::tensor
