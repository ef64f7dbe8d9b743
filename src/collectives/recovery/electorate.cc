#include "collectives/recovery/electorate.h"

#include <algorithm>
#include <utility>

namespace xfer::impl {
namespace {

using Fate = Roster::Fate;

constexpr Duration kCallInterval = std::chrono::milliseconds(250);
/// A firewall may let each new connection open, and then reset it. In the end that counts as a cut.
constexpr int kMostBreaks = 4;

std::string ping() {
  wire::Notice notice;
  notice.set_ping(true);
  return notice.SerializeAsString();
}

}  // namespace

bool Electorate::refresh(Time now) {
  bool is_settled = true;
  for (const int rank : ranks_.others()) {
    Peer& peer = peers_[rank];
    const Fate fate = faults_.roster().fate_of(rank);
    // Not before a shrink: at the end of every job, all farewells would cross all links.
    if (fate.is_proven_gone() && fate.kind != Fate::kDead && !fate.is_hearsay &&
        !std::exchange(peer.is_farewell_passed_on, true)) {
      faults_.testify(rank);
    }
    const Pulse::Link link = transport_.pulse(rank).link();
    if (link == Pulse::Link::kIntact || fate.is_proven_gone() || fate.is_excluded ||
        peer.breaks == kMostBreaks) {
      peer.broken_since.reset();
      continue;
    }
    if (!peer.broken_since) {
      ++peer.breaks;
      peer.broken_since = peer.next_call = now;
    }
    if (now >= peer.next_call) {
      transport_.tell(rank, ping());
      peer.next_call = now + kCallInterval;
    }
    if (link == Pulse::Link::kBroken && now < *peer.broken_since + kReconnectTime) {
      is_settled = false;
    }
  }
  return is_settled;
}

Standing Electorate::standing_of(int rank) const {
  const Fate fate = faults_.roster().fate_of(rank);
  if (fate.is_proven_gone() || fate.is_excluded) {
    const uint64_t successor = successor_known_to(rank);
    if (successor > RankState::kPledged) return Standing::kSilent;
    // A caller can know that a rank is gone, but not what it had accepted by then.
    return successor == 0 && fate.is_proven_gone() ? Standing::kDead : Standing::kDeadPledged;
  }
  const Pulse& pulse = transport_.pulse(rank);
  if (pulse.link() != Pulse::Link::kIntact || peers_[rank].breaks == kMostBreaks) {
    return Standing::kSilent;
  }
  if (faults_.knows_of_silence()) {
    if (pulse.is_nearly_silent()) return Standing::kSilent;
    if (!pulse.was_heard()) return Standing::kInDoubt;
  }
  return faults_.is_blamed_for_waiting(rank) ? Standing::kInDoubt : Standing::kHere;
}

uint64_t Electorate::successor_known_to(int rank) const {
  const Roster& roster = faults_.roster();
  return std::max(roster.fate_of(rank).successor, roster.state_of(rank).successor.load());
}

void Electorate::pledge() {
  // The rank's farewell carries the word, and a witness of its death reads it.
  if (transport_.state(ranks_.rank()).successor == 0) {
    transport_.set_successor(ranks_.rank(), RankState::kPledged);
  }
}

void Electorate::announce_decision(uint64_t decision, Transport::Audience audience) {
  transport_.set_successor(ranks_.rank(), decision);
  wire::Notice notice;
  notice.set_decision(decision);
  transport_.notify(notice.SerializeAsString(), audience);
}

}  // namespace xfer::impl
