#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "tensor/remote/frames.h"
#include "tensor/remote/notification_queue.h"
#include "transport/fabric/endpoint.h"
#include "transport/worker/request_queue.h"

namespace xfer::impl::tensor {

/// Memory that the target has exposed to initiators.
struct MemoryRegion {
  BufferView buffer;
  bool is_writable = false;
  std::shared_ptr<const void> hold;                    ///< Keeps memory from xfer_alloc allocated.
  std::unique_ptr<FabricEndpoint::Exposure> exposure;  ///< Set if the NIC can reach it.
  /// An initiator has vanished with an RDMA key. Used on the loop's thread.
  mutable bool has_stray_key = false;
};

/// The target's side of the data path. The Worker makes it serve one initiator's frames.
///
/// It touches exposed memory only under its mutex, and never blocks while holding the mutex. So
/// once remove() or cancel() has returned, nothing more is read or written for that attachment or
/// request, wherever the initiator's data is delayed.
class RmaTarget final : public RequestQueue {
 public:
  enum class Removal : uint8_t {
    kRevoked,   ///< By the owner. A reply under way is completed from a copy.
    kDetached,  ///< By the initiator, which wants no more of a reply under way.
  };

  /// The connection must be connected.
  RmaTarget(Worker& worker, ResumableConnection& connection, FramePool& pool,
            NotificationQueue& notifications);
  RmaTarget(const RmaTarget&) = delete;
  RmaTarget& operator=(const RmaTarget&) = delete;
  ~RmaTarget() override;

  /// Starts to serve. Until then, only a caller of advance() makes progress. The Worker calls
  /// `on_failure` if it cannot go on.
  void start(std::function<void(const Error&)> on_failure);
  /// Makes one attempt. Throws if the initiator has gone, or has sent a malformed frame.
  Attempt advance();

  void add(uint64_t attachment, std::shared_ptr<const MemoryRegion> region);
  void remove(uint64_t attachment, Removal cause);
  void cancel(uint64_t request);

 private:
  std::optional<Pause> advance_in_background() override;
  Backlog backlog() const override { return Backlog::kMoving; }
  void wake_callers() override {}

  std::unique_lock<std::mutex> lock_with_priority();
  void begin_frame();
  void end_frame();
  const MemoryRegion& region() const;
  /// Fails the current frame, and the rest of its request.
  void reject(const Error& error);

  ResumableConnection& connection_;
  NotificationQueue& notifications_;
  std::function<void(const Error&)> on_failure_;
  std::atomic<int> priority_waiters_{0};

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const MemoryRegion>> attachments_;
  std::set<uint64_t> cancelled_;
  FrameReader reader_;
  FrameWriter writer_;
  Header current_;                ///< The frame that is being read or replied to.
  std::optional<Error> failure_;  ///< The failure of that frame's request.

  Backoff backoff_;  ///< The Worker's.
  std::optional<Time> yielded_at_;
};

}  // namespace xfer::impl::tensor
