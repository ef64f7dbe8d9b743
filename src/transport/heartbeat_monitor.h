#pragma once

#include <atomic>
#include <cstdint>

#include "transport/link/stall_detector.h"

namespace xfer::impl {

/// Tracks how long a peer has been silent. It counts this rank's own heartbeats instead of time, so
/// no peer is reported when a whole job is stopped and then continued. Thread-safe.
class HeartbeatMonitor {
 public:
  /// The number of heartbeats in one heartbeat timeout.
  static constexpr int kBeats = kBeatsPerTimeout;

  /// The state of the connection since the last message from the peer.
  enum class Link : uint8_t {
    kIntact,       ///< Also if it was never opened.
    kBroken,       ///< A new connection may work.
    kUnreachable,  ///< A connection attempt has failed.
  };

  void on_heard() {
    missed_ = 0;
    was_heard_ = true;
    link_ = Link::kIntact;
  }
  void on_link_down(Link link) {
    link_ = link;
    ++link_failures_;
  }
  Link link() const { return link_; }
  int link_failures() const { return link_failures_; }

  /// Counts one heartbeat of this rank. Returns true if the peer has just become silent.
  bool count_beat() { return ++missed_ == kBeats + 1; }

  int missed() const { return missed_; }
  bool was_heard() const { return was_heard_; }
  bool is_silent() const { return missed_ > kBeats; }
  /// Allows for two beats of skew between peers that were cut off at the same moment.
  bool is_nearly_silent() const { return missed_ > kBeats - 2; }

 private:
  std::atomic<int> missed_{0};
  std::atomic<int> link_failures_{0};
  std::atomic<bool> was_heard_{false};
  std::atomic<Link> link_{Link::kIntact};
};

}  // namespace xfer::impl
