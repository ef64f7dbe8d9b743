#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "tensor/remote/frames.h"
#include "tensor/remote/notification_queue.h"
#include "tensor/remote/pipe.h"

namespace xfer::impl::tensor {

/// Memory that the target has exposed to initiators.
struct MemoryRegion {
  BufferView buffer;
  bool is_writable = false;
  std::shared_ptr<const void> hold;  ///< Keeps memory from xfer_alloc allocated.
};

/// The target's side of the data path. It serves one initiator's frames on a thread of its own.
///
/// It touches exposed memory only under its mutex, and never blocks while holding the mutex. So
/// once remove() or cancel() has returned, nothing more is read or written for that attachment or
/// request, wherever the initiator's data is delayed.
class RmaTarget {
 public:
  RmaTarget(Pipe& pipe, FramePool& pool, NotificationQueue& notifications);
  RmaTarget(const RmaTarget&) = delete;
  RmaTarget& operator=(const RmaTarget&) = delete;
  ~RmaTarget();

  void add(uint64_t attachment, std::shared_ptr<const MemoryRegion> region);
  void remove(uint64_t attachment);
  void cancel(uint64_t request);

 private:
  std::unique_lock<std::mutex> lock_with_priority();
  void serve();
  Attempt advance();
  void begin_frame();
  void end_frame();
  const MemoryRegion& region() const;
  /// Fails the current frame, and the rest of its request.
  void reject(const Error& error);

  Pipe& pipe_;
  NotificationQueue& notifications_;
  std::atomic<bool> is_closing_{false};
  std::atomic<int> priority_waiters_{0};

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const MemoryRegion>> attachments_;
  std::set<uint64_t> cancelled_;
  FrameReader reader_;
  FrameWriter writer_;
  Header current_;                ///< The frame that is being read or replied to.
  std::optional<Error> failure_;  ///< The failure of that frame's request.

  std::thread thread_;
};

}  // namespace xfer::impl::tensor
