#include "collectives/recovery/agreement.h"

#include <algorithm>

#include "bootstrap/wire.h"
#include "core/settings.h"

namespace xfer::impl {
namespace {

constexpr Duration kRepeatInterval = std::chrono::milliseconds(200);
/// For the cause of a failed build, such as a death, to become known.
constexpr Duration kPauseAfterFailure = std::chrono::milliseconds(20);
constexpr int kMostCalledAtOnce = 64;
constexpr int kMostUnheard = 256;

// A ballot is a round and its coordinator. The limit leaves room for one more round.
constexpr uint64_t kLastBallot = UINT64_MAX / 2;
uint64_t ballot_after(uint64_t ballot, int rank) {
  return (ballot / kMaxRanks + 1) * kMaxRanks + rank;
}
bool is_ballot(uint64_t number) { return number >= kMaxRanks && number <= kLastBallot; }

bool is_sound(const wire::Order& order, int sender) {
  return is_ballot(order.ballot()) && std::cmp_equal(order.ballot() % kMaxRanks, sender) &&
         (!order.has_accept() || is_ballot(order.accept()));
}

bool is_sound(const wire::Vote& vote) {
  return vote.promised() <= kLastBallot && (vote.accepted() == 0 || is_ballot(vote.accepted()));
}

}  // namespace

void Agreement::enter(Time now) {
  now_ = entered_ = last_arrival_ = next_repeat_ = now;
  vote_.set_withdrawn(false);
  promised_before_ = vote_.promised();
  followed_ = -1;
  defeat_.reset();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer before = std::exchange(peers_[rank], {});
    if (before.addressed || before.is_present) send_vote(rank);
  }
}

wire::Notice Agreement::withdraw() {
  task_.reset();
  phase_ = Phase::kFollowing;
  vote_.set_withdrawn(true);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank].addressed || peers_[rank].is_present) send_vote(rank);
  }
  wire::Notice notice;
  *notice.mutable_vote() = vote_;
  return notice;
}

void Agreement::learn(uint64_t decision) {
  if (!decision_ && is_ballot(decision)) decision_ = decision;
}

void Agreement::receive(int peer, const wire::Notice& notice) {
  if (notice.has_decision()) learn(notice.decision());
  Peer& sender = peers_[peer];
  if (notice.has_order() && is_sound(notice.order(), peer)) {
    take_order(sender, notice.order());
  } else if (notice.has_vote() && is_sound(notice.vote())) {
    sender.vote = notice.vote();
    highest_ballot_ = std::max(highest_ballot_, notice.vote().promised());
    // It may take this rank for its coordinator, and has to learn that this rank takes part.
    if (peer > rank_ && phase_ == Phase::kFollowing && !sender.vote.withdrawn()) send_vote(peer);
  } else {
    return;
  }
  if (!std::exchange(sender.is_present, true)) has_arrival_ = true;
  sender.is_late = false;
}

void Agreement::take_order(Peer& sender, const wire::Order& order) {
  highest_ballot_ = std::max(highest_ballot_, order.ballot());
  if (!order.has_give_up()) {
    sender.order = order;
    sender.vote.set_withdrawn(false);
  } else if (order.ballot() == vote_.promised() && order.ballot() > promised_before_) {
    // At once, since its sender withdraws next, and is then not followed.
    defeat_ = from_wire(order.give_up(), std::ssize(peers_));
  }
}

void Agreement::advance(Time now) {
  if (decision_ || defeat_) return;
  now_ = now;
  review_peers();
  call_the_roll();
  int coordinator = 0;
  while (!is_there(coordinator)) ++coordinator;
  if (coordinator == rank_) {
    coordinate();
  } else {
    follow(coordinator);
  }
  followed_ = coordinator;
  if (now >= next_repeat_) next_repeat_ = now + kRepeatInterval;
}

void Agreement::finish_task(bool succeeded) {
  if (!task_) return;
  vote_.set_built(task_->ballot);
  vote_.set_build_failed(!succeeded);
  task_.reset();
  vote_is_due_ = true;
}

void Agreement::review_peers() {
  if (std::exchange(has_arrival_, false)) last_arrival_ = now_;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    Peer& peer = peers_[rank];
    peer.standing = world_.standing_of(rank);
    peer.withdrawn =
        peer.vote.withdrawn() ? std::optional(peer.withdrawn.value_or(now_)) : std::nullopt;
    if (peer.is_present || !peer.addressed) continue;
    // Under load the answers come one by one, so the roll call lasts as long as any come.
    const bool missed_call =
        peer.is_late || now_ > std::max(*peer.addressed, last_arrival_) + kRollCall;
    peer.is_late =
        missed_call && (peer.standing == Standing::kInDoubt || now_ > entered_ + timeout_);
  }
}

bool Agreement::is_there(int rank) const {
  const Peer& peer = peers_[rank];
  return peer.standing < Standing::kSilent && !peer.is_late &&
         now_ <= peer.withdrawn.value_or(now_) + kRollCall;
}

// A follower looks for its coordinator. It asks more ranks at once, the more have been missing: to
// ask all would connect every rank with every other.
void Agreement::call_the_roll() {
  int allowed = 1;
  for (int rank = 0, called = 0; rank < rank_ && called < allowed; ++rank) {
    const Peer& peer = peers_[rank];
    if (!is_there(rank)) {
      allowed = std::min(allowed + 4, kMostCalledAtOnce);
      continue;
    }
    if (peer.standing != Standing::kInDoubt || peer.is_present) return;
    if (!peer.addressed) send_vote(rank);
    ++called;
  }
}

