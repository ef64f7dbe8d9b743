#include "transport/link/peer_connections.h"

#include <utility>

namespace xfer::impl {

PeerConnections::PeerConnections(LinkSetup setup, std::span<const Lane> lanes, Events events)
    : setup_(std::move(setup)),
      events_(std::move(events)),
      link_(setup_, {events_.addresses, std::bind_front(&PeerConnections::on_up, this),
                     std::bind_front(&PeerConnections::on_message, this), events_.on_down}) {
  for (const Lane& lane : lanes) {
    lanes_.emplace_back(setup_, link_, lanes_.size(), lane.purpose, lane.doorbell,
                        events_.on_lane_change);
  }
}

void PeerConnections::send(std::string body, Descriptors descriptors) {
  for (Wireup& lane : lanes_) lane.report_lost_writes();
  wire::LinkMessage message;
  message.set_body(std::move(body));
  link_.send(std::move(message), std::move(descriptors));
}

void PeerConnections::offer(const wire::Hello& hello, std::unique_ptr<MessageSocket> socket) {
  if (!hello.has_data()) {
    link_.offer(std::move(socket), hello.incarnation());
  } else if (hello.data().lane() < lanes_.size()) {
    lanes_[hello.data().lane()].offer(hello.data(), std::move(socket));
  }
}

void PeerConnections::on_up(bool has_healed) {
  if (has_healed) send_heartbeat();
  if (events_.on_up) events_.on_up(has_healed);
  for (Wireup& lane : lanes_) lane.on_link_up();
}

void PeerConnections::on_message(const wire::LinkMessage& message, Descriptors descriptors) {
  for (const wire::LinkMessage::LaneStatus& status : message.statuses()) {
    if (status.lane() < lanes_.size()) lanes_[status.lane()].on_status(status);
  }
  if (message.has_body()) {
    events_.on_message(message.body(), std::move(descriptors));
  } else if (message.lane() < lanes_.size()) {
    lanes_[message.lane()].on_message(message, std::move(descriptors));
  }
}

void PeerConnections::beat() {
  if (link_.is_local()) return;
  link_.beat();
  for (Wireup& lane : lanes_) lane.beat();
  send_heartbeat();
}

void PeerConnections::send_heartbeat() {
  wire::LinkMessage heartbeat;
  for (Wireup& lane : lanes_) lane.describe(heartbeat);
  if (events_.heartbeat) heartbeat.set_body(events_.heartbeat());
  link_.send_unreliable(std::move(heartbeat));
}

void PeerConnections::end_lanes(const Error& error) {
  for (Wireup& lane : lanes_) lane.end(error);
}

bool PeerConnections::flush(bool must_arrive) {
  bool is_flushed = link_.is_flushed(must_arrive);
  for (Wireup& lane : lanes_) is_flushed = lane.connection().flush() && is_flushed;
  return is_flushed;
}

}  // namespace xfer::impl
