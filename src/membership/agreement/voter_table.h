#pragma once

#include <optional>
#include <vector>

#include "membership/agreement/quorum.h"
#include "membership/error_state.h"

namespace xfer::impl {

/// Derives each rank's VoterStatus for an Agreement, from this rank's proofs of death and its
/// heartbeat monitors. It uses no clock.
class VoterTable {
 public:
  /// How long the agreement waits for a broken connection to be replaced.
  static constexpr Duration kReconnectTime = std::chrono::milliseconds(500);

  VoterTable(const Topology& ranks, ErrorState& errors, Transport& transport)
      : ranks_(ranks), errors_(errors), transport_(transport), peers_(ranks.size()) {}

  /// Called at each attempt to shrink or grow.
  void enter() { peers_.assign(peers_.size(), {}); }

  /// Called before each step of the agreement. Redials unreachable peers, and forwards disconnect
  /// messages, which only their senders' contacts have received. Returns false if the agreement
  /// should wait, so that a rank is not left out because of one lost connection.
  bool refresh(Time now);

  VoterStatus voter_status_of(int rank) const;
  /// The latest known PublishedRankState::successor of `rank`, whether from a proof or from its
  /// state.
  uint64_t successor_known_to(int rank) const;

  /// Publishes this rank's acceptance. See Agreement::Environment::record_acceptance().
  void record_acceptance();
  void announce_decision(uint64_t decision, Transport::Recipients recipients);

 private:
  struct Peer {
    Time next_dial;
    std::optional<Time> broken_since;
    int breaks = 0;
    int earlier_failures = 0;  ///< The link's, at `broken_since`.
    bool is_disconnect_forwarded = false;
  };

  const Topology& ranks_;
  ErrorState& errors_;
  Transport& transport_;
  std::vector<Peer> peers_;
};

}  // namespace xfer::impl
