#pragma once

#include <deque>
#include <functional>
#include <span>
#include <string>

#include "transport/link/control_link.h"
#include "transport/link/wireup.h"

namespace xfer::impl {

/// All that connects a communicator or an endpoint to one peer: a control link, and a lane for each
/// kind of data. It knows nothing of ranks or of who is alive. Only the loop's thread may use it,
/// except for connection().
class PeerConnections {
 public:
  struct Lane {
    std::string_view purpose;
    DoorbellRef doorbell;
  };

  struct Events {
    std::function<std::vector<Address>()> addresses;
    std::function<void(bool has_healed)> on_up;
    std::function<void(const std::string&, Descriptors)> on_message;
    /// The lanes wait for the link to come up again, until end_lanes().
    std::function<void(const Error&, ControlLink::Loss)> on_down;
    /// A lane has connected, perhaps again, or failed.
    std::function<void()> on_lane_change = [] {};
    /// The body of a heartbeat, which is dropped if the link is not moving.
    std::function<std::string()> heartbeat;
  };

  PeerConnections(LinkSetup setup, std::span<const Lane> lanes, Events events);

  ControlLink& link() { return link_; }
  const ControlLink& link() const { return link_; }
  std::deque<Wireup>& lanes() { return lanes_; }
  ResumableConnection& connection(size_t lane = 0) { return lanes_[lane].connection(); }

  /// See ControlLink::send().
  void send(std::string body, Descriptors descriptors = {});
  /// Handles an incoming socket from the peer.
  void offer(const wire::Hello& hello, std::unique_ptr<MessageSocket> socket);
  /// Call it kBeatsPerTimeout times in each heartbeat timeout.
  void beat();
  void end_lanes(const Error& error);

  /// Polled while closing: whether all data has reached the peer's host, and all messages have left
  /// this process or, with `must_arrive`, reached that host too.
  bool flush(bool must_arrive);

 private:
  void on_up(bool has_healed);
  void on_message(const wire::LinkMessage& message, Descriptors descriptors);
  void send_heartbeat();

  LinkSetup setup_;
  Events events_;
  ControlLink link_;
  std::deque<Wireup> lanes_;
};

}  // namespace xfer::impl
