#include "tensor/remote/link.h"

#include <sched.h>

#include <algorithm>

#include "core/os/thread.h"

namespace xfer::impl::tensor {
namespace {

/// A mapped copy of up to this takes less time than waking a thread.
constexpr uint64_t kSmallCopy = 128 * kKiB;

[[noreturn]] void fail_in_doubt(const PostedTransfer& transfer) {
  fail(XFER_IN_DOUBT,
       "{}, and the owner has neither confirmed that nor died: the remote range is in doubt, and "
       "may still be written",
       transfer.failure ? transfer.failure->what() : "");
}

/// A guard under which its thread takes no core from another when it is woken.
class Unhurried {
 public:
  Unhurried() : is_changed_(::sched_getscheduler(0) == SCHED_OTHER && set_policy(SCHED_BATCH)) {}
  Unhurried(const Unhurried&) = delete;
  Unhurried& operator=(const Unhurried&) = delete;
  ~Unhurried() {
    if (is_changed_) set_policy(SCHED_OTHER);
  }

 private:
  static bool set_policy(int policy) {
    const sched_param none{};
    return ::sched_setscheduler(0, policy, &none) == 0;
  }

  bool is_changed_;
};

}  // namespace

Link::Link(std::shared_ptr<EndpointContext> context, Route route, bool tries_fabric)
    : context_(std::move(context)),
      line_(*context_, std::move(route), tries_fabric,
            {std::bind_front(&Link::on_cancelled, this), [this] { on_dead(); }}),
      initiator_(line_.pipe(), line_.shared_block(), line_.is_down(), context_->pool,
                 std::bind_front(&Link::on_ended, this)) {}

Link::~Link() {
  Lock lock(mutex_);
  is_closing_ = true;
  work_arrived_.notify_one();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

bool Link::gives_way(AttachOrder order) {
  if (!is_stalled_ || order == AttachOrder::kAny) return is_stalled_;
  const Lock lock(mutex_);
  if (is_driven_ || open_transfers_ > 0 || !doubts_.empty()) return false;
  // So that no request through it is overtaken by one through the link that takes its place.
  initiator_.fail_from_now({XFER_PEER_FAILED, "the connection to the owner has stopped moving"});
  is_broken_ = true;
  return true;
}

bool Link::is_quick(const RemoteKey& rkey, const TransferDesc& desc) const {
  return open_transfers_ == 0 && !is_driven_ && rkey.segment && !desc.added_as &&
         desc.plan->bytes() <= kSmallCopy;
}

bool Link::try_to_copy(const RemoteKey& rkey, const TransferDesc& desc) {
  if (rkey.mapped.on_device() || desc.local.on_device()) return false;
  const Lock lock(mutex_);
  if (!is_quick(rkey, desc)) return false;
  initiator_.copy(rkey, desc);
  return true;
}

void Link::post(const std::shared_ptr<PostedTransfer>& transfer, StartMode start) {
  Lock lock(mutex_);
  const bool runs_here = is_quick(*transfer->rkey, transfer->desc);
  if (!thread_.joinable()) thread_ = start_thread("xfer-link", [this] { serve(); });
  posted_.push_back(transfer);
  transfer->number = ++transfers_made_;
  ++open_transfers_;
  has_news_ = true;
  if (is_driven_) {
    line_.pipe().wake();
  } else if (start == StartMode::kAtOnce) {
    runs_here ? drive(lock, transfer.get(), {}) : work_arrived_.notify_one();
  }
}

bool Link::wait(PostedTransfer& transfer, Time deadline) {
  Lock lock(mutex_);
  while (!transfer.ended_at) {
    const Time now = Clock::now();
    if (now >= deadline) return false;
    attend(lock, transfer, std::min(deadline, now + caller::kCheckInterval));
    if (transfer.ended_at) break;
    lock.unlock();
    caller::check_interrupt();
    lock.lock();
  }
  if (!transfer.failure) return true;
  const Time patience = transfer.ended_at.value_or(Time()) +
                        std::min(kGrace, context_->settings.heartbeat_timeout / 8);
  if (changed_.wait_until(lock, std::min(deadline, patience),
                          [&] { return !transfer.is_in_doubt; })) {
    throw Error(*transfer.failure);
  }
  if (deadline < patience) return false;
  fail_in_doubt(transfer);
}

void Link::stop(PostedTransfer& transfer) {
  Lock lock(mutex_);
  if (transfer.ended_at) return;
  transfer.is_cancelled = true;
  has_cancellations_ = true;
  has_news_ = true;
  line_.pipe().wake();
  while (!transfer.ended_at) attend(lock, transfer, Clock::now() + caller::kCheckInterval);
}

void Link::settle(PostedTransfer& transfer, Time deadline, const InterruptCheck& interrupt) {
  Lock lock(mutex_);
  if (!interrupt.wait(changed_, lock, deadline, [&] { return !transfer.is_in_doubt; })) {
    fail_in_doubt(transfer);
  }
}

void Link::attend(Lock& lock, const PostedTransfer& transfer, Time deadline) {
  if (is_driven_) {
    changed_.wait_until(lock, deadline);
  } else {
    drive(lock, &transfer, deadline);
  }
}

void Link::drive(Lock& lock, const PostedTransfer* transfer, Time deadline) {
  is_driven_ = true;
  lock.unlock();
  const auto is_done = [&] {
    return transfer != nullptr ? transfer->has_ended : initiator_.is_idle();
  };
  try {
    Time now = Clock::now();
    do {
      if (has_news_) take_news();
      if (now >= initiator_.next_deadline()) initiator_.review();
      if (is_done()) break;
      now = move_on(now, deadline);
    } while (!is_done() && now < deadline);
  } catch (...) {
    initiator_.end_all(Error::current());
  }
  if (initiator_.is_idle()) stalled_since_.reset();
  if (initiator_.is_broken()) is_broken_ = true;
  lock.lock();
  is_driven_ = false;
  changed_.notify_all();
  if (open_transfers_ > 0) work_arrived_.notify_one();
}

Time Link::move_on(Time now, Time deadline) {
  const Duration patience = context_->settings.heartbeat_timeout;
  const Time silence = stalled_since_.value_or(now) + patience;
  const auto advance = [this] {
    const Attempt attempt = initiator_.advance();
    if (attempt.has_moved) stalled_since_.reset();
    if (!attempt.has_moved && !stalled_since_) stalled_since_ = Clock::now();
    return has_news_ ? Attempt{true} : attempt;
  };
  const bool has_moved =
      line_.pipe().await(std::min({deadline, initiator_.next_deadline(), silence}), advance);
  now = Clock::now();
  // One more attempt, in case it was this process that was stopped.
  if (!has_moved && now >= silence && !advance().has_moved) {
    // Shared memory has no path that could be at fault.
    is_stalled_ = line_.shared_block() == nullptr;
    initiator_.end_all({XFER_TIMED_OUT,
                        fmt::format("the owner has been silent for {:g} s", to_seconds(patience))});
  }
  return now;
}

void Link::take_news() {
  Lock lock(mutex_);
  has_news_ = false;
  for (std::shared_ptr<PostedTransfer>& transfer : posted_) initiator_.add(std::move(transfer));
  posted_.clear();
  const bool must_review = std::exchange(has_cancellations_, false);
  lock.unlock();
  if (must_review) initiator_.review();
}

void Link::serve() {
  Lock lock(mutex_);
  for (;;) {
    {
      // Or a post would often return only after this thread's time slice.
      const Unhurried unhurried;
      work_arrived_.wait(lock,
                         [this] { return is_closing_ || (open_transfers_ > 0 && !is_driven_); });
    }
    if (is_closing_) return;
    drive(lock, nullptr, Time::max());
  }
}

void Link::on_ended(const std::shared_ptr<PostedTransfer>& transfer,
                    const std::optional<Error>& failure, bool is_in_doubt) {
  transfer->desc.keep_alive.reset();
  if (!failure) is_stalled_ = false;
  const std::scoped_lock lock(mutex_);
  transfer->ended_at = failure ? Clock::now() : Time();
  transfer->failure = failure;
  transfer->is_in_doubt = is_in_doubt && !is_target_dead_;
  if (transfer->is_in_doubt) {
    doubts_[transfer->number] = transfer;
    line_.cancel(transfer->number);
  }
  --open_transfers_;
  transfer->completion.complete(*context_->worker, failure);
  changed_.notify_all();
}

void Link::on_cancelled(uint64_t request) {
  const std::scoped_lock lock(mutex_);
  if (const auto node = doubts_.extract(request)) node.mapped()->is_in_doubt = false;
  changed_.notify_all();
}

void Link::on_dead() {
  const std::scoped_lock lock(mutex_);
  is_target_dead_ = true;
  for (const auto& [number, transfer] : doubts_) transfer->is_in_doubt = false;
  doubts_.clear();
  changed_.notify_all();
}

}  // namespace xfer::impl::tensor
