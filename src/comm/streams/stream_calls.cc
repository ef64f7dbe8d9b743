#include "comm/streams/stream_calls.h"

#include <bit>
#include <thread>

#include "comm/communicator.h"
#include "comm/streams/stream_set_up.h"

namespace xfer::impl {
namespace {

constexpr int kNoDeviceYet = XFER_HOST - 1;

/// The time for a call that needs nothing more from the program, such as one that a failure spares.
constexpr Duration kTimeToFinish = std::chrono::seconds(1);

std::vector<BufferView> outputs_of(const Call& call, int ranks) {
  const Operation operation = call.desc.operation;
  if (call.output.bytes == 0) return {};
  if (call.routed && call.routed->output_scales.bytes > 0)
    return {call.output, call.routed->output_scales};
  if (operation != Operation::kAllGatherV && operation != Operation::kAllToAllV)
    return {call.output};
  // The gaps between the parts are not the call's.
  const xfer_dtype type = call.desc.reduction.output;
  std::vector<BufferView> parts;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto [first, count] = call.output_parts[rank];
    if (count > 0) parts.push_back(call.output.slice(bytes_of(type, first), bytes_of(type, count)));
  }
  return parts;
}

/// Call it before allocating. A driver that waits for all streams then may keep other threads out,
/// among them a task for which a stream is waiting. The wait is brief, because such a task may in
/// turn be waiting for a call that this thread has yet to make.
void let_tasks_end() {
  const Time deadline = Clock::now() + kTimeToFinish;
  while (AsyncStream::has_tasks_in_progress() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void copy_pieces(std::span<const StreamEngine::Copy> copies, int device, const Kernels& kernels) {
  const std::unique_ptr<Executor> executor = find_device(device).borrow_executor(kernels);
  for (const auto& [to, from] : copies) {
    if (to.on_device() || from.on_device()) {
      executor->copy(to.data, from.data, from.bytes, Stores::kCached);
    } else {
      kernels.copy(to.data, from.data, from.bytes);
    }
  }
  executor->synchronize();
}

}  // namespace

StreamCalls::DeviceState::~DeviceState() {
  try {
    if (order) order->wait();
  } catch (const Error& error) {
    log(LogLevel::kInfo, "a device failed before its collectives had ended: {}", error.what());
  }
}

StreamCalls::StreamCalls(Communicator& communicator)
    : communicator_(communicator), device_(kNoDeviceYet) {}

StreamCalls::~StreamCalls() = default;

void StreamCalls::check(const Call& call, const AsyncStream& stream) const {
  for (const BufferView& buffer : {call.input[0], call.input[1], call.output}) {
    stream.require_reachable(buffer);
  }
  if (call.routed) stream.require_reachable(call.routed->routing->counts);
  if (const int device = device_; device != kNoDeviceYet && device != stream.device()) {
    fail(XFER_INVALID_ARGUMENT, "the stream is of {}, and the communicator has used those of {}",
         find_device(stream.device()).name(), find_device(device).name());
  }
}

void StreamCalls::guard(AsyncStream& stream, const std::function<void()>& queue) {
  try {
    if (communicator_.collectives().is_in_function()) {
      fail(XFER_INVALID_ARGUMENT, "a submitted function cannot queue a call on a stream");
    }
    const std::scoped_lock lock(call_mutex_);
    if (const std::optional<Error> earlier = stream.failure(); earlier && !failure()) {
      throw Error(earlier->status(), earlier->what())
          .within("an earlier call on the stream failed");
    }
    poll_if_failed();
    communicator_.errors().check();
    stream.note_call(shared_from_this());
    queue();
  } catch (...) {
    throw raise(Error::current());
  }
}

void StreamCalls::collective(const Call& call, AsyncStream& stream) {
  guard(stream, [&] {
    if (!twin_) set_up(stream);
    communicator_.errors().count_call_on_stream();
    KernelStream* const kernels = stream.kernel_stream();
    if (kernels == nullptr) {
      queue_on_twin(call, stream);
      return;
    }
    kernels->begin_call(*on_device_->order, [&] {
      stream.note_capture(shared_from_this());
      const std::array<std::shared_ptr<void>, 2> kept = {on_device_, stream.status()};
      return dropped_in_background(std::make_shared<std::array<std::shared_ptr<void>, 2>>(kept));
    });
    std::exception_ptr failure;
    try {
      const bool runs_as_kernels = on_device_->engine && StreamEngine::can_run(call.desc);
      runs_as_kernels ? queue_kernels(call, stream) : queue_on_twin(call, stream);
    } catch (...) {
      failure = std::current_exception();
    }
    // Even a part of a call uses memory that is freed once the order has been reached.
    kernels->end_call(*on_device_->order);
    if (failure) std::rethrow_exception(failure);
  });
}

void StreamCalls::note_rejection() {
  // Until then, the set-up's own number shows it.
  if (device_ == kNoDeviceYet) return;
  try {
    const std::scoped_lock lock(call_mutex_);
    ++rejections_;
    if (const auto& [order, engine, word] = *on_device_; order) {
      order->store(
          engine ? engine->flags().rejections_for_kernels() : static_cast<void*>(word.get()),
          rejections_);
    }
  } catch (...) {
    raise(Error::current());
  }
}

void StreamCalls::set_up(AsyncStream& stream) {
  std::unique_ptr<Communicator> twin = make_twin(communicator_, stream.device());
  auto on_device = std::make_shared<DeviceState>();
  KernelStream* const kernels = stream.kernel_stream();
  try {
    const caller::ScopedCheck for_failure([this] { communicator_.errors().check(); });
    if (kernels != nullptr) {
      let_tasks_end();
      on_device->order = kernels->make_order();
      on_device->rejections = stream.make_word();
    }
    on_device->engine = make_stream_engine(*twin, kernels);
  } catch (...) {
    throw twin->errors().raise(Error::current());
  }
  {
    const std::scoped_lock lock(mutex_);
    twin_ = std::move(twin);
    on_device_ = std::move(on_device);
    if (const auto& engine = on_device_->engine) {
      monitor_.emplace(engine->flags(), communicator_.ranks(), communicator_.errors(),
                       twin_->errors());
    }
  }
  device_ = stream.device();
  watch_.emplace([this] { poll(); });
}

void StreamCalls::queue_kernels(const Call& call, AsyncStream& stream) {
  const auto copy_with_host = [&](std::vector<StreamEngine::Copy> copies) {
    stream.enqueue({[copies = std::move(copies), device = stream.device(), kept = on_device_,
                     kernels = communicator_.setup().kernels](const std::optional<Error>&) {
                      copy_pieces(copies, device, kernels);
                    },
                    {},
                    shared_from_this()});
  };
  on_device_->engine->queue(call, signature_of(call.desc, 0, communicator_.setup().origin.epoch),
                            {*stream.kernel_stream(), stream.failure_word(), copy_with_host});
  if (call.output.bytes == 0 || call.output.on_device()) return;
  const auto fail_with_call = [](const std::optional<Error>& failure) {
    if (failure) throw Error(*failure);
  };
  stream.enqueue({fail_with_call, {call.output}, shared_from_this()});
}

// A task must not allocate, because that may wait for the stream that is waiting for the task.
void StreamCalls::prepare_twin(const Call& call, int device) {
  ChannelSet& channels = twin_->collectives().channels();
  if (!twin_plans_) {
    let_tasks_end();
    channels.prepare(device);
    twin_plans_.emplace(twin_->ranks(), twin_->setup().settings, twin_->setup().layout);
  }
  if (const size_t bytes = call.routed ? twin_->setup().layout.largest_payload
                                       : twin_plans_->plan_for(call).scratch_bytes(call.desc);
      bytes > partial_bytes_) {
    let_tasks_end();
    partial_bytes_ = std::bit_ceil(std::max(bytes, kHugePage));
    channels.reserve_partials(device, partial_bytes_);
  }
}

void StreamCalls::queue_on_twin(const Call& call, AsyncStream& stream) {
  Body body;
  if (stream.kernel_stream() == nullptr) {
    body = [this, call, turn = next_turn_++, rejections = rejections_] {
      await_turn(turn);
      run_on_twin(call, rejections);
      const std::scoped_lock lock(mutex_);
      ++turn_;
    };
  } else {
    prepare_twin(call, stream.device());
    body = [this, call] {
      const auto& [order, engine, rejections] = *on_device_;
      if (engine) engine->flags().count_call_by_thread();
      run_on_twin(call, engine ? engine->flags().rejections() : rejections->load());
    };
  }
  queue_task(stream, outputs_of(call, communicator_.size()), std::move(body));
}

void StreamCalls::run_on_twin(const Call& call, uint32_t rejections) {
  for (; rejections_on_twin_ != rejections; ++rejections_on_twin_) {
    twin_->reject_collective(communicator_.errors().last_rejection().value_or(
        Error(XFER_INVALID_ARGUMENT, "its arguments were invalid")));
  }
  twin_->set_timeout(communicator_.timeout());
  twin_->collectives().run(call);
}

void StreamCalls::await_turn(uint64_t turn) {
  std::unique_lock lock(mutex_);
  ++tasks_awaiting_turn_;
  while (turn_ != turn && !communicator_.errors().has_failed()) {
    task_ended_.wait_for(lock, Watch::kInterval);
  }
  --tasks_awaiting_turn_;
  if (turn_ != turn) communicator_.errors().check();
}

void StreamCalls::transfer(std::string_view name, std::span<const SendRecvRequest> batch,
                           AsyncStream& stream) {
  guard(stream, [&] {
    std::vector<BufferView> outputs;
    for (const SendRecvRequest& request : batch) {
      const BufferView& buffer = request.transfer.buffer;
      stream.require_reachable(buffer);
      if (request.transfer.direction == XFER_RECV && buffer.bytes > 0) outputs.push_back(buffer);
    }
    if (stream.kernel_stream() != nullptr && prepared_for_transfers_ != stream.device()) {
      let_tasks_end();
      communicator_.transfers().prepare(stream.device());
      prepared_for_transfers_ = stream.device();
    }
    const auto body = [this, name, given = std::vector(batch.begin(), batch.end())] {
      std::vector<SendRecvRequest> requests = given;
      communicator_.transfers().run(name, requests, communicator_.timeout());
    };
    queue_task(stream, std::move(outputs), body);
  });
}

void StreamCalls::queue_task(AsyncStream& stream, std::vector<BufferView> outputs, Body body) {
  const bool is_captured = stream.is_capturing();
  if (is_captured) {
    stream.note_capture(shared_from_this());
  } else {
    const std::scoped_lock lock(mutex_);
    ++queued_tasks_;
  }
  stream.enqueue({[this, body = std::move(body), is_captured](const std::optional<Error>& earlier) {
                    run_task(body, earlier, is_captured);
                  },
                  std::move(outputs), shared_from_this()});
}

void StreamCalls::run_task(const Body& body, const std::optional<Error>& earlier,
                           bool is_captured) {
  std::unique_lock lock(mutex_);
  if (is_closed_) {
    throw last_failure_.value_or(Error(XFER_ABORTED, "the call's communicator was destroyed"));
  }
  ++running_tasks_;
  lock.unlock();
  std::optional<Error> failure;
  try {
    poll_if_failed();
    communicator_.errors().check();
    // This call's input may be the failed call's output, which peers must not take as valid.
    if (earlier) {
      throw Error(earlier->status(), earlier->what())
          .within("an earlier call on the stream failed");
    }
    body();
  } catch (...) {
    failure = raise(Error::current());
  }
  lock.lock();
  --running_tasks_;
  if (!is_captured) --queued_tasks_;
  task_ended_.notify_all();
  if (failure) throw Error(*failure);
}

void StreamCalls::poll() {
  const std::scoped_lock lock(mutex_);
  poll_locked();
}

void StreamCalls::poll_if_failed() {
  const std::scoped_lock lock(mutex_);
  if (monitor_ && on_device_->engine->flags().has_failed_call(communicator_.rank())) poll_locked();
}

void StreamCalls::poll_locked() {
  if (is_closed_ || !twin_ || has_passed_on_failure_) return;
  ErrorState& errors = communicator_.errors();
  if (!errors.has_raised()) {
    std::optional<Error> found = monitor_ ? monitor_->poll(communicator_.timeout()) : std::nullopt;
    if (!found) found = communicator_.collectives().rejection_of_call_on_stream();
    if (!found) return;
    errors.raise(*found);
  }
  // A failure that this rank has only heard of spares the calls that can still end.
  has_passed_on_failure_ = true;
  twin_->errors().raise(*errors.failure());
  if (on_device_->engine) on_device_->engine->flags().release();
}

std::optional<Error> StreamCalls::failure() {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return last_failure_;
  poll_locked();
  const Error* const first = communicator_.errors().failure();
  return first != nullptr ? std::optional(*first) : std::nullopt;
}

Error StreamCalls::raise(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return last_failure_.value_or(error);
  poll_locked();  // What a kernel has found may be the cause.
  Error first = communicator_.errors().raise(error);
  poll_locked();
  return first;
}

Duration StreamCalls::timeout() {
  const std::scoped_lock lock(mutex_);
  return is_closed_ ? Duration() : communicator_.timeout();
}

bool StreamCalls::is_closed() {
  const std::scoped_lock lock(mutex_);
  return is_closed_;
}

uint64_t StreamCalls::bytes_sent_to(int peer) {
  const std::scoped_lock lock(mutex_);
  return twin_ ? twin_->bytes_sent_to(peer) : 0;
}

void StreamCalls::drain() {
  const StreamFlags* const flags =
      on_device_ && on_device_->engine ? &on_device_->engine->flags() : nullptr;
  std::pair<size_t, uint64_t> last_progress;
  Time moved_at = Clock::now();
  Time busy_at = moved_at;
  for (;;) {
    std::unique_lock lock(mutex_);
    const size_t tasks = queued_tasks_ + running_tasks_;
    const bool is_in_call =
        running_tasks_ > tasks_awaiting_turn_ || (flags != nullptr && flags->is_in_call());
    lock.unlock();
    if (tasks == 0 && (!on_device_ || !on_device_->order || on_device_->order->is_reached()))
      return;

    const Time now = Clock::now();
    const std::pair progress(tasks, (flags != nullptr ? flags->completed() : 0) +
                                        (twin_ ? twin_->last_completed_call() : 0));
    if (std::exchange(last_progress, progress) != progress) moved_at = busy_at = now;
    if (is_in_call) busy_at = now;  // It has a timeout of its own.
    if (now - moved_at > kTimeToFinish) communicator_.errors().check();
    if (now - busy_at > communicator_.timeout() + kTimeToFinish) {
      fail(XFER_TIMED_OUT,
           "the communicator was destroyed, and a stream has not reached its calls");
    }
    caller::check_interrupt();
    std::this_thread::sleep_for(std::clamp<Duration>(
        (now - moved_at) / 16, std::chrono::microseconds(20), std::chrono::milliseconds(1)));
  }
}

void StreamCalls::close() {
  try {
    drain();
  } catch (...) {
    raise(Error::current());
  }
  std::unique_lock lock(mutex_);
  task_ended_.wait(lock, [this] { return running_tasks_ == 0; });
  poll_locked();
  is_closed_ = true;
  if (const Error* const first = communicator_.errors().failure()) last_failure_ = *first;
  if (!twin_) return;
  if (on_device_->engine) on_device_->engine->flags().release();
  monitor_.reset();
  struct Remains {
    std::shared_ptr<DeviceState> on_device;
    std::unique_ptr<Communicator> twin;
  };
  auto remains = std::make_shared<Remains>(std::move(on_device_), std::move(twin_));
  lock.unlock();
  watch_.reset();
  twin_plans_.reset();
  // Freeing may wait for all streams, and after a failure the program may never release its own.
  if (last_failure_) drop_in_background(std::move(remains), kTimeToFinish);
}

}  // namespace xfer::impl
