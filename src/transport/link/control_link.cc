#include "transport/link/control_link.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "net/sockets.h"
#include "net/wire.h"
#include "transport/link/stall_detector.h"

namespace xfer::impl {
namespace {

/// A new attempt starts at each tick, because TCP waits ever longer before it repeats a lost SYN.
constexpr Duration kTick = std::chrono::milliseconds(250);
constexpr size_t kMaxAttempts = 8;
/// A first attempt has so many ticks to itself.
constexpr int kTicksForFirstAttempt = 8;
/// An orderly close nearly always means that the peer has ended, and its host may answer no more.
/// A proxy that closed the socket takes a new one within this time.
constexpr int kTicksAfterOrderlyClose = 3;
/// Time for the peer's dial, if a firewall refuses this end's.
constexpr int kTicksForPeersDial = 2;

/// A firewall may let each new socket open, and then reset it.
constexpr int kMaxFruitlessSockets = 16;
constexpr uint64_t kMessagesPerAcknowledgement = 32;

}  // namespace

std::vector<Address> ControlLink::addresses() const {
  if (was_dialed_here_ && is_up_) return {peer_address_};
  const std::vector<Address> all = events_.addresses();
  // The others may lead to other hosts, whose refusal or silence says nothing about the peer.
  std::vector<Address> known = all;
  std::erase_if(known, [this](const Address& each) {
    return !is_up_ || is_local() || each.is_local() || each.ip() != peer_address_.ip();
  });
  return known.empty() ? all : known;
}

void ControlLink::want() {
  wanted_at_ = Clock::now();
  if (is_up_ || is_dialing_) return;
  if (addresses().empty()) {
    give_up("cannot be reached: all its addresses are this host's too; set XFER_INTERFACE");
  } else {
    start_dialing({});
  }
}

void ControlLink::start_dialing(Duration delay) {
  if (std::exchange(is_dialing_, true)) return;
  wanted_at_ = Clock::now();
  ticks_ = 0;
  ticker_.set(kTick, [this] { tick(); });
  add_attempt(delay);
}

void ControlLink::stop_dialing() {
  is_dialing_ = false;
  ticker_.cancel();
  // The peer may have taken such a socket, and must not conclude that this process has ended.
  for (const Attempt& attempt : attempts_) {
    if (attempt.socket) attempt.socket->abort();
  }
  attempts_.clear();
}

void ControlLink::tick() {
  ticker_.set(kTick, [this] { tick(); });
  ++ticks_;
  const Duration waited = Clock::now() - wanted_at_;
  if (is_up_ && !socket_ && closed_by_.kind == CloseReason::kEnded &&
      ticks_ >= kTicksAfterOrderlyClose) {
    give_up(fmt::format("has gone, or its connection has broken ({})", closed_by_.text));
  } else if (!is_up_ && waited > setup_.connect_timeout) {
    give_up("cannot be reached: it has not taken a connection in time");
  } else if ((has_been_up() || ticks_ >= kTicksForFirstAttempt) &&
             (waited < setup_.settings.heartbeat_timeout || ticks_ % kMaxAttempts == 0)) {
    if (attempts_.size() == kMaxAttempts) retry(std::next(attempts_.begin()));
    add_attempt({});
  }
}

void ControlLink::add_attempt(Duration delay) {
  std::vector<Address> candidates = addresses();
  if (candidates.empty()) return;
  if (!attempts_.empty()) candidates = {candidates[ticks_ % candidates.size()]};
  dial(attempts_.emplace(attempts_.end()), std::move(candidates), delay);
}

void ControlLink::dial(Attempts::iterator attempt, std::vector<Address> candidates,
                       Duration delay) {
  attempt->dialer.emplace(
      setup_.loop, std::move(candidates), setup_.credentials,
      Dialer::Events{std::bind_front(&ControlLink::send_hello, this, attempt),
                     std::bind_front(&ControlLink::on_round_failed, this, attempt)},
      delay);
}

void ControlLink::retry(Attempts::iterator attempt) {
  if (attempt->socket) attempt->socket->abort();
  attempt->socket.reset();
  if (attempt != attempts_.begin()) {
    attempts_.erase(attempt);
  } else {
    // The delay lets the peer's own socket arrive, after it has declined this end's.
    dial(attempt, addresses(), kTick / 4);
  }
}

void ControlLink::on_round_failed(Attempts::iterator attempt, const Dialer::Round& round) {
  if (attempt != attempts_.begin()) {
    attempts_.erase(attempt);
    return;
  }
  // A socket that is merely silent may yet recover.
  if (socket_) return;
  if (const auto lack = setup_.lack_of_socket(round)) {
    go_down(*lack, is_up_ ? Loss::kBroken : Loss::kUnreached);
    return;
  }
  // The peer was listening before it gave out its addresses. Another job may have taken its port,
  // and the later addresses may be those of other hosts.
  is_refused_ = round.has(CloseReason::kRefused) ||
                (!is_up_ && round.failures.front().kind == CloseReason::kDenied);
  const bool may_be_one_way = is_up_ && !was_dialed_here_ &&
                              closed_by_.kind != CloseReason::kEnded && ticks_ < kTicksForPeersDial;
  // An outage can make a host unreachable, so the first connection waits for its end.
  const bool is_cut_off = !is_up_ && !round.has(CloseReason::kSilent) &&
                          (has_been_up() || ticks_ * kTick >= setup_.settings.heartbeat_timeout);
  if (is_refused_ && !may_be_one_way) {
    give_up(fmt::format("has gone, or a firewall is in the way ({})", round.text()));
  } else if (is_cut_off ||
             (!is_up_ && Clock::now() + kTick > wanted_at_ + setup_.connect_timeout)) {
    give_up(fmt::format("cannot be reached ({})", round.text()));
  }
}

void ControlLink::send_hello(Attempts::iterator attempt, std::unique_ptr<MessageSocket> socket) {
  attempt->dialer.reset();
  attempt->socket = std::move(socket);
  attempt->hello_tick = ticks_;
  attempt->socket->set_events(
      {nullptr, std::bind_front(&ControlLink::on_hello_reply, this, attempt, incarnations_),
       [this, attempt](const CloseReason&) { retry(attempt); }, kMaxMessage});
  wire::Hello hello = setup_.hello();
  hello.set_incarnation(incarnations_);
  attempt->socket->send(hello.SerializeAsString());
}

void ControlLink::on_hello_reply(Attempts::iterator attempt, uint32_t incarnation,
                                 const std::string& bytes) {
  const wire::HelloReply reply = read_hello_reply(bytes);
  if (reply.accepted()) {
    go_up(std::move(attempt->socket), incarnation, true);
  } else if (reply.has_failure() && !socket_) {
    go_down(from_wire(reply.failure(), setup_.ranks), is_up_ ? Loss::kBroken : Loss::kUnreached);
  } else {
    // The peer is ahead if it took a socket whose reply was lost.
    incarnations_ = std::max(incarnations_, reply.incarnation());
    retry(attempt);
  }
}

void ControlLink::offer(std::unique_ptr<MessageSocket> socket, uint32_t incarnation) {
  // Only a Hello wins, and not a mere dial, since a firewall may allow one direction only.
  const bool has_crossed = std::ranges::any_of(attempts_, [this](const Attempt& attempt) {
    return attempt.socket && std::cmp_less(ticks_ - attempt.hello_tick, kMaxAttempts);
  });
  const bool accepted =
      incarnation >= incarnations_ && (!has_crossed || setup_.peer.id < setup_.own.id);
  socket->send(hello_reply(accepted, incarnations_));
  if (accepted) go_up(std::move(socket), incarnation, false);
}

void ControlLink::go_up(std::unique_ptr<MessageSocket> socket, uint32_t incarnation,
                        bool was_dialed_here) {
  stop_dialing();
  if (socket_) socket_->abort();
  socket_ = std::move(socket);
  incarnations_ = std::max(incarnations_, incarnation + 1);
  was_dialed_here_ = was_dialed_here;
  is_refused_ = false;
  own_address_ = Address::of_socket(socket_->socket());
  peer_address_ = socket_->peer();
  enable_keepalive(socket_->socket(), 3 * setup_.settings.heartbeat_timeout);
  socket_->set_events({nullptr, std::bind_front(&ControlLink::on_bytes, this),
                       std::bind_front(&ControlLink::on_closed, this), kMaxMessage});
  for (const std::string& message : unacknowledged_) socket_->send(message);
  const bool has_healed = std::exchange(is_up_, true);
  if (has_healed) {
    log(LogLevel::kInfo, "{} has a new control connection to {}", setup_.own.name,
        setup_.peer.name);
  } else {
    missed_beats_ = 0;
  }
  events_.on_up(has_healed);
}

void ControlLink::on_bytes(const std::string& bytes) {
  wire::LinkMessage message;
  if (!message.ParseFromString(bytes) || message.acknowledged() > sent_ ||
      message.sequence() > received_ + 1) {
    reject("sent a malformed message");
    return;
  }
  missed_beats_ = 0;
  // An attempt that has sent its Hello may have been accepted already.
  if (is_dialing_ &&
      std::ranges::none_of(attempts_, [](const Attempt& each) { return each.socket != nullptr; })) {
    stop_dialing();
  }
  for (; unacknowledged_.size() > sent_ - message.acknowledged(); unacknowledged_.pop_front()) {
    unacknowledged_bytes_ -= unacknowledged_.front().size();
    fruitless_sockets_ = 0;
  }
  if (message.sequence() != 0) {
    const bool is_new = message.sequence() > received_;
    received_ = std::max(received_, message.sequence());
    if (!is_local() && message.sequence() % kMessagesPerAcknowledgement == 0) send_unreliable({});
    if (!is_new) return;
  }
  if (message.has_goodbye()) {
    go_down(setup_.peer_error("has gone: it has closed its connections"), Loss::kClosed);
  } else {
    events_.on_message(message, socket_->take_descriptors());
  }
}

void ControlLink::on_closed(const CloseReason& reason) {
  socket_.reset();
  closed_by_ = reason;
  const Error error =
      setup_.peer_error(fmt::format("has gone, or its connection has broken ({})", reason.text));
  if (!unacknowledged_.empty()) ++fruitless_sockets_;
  if (is_local() || reason.kind == CloseReason::kMalformed ||
      fruitless_sockets_ >= kMaxFruitlessSockets) {
    // Nothing lies between the two ends of a local socket.
    go_down(error,
            is_local() && reason.kind != CloseReason::kMalformed ? Loss::kClosed : Loss::kBroken);
    return;
  }
  ticks_ = 0;
  start_dialing(std::min(kTick, losses_since_beat_++ * (kTick / 64)));
}

void ControlLink::give_up(std::string_view why) {
  go_down(setup_.peer_error(why), is_up_ ? Loss::kBroken : Loss::kUnreached);
}

void ControlLink::go_down(const Error& error, Loss loss) {
  stop_dialing();
  socket_.reset();
  is_up_ = false;
  events_.on_down(error, loss);
}

void ControlLink::beat() {
  losses_since_beat_ = 0;
  if (!is_up_ || is_local()) return;
  // The peer's next heartbeat was not due before the first of these.
  if (++missed_beats_ > kBeatsPerTimeout + 2 && !socket_) {
    give_up(fmt::format("has gone, or its connection has broken ({})", closed_by_.text));
  } else if (!is_heard()) {
    start_dialing({});
  }
}

void ControlLink::send(wire::LinkMessage message, Descriptors descriptors) {
  const size_t limit = (message.has_body() ? 1 : 2) * kMaxUnacknowledged;
  if (unacknowledged_bytes_ + (socket_ ? socket_->unsent_bytes() : 0) > limit) return;
  if (socket_ && is_local()) {
    socket_->send(message.SerializeAsString(), std::move(descriptors));
    return;
  }
  message.set_sequence(++sent_);
  message.set_acknowledged(received_);
  unacknowledged_bytes_ += unacknowledged_.emplace_back(message.SerializeAsString()).size();
  if (socket_) socket_->send(unacknowledged_.back());
}

void ControlLink::send_unreliable(wire::LinkMessage message) {
  message.set_acknowledged(received_);
  if (socket_ && socket_->unsent_bytes() == 0) socket_->send(message.SerializeAsString());
}

bool ControlLink::is_flushed(bool must_arrive) const {
  if (!socket_) return !is_up_ || unacknowledged_.empty();
  return must_arrive && !is_local() ? socket_->is_delivered() : socket_->unsent_bytes() == 0;
}

void ControlLink::say_goodbye() {
  wire::LinkMessage message;
  message.set_goodbye(true);
  send_unreliable(message);
}

}  // namespace xfer::impl
