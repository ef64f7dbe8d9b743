#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "core/os/file_descriptor.h"
#include "transport/worker/callback_threads.h"
#include "transport/worker/request_queue.h"
#include "transport/worker/staging_pool.h"

namespace xfer::impl {

class FabricEndpoint;
struct FabricRequest;

/// What all communicators of a process share: the progress thread, which moves the requests for
/// which no caller waits, the staging pool, the fabric's endpoints, and the threads that run users'
/// callbacks. Each thread starts when it is first needed. Thread-safe.
///
/// The progress thread is not the event loop's, because it may wait seconds for a GPU, and
/// heartbeats must go on meanwhile.
class Worker : public std::enable_shared_from_this<Worker> {
 public:
  static std::shared_ptr<Worker> of_this_process();

  explicit Worker(StagingPool::Reserve reserve = StagingPool::reserve_on_device);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  StagingPool& staging_pool() { return staging_pool_; }

  /// The endpoint on the request's NIC, which lives as long as it is used. Opening it takes a few
  /// tenths of a second. Throws if there is none.
  std::shared_ptr<FabricEndpoint> fabric_endpoint(const FabricRequest& request);

  /// Identifies this Worker, and so its process, to peers.
  const std::string& name() const { return name_; }
  /// The eventfd that wakes the progress thread. See Doorbell.
  const std::shared_ptr<const FileDescriptor>& event() const { return event_; }
  /// Keeps another Worker's eventfd. All communicators that it is part of share one descriptor.
  std::shared_ptr<const FileDescriptor> keep_peer_event(const std::string& name,
                                                        FileDescriptor event);

  /// Starts the progress thread, or throws. Call it before posting a request.
  void start();
  /// Has the progress thread attend to `queue` until no request is left in it.
  void schedule(RequestQueue& queue);
  /// Returns once the progress thread has left `queue`.
  void forget(RequestQueue& queue);

  /// The Worker lives until `task` has run.
  void run_callback(std::function<void()> task, CallbackThreads::Length length);

 private:
  using Queues = boost::intrusive::list<
      RequestQueue, boost::intrusive::member_hook<RequestQueue, decltype(RequestQueue::hook_),
                                                  &RequestQueue::hook_>>;

  void serve();
  /// Makes one attempt on `queue` if that is due. Returns false if the queue needs no more.
  bool visit(RequestQueue& queue, Time now, std::unique_lock<std::mutex>& lock);
  void sleep_until(Time due) const;

  std::string name_;
  std::shared_ptr<const FileDescriptor> event_;
  StagingPool staging_pool_;

  std::mutex fabric_mutex_;
  std::map<std::string, std::weak_ptr<FabricEndpoint>> fabric_endpoints_;

  std::mutex mutex_;
  std::condition_variable left_;
  Queues queues_;
  const RequestQueue* visited_ = nullptr;
  Time asleep_until_;  ///< In the past while the progress thread is awake.
  bool is_closing_ = false;
  std::map<std::string, std::weak_ptr<const FileDescriptor>> peer_events_;
  std::thread thread_;
  std::optional<CallbackThreads> callbacks_;
};

}  // namespace xfer::impl
