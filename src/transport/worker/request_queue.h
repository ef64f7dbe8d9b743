#pragma once

#include <atomic>
#include <boost/intrusive/list.hpp>
#include <optional>

#include "transport/worker/backoff.h"

namespace xfer::impl {

class Worker;

/// The base of whatever holds posted requests and moves them. A caller that waits for one of them
/// makes progress on all. While no caller does, the Worker's thread makes progress.
class RequestQueue {
 public:
  RequestQueue(const RequestQueue&) = delete;
  RequestQueue& operator=(const RequestQueue&) = delete;
  virtual ~RequestQueue() = default;

  /// Waits until neither a caller nor the Worker is in the queue. Call it once all requests have
  /// finished, before the queue or anything that it uses is destroyed.
  void close();

 protected:
  /// The scope of a caller that uses the queue. The Worker keeps out meanwhile, and takes over the
  /// requests that are left at the end.
  class Attendance {
   public:
    enum class Purpose : uint8_t { kPost, kWait, kOther };

    Attendance(RequestQueue& queue, Purpose purpose);
    Attendance(const Attendance&) = delete;
    Attendance& operator=(const Attendance&) = delete;
    ~Attendance();

   private:
    RequestQueue& queue_;
    Purpose purpose_;
  };

  /// What is left for others to do when a caller leaves.
  enum class Backlog : uint8_t {
    kNone,
    kWaiting,  ///< Requests that can wait for a moment, in case the caller comes back.
    kMoving,
  };

  explicit RequestQueue(Worker& worker) : worker_(worker) {}

  Worker& worker() const { return worker_; }

  /// Takes a pause of a caller that waits until `deadline`. Returns false if that has passed, and
  /// throws if the caller interrupts.
  static bool pause_until(const Pause& pause, Time deadline);

 private:
  friend class Worker;

  /// After a caller has waited, the Worker keeps out for this long. A loop that posts and waits
  /// therefore has the queue to itself, and never pays for waking the Worker.
  static constexpr Duration kGraceAfterWait = std::chrono::microseconds(200);
  /// Likewise for a burst of posts that have nothing to move yet.
  static constexpr Duration kGraceAfterPost = std::chrono::microseconds(50);

  /// Makes one attempt on the Worker's thread. Returns the pause before the next attempt, or
  /// nothing if no request is left.
  virtual std::optional<Pause> advance_in_background() = 0;
  /// Any thread may call these two, without a lock.
  virtual Backlog backlog() const = 0;
  virtual void wake_callers() = 0;

  bool is_ready() const {
    return has_news_ ||
           (pause_.doorbell != nullptr && pause_.doorbell->has_rung_since(pause_.ticket));
  }

  Worker& worker_;
  std::atomic<int> callers_{0};
  std::atomic<int> references_{0};  ///< Like `callers_`, but held until an Attendance has ended.
  std::atomic<Time> attended_until_;

  // Under the Worker's mutex.
  boost::intrusive::list_member_hook<> hook_;
  Pause pause_;
  Time due_;
  bool has_news_ = false;
  bool is_closed_ = false;
};

}  // namespace xfer::impl
