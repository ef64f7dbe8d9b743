#include "comm/calls/transfer_queue.h"

#include <algorithm>
#include <set>

#include "membership/activity.h"

namespace xfer::impl {
namespace {

bool is_unfinished(const SendRecvRequest& request) {
  return request.state != SendRecvRequest::State::kDone;
}

/// Null if all are finished.
const SendRecvArgs* first_unfinished(std::span<const SendRecvRequest> batch) {
  const auto found = std::ranges::find_if(batch, is_unfinished);
  return found == batch.end() ? nullptr : &found->transfer;
}

/// Whether any thread has advanced `batch` since `distance` was taken.
bool has_moved(std::span<const SendRecvRequest> batch, uint64_t& distance) {
  uint64_t now = 0;
  for (const SendRecvRequest& request : batch) now += request.distance();
  return std::exchange(distance, now) != now;
}

auto route_of(const SendRecvRequest& request) {
  return std::tuple(request.transfer.direction, request.transfer.peer, request.transfer.tag);
}

}  // namespace

class TransferQueue::Posted final : public Request {
 public:
  Posted(TransferQueue& queue, std::string_view its_name, std::span<const SendRecvRequest> given,
         Duration its_timeout, NativeWork native)
      : name(its_name),
        batch(given.begin(), given.end()),
        timeout(its_timeout),
        native_work(std::move(native)),
        route(given.empty() ? Route() : route_of(given.front())),
        unfinished(given.size()),
        queue_(queue) {
    for (SendRecvRequest& request : batch) request.batch = this;
  }

  void start_timeout() override {
    if (is_timed_.exchange(true)) return;
    in_queue(Attendance::Purpose::kOther, [this](Lock&) { queue_.start_timeout(*this); });
  }

  // Under the queue's mutex.
  std::string_view name;
  std::vector<SendRecvRequest> batch;
  Duration timeout;
  NativeWork native_work;
  Route route;
  size_t unfinished;
  std::list<std::shared_ptr<Posted>>::iterator position;
  std::optional<Time> timed_from;
  uint64_t distance = 0;  ///< As of the last check of its timeout.
  PhaseTimer phase_timer;

 private:
  template <class Action>
  void in_queue(Attendance::Purpose purpose, Action action) {
    std::optional<Attendance> attendance;
    if (!unless_done([&] { attendance.emplace(queue_, purpose); })) return;
    Lock lock(queue_.mutex_);
    if (!is_done()) action(lock);
  }

  void make_progress(Time deadline) override {
    in_queue(Attendance::Purpose::kWait, [&](Lock& lock) {
      Waiter waiter = queue_.make_waiter();
      waiter.batch = batch;
      queue_.attend(lock, waiter, deadline, [&] {
        if (is_done()) return true;
        if (deadline == kNoDeadline && waiter.backoff.is_long()) queue_.start_timeout(*this);
        return false;
      });
    });
  }

  void withdraw() override {
    in_queue(Attendance::Purpose::kOther, [this](Lock&) { queue_.withdraw(*this); });
  }

  void abort() override {
    in_queue(Attendance::Purpose::kOther, [this](Lock&) { queue_.abort_(); });
  }