void Agreement::follow(int coordinator) {
  if (phase_ != Phase::kFollowing) task_.reset();
  phase_ = Phase::kFollowing;
  const std::optional<wire::Order> order = std::exchange(peers_[coordinator].order, std::nullopt);
  if (order) obey(*order);
  if (std::exchange(vote_is_due_, false) || order || coordinator != followed_ ||
      now_ >= next_repeat_) {
    send_vote(coordinator);
  }
}

void Agreement::obey(const wire::Order& order) {
  const uint64_t ballot = order.ballot();
  if (ballot < vote_.promised()) return;
  if (ballot > vote_.promised()) task_.reset();
  vote_.set_promised(ballot);
  if (order.has_build() && vote_.obeyed() < ballot) {
    // This outranks what the rank had accepted, which it is about to drop: the coordinator has
    // found that no earlier ballot can have chosen anything.
    vote_.set_obeyed(ballot);
    vote_.set_accepted(0);
    task_ = {ballot, order.build()};
  } else if (order.has_accept()) {
    world_.pledge();
    vote_.set_obeyed(ballot);
    vote_.set_accepted(order.accept());
  }
}

void Agreement::send_vote(int peer) {
  wire::Notice notice;
  wire::Vote& vote = *notice.mutable_vote() = vote_;
  for (int rank = 0; rank < std::ssize(peers_) && vote.unheard_size() < kMostUnheard; ++rank) {
    if (peers_[rank].standing == Standing::kSilent) vote.add_unheard(rank);
  }
  send(peer, notice);
}

void Agreement::send(int peer, const wire::Notice& notice) {
  if (!peers_[peer].addressed) peers_[peer].addressed = now_;
  world_.tell(peer, notice);
}

void Agreement::coordinate() {
  const uint64_t ballot = order_.ballot();
  const auto any_member = [&](auto holds) {
    return std::ranges::any_of(members_, [&](int rank) { return holds(rank, vote_of(rank)); });
  };
  if (phase_ == Phase::kBuilding && any_member([&](int, const wire::Vote& vote) {
        return vote.built() == ballot && vote.build_failed();
      })) {
    not_before_ = now_ + kPauseAfterFailure;
    open_ballot();
  } else if (phase_ == Phase::kFollowing || any_member([&](int rank, const wire::Vote& vote) {
               return is_there(rank) ? vote.promised() > ballot : phase_ != Phase::kInviting;
             })) {
    open_ballot();
  } else if (now_ >= next_repeat_) {
    send_orders();
  }

  if (phase_ == Phase::kInviting) close_invitation();
  if (phase_ == Phase::kBuilding && !any_member([&](int, const wire::Vote& vote) {
        return vote.built() != order_.ballot() || vote.build_failed();
      })) {
    wire::Order order;
    order.set_accept(order_.ballot());
    issue(Phase::kAccepting, order);
  }
  if (phase_ == Phase::kAccepting && !any_member([&](int, const wire::Vote& vote) {
        return vote.obeyed() != order_.ballot() || vote.accepted() != order_.accept();
      })) {
    phase_ = Phase::kDecided;
    decision_ = order_.accept();
  }
}

void Agreement::open_ballot() {
  highest_ballot_ = ballot_after(highest_ballot_, rank_);
  order_.set_ballot(highest_ballot_);
  outvoted_since_.reset();
  members_.clear();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (is_there(rank)) members_.push_back(rank);
  }
  wire::Order order;
  order.set_invite(true);
  issue(Phase::kInviting, order);
}

void Agreement::close_invitation() {
  const uint64_t ballot = order_.ballot();
  std::vector<Standing> standings;
  std::vector<Complaint> complaints;
  members_.clear();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    standings.push_back(peers_[rank].standing);
    if (!is_there(rank)) continue;
    members_.push_back(rank);
    for (const int other : vote_of(rank).unheard()) complaints.emplace_back(rank, other);
  }
  if (now_ < not_before_ ||
      std::ranges::any_of(members_, [&](int rank) { return vote_of(rank).promised() != ballot; })) {
    return;
  }
  std::vector<int> chosen = members_;
  separate(chosen, std::move(complaints), rank_);
  if (const auto lack = lack_of_quorum(chosen, standings)) {
    if (!outvoted_since_) outvoted_since_ = now_;
    if (now_ > *outvoted_since_ + kQuorumWait) give_up(*lack);
    return;
  }
  members_ = std::move(chosen);

  const wire::Vote& latest = vote_of(*std::ranges::max_element(members_, {}, [&](int rank) {
    return std::pair(vote_of(rank).obeyed(), vote_of(rank).accepted());
  }));
  wire::Order order;
  if (latest.accepted() != 0) {
    order.set_accept(latest.accepted());
    issue(Phase::kAccepting, order);
  } else {
    *order.mutable_build() = world_.convene(ballot, static_cast<int>(members_.size()));
    issue(Phase::kBuilding, order);
  }
}

void Agreement::give_up(const Error& error) {
  wire::Order order;
  *order.mutable_give_up() = to_wire(error);
  issue(Phase::kInviting, order);
  defeat_ = error;
}

void Agreement::issue(Phase phase, const wire::Order& order) {
  const uint64_t ballot = order_.ballot();
  phase_ = phase;
  order_ = order;
  order_.set_ballot(ballot);
  send_orders();
}

void Agreement::send_orders() {
  wire::Notice notice;
  wire::Order& order = *notice.mutable_order() = order_;
  // The coordinator is the lowest, so it has pledged before any other rank accepts.
  for (int place = 0; place < std::ssize(members_); ++place) {
    if (order.has_build()) order.mutable_build()->set_rank(place);
    members_[place] == rank_ ? obey(order) : send(members_[place], notice);
  }
}

}  // namespace xfer::impl
