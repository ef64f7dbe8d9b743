#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "transport/transport.pb.h"

namespace xfer::impl {

/// One rank's part in flooding control messages over the control links. It decides which messages
/// to send on every link and which to drop, and does no I/O itself.
class Flooder {
 public:
  using Flood = wire::RankMessage::Flood;

  Flooder(int rank, int size) : rank_(rank), last_sequence_(size) {}

  /// Returns what to send for a control message that starts at this rank, or nothing if it is for
  /// all ranks and an identical message has already been flooded.
  std::optional<Flood> begin(const std::string& body, bool is_for_all);

  /// Handles a peer's message for all ranks. Returns true if it is new and must be forwarded.
  bool take(const Flood& flood);

  /// The most recent messages to be sent, for replay on links that come up later.
  const std::deque<Flood>& latest() const { return latest_; }

 private:
  bool has_spread(const std::string& body) const;
  void remember(const Flood& flood);

  int rank_;
  std::vector<uint64_t> last_sequence_;  ///< By origin.
  std::deque<Flood> latest_;
};

}  // namespace xfer::impl
