#include "collectives/communicator.h"

#include <algorithm>
#include <vector>

#include "bootstrap/secrets.h"
#include "collectives/activity.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

/// A rank that dies on another host, or is disconnected, may have done its part, which only its
/// channels show. A call that goes on standing still for so many naps takes it that it has not.
constexpr int kNapsInDoubt = 4;

std::unique_ptr<Transport> connect(Faults& faults, const Communicator::MakeTransport& make) {
  std::unique_ptr<Transport> transport = make(faults);
  faults.connect(*transport);
  return transport;
}

Lane::Options lane_options(const Communicator::Setup& setup) {
  return {setup.kernels,
          setup.settings.device_ipc,
          setup.budget.tick,
          setup.count_from,
          device_type() != DeviceType::kEmulated,
          setup.settings.host_ipc ? setup.budget.largest_payload : 0};
}

}  // namespace

Communicator::Communicator(const Setup& setup, const MakeTransport& make_transport)
    : setup_(setup),
      faults_(ranks(), setup.settings.heartbeat_timeout),
      transport_(connect(faults_, make_transport)),
      state_(transport_->state(rank())),
      skipped_(setup.count_from),
      collective_lane_(*transport_, rank(), size(), Traffic::kCollective, lane_options(setup)),
      engine_(ranks(), setup_.settings, setup_.budget, collective_lane_,
              transport_->staging().slice(0, setup.budget.collectives)),
      transfer_lane_(*transport_, rank(), size(), Traffic::kTransfer, lane_options(setup)),
      point_to_point_(ranks(), setup_.settings, setup_.budget, transfer_lane_,
                      transport_->staging().slice(setup.budget.collectives,
                                                  setup.budget.staging - setup.budget.collectives),
                      setup.origin.epoch) {
  if (!setup.settings.trace.empty()) {
    tracer_.emplace(
        setup.settings,
        Trace::Member{id(), rank(), size(), setup.origin.epoch, setup.host_names[rank()]},
        setup.parent_trace, *transport_);
  }
  transport_->start();
}

Communicator::~Communicator() {
  std::unique_lock lock(queued_mutex_);
  none_queued_.wait(lock, [this] { return queued_ == 0; });
  faults_.leave();
  transport_->close(timeout());
}

std::string Communicator::id() const {
  return to_hex(authenticate(setup_.secret, "xfer id").substr(0, 4));
}

void Communicator::abort() {
  ++aborts_;
  faults_.raise({XFER_ABORTED, fmt::format("rank {} aborted the communicator", rank()), {rank()}});
}

void Communicator::enqueue(Stream& stream, std::function<void()> task) {
  // Counts the task out however it ends, even if it is never queued.
  const auto count_out = [](Communicator* self) {
    const std::scoped_lock lock(self->queued_mutex_);
    if (--self->queued_ == 0) self->none_queued_.notify_all();
  };
  {
    const std::scoped_lock lock(queued_mutex_);
    ++queued_;
  }
  stream.enqueue(
      [&stream, task = std::move(task), self = std::shared_ptr<Communicator>(this, count_out)] {
        // The call's input may be the failed one's output, which peers must not take for a result.
        if (const auto earlier = stream.failure()) {
          const Error local(earlier->status(), earlier->what());
          self->faults_.raise(local.within("an earlier call on the stream failed"));
        }
        task();
      });
}

void Communicator::wait_for_native_stream(Stream* stream, int device, Traffic traffic) {
  const caller::ScopedCheck for_failure([this, traffic] {
    faults_.check();
    if (traffic == Traffic::kCollective && faults_.roster().is_anyone_gone()) {
      faults_.check_obstacles(turnstile_.issued() + skipped_ + 1);
    }
  });
  try {
    stream != nullptr ? stream->wait_for_native() : find_device(device).wait_for_default_stream();
  } catch (...) {
    throw faults_.raise(Error::current());
  }
}

Communicator::Place Communicator::take_place() {
  const uint64_t ticket = turnstile_.take_ticket();
  return {ticket, ticket + skipped_.load(std::memory_order_relaxed) + 1};
}

void Communicator::refuse_collective(const Error& reason) {
  faults_.refuse(turnstile_.issued() + ++skipped_, reason);
}

void Communicator::collective(const Call& call, Stream* stream) {
  if (stream == nullptr || stream->is_native()) {
    wait_for_native_work(
        stream, std::array{call.input[0].device(), call.input[1].device(), call.output.device()},
        Traffic::kCollective);
    run_collective(call, take_place());
    return;
  }
  faults_.check();
  const std::scoped_lock lock(queue_mutex_);
  const Place place = take_place();
  try {
    enqueue(*stream, [this, call, place] { run_collective(call, place); });
  } catch (...) {
    faults_.raise(Error::current());
    run_collective(call, place);  // Uses up the ticket, and throws the failure.
  }
}

