#include "comm/calls/collective_driver.h"

#include "membership/activity.h"

namespace xfer::impl {
namespace {

/// A rank on another host that dies or is disconnected may already have done its part, which only
/// its channels can show. A call that stays stalled for this many polls assumes that it has not.
constexpr int kPollsInDoubt = 4;

}  // namespace

CollectiveDriver::CollectiveDriver(const CallContext& context)
    : context_(context),
      state_(context.transport.state(context.ranks().rank())),
      channels_(context.make_channels(TrafficClass::kCollective)),
      engine_(context.ranks(), context.setup.settings, context.setup.layout, channels_,
              context.transport.staging().slice(0, context.setup.layout.small)),
      last_number_(context.setup.count_from),
      backoff_(context.make_backoff(*doorbell().doorbell)) {}

uint64_t CollectiveDriver::take_number() {
  const uint64_t number = next_number();
  last_number_.store(number, std::memory_order_relaxed);
  return number;
}

// A routing changes as its calls run, so only then can they be checked against it.
void CollectiveDriver::check_routed(const Call& call) {
  try {
    context_.errors.check();
    engine_.check_routed(call);
    if (call.desc.operation == Operation::kRoute) {
      call.routed->routing->route_call = next_number();
      call.routed->routing->route_errors = &context_.errors;
    }
  } catch (...) {
    const Error error = Error::current();
    if (error.status() != XFER_INVALID_ARGUMENT || context_.errors.has_failed()) {
      channels_.abandon();
      throw context_.errors.raise(error);
    }
    reject(error);
    throw error.within(name_of(call.desc.operation));
  }
}

void CollectiveDriver::run(const Call& call) {
  if (call.routed) check_routed(call);
  try {
    begin(call);
    for (Progress progress = attempt(); progress != Progress::kDone; progress = attempt()) {
      if (backoff_.is_long() && progress == Progress::kStalled) caller::check_interrupt();
      pause_after(progress, Backoff::Sleeper::kCaller).take(*context_.setup.time);
      channels_.phase_timer().end_pause();
    }
  } catch (...) {
    fail_call(false);
  }
  succeed(false);
}

void CollectiveDriver::start(const Call& call) {
  if (call.routed) check_routed(call);
  try {
    begin(call);
  } catch (...) {
    fail_call(true);
  }
}

std::optional<Pause> CollectiveDriver::advance(Backoff::Sleeper sleeper) {
  try {
    channels_.phase_timer().end_pause();
    const Progress progress = attempt();
    if (progress != Progress::kDone) return pause_after(progress, sleeper);
  } catch (...) {
    fail_call(true);
  }
  succeed(true);
  return std::nullopt;
}

void CollectiveDriver::begin(const Call& call) {
  const ErrorState& errors = context_.errors;
  if (context_.tracer) context_.tracer->start(channels_.phase_timer());
  call_ = &call;
  Signature signature = signature_of(call.desc, take_number(), context_.setup.origin.epoch);
  if (call.routed && call.desc.operation != Operation::kRoute) {
    const Routing& routing = *call.routed->routing;
    signature.root = static_cast<int32_t>(routing.route_call & INT32_MAX);
    if (routing.route_errors != &errors) signature.flags |= Signature::kRoutedApart;
  }
  const MessageHeader header = signature.header();
  signature_ = signature;
  backoff_ =
      context_.make_backoff(*doorbell().doorbell, context_.timeout.load(std::memory_order_relaxed));
  polls_in_doubt_ = polls_after_failure_ = 0;

  errors.check();
  state_.entered.store(entered_word(signature_.call, call.desc.operation),
                       std::memory_order_relaxed);
  // A call that would not wait for a missing rank must not succeed without it either.
  if (errors.peer_table().is_anyone_gone()) errors.check_can_complete(signature_.call);
  state_.calls.add(header);
  engine_.start(call, header);
  if (errors.peer_table().is_anyone_gone()) require_readers();
}

// A dead rank on another host may have done its part, but not if it must read data that this rank
// has yet to send.
void CollectiveDriver::require_readers() const {
  for (const Step& step : engine_.steps()) {
    if (!step.sends() || step.from.count == 0) continue;
    for (const int peer : step.peers) {
      if (const auto absence = context_.errors.peer_table().error_if_gone(peer)) {
        throw Error(*absence);
      }
    }
  }
}

Progress CollectiveDriver::attempt() {
  // Check before advancing, not after: the check may take from a stream the very message that the
  // following sleep would wait for.
  if (backoff_.is_long()) engine_.look_for_mismatch();
  const Progress progress = engine_.advance();
  if (progress == Progress::kDone) return progress;
  context_.errors.check(signature_.call);
  if (progress == Progress::kMoved) polls_in_doubt_ = polls_after_failure_ = 0;
  if (progress == Progress::kStalled && backoff_.is_long()) check_stall();
  return progress;
}

void CollectiveDriver::check_stall() {
  ErrorState& errors = context_.errors;
  if (backoff_.is_poll_due()) {
    context_.transport.progress();
    if (errors.peer_table().error_if_gone_before(signature_.call, true)) ++polls_in_doubt_;
    // A failure spares this call only for as long as the call could still be finishing.
    if (errors.has_failed() && ++polls_after_failure_ * Backoff::kPollInterval >
                                   context_.setup.settings.heartbeat_timeout / 2) {
      errors.check();
    }
  }
  if (backoff_.has_stalled_long()) errors.compare_calls(context_.ranks().rank(), signature_);
  if (const auto rejection = rejection_of_route()) throw Error(*rejection);
  errors.check_can_complete(signature_.call, polls_in_doubt_ >= kPollsInDoubt);
  if (backoff_.timed_out()) throw timeout_error().within(describe_timeout(backoff_.timeout()));
  context_.prepare_to_sleep(backoff_, channels_);
}

// A route with a capacity succeeds without the peers, so its dispatch learns of their refusals.
std::optional<Error> CollectiveDriver::rejection_of_route() const {
  if (!call_->routed) return std::nullopt;
  const Routing& routing = *call_->routed->routing;
  return routing.route_errors->rejection_of(routing.route_call);
}

Pause CollectiveDriver::pause_after(Progress progress, Backoff::Sleeper sleeper) {
  channels_.phase_timer().begin_pause(progress == Progress::kMoved);
  return backoff_.next(progress, sleeper);
}

Error CollectiveDriver::timeout_error() {
  if (const auto late = context_.errors.stragglers_of(signature_.call)) return *late;
  const std::vector<int> awaited = engine_.awaited();
  return {XFER_TIMED_OUT,
          fmt::format("all ranks have arrived, and this one waits for {}", format_ranks(awaited)),
          awaited};
}

void CollectiveDriver::succeed(bool is_posted) {
  state_.completed.store(signature_.call, std::memory_order_release);
  if (!context_.tracer) return;
  context_.tracer->record(*call_, signature_.call, engine_.choice(), channels_, false, is_posted);
}

void CollectiveDriver::fail_call(bool is_posted) {
  ErrorState& errors = context_.errors;
  const uint64_t number = signature_.call;
  if (context_.tracer) {
    context_.tracer->record(*call_, number, engine_.choice(), channels_, true, is_posted);
  }
  Error error = errors.refine_error(Error::current());
  // A call rejected by any rank, even this one, may first show as a mismatch or a lost peer.
  if (const auto disputed = engine_.disputed_call();
      disputed || error.status() == XFER_PEER_FAILED) {
    error = errors.rejection_of(disputed.value_or(number)).value_or(error);
    error = rejection_of_route().value_or(error);
  }
  error = errors.raise(error.within(call_name(call_->desc.operation, number)));
  channels_.abandon();
  throw Error(error);
}

}  // namespace xfer::impl
