#include "transport/worker/worker.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "core/crypto.h"
#include "core/os/process_singleton.h"
#include "core/os/thread.h"
#include "transport/fabric/endpoint.h"

namespace xfer::impl {

std::shared_ptr<Worker> Worker::of_this_process() { return process_singleton<Worker>(); }

Worker::Worker(StagingPool::Reserve reserve)
    : name_(random_name()),
      event_(std::make_shared<FileDescriptor>(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")),
      staging_pool_(reserve) {}

Worker::~Worker() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  ::eventfd_write(event_->get(), 1);
  thread_.join();
}

std::shared_ptr<FabricEndpoint> Worker::fabric_endpoint(const FabricRequest& request) {
  const std::string key = request.key();
  const std::scoped_lock lock(fabric_mutex_);
  std::shared_ptr<FabricEndpoint> endpoint = fabric_endpoints_[key].lock();
  if (!endpoint) fabric_endpoints_[key] = endpoint = FabricEndpoint::open(request);
  return endpoint;
}

std::shared_ptr<const FileDescriptor> Worker::keep_peer_event(const std::string& name,
                                                              FileDescriptor event) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(peer_events_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const FileDescriptor> kept = peer_events_[name].lock();
  if (!kept) peer_events_[name] = kept = std::make_shared<FileDescriptor>(std::move(event));
  return kept;
}

void Worker::start() {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = start_thread("xfer-progress", [this] { serve(); });
}

void Worker::schedule(RequestQueue& queue) {
  std::unique_lock lock(mutex_);
  if (!queue.hook_.is_linked()) queues_.push_back(queue);
  queue.has_news_ = true;
  if (asleep_until_ <= queue.attended_until_.load(std::memory_order_relaxed)) return;
  asleep_until_ = {};
  lock.unlock();
  ::eventfd_write(event_->get(), 1);
}

void Worker::forget(RequestQueue& queue) {
  std::unique_lock lock(mutex_);
  queue.is_closed_ = true;
  left_.wait(lock, [&] { return visited_ != &queue; });
  if (queue.hook_.is_linked()) queues_.erase(queues_.iterator_to(queue));
}

void Worker::run_callback(std::function<void()> task, CallbackThreads::Length length) {
  std::unique_lock lock(mutex_);
  CallbackThreads& threads = callbacks_ ? *callbacks_ : callbacks_.emplace();
  lock.unlock();
  threads.run([self = shared_from_this(), task = std::move(task)] { task(); }, length);
}

bool Worker::visit(RequestQueue& queue, Time now, std::unique_lock<std::mutex>& lock) {
  if (!queue.is_ready() && now < queue.due_) return true;
  queue.has_news_ = false;

  queue.pause_ = {Pause::kSleep};
  queue.due_ = queue.attended_until_.load(std::memory_order_relaxed);
  if (now < queue.due_) return true;
  // The last caller to leave schedules the queue again.
  if (queue.callers_ > 0 || queue.is_closed_) return false;

  visited_ = &queue;
  lock.unlock();
  const std::optional<Pause> pause = queue.advance_in_background();
  lock.lock();
  visited_ = nullptr;
  left_.notify_all();
  queue.pause_ = pause.value_or(Pause());
  queue.due_ = now + queue.pause_.limit;
  return pause || queue.has_news_;
}

void Worker::serve() {
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    const Time now = Clock::now();
    for (auto queue = queues_.begin(); queue != queues_.end();) {
      const bool stays = visit(*queue, now, lock);
      queue = stays ? std::next(queue) : queues_.erase(queue);
    }

    Pause::Kind shortest = Pause::kSleep;
    Time due = Time::max();
    for (const RequestQueue& queue : queues_) {
      shortest = std::min(shortest, queue.is_ready() ? Pause::kNone : queue.pause_.kind);
      due = std::min(due, queue.due_);
    }
    if (shortest == Pause::kSleep) asleep_until_ = due;
    lock.unlock();
    shortest == Pause::kSleep ? sleep_until(due) : Pause{shortest}.take(ClockSource::of_system());
    lock.lock();
    asleep_until_ = {};
  }
}

void Worker::sleep_until(Time due) const {
  const Duration limit = std::clamp<Duration>(due - Clock::now(), {}, std::chrono::hours(24));
  const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
  const timespec timeout{seconds.count(), std::chrono::nanoseconds(limit - seconds).count()};
  pollfd watched{event_->get(), POLLIN, 0};
  if (eventfd_t count = 0; ::ppoll(&watched, 1, &timeout, nullptr) > 0) {
    ::eventfd_read(event_->get(), &count);
  }
}

}  // namespace xfer::impl
