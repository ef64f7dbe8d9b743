#include "transport/network/network_transport.h"

#include <sys/mman.h>

#include <algorithm>

#include "net/wire.h"

namespace xfer::impl {
namespace {

constexpr Duration kAnswerTime = std::chrono::seconds(1);
constexpr Duration kLingerAfterFailure = std::chrono::milliseconds(500);
constexpr Duration kLingerInterval = std::chrono::microseconds(500);

Error blaming(int rank, const Error& error) {
  return {error.status(), error.within(fmt::format("rank {}", rank)).what(), {rank}};
}

}  // namespace

struct NetworkTransport::Remote {
  Remote(NetworkTransport& owner, int peer)
      : rank(peer),
        state(owner.state(peer)),
        heartbeat_monitor(owner.heartbeat_monitors_[peer]),
        connections(
            owner.link_setup(peer),
            std::array{
                PeerConnections::Lane{"collectives",
                                      owner.doorbell(peer, TrafficClass::kCollective)},
                PeerConnections::Lane{"transfers", owner.doorbell(peer, TrafficClass::kTransfer)}},
            {.addresses = [&owner, peer] { return owner.addresses_of(peer); },
             .on_up =
                 [&owner, this](bool has_healed) {
                   if (!has_healed) owner.on_up(*this);
                 },
             .on_message = [&owner, this](const std::string& bytes,
                                          const Descriptors&) { owner.on_message(*this, bytes); },
             .on_down =
                 [&owner, this](const Error& error, ControlLink::Loss how) {
                   owner.on_down(*this, error, how != ControlLink::Loss::kUnreached);
                 },
             .heartbeat = [&owner] { return owner.encode({}); }}) {}

  ControlLink& link() { return connections.link(); }
  Wireup& lane(TrafficClass traffic) { return connections.lanes()[static_cast<size_t>(traffic)]; }

  int rank;
  PublishedRankState& state;
  HeartbeatMonitor& heartbeat_monitor;
  PeerConnections connections;
  bool is_needed = false;       ///< So that silence counts even while it is being dialed.
  bool has_lost_lanes = false;  ///< For good, even if the link comes up after all.
  bool was_heard_in_beat = true;

