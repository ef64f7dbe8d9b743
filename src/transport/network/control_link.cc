#include "transport/network/control_link.h"

#include "transport/transport.h"

namespace xfer::impl {
namespace {

constexpr size_t kMaxMessage = 2 * Transport::kMaxNotice;

/// For the peer's own call to come, after it has declined this rank's.
constexpr Duration kRedialDelay = std::chrono::milliseconds(200);

}  // namespace

std::string welcome(bool accepted) {
  wire::Control message;
  message.mutable_welcome()->set_accepted(accepted);
  return message.SerializeAsString();
}

bool is_welcome(const std::string& answer) {
  wire::Control message;
  return message.ParseFromString(answer) && message.welcome().accepted();
}

void ControlLink::want() {
  if (deadline_ || was_up_ || is_down_) return;
  deadline_ = Clock::now() + context_.timeout;
  dial({});
}

void ControlLink::dial(Duration delay) {
  connection_.reset();
  std::vector<Address> addresses = events_.addresses();
  if (addresses.empty()) {
    go_down("cannot be reached: all its addresses are this host's too; set XFER_INTERFACE");
  } else if (Clock::now() > deadline_) {
    go_down("cannot be reached: it did not take this rank's connection in time");
  } else {
    dialer_.emplace(context_.loop, std::move(addresses), context_.credentials,
                    Dialer::Events{std::bind_front(&ControlLink::greet, this),
                                   std::bind_front(&ControlLink::note_failure, this)},
                    delay);
  }
}

void ControlLink::note_failure(const Dialer::Round& round) {
  // The peer was listening before it gave out its addresses, so a refusal will not pass.
  const Closing::Kind best = round.closings.front().kind;
  if (round.has(Closing::kRefused) || best == Closing::kDenied) {
    // Another job may have taken the port. The later addresses may be those of other hosts.
    go_down(fmt::format("has gone, or a firewall is in the way ({})", round.text()),
            best == Closing::kDenied ? Closing::kRefused : best);
  } else if (!round.has(Closing::kSilent) || Clock::now() > deadline_) {
    go_down(fmt::format("cannot be reached ({})", round.text()));
  }
}

void ControlLink::greet(std::unique_ptr<Connection> connection) {
  dialer_.reset();
  connection_ = std::move(connection);
  connection_->set_events(
      {nullptr,
       [this](const std::string& answer) { is_welcome(answer) ? go_up(true) : dial(kRedialDelay); },
       [this](const Closing&) { dial(kRedialDelay); }, kMaxMessage});
  wire::Hello hello;
  hello.set_from(context_.rank);
  hello.set_to(peer_);
  connection_->send(hello.SerializeAsString());
}

void ControlLink::offer(std::unique_ptr<Connection> connection) {
  // Only a call that has got through wins, so that a firewall may let calls pass one way alone.
  const bool accepted = !was_up_ && !is_down_ && (!connection_ || peer_ < context_.rank);
  connection->send(welcome(accepted));
  if (!accepted) return;
  dialer_.reset();
  connection_ = std::move(connection);
  go_up(false);
}

void ControlLink::go_up(bool dialed_here) {
  was_up_ = true;
  dialed_here_ = dialed_here;
  open_at_ = beat_time_ = Clock::now();
  connection_->set_events({nullptr,
                           [this](const std::string& bytes) {
                             wire::Control message;
                             if (message.ParseFromString(bytes)) {
                               events_.on_message(message);
                             } else {
                               go_down("sent a malformed message");
                             }
                           },
                           [this](const Closing& closing) {
                             go_down(fmt::format("has gone ({})", closing.text), closing.kind);
                           },
                           kMaxMessage});
  events_.on_up();
}

void ControlLink::go_down(std::string_view why, Closing::Kind kind) {
  const Error error(XFER_PEER_FAILED, fmt::format("rank {} {}", peer_, why), {peer_});
  is_down_ = was_up_ || kind == Closing::kRefused;
  deadline_.reset();
  dialer_.reset();
  if (connection_) connection_->release();
  if (!was_up_) connection_.reset();
  events_.on_down(error, kind);
}

void ControlLink::send(wire::Control message) {
  if (!is_up() || connection_->unsent_bytes() > kMaxUnsent) return;
  message.set_entered(context_.state.entered);
  message.set_completed(context_.state.completed);
  message.set_transfer(context_.state.transfer);
  message.set_successor(context_.state.successor);
  connection_->send(message.SerializeAsString());
}

void ControlLink::beat() {
  if (!is_up()) return;
  const bool is_acknowledged = connection_->acknowledged_bytes() >= beat_end_;
  send({});
  if (!is_acknowledged) return;
  open_at_ = std::exchange(beat_time_, Clock::now());
  beat_end_ = connection_->queued_bytes();
}

}  // namespace xfer::impl