void Communicator::run_collective(const Call& call, Place place) {
  const Turnstile::Turn turn(turnstile_, place.ticket, [this] { abort(); });
  Stopwatch& stopwatch = collective_lane_.stopwatch();
  if (tracer_) tracer_->start(stopwatch);
  try {
    faults_.check();
    state_.entered.store(entered_word(place.number, call.shape.operation),
                         std::memory_order_relaxed);
    // A call that would not wait for a missing rank must not succeed without it either.
    if (faults_.roster().is_anyone_gone()) faults_.check_obstacles(place.number);
    const Signature signature = Signature::of(call.shape, place.number, setup_.origin.epoch);
    state_.calls.add(signature.label());
    engine_.start(call, signature);
    if (faults_.roster().is_anyone_gone()) require_readers();
    drive_collective(signature);
    state_.completed.store(place.number, std::memory_order_release);
  } catch (...) {
    if (tracer_) tracer_->record(call, place.number, engine_.method(), stopwatch, true);
    Error error = faults_.investigate(Error::current());
    // A rank that refused a call, this one perhaps, may show first as having skipped it, or gone.
    if (const auto disputed = engine_.disputed_call();
        disputed || error.status() == XFER_PEER_FAILED) {
      error = faults_.refusal_of(disputed.value_or(place.number)).value_or(error);
    }
    error = faults_.raise(error.within(call_name(call.shape.operation, place.number)));
    collective_lane_.abandon();
    throw Error(error);
  }
  if (tracer_) tracer_->record(call, place.number, engine_.method(), stopwatch, false);
}

// A dead rank on another host may have done its part, unless that was to read what has yet to be
// sent.
void Communicator::require_readers() const {
  for (const Step& step : engine_.steps()) {
    if (step.kind != Step::kSend || step.from.count == 0) continue;
    for (const int peer : step.peers) {
      if (const auto absence = faults_.roster().absence_of(peer)) throw Error(*absence);
    }
  }
}

void Communicator::drive_collective(const Signature& signature) {
  const uint64_t number = signature.call;
  Waiter waiter(*setup_.time, collective_lane_.doorbell(), timeout(), setup_.crowded);
  int naps_in_doubt = 0;
  int naps_after_failure = 0;
  const auto pause = [&](Progress progress) {
    collective_lane_.stopwatch().begin_pause(progress == Progress::kMoved);
    waiter.pause(progress);
    collective_lane_.stopwatch().end_pause();
  };
  for (Progress progress{};; pause(progress)) {
    // Not after advancing: it may take from a stream the very message that a sleep would wait for.
    if (waiter.is_long()) engine_.look_for_mismatch();
    progress = engine_.advance();
    if (progress == Progress::kDone) return;
    faults_.check(number);
    if (progress == Progress::kMoved) naps_in_doubt = naps_after_failure = 0;
    if (progress != Progress::kStalled || !waiter.is_long()) continue;
    if (waiter.has_napped()) {
      transport_->progress();
      if (faults_.roster().absence_from(number, true)) ++naps_in_doubt;
      // A failure spares this call only for as long as that may still be finishing.
      if (faults_.has_failed() &&
          ++naps_after_failure * Waiter::kNap > setup_.settings.heartbeat_timeout / 2) {
        faults_.check();
      }
    }
    if (waiter.has_stalled_long()) faults_.compare_calls(rank(), signature);
    faults_.check_obstacles(number, naps_in_doubt >= kNapsInDoubt);
    if (waiter.timed_out()) throw collective_timeout(number).within(waiter.describe_timeout());
    caller::check_interrupt();
    prepare_to_sleep(waiter, collective_lane_);
  }
}

void Communicator::prepare_to_sleep(Waiter& waiter, Lane& lane) const {
  if (!waiter.is_armed()) return;
  lane.wake_on_progress();
  // A LifeSign rings nothing, and neither does the end of a doubt, or an interrupt.
  if (ranks().own_host().size() > 1 || faults_.roster().is_anyone_gone() || faults_.has_failed() ||
      caller::may_interrupt()) {
    waiter.sleep_in_naps();
  }
}

Error Communicator::collective_timeout(uint64_t number) {
  if (const auto late = faults_.latecomers_to(number)) return *late;
  const std::vector<int> awaited = engine_.awaited();
  return {XFER_TIMED_OUT,
          fmt::format("all ranks have arrived, and this one waits for {}", format_ranks(awaited)),
          awaited};
}

}  // namespace xfer::impl
