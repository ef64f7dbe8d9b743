#include "transport/network/wireup.h"

#include <algorithm>

#include "core/log.h"
#include "net/wire.h"
#include "transport/fabric/fabric_stream.h"
#include "transport/tcp/tcp_stream.h"
#include "transport/transport.h"

namespace xfer::impl {
namespace {

constexpr Duration kProbeInterval = std::chrono::milliseconds(1);
/// Before TCP is tried instead.
constexpr Duration kProbeTime = std::chrono::seconds(5);
/// For the data's connections, with a peer whose heartbeats come.
constexpr int kMostConnectingBeats = 3 * HeartbeatMonitor::kBeats / 2;

std::string why_contacts_rule_out_fabric(const Wireup::Pair& pair) {
  const auto lack = [](int rank, const wire::NetworkContact& contact) {
    return fmt::format("rank {} has no fabric: {}", rank, contact.why_no_fabric());
  };
  const std::string& own = pair.own_contact.fabric_provider();
  const std::string& other = pair.peer_contact.fabric_provider();
  if (own.empty()) return lack(pair.context.rank, pair.own_contact);
  if (other.empty()) return lack(pair.peer, pair.peer_contact);
  return own == other ? "" : fmt::format("their fabric providers are {} and {}", own, other);
}

}  // namespace

Wireup::Wireup(const Pair& pair, TrafficClass traffic, DoorbellRef doorbell)
    : pair_(pair),
      traffic_(traffic),
      doorbell_(doorbell),
      sockets_(std::clamp<uint32_t>(
          std::min(pair.own_contact.tcp_connections(), pair.peer_contact.tcp_connections()), 1,
          kMaxTcpConnections)) {}

Wireup::~Wireup() = default;

void Wireup::want() {
  if (stage_ != Stage::kIdle) return;
  stage_ = Stage::kWanted;
  pair_.link.want();
  advance();
}

void Wireup::on_open(const wire::LinkMessage::Open& open) {
  if (stage_ == Stage::kIdle) stage_ = Stage::kWanted;
  peer_open_ = open;
  advance();
}

void Wireup::on_probe_result(bool arrived) {
  peer_probe_result_ = arrived;
  advance();
}

void Wireup::advance() {
  if (stage_ == Stage::kWanted && pair_.link.is_up()) send_open();
  if (stage_ == Stage::kOpened && peer_open_) begin_probe(*peer_open_);
  if (stage_ == Stage::kProbing && own_probe_result_ && peer_probe_result_) {
    if (*own_probe_result_ && *peer_probe_result_) {
      settle(*fabric_stream_, TransportKind::kFabric,
             pair_.own_contact.fabric_provider() + ", whose probes came through");
    } else {
      if (why_no_fabric_.empty()) why_no_fabric_ = "a probe did not come through the fabric";
      use_tcp();
    }
  }
}

void Wireup::send_open() {
  wire::LinkMessage message;
  message.mutable_open()->set_traffic(static_cast<uint32_t>(traffic_));
  why_no_fabric_ = why_contacts_rule_out_fabric(pair_);
  try {
    if (why_no_fabric_.empty()) {
      fabric_stream_ = std::make_unique<FabricStream>(*pair_.fabric, doorbell_);
      *message.mutable_open()->mutable_ring() = fabric_stream_->ring();
    }
  } catch (...) {
    why_no_fabric_ = Error::current().what();
  }
  pair_.link.send(message);
  stage_ = Stage::kOpened;
}

void Wireup::begin_probe(const wire::LinkMessage::Open& peer_open) {
  if (!fabric_stream_ || !peer_open.has_ring()) {
    if (why_no_fabric_.empty()) why_no_fabric_ = "the peer could not register its memory";
    use_tcp();
    return;
  }
  stage_ = Stage::kProbing;
  probe_deadline_ = pair_.needs_fabric ? Time::max() : Clock::now() + kProbeTime;
  probe_timer_.emplace(pair_.context.loop).set({}, [this] { probe(); });
  try {
    fabric_stream_->connect(pair_.peer_contact.fabric_address(), peer_open.ring());
  } catch (const Error& error) {
    why_no_fabric_ = error.what();
    probe_sent_ = true;
    probe_deadline_ = {};
  }
}

void Wireup::probe() {
  if (stage_ != Stage::kProbing || !probe_timer_) return;
  probe_timer_->set(kProbeInterval, [this] { probe(); });
  std::byte token{};
  const iovec piece{&token, 1};
  if (!probe_sent_) probe_sent_ = fabric_stream_->write({&piece, 1}).bytes == 1;
  if (own_probe_result_) return;
  const ByteStream::Result received = fabric_stream_->read({&piece, 1});
  if (received.bytes == 0 && !received.ended && Clock::now() < probe_deadline_) return;

  own_probe_result_ = received.bytes == 1;
  wire::LinkMessage message;
  message.mutable_probe_result()->set_traffic(static_cast<uint32_t>(traffic_));
  message.mutable_probe_result()->set_arrived(received.bytes == 1);
  pair_.link.send(message);
  advance();
}

void Wireup::use_tcp() {
  if (fabric_stream_) fabric_stream_->on_peer_gone();
  if (pair_.needs_fabric) {
    give_up({XFER_UNSUPPORTED,
             fmt::format("XFER_TRANSPORT is fabric, which does not reach rank {}: {}", pair_.peer,
                         why_no_fabric_),
             {pair_.peer}});
    return;
  }
  stage_ = Stage::kConnecting;
  if (!pair_.link.was_dialed_here()) return;
  for (uint32_t index = 0; index < sockets_.size(); ++index) dial(index);
}

void Wireup::dial(uint32_t index) {
  const auto fail_with = [this](const std::string& why) {
    give_up({XFER_PEER_FAILED,
             fmt::format("rank {} did not take a connection ({})", pair_.peer, why),
             {pair_.peer}});
  };
  ConnectAttempt& attempt = attempts_.emplace_back();
  const auto send_hello = [this, &attempt, index,
                           fail_with](std::unique_ptr<Connection> connection) {
    attempt.connection = std::move(connection);
    attempt.connection->set_events(
        {nullptr,
         [this, &attempt, index, fail_with](const std::string& answer) {
           const wire::LinkMessage::HelloReply reply = read_hello_reply(answer);
           if (reply.has_failure()) {
             give_up(from_wire(reply.failure(), pair_.context.size));
           } else if (reply.accepted()) {
             add_socket(index, attempt.connection->release());
           } else {
             fail_with("it declined");
           }
         },
         [fail_with](const CloseReason& closing) { fail_with(closing.text); },
         Transport::kMaxControlMessage});
    wire::Hello hello;
    hello.set_from(pair_.context.rank);
    hello.set_to(pair_.peer);
    hello.mutable_data()->set_traffic(static_cast<uint32_t>(traffic_));
    hello.mutable_data()->set_index(index);
    attempt.connection->send(hello.SerializeAsString());
  };
  const auto on_failed = [this, fail_with](const Dialer::Round& round) {
    if (const auto lack = lack_of_socket(round, pair_.context.rank, pair_.peer)) {
      give_up(*lack);
    } else if (!round.has(CloseReason::kSilent) || has_lost_link_) {
      fail_with(round.text());
    }
  };
  attempt.dialer.emplace(pair_.context.loop, std::vector{pair_.link.peer_address()},
                         pair_.context.credentials, Dialer::Events{send_hello, on_failed});
}

void Wireup::offer(uint32_t index, std::unique_ptr<Connection> connection) {
  // It may overtake the peer's last message on the link.
  const bool accepted = stage_ >= Stage::kOpened && stage_ != Stage::kSettled &&
                        !pair_.needs_fabric && index < sockets_.size() && !sockets_[index];
  connection->send(hello_reply(accepted));
  if (accepted) add_socket(index, connection->release());
}

void Wireup::add_socket(uint32_t index, FileDescriptor socket) {
  sockets_[index] = std::move(socket);
  if (!std::ranges::all_of(sockets_, &FileDescriptor::operator bool)) return;
  const size_t count = sockets_.size();
  tcp_stream_ = std::make_unique<TcpStream>(std::move(sockets_), pair_.poller, doorbell_);
  settle(*tcp_stream_, TransportKind::kTcp,
         fmt::format("{} connection{} with {}; {}", count, count == 1 ? "" : "s",
                     pair_.link.peer_address().host(),
                     why_no_fabric_.empty() ? "the peer chose it" : why_no_fabric_));
}

void Wireup::settle(ByteStream& stream, TransportKind kind, const std::string& how) {
  log(LogLevel::kInfo, "rank {} reaches rank {} by {} for {}, since {}: {}", pair_.context.rank,
      pair_.peer, name_of(kind),
      traffic_ == TrafficClass::kCollective ? "collectives" : "transfers", pair_.why_not_mapped,
      how);
  stage_ = Stage::kSettled;
  attempts_.clear();
  kind_ = kind;
  slot_.stream = &stream;
  doorbell_.ring();
}

void Wireup::on_link_down(const Error& error) {
  has_lost_link_ = true;
  stall_detector_.on_peer_lost();
  if (fabric_stream_) fabric_stream_->on_peer_gone();
  // A peer that has accepted these connections may have sent all its data and exited. Each attempt
  // finds out for itself.
  if (attempts_.empty()) fail(error);
  doorbell_.ring();
}

StallDetector::Beat Wireup::beat(const HeartbeatMonitor& peer) {
  if (slot_.stream != nullptr) {
    const StallDetector::Beat beat = stall_detector_.beat(slot_.counters, peer);
    if (beat.must_wake) doorbell_.ring();
    return beat;
  }
  const bool can_fall_back = stage_ == Stage::kProbing && !pair_.needs_fabric;
  if (stage_ >= Stage::kOpened && !can_fall_back && (has_lost_link_ || peer.missed() <= 1) &&
      ++connecting_beats_ == kMostConnectingBeats) {
    give_up({XFER_PEER_FAILED,
             fmt::format("rank {} hears the heartbeats of rank {}, but no connection for data "
                         "comes about: a firewall or the fabric drops it",
                         pair_.context.rank, pair_.peer),
             {pair_.peer}});
  }
  return {};
}

void Wireup::give_up(const Error& error) {
  if (stage_ == Stage::kSettled) return;
  wire::LinkMessage message;
  message.mutable_abandon()->set_traffic(static_cast<uint32_t>(traffic_));
  *message.mutable_abandon()->mutable_failure() = to_wire(error);
  pair_.link.send(message);
  fail(error);
}

void Wireup::fail(const Error& error) {
  if (stage_ == Stage::kSettled) return;
  stage_ = Stage::kSettled;
  slot_.failure = &failure_.emplace(error);
  attempts_.clear();
  sockets_.clear();
  doorbell_.ring();
}

}  // namespace xfer::impl
