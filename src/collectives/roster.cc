#include "collectives/roster.h"

#include <algorithm>

#include "collectives/activity.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

Error death_of(int peer) {
  return {XFER_PEER_FAILED, fmt::format("the process of rank {} has ended", peer), {peer}};
}

}  // namespace

Error disconnection_of(int peer) {
  return {XFER_PEER_FAILED, fmt::format("the connection to rank {} has broken", peer), {peer}};
}

void Roster::connect(Transport& transport) {
  for (const int rank : ranks_.everyone()) states_.push_back(&transport.state(rank));
}

void Roster::note_leaving(int peer) {
  const std::scoped_lock lock(mutex_);
  fates_[peer].kind = std::max(fates_[peer].kind, Fate::kLeaving);
}

std::optional<Roster::Fate> Roster::note_departure(int peer, Transport::Departure departure) {
  using enum Transport::Departure;
  const std::scoped_lock lock(mutex_);
  Fate& fate = fates_[peer];
  if (departure == kUnreached) {
    fate.kind = std::max(fate.kind, Fate::kUnreached);
    return std::nullopt;
  }
  const RankState& last = state_of(peer);
  if (fate.kind == Fate::kLeaving) {
    fate.kind = Fate::kLeft;
    fate.completed = last.completed;
    fate.successor = last.successor;
  } else if (departure == kWitnessed && fate.kind < Fate::kLeaving) {
    fate.kind = Fate::kDead;
    if (ranks_.host_of(peer) == ranks_.host_of(ranks_.rank())) fate.completed = last.completed;
    fate.successor = last.successor;
    if (!first_death_) first_death_ = death_of(peer);
  } else if (fate.kind < Fate::kDisconnected) {
    fate.kind = Fate::kDisconnected;
    if (!first_disconnection_) first_disconnection_ = disconnection_of(peer);
  } else {
    return std::nullopt;
  }
  anyone_gone_ = true;
  return fate;
}

void Roster::note_death(const wire::Notice::Death& death) {
  const std::scoped_lock lock(mutex_);
  Fate& fate = fates_[death.rank()];
  if (fate.kind == Fate::kLeaving || fate.kind == Fate::kLeft) return;
  fate.kind = std::max(fate.kind, death.has_left() ? Fate::kLeft : Fate::kDead);
  fate.is_hearsay = true;
  fate.successor = std::max(fate.successor, death.successor());
  if (death.has_completed()) fate.completed = death.completed();
  if (!death.has_left() && !first_death_) first_death_ = death_of(death.rank());
  anyone_gone_ = true;
}

void Roster::note_exclusion(int rank) {
  const std::scoped_lock lock(mutex_);
  fates_[rank].is_excluded = true;
}

Roster::Fate Roster::fate_of(int rank) const {
  const std::scoped_lock lock(mutex_);
  return fates_[rank];
}

const Error* Roster::first_death() const {
  const std::scoped_lock lock(mutex_);
  if (first_death_) return &*first_death_;
  return first_disconnection_ ? &*first_disconnection_ : nullptr;
}

std::optional<Error> Roster::absence_of(int peer, bool or_leaving) const {
  const auto blame = [&](const std::string& text) { return Error(XFER_PEER_FAILED, text, {peer}); };
  const Fate::Kind kind = fate_of(peer).kind;
  if (kind == Fate::kDead) return death_of(peer);
  if (kind == Fate::kLeft || (or_leaving && kind == Fate::kLeaving))
    return blame(fmt::format("rank {} has destroyed its communicator", peer));
  if (kind == Fate::kDisconnected) return disconnection_of(peer);
  // Its notice says more, but is dropped if this rank's socket was full.
  if (state_of(peer).generation != 0) {
    return blame(fmt::format("the communicator has failed on rank {}", peer));
  }
  return std::nullopt;
}

std::optional<Error> Roster::absence_from(uint64_t call, bool or_in_doubt) const {
  for (const int peer : is_anyone_gone() ? ranks_.others() : ranks_.own_host()) {
    // In this order: a peer that is gone has stored its last word.
    auto absence = absence_of(peer);
    if (!absence || state_of(peer).completed >= call) continue;
    const Fate fate = fate_of(peer);
    const bool is_known =
        fate.completed || (fate.kind != Fate::kDead && fate.kind != Fate::kDisconnected);
    if (is_known ? fate.completed.value_or(0) < call : or_in_doubt) return absence;
  }
  return std::nullopt;
}

std::vector<int> Roster::latecomers_to(uint64_t call) const {
  std::vector<int> late;
  for (const int rank : ranks_.everyone()) {
    if (call_in(state_of(rank).entered) < call) late.push_back(rank);
  }
  return late;
}

std::string Roster::describe(std::span<const int> ranks) const {
  constexpr size_t kMostShown = 8;
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  bool is_cut = false;
  for (const int rank : ranks) {
    const std::string activity = describe_activity(state_of(rank));
    const auto group =
        std::ranges::find(groups, activity, [](const auto& each) { return each.first; });
    if (group != groups.end()) {
      group->second.push_back(rank);
    } else if (groups.size() < kMostShown) {
      groups.push_back({activity, {rank}});
    } else {
      is_cut = true;
    }
  }
  std::string text;
  for (const auto& [activity, members] : groups) {
    text += fmt::format("{}{}{} {}", text.empty() ? "" : "; ", members.size() > 1 ? "each of " : "",
                        format_ranks(members), activity);
  }
  return is_cut ? text + "; ..." : text;
}

}  // namespace xfer::impl
