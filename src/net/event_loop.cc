#include "net/event_loop.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <future>

#include "core/error.h"
#include "core/log.h"
#include "core/os/process_singleton.h"
#include "core/os/thread.h"

namespace xfer::impl {

namespace asio = boost::asio;

class EventLoop::Thread {
 public:
  Thread() {
    try {
      const asio::steady_timer first(*context_);  // This makes Asio open its descriptors.
    } catch (const boost::system::system_error& error) {
      errno = error.code().value();
      fail_errno("opening an event loop");
    }
    thread_ = start_thread("xfer-events", [context = context_] {
      const auto work = asio::make_work_guard(*context);
      while (!context->stopped()) run_and_log([&] { context->run(); });
    });
  }
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() {
    context_->stop();
    is_current() ? thread_.detach() : thread_.join();
  }

  static void run_and_log(const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      log(LogLevel::kWarn, "a network event was lost: {}", Error::current().what());
    }
  }

  asio::io_context& context() const { return *context_; }

  void call(std::function<void()> task) const {
    if (is_current()) {
      task();
      return;
    }
    std::packaged_task<void()> packaged(std::move(task));
    std::future<void> done = packaged.get_future();
    asio::post(*context_, [task = std::move(packaged)]() mutable { task(); });
    done.get();
  }

 private:
  bool is_current() const { return thread_.get_id() == std::this_thread::get_id(); }

  std::shared_ptr<asio::io_context> context_ = std::make_shared<asio::io_context>(1);
  std::thread thread_;
};

EventLoop::EventLoop() : thread_(process_singleton<Thread>()) {}

EventLoop::~EventLoop() { stop(); }

asio::io_context& EventLoop::context() { return thread_->context(); }

void EventLoop::start() {
  is_started_ = true;
  asio::post(context(), [gate = gate_] {
    if (gate->state == Gate::State::kNew) gate->state = Gate::State::kOpen;
    for (const std::function<void()>& task : std::exchange(gate->held, {})) {
      if (gate->state == Gate::State::kOpen) Thread::run_and_log(task);
    }
  });
}

void EventLoop::stop() {
  if (!std::exchange(is_started_, false)) return;
  thread_->call([this] { gate_->state = Gate::State::kClosed; });
}

void EventLoop::post(std::function<void()> task) { asio::post(context(), gated(std::move(task))); }

void EventLoop::call(std::function<void()> task) { thread_->call(std::move(task)); }

// Asio still calls a handler that was ready when it was cancelled. Handlers therefore check the
// shared state to see whether they are still current.

struct Timer::State {
  explicit State(asio::io_context& context) : timer(context) {}

  asio::steady_timer timer;
  uint64_t generation = 0;
};

Timer::Timer(EventLoop& loop) : loop_(loop), state_(std::make_shared<State>(loop.context())) {}

Timer::~Timer() { cancel(); }

void Timer::set(Duration delay, std::function<void()> task) {
  state_->timer.expires_after(delay);
  state_->timer.async_wait(
      loop_.gated([state = std::weak_ptr(state_), generation = ++state_->generation,
                   task = std::move(task)](const boost::system::error_code&) {
        if (const auto alive = state.lock(); alive && alive->generation == generation) task();
      }));
}

void Timer::cancel() { ++state_->generation; }

struct ReadWatcher::State {
  State(asio::io_context& context, int fd) : descriptor(context, fd) {}

  asio::posix::stream_descriptor descriptor;
};

ReadWatcher::ReadWatcher(EventLoop& loop, int descriptor)
    : loop_(loop), state_(std::make_shared<State>(loop.context(), descriptor)) {}

ReadWatcher::~ReadWatcher() { state_->descriptor.release(); }

void ReadWatcher::when_readable(std::function<void()> task) {
  state_->descriptor.async_wait(asio::posix::stream_descriptor::wait_read,
                                loop_.gated([state = std::weak_ptr(state_), task = std::move(task)](
                                                const boost::system::error_code&) {
                                  if (!state.expired()) task();
                                }));
}

}  // namespace xfer::impl
