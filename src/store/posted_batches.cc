#include "store/posted_batches.h"

#include <deque>

#include "core/interrupt.h"
#include "transport/worker/worker.h"

namespace xfer::impl::store {

class PostedBatches::Posted final : public Request {
 public:
  Posted(Batch batch, std::shared_ptr<Worker> worker)
      : batch_(std::move(batch)), worker_(std::move(worker)) {}

  /// Returns the batch's failure. It does nothing if the batch has been cancelled.
  std::optional<Error> run(std::optional<Error> failure) {
    if (is_taken_.exchange(true)) return failure;
    caller::set_interrupt([](void* self) { return int{static_cast<Posted*>(self)->is_aborted_}; },
                          this);
    try {
      if (!failure) batch_.run();
    } catch (...) {
      failure = Error::current();
    }
    caller::set_interrupt(nullptr, nullptr);
    end(failure);
    return failure;
  }

 private:
  void withdraw() override {
    if (!is_taken_.exchange(true)) end(Error(XFER_CANCELLED, "the batch was cancelled"));
  }
  void abort() override { is_aborted_ = true; }

  void end(const std::optional<Error>& failure) {
    std::exchange(batch_, {}).end(failure);
    complete(*std::exchange(worker_, nullptr), failure);
  }

  Batch batch_;
  std::shared_ptr<Worker> worker_;
  std::atomic<bool> is_taken_{false};
  std::atomic<bool> is_aborted_{false};
};

struct PostedBatches::Queue {
  void run_all() {
    std::optional<Error> failure;
    std::unique_lock lock(mutex);
    while (!batches.empty()) {
      const std::shared_ptr<Posted> batch = batches.front();
      if (!is_finishing) failure.reset();
      lock.unlock();
      failure = batch->run(std::move(failure));
      lock.lock();
      batches.pop_front();
    }
    emptied.notify_all();
  }

  std::mutex mutex;
  std::condition_variable emptied;
  std::deque<std::shared_ptr<Posted>> batches;  ///< The first is running.
  bool is_finishing = false;
};

PostedBatches::PostedBatches() : queue_(std::make_shared<Queue>()) {}

std::shared_ptr<Request> PostedBatches::post(Batch batch) {
  const std::shared_ptr<Worker> worker = Worker::of_this_process();
  auto posted = std::make_shared<Posted>(std::move(batch), worker);
  const std::scoped_lock lock(queue_->mutex);
  if (queue_->batches.empty()) {
    worker->run_callback([queue = queue_] { queue->run_all(); }, CallbackThreads::Length::kLong);
  }
  queue_->batches.push_back(posted);
  return posted;
}

void PostedBatches::finish() {
  std::unique_lock lock(queue_->mutex);
  queue_->is_finishing = true;
  queue_->emptied.wait(lock, [this] { return queue_->batches.empty(); });
}

}  // namespace xfer::impl::store
