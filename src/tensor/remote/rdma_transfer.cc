#include "tensor/remote/rdma_transfer.h"

#include <utility>

namespace xfer::impl::tensor {

bool RdmaTransfer::suits(ResumableConnection& connection, const RemoteKey& rkey,
                         const CopyPlan& plan, const BufferView& local) {
  constexpr uint64_t kShortestRun = 2 * kKiB;
  if (connection.kind() != TransportKind::kFabric) return false;
  const std::optional<RemoteKey::Rdma> rdma = rkey.rdma();
  return rdma && rdma->generation == connection.generation() &&
         plan.runs() <= 8 + (plan.bytes() / kShortestRun) &&
         (!local.on_device() || connection.moves_in_place(local));
}

void RdmaTransfer::add_runs(Row start, uint64_t bytes, std::span<const Axis> axes) {
  if (axes.empty()) {
    runs_.push_back({start, bytes});
    return;
  }
  for (int64_t step = 0; std::cmp_less(step, axes[0].count); ++step) {
    add_runs({start.to + (step * axes[0].to_stride), start.from + (step * axes[0].from_stride)},
             bytes, axes.subspan(1));
  }
}

RdmaTransfer::Step RdmaTransfer::advance() {
  if (runs_.empty()) {
    cursor_.take(16 * kMiB, [this](const PlanPart& part) {
      for (const Row& row : part.rows) {
        add_runs({row.to + part.shift.to, row.from + part.shift.from}, part.run, part.axes);
      }
    });
  }
  const std::optional<RemoteKey::Rdma> rdma = rkey_.rdma();
  if (!rdma) has_failed_ = true;
  bool has_moved = false;
  while (rdma && !has_failed_ && !runs_.empty()) {
    auto& [start, bytes] = runs_.front();
    const IoResult result =
        connection_.start_access({is_write_, local_.slice(is_write_ ? start.from : start.to, bytes),
                                  rdma->address + (is_write_ ? start.to : start.from), rdma->key},
                                 rdma->generation);
    has_failed_ = result.ended;
    if (result.bytes == 0) break;
    has_moved = true;
    start.to += static_cast<int64_t>(result.bytes);
    start.from += static_cast<int64_t>(result.bytes);
    bytes -= result.bytes;
    if (bytes == 0) runs_.pop_front();
  }
  const Step unfinished = has_moved ? Step::kMoved : Step::kWaiting;
  if (!has_failed_ && !(runs_.empty() && cursor_.is_at_end())) return unfinished;
  const Connection::Completion state = connection_.finish_accesses();
  if (state == Connection::Completion::kPending) return unfinished;
  return has_failed_ || state == Connection::Completion::kFailed ? Step::kFailed : Step::kDone;
}

}  // namespace xfer::impl::tensor
