#include "membership/agreement/voter_table.h"

#include <algorithm>
#include <utility>

namespace xfer::impl {
namespace {

using PeerStatus = PeerTable::PeerStatus;

constexpr Duration kRedialInterval = std::chrono::milliseconds(250);
/// A firewall may let each new connection open, and then reset it. In the end that counts as a cut.
constexpr int kMostBreaks = 4;

std::string ping() {
  wire::ControlMessage control;
  control.set_ping(true);
  return control.SerializeAsString();
}

}  // namespace

bool VoterTable::refresh(Time now) {
  bool is_settled = true;
  for (const int rank : ranks_.others()) {
    Peer& peer = peers_[rank];
    const PeerStatus peer_status = errors_.peer_table().status_of(rank);
    // Forwarded only here, or every disconnect message would cross every link when a job ends.
    if (peer_status.is_proven_gone() && peer_status.kind != PeerStatus::kDead &&
        !peer_status.is_reported_by_peer && !std::exchange(peer.is_disconnect_forwarded, true)) {
      errors_.forward_death_proof(rank);
    }
    const HeartbeatMonitor& monitor = transport_.heartbeat_monitor(rank);
    const HeartbeatMonitor::Link link = monitor.link();
    if (link == HeartbeatMonitor::Link::kIntact || peer_status.is_proven_gone() ||
        peer_status.is_excluded || peer.breaks == kMostBreaks) {
      peer.broken_since.reset();
      continue;
    }
    if (!peer.broken_since) {
      ++peer.breaks;
      peer.earlier_failures = monitor.link_failures();
      peer.broken_since = peer.next_dial = now;
    }
    if (now >= peer.next_dial) {
      transport_.send_control(rank, ping());
      peer.next_dial = now + kRedialInterval;
    }
    // A dial that failed before this agreement began says nothing about now.
    const bool may_reconnect =
        link == HeartbeatMonitor::Link::kBroken || monitor.link_failures() == peer.earlier_failures;
    if (may_reconnect && now < *peer.broken_since + kReconnectTime) is_settled = false;
  }
  return is_settled;
}

VoterStatus VoterTable::voter_status_of(int rank) const {
  const PeerStatus peer_status = errors_.peer_table().status_of(rank);
  if (peer_status.is_proven_gone() || peer_status.is_excluded) {
    const uint64_t successor = successor_known_to(rank);
    if (successor > PublishedRankState::kAccepted) return VoterStatus::kSilent;
    // A caller can know that a rank is gone, but not what it had accepted by then.
    return successor == 0 && peer_status.is_proven_gone() ? VoterStatus::kDead
                                                          : VoterStatus::kDeadAccepted;
  }
  const HeartbeatMonitor& heartbeat_monitor = transport_.heartbeat_monitor(rank);
  if (heartbeat_monitor.link() != HeartbeatMonitor::Link::kIntact ||
      peers_[rank].breaks == kMostBreaks) {
    return VoterStatus::kSilent;
  }
  if (errors_.knows_of_silence()) {
    if (heartbeat_monitor.is_nearly_silent()) return VoterStatus::kSilent;
    if (!heartbeat_monitor.was_heard()) return VoterStatus::kInDoubt;
  }
  return errors_.is_blamed_for_waiting(rank) ? VoterStatus::kInDoubt : VoterStatus::kAlive;
}

uint64_t VoterTable::successor_known_to(int rank) const {
  const PeerTable& peer_table = errors_.peer_table();
  return std::max(peer_table.status_of(rank).successor, peer_table.state_of(rank).successor.load());
}

void VoterTable::record_acceptance() {
  // The rank's disconnect message carries this value, and a rank that sees it die reads it.
  if (transport_.state(ranks_.rank()).successor == 0) {
    transport_.set_successor(ranks_.rank(), PublishedRankState::kAccepted);
  }
}

void VoterTable::announce_decision(uint64_t decision, Transport::Recipients recipients) {
  transport_.set_successor(ranks_.rank(), decision);
  wire::ControlMessage control;
  control.set_decision(decision);
  transport_.broadcast_control(control.SerializeAsString(), recipients);
}

}  // namespace xfer::impl
