#include "transport/worker/request.h"

#include "core/interrupt.h"
#include "transport/worker/worker.h"

namespace xfer::impl {

void Request::make_progress(Time deadline) {
  std::unique_lock lock(mutex_);
  InterruptCheck::of_caller().wait(finished_, lock, deadline, [this] { return is_done(); });
}

bool Request::wait(Time deadline) {
  if (!is_done() && Clock::now() < deadline) make_progress(deadline);
  if (!is_done()) return false;
  if (failure_) throw Error(*failure_);
  return true;
}

void Request::cancel(Time deadline) {
  withdraw();
  if (!is_done() && Clock::now() < deadline) make_progress(deadline);
  if (!is_done()) {
    fail(XFER_TIMED_OUT, "it is too late to cancel the request, which still uses its buffers");
  }
}

void Request::abandon() {
  try {
    if (!is_done()) cancel(kNoDeadline);
  } catch (...) {
    abort();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [this] { return is_done(); });
  }
}

void Request::on_done(std::function<void()> callback) {
  if (!unless_done([&] { callbacks_.push_back(std::move(callback)); })) callback();
}

void Request::complete(Worker& worker, std::optional<Error> failure) {
  std::unique_lock lock(mutex_);
  failure_ = std::move(failure);
  is_done_.store(true, std::memory_order_release);
  finished_.notify_all();
  if (callbacks_.empty()) return;
  auto run_all = [callbacks = std::exchange(callbacks_, {})] {
    for (const std::function<void()>& callback : callbacks) callback();
  };
  lock.unlock();
  worker.run_callback(std::move(run_all), CallbackThreads::Length::kShort);
}

std::shared_ptr<Request> post_task(std::function<void()> task) {
  const std::shared_ptr<Worker> worker = Worker::of_this_process();
  auto request = std::make_shared<Request>();
  const auto run = [&worker = *worker, request, task = std::move(task)] {
    std::optional<Error> failure;
    try {
      task();
    } catch (...) {
      failure = Error::current();
    }
    request->complete(worker, std::move(failure));
  };
  worker->run_callback(run, CallbackThreads::Length::kShort);
  return request;
}

}  // namespace xfer::impl
