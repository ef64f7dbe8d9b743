#include "comm/communicator.h"

#include <array>
#include <ranges>

#include "core/crypto.h"
#include "core/interrupt.h"

namespace xfer::impl {
namespace {

std::unique_ptr<Transport> connect(ErrorState& errors, const Communicator::MakeTransport& make) {
  std::unique_ptr<Transport> transport = make(errors);
  errors.connect(*transport);
  return transport;
}

std::array<int, 3> devices_of(const Call& call) {
  return {call.input[0].device(), call.input[1].device(), call.output.device()};
}

auto devices_of(std::span<const SendRecvRequest> batch) {
  return batch | std::views::transform([](const SendRecvRequest& request) {
           return request.transfer.buffer.device();
         });
}

/// Skips the host, and a device that has just been visited.
void for_each_gpu(const auto& devices, const auto& visit) {
  int last = XFER_HOST;
  for (const int device : devices) {
    if (device != XFER_HOST && std::exchange(last, device) != device) visit(device);
  }
}

}  // namespace

Communicator::Communicator(const Setup& setup, const MakeTransport& make_transport)
    : setup_(setup),
      errors_(ranks(), setup.settings.heartbeat_timeout),
      transport_(connect(errors_, make_transport)),
      collectives_(call_context(), [this] { abort(); }),
      transfers_(call_context(), [this] { abort(); }) {
  if (!setup.settings.trace.empty()) {
    tracer_.emplace(
        setup.settings,
        TraceWriter::Member{id(), rank(), size(), setup.origin.epoch, setup.host_names[rank()]},
        setup.parent_trace, ranks(), *transport_);
  }
  transport_->start();
}

Communicator::~Communicator() {
  stream_calls_->close();
  {
    std::unique_lock lock(queued_mutex_);
    none_queued_.wait(lock, [this] { return queued_ == 0; });
  }
  finish_posted();
  errors_.leave();
  transport_->close(timeout());
}

uint64_t Communicator::take_serial() {
  static std::atomic<uint64_t> last;
  return ++last;
}

void Communicator::finish_posted() {
  for (;;) {
    try {
      collectives_.drain(Request::kNoDeadline);
      transfers_.drain(XFER_SEND, Request::kNoDeadline);
      transfers_.withdraw_all();
      transfers_.drain(XFER_RECV, Request::kNoDeadline);
      break;
    } catch (...) {
      abort();  // The caller has interrupted. This ends whatever is left.
    }
  }
  collectives_.close();
  transfers_.close();
}

std::string Communicator::id() const { return to_hex(hmac(setup_.secret, "xfer id").substr(0, 4)); }

void Communicator::abort() {
  ++aborts_;
  errors_.raise({XFER_ABORTED, fmt::format("rank {} aborted the communicator", rank()), {rank()}});
  stream_calls_->poll();
}

void Communicator::enqueue(Stream& stream, std::function<void()> task) {
  // Decrements queued_ however the task ends, even if it is never queued.
  const auto on_task_end = [](Communicator* self) {
    const std::scoped_lock lock(self->queued_mutex_);
    if (--self->queued_ == 0) self->none_queued_.notify_all();
  };
  {
    const std::scoped_lock lock(queued_mutex_);
    ++queued_;
  }
  std::shared_ptr<Communicator> self(this, on_task_end);
  // The check is removed before the task lets go of this communicator.
  auto kept = std::make_shared<std::pair<decltype(self), std::shared_ptr<void>>>(
      self, stream.add_check([this] { errors_.check(); }));
  stream.enqueue([this, &stream, task = std::move(task), kept = std::move(kept)] {
    // This call's input may be the failed call's output, which peers must not take as valid.
    if (const auto earlier = stream.failure()) {
      const Error local(earlier->status(), earlier->what());
      errors_.raise(local.within("an earlier call on the stream failed"));
    }
    task();
  });
}

void Communicator::wait_for_native_stream(Stream* stream, int device, TrafficClass traffic) {
  const caller::ScopedCheck for_failure([this, traffic] {
    errors_.check();
    if (traffic == TrafficClass::kCollective && errors_.peer_table().is_anyone_gone()) {
      errors_.check_can_complete(collectives_.driver().next_number());
    }
  });
  try {
    stream != nullptr ? stream->wait_for_native(timeout())
                      : find_device(device).wait_for_default_stream(timeout());
  } catch (...) {
    throw errors_.raise(Error::current());
  }
}

void Communicator::wait_for_native(Stream* stream, const auto& devices, TrafficClass traffic) {
  if (stream != nullptr) {
    wait_for_native_stream(stream, XFER_HOST, traffic);
  } else {
    for_each_gpu(devices, [&](int device) { wait_for_native_stream(nullptr, device, traffic); });
  }
}

NativeWork Communicator::native_work_on(const auto& devices) {
  NativeWork work;
  for_each_gpu(devices, [&](int device) { work.add(device, timeout()); });
  return work;
}

void Communicator::collective(const Call& call, Stream* stream) {
  poll_streams();
  if (stream == nullptr || stream->is_native()) {
    wait_for_native(stream, devices_of(call), TrafficClass::kCollective);
    collectives_.run(call);
    return;
  }
  errors_.check();
  if (collectives_.is_in_function()) {
    throw errors_.raise(
        {XFER_INVALID_ARGUMENT, "a submitted function cannot queue a collective on a stream"});
  }
  const std::scoped_lock lock(enqueue_mutex_);
  const uint64_t ticket = collectives_.take_ticket();
  try {
    enqueue(*stream, [this, call, ticket] { collectives_.run(call, ticket); });
  } catch (...) {
    errors_.raise(Error::current());
    collectives_.run(call, ticket);  // Uses up the ticket, and throws the failure.
  }
}

void Communicator::transfer(std::string_view name, std::span<SendRecvRequest> batch,
                            Stream* stream) {
  poll_streams();
  if (stream == nullptr || stream->is_native()) {
    wait_for_native(stream, devices_of(batch), TrafficClass::kTransfer);
    transfers_.run(name, batch, timeout());
    return;
  }
  try {
    errors_.check();
    enqueue(*stream, [this, name, copy = std::vector(batch.begin(), batch.end())]() mutable {
      transfers_.run(name, copy, timeout());
    });
  } catch (...) {
    throw errors_.raise(Error::current());
  }
}

// A call that cannot be posted fails the communicator, because peers may be waiting for it.
std::shared_ptr<Request> Communicator::post(const Call& call) {
  try {
    poll_streams();
    errors_.check();
    return collectives_.post(call, native_work_on(devices_of(call)));
  } catch (...) {
    throw errors_.raise(Error::current());
  }
}

std::shared_ptr<Request> Communicator::post(std::string_view name,
                                            std::span<const SendRecvRequest> batch) {
  try {
    return transfers_.post(name, batch, timeout(), native_work_on(devices_of(batch)));
  } catch (...) {
    throw errors_.raise(Error::current());
  }
}

}  // namespace xfer::impl