  // Under the transport's mutex.
  uint64_t query = 0;
  uint64_t answer = 0;
  bool is_down = false;       ///< The link has broken, and a query does not redial it.
  std::optional<Error> loss;  ///< Since the last query.
};

NetworkTransport::NetworkTransport(Setup setup, LocalEndpoint local_endpoint,
                                   std::unique_ptr<Transport> local, Listener& listener)
    : setup_(std::move(setup)),
      local_(std::move(local)),
      listener_(listener),
      interfaces_(list_interfaces()),
      own_state_(local_->state(setup_.rank)),
      poller_(loop_),
      local_endpoint_(std::move(local_endpoint)),
      acceptor_(loop_, {setup_.secret, setup_.settings.encryption},
                std::bind_front(&NetworkTransport::on_connection, this)),
      beat_timer_(loop_),
      is_mapped_(size()),
      states_(Mapping::of_private_pages(size() * sizeof(PublishedRankState))),
      heartbeat_monitors_(size()),
      remotes_(size()),
      flooder_(setup_.rank, size()) {
  ::madvise(states_.base(), states_.size(), MADV_NOHUGEPAGE);
  for (int peer = 0; peer < size(); ++peer) is_mapped_[peer] = local_->is_mapped(peer);
  for (int peer = 0; local_endpoint_.liveness_page && peer < size(); ++peer) {
    const Peer& other = setup_.peers[peer];
    if (is_mapped_[peer] || !other.shares_loopback) continue;
    if (auto page = LivenessPage::of_peer(other.contact.liveness_page(),
                                          local_endpoint_.contact.liveness_page())) {
      liveness_pages_.emplace(peer, std::move(*page));
    }
  }
  acceptor_.keep_spare();
  for (FileDescriptor& socket : local_endpoint_.listeners) acceptor_.listen(std::move(socket));
}

NetworkTransport::~NetworkTransport() {
  // Both transports call the listener, which calls in here.
  stop();
  local_->close({});
}

NetworkTransport::Remote& NetworkTransport::remote_for(int peer) {
  if (Remote* const known = remotes_[peer]) return *known;
  const std::scoped_lock lock(made_mutex_);
  if (remotes_[peer] == nullptr) {
    remotes_[peer] = made_.emplace_back(std::make_unique<Remote>(*this, peer)).get();
  }
  return *remotes_[peer];
}

LinkSetup NetworkTransport::link_setup(int peer) {
  const auto end = [](int rank) { return LinkSetup::End{rank, fmt::format("rank {}", rank)}; };
  return {loop_,
          poller_,
          *local_endpoint_.worker,
          setup_.settings,
          {setup_.secret, setup_.settings.encryption},
          end(setup_.rank),
          end(peer),
          size(),
          setup_.settings.timeout,
          local_endpoint_.fabric,
          setup_.peers[peer].why_not_mapped};
}

std::vector<NetworkTransport::Remote*> NetworkTransport::remotes() const {
  const std::scoped_lock lock(made_mutex_);
  std::vector<Remote*> all(made_.size());
  std::ranges::transform(made_, all.begin(), [](const auto& remote) { return remote.get(); });
  return all;
}

void NetworkTransport::start() {
  local_->start();
  if (local_endpoint_.liveness_page)
    loop_.post([this] { local_endpoint_.liveness_page->liveness().hold(); });
  beat();
  loop_.start();
  is_running_ = true;

  const int ring_neighbour = setup_.ring_neighbour;
  const Duration timeout = setup_.settings.timeout;
  if (query_until({&ring_neighbour, 1}, Clock::now() + timeout, setup_.interrupt).empty()) return;
  const std::scoped_lock lock(mutex_);
  throw remote_for(ring_neighbour)
      .loss.value_or(
          Error(XFER_TIMED_OUT,
                fmt::format("rank {} did not answer within {:g} s; check XFER_INTERFACE, and "
                            "that a firewall lets XFER_PORT_RANGE through",
                            ring_neighbour, to_seconds(timeout)),
                {ring_neighbour}));
}

void NetworkTransport::expect_heartbeats() {
  local_->expect_heartbeats();
  is_watching_ = true;
}

void NetworkTransport::beat() {
  beat_timer_.set(setup_.settings.heartbeat_timeout / HeartbeatMonitor::kBeats, [this] { beat(); });
  for (auto each = liveness_pages_.begin(); each != liveness_pages_.end();) {
    // A working link delivers the peer's last control messages first, and then closes.
    const int peer = (each++)->first;
    Remote* const remote = remotes_[peer];
    if (remote == nullptr || !remote->link().is_up() || remote->link().missed_beats() > 1)
      witness_death(peer);
  }
  std::vector<int> silent;
  for (Remote* const remote : remotes()) {
    if (const auto lack = acceptor_.blockage()) {
      for (Wireup& lane : remote->connections.lanes())
        lane.on_cannot_accept(blaming(setup_.rank, *lack));
    }
    remote->connections.beat();
    // A peer that has gone has been reported, and its silence is no news.
    const bool is_expected =
        remote->link().is_up() || (remote->is_needed && !remote->has_lost_lanes);
    // Silence counts from when a heartbeat was due, so that an outage gets the whole timeout.
    if (std::exchange(remote->was_heard_in_beat, false) || !is_expected || !is_watching_) continue;
    if (remote->heartbeat_monitor.count_beat()) silent.push_back(remote->rank);
  }
  for (const int peer : silent) listener_.on_silent(peer);
}

std::string NetworkTransport::encode(wire::RankMessage message) const {
  message.set_entered(own_state_.entered);
  message.set_completed(own_state_.completed);
  message.set_transfer(own_state_.transfer);
  message.set_successor(own_state_.successor);
  return message.SerializeAsString();
}

void NetworkTransport::stop() {
  if (!is_running_.exchange(false)) return;
  loop_.call([this] {
    for (Remote* const remote : remotes()) remote->link().say_goodbye();
    acceptor_.close();
    if (local_endpoint_.liveness_page) local_endpoint_.liveness_page->liveness().release();
    loop_.stop();
  });
}

void NetworkTransport::close(Duration linger) {
  Time deadline = Clock::now() + linger;
  while (is_running_) {
    // In one callback, so that no lane begins a new generation in between.
    loop_.call([this] {
      is_closing_ = true;
      if (flush()) stop();
    });
    if (listener_.has_failed()) deadline = std::min(deadline, Clock::now() + kLingerAfterFailure);
    if (Clock::now() >= deadline || caller::has_interrupted()) stop();
    if (is_running_) std::this_thread::sleep_for(kLingerInterval);
  }
  local_->close(linger);
}

bool NetworkTransport::flush() {
  bool is_flushed = true;
  for (Remote* const remote : remotes()) {
    if (!remote->link().is_up() || remote->heartbeat_monitor.is_silent()) continue;
    // Such a peer has nearly always died, and waiting for its dial would delay the recovery.
    if (remote->link().is_refused() && listener_.has_failed() && own_state_.successor == 0)
      continue;
    // A member of the successor that missed the decision might find no quorum to choose it.
    is_flushed = remote->connections.flush(own_state_.successor != 0) && is_flushed;
  }
  return is_flushed;
}

TransportKind NetworkTransport::path_to(int peer) const {
  if (is_mapped_[peer]) return TransportKind::kShm;
  Remote* const remote = remotes_[peer];
  if (remote == nullptr) return TransportKind::kAuto;
  return std::max(remote->connections.connection(0).kind(),
                  remote->connections.connection(1).kind());
}

Transport::ChannelEnds NetworkTransport::open(int peer, TrafficClass traffic) {
  if (is_mapped_[peer]) return local_->open(peer, traffic);
  Remote& remote = remote_for(peer);
  Wireup& lane = remote.lane(traffic);
  loop_.post([&lane, &remote] {
    remote.is_needed = true;
    lane.want();
  });
  auto stream_channel =
      std::make_unique<StreamChannel>(lane.connection(), peer, setup_.max_payload);
  SendQueue* const out = &stream_channel->send_queue();
  return {out, nullptr, std::move(stream_channel)};
}

bool NetworkTransport::is_connected(int peer, TrafficClass traffic) const {
  Remote* const remote = remotes_[peer];
  return remote == nullptr ? is_mapped_[peer]
                           : remote->lane(traffic).connection().kind() != TransportKind::kAuto;
}

PublishedRankState& NetworkTransport::state(int peer) {
  return is_mapped_[peer] ? local_->state(peer)
                          : reinterpret_cast<PublishedRankState*>(states_.base())[peer];
}

void NetworkTransport::set_successor(int rank, uint64_t word) {
  if (local_endpoint_.liveness_page) local_endpoint_.liveness_page->successor() = word;
  local_->set_successor(rank, word);
}

const HeartbeatMonitor& NetworkTransport::heartbeat_monitor(int peer) const {
  return is_mapped_[peer] ? local_->heartbeat_monitor(peer) : heartbeat_monitors_[peer];
}

DoorbellRef NetworkTransport::doorbell(int peer, TrafficClass traffic) {
  return local_->doorbell(is_mapped_[peer] ? peer : setup_.rank, traffic);
}

void NetworkTransport::broadcast_control(std::string_view message, Recipients recipients) {
  local_->broadcast_control(message, recipients);
  loop_.post([this, body = std::string(message.substr(0, kMaxControlMessage)), recipients] {
    if (const auto flood = flooder_.begin(body, recipients == Recipients::kAll)) {
      spread(*flood, nullptr);
    }
  });
}

void NetworkTransport::send_control(int peer, std::string_view message) {
  if (is_mapped_[peer]) {
    local_->send_control(peer, message);
    return;
  }
  wire::RankMessage wrapped;
  wrapped.mutable_flood()->set_body(std::string(message.substr(0, kMaxControlMessage)));
  loop_.post([this, &remote = remote_for(peer), wrapped] {
    remote.is_needed = true;
    remote.connections.send(encode(wrapped));
    remote.link().want();
  });
}

void NetworkTransport::spread(const wire::RankMessage::Flood& flood, const Remote* from) {
  wire::RankMessage message;
  *message.mutable_flood() = flood;
  const std::string bytes = encode(message);
  for (Remote* const remote : remotes()) {
    if (remote != from && remote->link().is_up()) remote->connections.send(bytes);
  }
}

void NetworkTransport::on_flood(const Remote& from, const wire::RankMessage::Flood& flood) {
  if (flood.body().size() > kMaxControlMessage) return;
  if (flood.sequence() == 0) {
    listener_.on_control_message(from.rank, flood.body());
    return;
  }
  if (!flooder_.take(flood)) return;
  spread(flood, &from);
  if (!is_mapped_[flood.origin()]) listener_.on_control_message(flood.origin(), flood.body());
}

std::vector<int> NetworkTransport::query(std::span<const int> peers) {
  local_->progress();
  return query_until(peers, Clock::now() + kAnswerTime, {});
}

std::vector<int> NetworkTransport::query_until(std::span<const int> peers, Time deadline,
                                               const InterruptCheck& interrupt) {
  std::vector<int> silent(peers.begin(), peers.end());
  std::erase_if(silent, [&](int peer) { return is_mapped_[peer]; });
  std::unique_lock lock(mutex_);
  const uint64_t query = ++last_query_;
  for (const int peer : silent) {
    Remote& remote = remote_for(peer);
    remote.query = query;
    if (remote.is_down) continue;
    remote.loss.reset();
    loop_.post([this, &remote] {
      remote.link().want();
      send_query(remote);
    });
  }
  interrupt.wait(answered_, lock, deadline, [&] {
    std::erase_if(silent, [&](int peer) { return remote_for(peer).answer >= query; });
    return std::ranges::all_of(silent, [&](int peer) { return remote_for(peer).loss.has_value(); });
  });
  return silent;
}

void NetworkTransport::send_query(Remote& remote) {
  const std::scoped_lock lock(mutex_);
  wire::RankMessage message;
  message.set_query(remote.query);
  if (remote.answer < remote.query && remote.link().is_up())
    remote.connections.send(encode(message));
}

std::vector<Address> NetworkTransport::addresses_of(int peer) const {
  const std::vector<Address> addresses =
      addresses_from_wire(setup_.peers[peer].contact.addresses());
  return setup_.peers[peer].shares_loopback ? addresses : order_for_dialing(addresses, interfaces_);
}

void NetworkTransport::on_connection(std::unique_ptr<MessageSocket> connection,
                                     const std::string& message) {
  wire::Hello hello;
  if (!hello.ParseFromString(message) || hello.to() != setup_.rank || !is_remote(hello.from())) {
    return;
  }
  Remote& remote = remote_for(static_cast<int>(hello.from()));
  if (const auto lack = acceptor_.restore_spare()) {
    connection->send(hello_reply(blaming(setup_.rank, *lack)));
  } else if (!is_closing_ || remote.link().is_up()) {
    remote.connections.offer(hello, std::move(connection));
  }
  connection.reset();
  acceptor_.restore_spare();
}

void NetworkTransport::on_up(Remote& remote) {
  remote.heartbeat_monitor.on_heard();
  {
    const std::scoped_lock lock(mutex_);
    remote.is_down = false;
  }
  wire::RankMessage message;
  for (const wire::RankMessage::Flood& flood : flooder_.latest()) {
    *message.mutable_flood() = flood;
    remote.connections.send(encode(message));
  }
  send_query(remote);
}

void NetworkTransport::on_message(Remote& remote, const std::string& bytes) {
  wire::RankMessage message;
  if (!message.ParseFromString(bytes)) {
    remote.link().reject("sent a malformed message");
    return;
  }
  remote.heartbeat_monitor.on_heard();
  remote.was_heard_in_beat = true;
  remote.state.entered = message.entered();
  remote.state.completed = message.completed();
  remote.state.transfer = message.transfer();
  remote.state.successor = message.successor();
  if (message.has_flood()) {
    on_flood(remote, message.flood());
  } else if (message.has_query()) {
    // The reply follows the report of any death that this rank can detect by now.
    local_->progress();
    loop_.post([this, &remote, query = message.query()] {
      wire::RankMessage reply;
      reply.set_answer(query);
      remote.connections.send(encode(reply));
    });
  } else if (message.has_answer()) {
    const std::scoped_lock lock(mutex_);
    remote.answer = message.answer();
    answered_.notify_all();
  }
}

bool NetworkTransport::witness_death(int peer) {
  const auto page = liveness_pages_.find(peer);
  if (page == liveness_pages_.end() || !page->second.liveness().has_holder_died()) return false;
  state(peer).successor = page->second.successor().load();
  liveness_pages_.erase(page);
  listener_.on_gone(peer, Disconnect::kProvenGone);
  return true;
}

void NetworkTransport::on_down(Remote& remote, const Error& error, bool has_broken) {
  remote.heartbeat_monitor.on_link_down(has_broken ? HeartbeatMonitor::Link::kBroken
                                                   : HeartbeatMonitor::Link::kUnreachable);
  // Linux marks the liveness mutex of a dying process before it closes its sockets.
  const bool is_dead = witness_death(remote.rank);
  // A failure to connect for a query alone is harmless.
  if (has_broken || remote.is_needed) {
    if (!is_dead) {
      listener_.on_gone(remote.rank,
                        has_broken ? Disconnect::kDisconnected : Disconnect::kUnreached);
    }
    if (!std::exchange(remote.has_lost_lanes, true)) remote.connections.end_lanes(error);
  }
  const std::scoped_lock lock(mutex_);
  remote.is_down = remote.is_down || has_broken;
  remote.loss = error;
  answered_.notify_all();
}

}  // namespace xfer::impl
