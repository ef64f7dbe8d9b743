#include "transport/worker/callback_threads.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/error.h"
#include "core/log.h"
#include "core/os/thread.h"

namespace xfer::impl {
namespace {

/// How long tasks are held up before a thread is added. The delay doubles for as long as new
/// threads do not get the tasks moving, as when they all wait for Python's GIL.
constexpr Duration kFirstDelay = std::chrono::milliseconds(20);
constexpr Duration kLongestDelay = std::chrono::seconds(1);

/// How long a thread other than the last stays idle before it ends.
constexpr Duration kIdleTime = std::chrono::seconds(1);

}  // namespace

/// Shared with the threads, which are detached.
struct CallbackThreads::State : std::enable_shared_from_this<State> {
  struct Task {
    std::function<void()> run;
    Length length;
  };

  /// Under the mutex. If it fails, watch() tries again.
  void add_thread() {
    try {
      start_thread("xfer-callback", [self = shared_from_this()] { self->serve(); }).detach();
      ++threads;
      ++idle;
    } catch (...) {
      log(LogLevel::kWarn, "starting a thread for a callback: {}", Error::current().what());
    }
  }

  void serve() {
    std::unique_lock lock(mutex);
    const auto has_work = [this] { return is_closing || !tasks.empty(); };
    for (;;) {
      if (!changed.wait_for(lock, kIdleTime, has_work) && threads > 1) break;
      changed.wait(lock, has_work);
      if (tasks.empty()) break;
      Task task = std::move(tasks.front());
      tasks.pop_front();
      --idle;
      if (task.length == Length::kLong) ++blocked;
      // Tasks that were left to this thread need another.
      if (!tasks.empty() && blocked == threads) add_thread();
      lock.unlock();
      task.run();
      task.run = nullptr;
      lock.lock();
      if (task.length == Length::kLong) --blocked;
      ++idle;
      ++finished;
    }
    --idle;
    --threads;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;
  size_t threads = 0;
  size_t idle = 0;
  size_t blocked = 0;  ///< The threads that run a long task.
  uint64_t finished = 0;
  bool is_watched = false;
  bool is_closing = false;
};

CallbackThreads::CallbackThreads() : state_(std::make_shared<State>()) { loop_.start(); }

CallbackThreads::~CallbackThreads() {
  loop_.stop();
  const std::scoped_lock lock(state_->mutex);
  state_->is_closing = true;
  state_->changed.notify_all();
}

void CallbackThreads::run(std::function<void()> task, Length length) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  state.tasks.insert(length == Length::kLong ? state.tasks.begin() : state.tasks.end(),
                     {std::move(task), length});
  if (state.idle == 0 && (length == Length::kLong || state.blocked == state.threads)) {
    state.add_thread();
  }
  state.changed.notify_one();
  if (state.tasks.size() > state.idle && !std::exchange(state.is_watched, true)) {
    loop_.post([this] { watch(kFirstDelay); });
  }
}

void CallbackThreads::watch(Duration delay) {
  const std::scoped_lock lock(state_->mutex);
  timer_.set(delay, [this, delay, finished = state_->finished] {
    std::unique_lock later(state_->mutex);
    state_->is_watched = !state_->tasks.empty();
    if (!state_->is_watched) return;
    const bool is_stuck = state_->finished == finished && state_->idle == 0;
    if (is_stuck) state_->add_thread();
    later.unlock();
    watch(is_stuck ? std::min(2 * delay, kLongestDelay) : kFirstDelay);
  });
}

}  // namespace xfer::impl
