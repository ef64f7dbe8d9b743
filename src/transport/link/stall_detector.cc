#include "transport/link/stall_detector.h"

#include <algorithm>
namespace xfer::impl {

bool StallDetector::is_stalled(const ConnectionActivity& now) const {
  return !now.is_connected || now.is_stuck || (idle_beats_ > 0 && peer_offered_ > now.received);
}

bool StallDetector::on_heartbeat(uint64_t offered, const ConnectionActivity& now) {
  peer_offered_ = offered;
  if (recovery_beats_ == 0 || now.generation != last_.generation) return false;
  ConnectionActivity known = now;
  known.is_stuck = last_.is_stuck;
  if (now.has_input || now.received != last_.received || !is_stalled(known)) return false;
  recovery_beats_ = 0;
  return true;
}

StallDetector::Verdict StallDetector::beat(const ConnectionActivity& now, bool is_peer_heard) {
  // The end of a connection is input too, so each new one that is reset would look like progress.
  const bool has_moved =
      now.received != last_.received || (now.has_input && now.generation == last_.generation);
  idle_beats_ = has_moved ? 0 : idle_beats_ + 1;
  const bool is_flowing = now.received != last_.received && !now.is_stuck;
  last_ = now;
  recovery_beats_ = is_peer_heard ? std::max(recovery_beats_ - 1, 0) : 2;
  if (is_flowing || !is_stalled(now)) {
    stalled_beats_ = last_attempt_ = attempts_ = 0;
    return Verdict::kWait;
  }
  if (!is_peer_heard) return Verdict::kWait;
  if (++stalled_beats_ >= kMaxStalledBeats) return Verdict::kGiveUp;
  // Each attempt gets longer than the last, in case the hosts are only slow.
  if (stalled_beats_ - last_attempt_ < (now.is_connected ? 2 : 4) + attempts_)
    return Verdict::kWait;
  last_attempt_ = stalled_beats_;
  ++attempts_;
  return Verdict::kReconnect;
}

}  // namespace xfer::impl