  TransferQueue& queue_;
  std::atomic<bool> is_timed_{false};
};

TransferQueue::TransferQueue(const CallContext& context, std::function<void()> abort)
    : RequestQueue(*context.setup.worker),
      context_(context),
      abort_(std::move(abort)),
      state_(context.transport.state(context.ranks().rank())),
      channels_(context.make_channels(TrafficClass::kTransfer)),
      point_to_point_(context.ranks(), context.setup.settings, context.setup.layout, channels_,
                      context.transport.staging().slice(
                          context.setup.layout.small,
                          context.ranks().size() * context.setup.layout.eager_per_peer),
                      context.setup.origin.epoch),
      worker_waiter_(make_waiter()) {
  if (context.setup.settings.trace.empty()) return;
  // A posted request counts as waiting until its last match.
  point_to_point_.observe_matches([](const SendRecvRequest& request) {
    if (request.batch != nullptr) static_cast<Posted*>(request.batch)->phase_timer.end_pause();
  });
}

TransferQueue::~TransferQueue() = default;

void TransferQueue::run(std::string_view name, std::span<SendRecvRequest> batch, Duration timeout) {
  PhaseTimer phase_timer;
  if (context_.tracer) context_.tracer->start(phase_timer);
  std::optional<Attendance> attendance;
  if (backlog() != Backlog::kNone) attendance.emplace(*this, Attendance::Purpose::kWait);
  Lock lock(mutex_);
  try {
    context_.errors.check();
    if (batch.empty() || (!context_.tracer && run_at_once(batch))) return;
    Waiter waiter = make_waiter(timeout);
    waiter.batch = batch;
    const Backoff& backoff = waiter.backoff;
    start(batch, nullptr);
    for (Progress progress = attempt(waiter); progress != Progress::kDone;
         progress = attempt(waiter)) {
      if (progress != Progress::kMoved && backoff.timed_out()) throw timeout_error(batch, timeout);
      phase_timer.begin_pause(progress == Progress::kMoved);
      const Pause pause = pause_after(progress, waiter, Backoff::Sleeper::kCaller);
      lock.unlock();
      pause.take(*context_.setup.time);
      const bool is_interrupted = backoff.is_long() && caller::has_interrupted();
      lock.lock();
      phase_timer.end_pause();
      if (is_interrupted) caller::fail_interrupted();
    }
  } catch (...) {
    if (context_.tracer) context_.tracer->record(name, batch, phase_timer, channels_, true);
    throw fail_all(name);
  }
  if (context_.tracer) context_.tracer->record(name, batch, phase_timer, channels_, false);
}

bool TransferQueue::run_at_once(std::span<SendRecvRequest> batch) {
  // Long enough for a peer that is only slightly behind, and short enough to hold the lock.
  constexpr int kPolls = 64;
  if (backlog() != Backlog::kNone || !held_.empty() ||
      context_.errors.peer_table().is_anyone_gone())
    return false;
  const int polls = context_.setup.oversubscribed ? 1 : kPolls;
  for (const xfer_direction direction : {XFER_SEND, XFER_RECV}) {
    for (SendRecvRequest& request : batch) {
      if (request.transfer.direction == direction && !point_to_point_.try_at_once(request, polls))
        return false;
    }
  }
  return true;
}

std::shared_ptr<Request> TransferQueue::post(std::string_view name,
                                             std::span<const SendRecvRequest> batch,
                                             Duration timeout, NativeWork native_work) {
  const Attendance attendance(*this, Attendance::Purpose::kPost);
  const Lock lock(mutex_);
  try {
    worker().start();
    auto posted = std::make_shared<Posted>(*this, name, batch, timeout, std::move(native_work));
    if (context_.tracer) context_.tracer->start(posted->phase_timer);
    posted->phase_timer.begin_pause(false);
    posted->position = posted_.insert(posted_.end(), posted);
    context_.errors.check();
    start(posted->batch, &posted->native_work);
    if (batch.empty()) complete(*posted, std::nullopt);
    // A small send leaves at once. The poster does not move other requests' data.
    if (backlog() == Backlog::kMoving) return posted;
    Waiter waiter = make_waiter();
    attempt(waiter);
    return posted;
  } catch (...) {
    throw fail_all(name);
  }
}

void TransferQueue::start(std::span<SendRecvRequest> batch, NativeWork* native_work) {
  const PeerTable& peer_table = context_.errors.peer_table();
  const bool may_be_held = !held_.empty() || (native_work != nullptr && !native_work->has_ended());
  for (SendRecvRequest& request : batch) {
    if (!is_unfinished(request)) continue;
    if (request.transfer.direction == XFER_SEND && peer_table.is_anyone_gone()) {
      if (const auto absence = peer_table.error_if_gone(request.transfer.peer))
        throw Error(*absence);
    }
    may_be_held ? held_.push_back({&request, native_work}) : point_to_point_.post(request);
  }
}

bool TransferQueue::release_held() {
  std::set<Route> blocked;
  return std::erase_if(held_, [&](const Held& held) {
           const Route route = route_of(*held.request);
           if (blocked.contains(route) ||
               (held.native_work != nullptr && !held.native_work->has_ended())) {
             blocked.insert(route);
             return false;
           }
           point_to_point_.post(*held.request);
           return true;
         }) > 0;
}

Progress TransferQueue::attempt(Waiter& waiter) {
  Backoff& backoff = waiter.backoff;
  context_.errors.check();
  if (backoff.is_poll_due()) context_.transport.progress();
  const bool has_released = !held_.empty() && release_held();
  // Check before advancing, so that everything the peer sent before it left has been seen.
  const auto absence = backoff.is_long() ? find_absence() : std::nullopt;
  const bool has_any_moved = point_to_point_.advance(backoff.is_long()) || has_released;

  while (const SendRecvRequest* const request = point_to_point_.take_finished()) {
    note_finished(*static_cast<Posted*>(request->batch));
  }
  const bool is_moving = point_to_point_.is_moving();
  is_retracting_ = is_retracting_ && is_moving;
  const bool has_backlog = !posted_.empty() || is_retracting_;
  const Backlog backlog = is_moving ? Backlog::kMoving : Backlog::kWaiting;
  backlog_.store(has_backlog ? backlog : Backlog::kNone, std::memory_order_release);
  if (!clocks_.empty()) check_timeouts();

  const bool has_batch = !waiter.batch.empty();
  const SendRecvArgs* const awaited =
      first_unfinished(has_batch || posted_.empty() ? waiter.batch : posted_.front()->batch);
  if (awaited == nullptr) {
    hide(waiter);
    if (has_batch || !has_backlog) return Progress::kDone;
  } else if (backoff.is_long()) {
    state_.transfer = waiter.shown = transfer_word(*awaited);
    if (!has_any_moved && absence) throw Error(*absence);
    if (!has_any_moved) require_connections();
  }
  if (has_batch ? has_moved(waiter.batch, waiter.distance) : has_any_moved) return Progress::kMoved;
  return has_any_moved ? Progress::kBusy : Progress::kStalled;
}

void TransferQueue::hide(Waiter& waiter) {
  // Another thread may have published its own transfer since.
  uint64_t shown = std::exchange(waiter.shown, 0);
  if (shown != 0) state_.transfer.compare_exchange_strong(shown, 0);
}

Pause TransferQueue::pause_after(Progress progress, Waiter& waiter, Backoff::Sleeper sleeper) {
  context_.prepare_to_sleep(waiter.backoff, channels_);
  const Pause pause = waiter.backoff.next(progress, sleeper);
  if (pause.kind != Pause::kSleep) return pause;
  if (!held_.empty()) return pause.at_most(NativeWork::kPollInterval);
  return clocks_.empty() ? pause : pause.at_most(next_check_ - Clock::now());
}

Progress TransferQueue::attempt_posted(Waiter& waiter) {
  try {
    return attempt(waiter);
  } catch (...) {
    const SendRecvArgs* const awaited = first_unfinished(waiter.batch);
    const auto own = std::ranges::find_if(posted_, [&](const auto& posted) {
      return awaited == nullptr || posted->batch.data() == waiter.batch.data();
    });
    fail_all(own == posted_.end() ? "cancelling a send" : (*own)->name);
    return Progress::kDone;
  }
}

bool TransferQueue::attend(Lock& lock, Waiter& waiter, Time deadline,
                           const std::function<bool()>& is_over) {
  for (bool has_time = true; has_time && !is_over();) {
    const Progress progress = attempt_posted(waiter);
    if (is_over()) break;
    // A drain may be waiting for another thread's blocking call.
    const Pause pause = pause_after(progress == Progress::kDone ? Progress::kStalled : progress,
                                    waiter, Backoff::Sleeper::kCaller);
    lock.unlock();
    has_time = pause_until(pause, deadline);
    lock.lock();
  }
  // The Worker goes on with what is left, and withdraws the published transfer in its turn.
  if (!posted_.empty() && waiter.shown != 0) worker_waiter_.shown = std::exchange(waiter.shown, 0);
  hide(waiter);
  return is_over();
}

std::optional<Pause> TransferQueue::advance_in_background() {
  const Lock lock(mutex_);
  const Progress progress =
      backlog() == Backlog::kNone ? Progress::kDone : attempt_posted(worker_waiter_);
  if (progress == Progress::kDone) return std::nullopt;
  return pause_after(progress, worker_waiter_, Backoff::Sleeper::kWorker);
}

bool TransferQueue::drain(xfer_direction direction, Time deadline) {
  const auto has_direction = [&](const SendRecvRequest& request) {
    return request.transfer.direction == direction && is_unfinished(request);
  };
  const auto is_drained = [&] {
    return point_to_point_.pending(direction) == 0 &&
           std::ranges::none_of(held_,
                                [&](const Held& held) { return has_direction(*held.request); });
  };
  if (const Lock lock(mutex_); is_drained() || Clock::now() >= deadline) return is_drained();

  const Attendance attendance(*this, Attendance::Purpose::kWait);
  Lock lock(mutex_);
  for (const std::shared_ptr<Posted>& posted : posted_) {
    if (std::ranges::any_of(posted->batch, has_direction)) start_timeout(*posted);
  }
  Waiter waiter = make_waiter();
  return attend(lock, waiter, deadline, is_drained);
}

void TransferQueue::withdraw_all() {
  const Attendance attendance(*this, Attendance::Purpose::kOther);
  const Lock lock(mutex_);
  for (const std::shared_ptr<Posted>& posted : std::list(posted_)) {
    if (!posted->is_done()) withdraw(*posted);
  }
}

void TransferQueue::withdraw(Posted& posted) {
  const size_t held = std::erase_if(held_, [&](const Held& each) {
    if (each.request->batch != &posted) return false;
    each.request->state = SendRecvRequest::State::kDone;
    return each.request->is_withdrawn = true;
  });
  try {
    for (SendRecvRequest& request : posted.batch) point_to_point_.withdraw(request);
    is_retracting_ = true;
    for (size_t i = 0; i < held; ++i) note_finished(posted);
  } catch (...) {
    fail_all(posted.name);
  }
  Waiter waiter = make_waiter();
  attempt_posted(waiter);
  wake_callers();
}

void TransferQueue::note_finished(Posted& posted) {
  if (--posted.unfinished > 0) return;
  const bool is_cancelled = std::ranges::any_of(posted.batch, &SendRecvRequest::is_withdrawn);
  complete(posted, is_cancelled ? std::optional(Error(XFER_CANCELLED, "the request was cancelled"))
                                : std::nullopt);
}

void TransferQueue::complete(Posted& posted, std::optional<Error> failure) {
  if (context_.tracer && (!failure || failure->status() != XFER_CANCELLED)) {
    context_.tracer->record(posted.name, posted.batch, posted.phase_timer, channels_,
                            failure.has_value());
  }
  if (posted.timed_from) {
    const auto clock = clocks_.find(posted.route);
    if (!failure) clock->second.moved_at = Clock::now();
    if (--clock->second.requests == 0) clocks_.erase(clock);
  }
  if (posted_.size() == 1) hide(worker_waiter_);
  posted.complete(worker(), std::move(failure));
  posted_.erase(posted.position);
}

Error TransferQueue::fail_all(std::string_view name) {
  // Still under the lock, so that no other thread advances what was left half done.
  ErrorState& errors = context_.errors;
  const Error error = errors.raise(
      errors.refine_error(Error::current()).within(overdue_.empty() ? name : overdue_));
  point_to_point_.abandon();
  held_.clear();
  is_retracting_ = false;
  while (!posted_.empty()) complete(*posted_.front(), error);
  backlog_ = Backlog::kNone;
  return error;
}

void TransferQueue::start_timeout(Posted& posted) {
  if (posted.timed_from) return;
  ++clocks_[posted.route].requests;
  posted.timed_from = Clock::now();
  has_moved(posted.batch, posted.distance);
  next_check_ =
      std::min(next_check_, *posted.timed_from + std::min(posted.timeout, Backoff::kPollInterval));
}

void TransferQueue::check_timeouts() {
  const Time now = Clock::now();
  if (now < next_check_) return;
  next_check_ = now + Backoff::kPollInterval;
  for (const std::shared_ptr<Posted>& posted : posted_) {
    if (!posted->timed_from) continue;
    Time& moved_at = clocks_[posted->route].moved_at;
    if (has_moved(posted->batch, posted->distance)) moved_at = now;
    const Time deadline = std::max(*posted->timed_from, moved_at) + posted->timeout;
    next_check_ = std::min(next_check_, deadline);
    if (now < deadline) continue;
    overdue_ = posted->name;
    throw timeout_error(posted->batch, posted->timeout);
  }
}

Error TransferQueue::timeout_error(std::span<const SendRecvRequest> batch, Duration timeout) {
  const SendRecvArgs& transfer = *first_unfinished(batch);
  if (transfer.peer == SendRecvArgs::kAnyPeer) {
    return Error(XFER_TIMED_OUT, fmt::format("no rank sent a message with tag {}", transfer.tag))
        .within(describe_timeout(timeout));
  }
  const std::span<const int> peer = context_.ranks().only(transfer.peer);
  return Error(XFER_TIMED_OUT,
               fmt::format("rank {} did not {} the message with tag {} ({})", transfer.peer,
                           transfer.direction == XFER_SEND ? "receive" : "send", transfer.tag,
                           context_.transport.query(peer).empty()
                               ? context_.errors.peer_table().describe(peer)
                               : "it does not answer"),
               {transfer.peer})
      .within(describe_timeout(timeout));
}

std::optional<Error> TransferQueue::find_absence() {
  for (const int peer : point_to_point_.awaited()) {
    // What a peer on the network sent may still be on its way.
    if (!context_.transport.is_mapped(peer)) continue;
    if (auto absence = context_.errors.peer_table().error_if_gone(peer)) return absence;
  }
  return point_to_point_.awaits_any_peer() ? absence_of_any_sender() : std::nullopt;
}

std::optional<Error> TransferQueue::absence_of_any_sender() {
  const PeerTable& peer_table = context_.errors.peer_table();
  if (const Error* const death = peer_table.first_death()) return *death;
  std::optional<Error> absence;
  for (const int peer : context_.ranks().others()) {
    if (context_.transport.is_mapped(peer)) {
      absence = peer_table.error_if_gone(peer);
    } else {
      // Only the end of its stream proves that no message from this peer is in flight.
      const Channel* const channel = channels_.channel_if_connected(peer);
      if (channel == nullptr || channel->end() == nullptr) return std::nullopt;
      absence = *channel->end();
    }
    if (!absence) break;
  }
  return absence;
}

void TransferQueue::require_connections() {
  for (const int peer : point_to_point_.awaited()) {
    if (const Error* const end = channels_.channel(peer).end()) throw Error(*end);
  }
}

}  // namespace xfer::impl
