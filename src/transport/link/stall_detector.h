#pragma once

#include <cstdint>

namespace xfer::impl {

/// How many heartbeats a link sends in one heartbeat timeout.
inline constexpr int kBeatsPerTimeout = 10;

/// What one end of a connection sees of it.
struct ConnectionActivity {
  bool is_connected = false;
  uint32_t generation = 0;
  uint64_t received = 0;
  bool has_input = false;
  bool is_stuck = false;  ///< See Connection::is_stuck().
};

/// Decides when a connection has stopped moving, as opposed to one whose peer has nothing to send
/// or whose reader is busy elsewhere. It uses no clock or socket.
///
/// Each heartbeat carries the number of bytes that its sender has offered to the connection. The
/// connection has stalled if such bytes are missing at this end, and nothing else arrives either.
class StallDetector {
 public:
  /// For so many beats, new connections are tried.
  static constexpr int kMaxStalledBeats = 3 * kBeatsPerTimeout / 2;

  enum class Verdict : uint8_t { kWait, kReconnect, kGiveUp };

  /// Returns whether to reconnect at once. That is so after an outage, since TCP has backed off.
  bool on_heartbeat(uint64_t offered, const ConnectionActivity& now);
  /// While the peer is not heard, the fault is not this connection's.
  Verdict beat(const ConnectionActivity& now, bool is_peer_heard);

  /// The beats since anything was read or could be.
  int idle_beats() const { return idle_beats_; }

 private:
  bool is_stalled(const ConnectionActivity& now) const;

  ConnectionActivity last_;
  uint64_t peer_offered_ = 0;
  int idle_beats_ = 0;
  int stalled_beats_ = 0;
  int last_attempt_ = 0;  ///< As `stalled_beats_` was then.
  int attempts_ = 0;
  int recovery_beats_ = 0;  ///< Not 0 during an outage, and briefly after it.
};

}  // namespace xfer::impl
