#include "transport/network/network_transport.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>

#include "net/wire.h"
#include "transport/fabric/endpoint.h"

namespace xfer::impl {
namespace {

constexpr size_t kMaxHeldMessages = 4;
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
        link(
            owner.context_, peer,
            {[&owner, peer] { return owner.addresses_of(peer); },
             [&owner, this] { owner.on_up(*this); },
             [&owner, this](const wire::LinkMessage& message) { owner.on_message(*this, message); },
             [&owner, this](const Error& error, bool has_broken) {
               owner.on_down(*this, error, has_broken);
             }}),
        pair{owner.context_,
             link,
             owner.poller_,
             peer,
             owner.local_endpoint_.contact,
             owner.setup_.peers[peer].contact,
             owner.local_endpoint_.fabric.get(),
             owner.setup_.settings.transport == TransportKind::kFabric,
             owner.setup_.peers[peer].why_not_mapped},
        paths{{{pair, TrafficClass::kCollective, owner.doorbell(peer, TrafficClass::kCollective)},
               {pair, TrafficClass::kTransfer, owner.doorbell(peer, TrafficClass::kTransfer)}}} {}

  Wireup& path(TrafficClass traffic) { return paths[static_cast<size_t>(traffic)]; }

  int rank;
  PublishedRankState& state;
  HeartbeatMonitor& heartbeat_monitor;
  ControlLink link;
  Wireup::Pair pair;
  std::array<Wireup, kTrafficClasses> paths;
  bool is_needed = false;       ///< So that silence counts even while it is being dialed.
  bool has_lost_paths = false;  ///< For good, even if the link comes up after all.
  /// The latest control messages for this peer alone, queued until the link is up.
  std::deque<wire::LinkMessage> held;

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
      context_{setup_.rank,
               size(),
               loop_,
               {setup_.secret},
               setup_.settings.timeout,
               local_->state(setup_.rank)},
      poller_(loop_),
      local_endpoint_(std::move(local_endpoint)),
      acceptor_(loop_, context_.credentials,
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

std::vector<NetworkTransport::Remote*> NetworkTransport::remotes() const {
  const std::scoped_lock lock(made_mutex_);
  std::vector<Remote*> all(made_.size());
  std::ranges::transform(made_, all.begin(), [](const auto& remote) { return remote.get(); });
  return all;
}

void NetworkTransport::start() {
  local_->start();
  if (local_endpoint_.fabric) local_endpoint_.fabric->serve_on(loop_, poller_);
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
    const Remote* const remote = remotes_[peer];
    if (remote == nullptr || !remote->link.is_up() || remote->heartbeat_monitor.missed() > 1) {
      witness_death(peer);
    }
  }
  std::vector<int> silent;
  for (Remote* const remote : remotes()) {
    beat(*remote);
    // A peer that has gone has been reported, and its silence is no news.
    const bool is_expected = remote->link.is_up() || (remote->is_needed && !remote->has_lost_paths);
    if (is_expected && is_watching_ && remote->heartbeat_monitor.count_beat())
      silent.push_back(remote->rank);
  }
  for (const int peer : silent) listener_.on_silent(peer);
}

void NetworkTransport::beat(Remote& remote) {
  wire::LinkMessage message;
  for (Wireup& path : remote.paths) {
    if (const auto lack = acceptor_.blockage()) path.on_cannot_accept(blaming(setup_.rank, *lack));
    const StallDetector::Beat beat = path.beat(remote.heartbeat_monitor);
    message.mutable_heartbeat()->add_offered(beat.offered);
    if (beat.has_stalled) listener_.on_stalled(remote.rank);
  }
  remote.link.send(message);
}

void NetworkTransport::stop() {
  if (std::exchange(is_running_, false) && local_endpoint_.liveness_page) {
    loop_.call([this] { local_endpoint_.liveness_page->liveness().release(); });
  }
  loop_.stop();
  if (local_endpoint_.fabric) local_endpoint_.fabric->close();
}

void NetworkTransport::close(Duration linger) {
  if (is_running_) {
    loop_.post([this] { acceptor_.close(); });
    Time deadline = Clock::now() + linger;
    while (!has_finished() && Clock::now() < deadline && !caller::has_interrupted()) {
      if (listener_.has_failed()) deadline = std::min(deadline, Clock::now() + kLingerAfterFailure);
      std::this_thread::sleep_for(kLingerInterval);
    }
  }
  stop();
  local_->close(linger);
}

bool NetworkTransport::has_finished() {
  bool finished = true;
  loop_.call([&] {
    for (Remote* const remote : remotes()) {
      if (!remote->link.is_up() || remote->heartbeat_monitor.is_silent()) continue;
      // A member of the successor that missed the decision might find no quorum to choose it.
      const ControlLink& link = remote->link;
      finished =
          finished && (context_.state.successor != 0 ? link.is_delivered() : !link.has_unsent());
      for (Wireup& path : remote->paths) {
        ByteStream* const stream = path.slot().stream;
        finished = (stream == nullptr || stream->finish()) && finished;
      }
    }
  });
  return finished;
}

TransportKind NetworkTransport::path_to(int peer) const {
  if (is_mapped_[peer]) return TransportKind::kShm;
  const Remote* const remote = remotes_[peer];
  return remote == nullptr ? TransportKind::kAuto
                           : std::max(remote->paths[0].kind(), remote->paths[1].kind());
}

Transport::ChannelEnds NetworkTransport::open(int peer, TrafficClass traffic) {
  if (is_mapped_[peer]) return local_->open(peer, traffic);
  Remote& remote = remote_for(peer);
  Wireup& path = remote.path(traffic);
  loop_.post([&path, &remote] {
    remote.is_needed = true;
    path.want();
  });
  auto stream_channel = std::make_unique<StreamChannel>(path.slot(), peer, setup_.max_payload);
  SendQueue* const out = &stream_channel->send_queue();
  return {out, nullptr, std::move(stream_channel)};
}

bool NetworkTransport::is_connected(int peer, TrafficClass traffic) const {
  Remote* const remote = remotes_[peer];
  return remote == nullptr ? is_mapped_[peer] : remote->path(traffic).slot().stream != nullptr;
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
  wire::LinkMessage wrapped;
  wrapped.mutable_flood()->set_body(std::string(message.substr(0, kMaxControlMessage)));
  loop_.post([&remote = remote_for(peer), wrapped] {
    remote.is_needed = true;
    remote.link.want();
    remote.link.send(wrapped);
    if (remote.link.is_up()) return;
    if (remote.held.size() == kMaxHeldMessages) remote.held.pop_front();
    remote.held.push_back(wrapped);
  });
}

void NetworkTransport::spread(const wire::LinkMessage::Flood& flood, const Remote* from) {
  wire::LinkMessage message;
  *message.mutable_flood() = flood;
  for (Remote* const remote : remotes()) {
    if (remote != from) remote->link.send(message);
  }
}

void NetworkTransport::on_flood(const Remote& from, const wire::LinkMessage::Flood& flood) {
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
      remote.link.want();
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
  wire::LinkMessage message;
  message.set_query(remote.query);
  if (remote.answer < remote.query) remote.link.send(message);
}

std::vector<Address> NetworkTransport::addresses_of(int peer) const {
  const std::vector<Address> addresses =
      addresses_from_wire(setup_.peers[peer].contact.addresses());
  return setup_.peers[peer].shares_loopback ? addresses : order_for_dialing(addresses, interfaces_);
}

void NetworkTransport::on_connection(std::unique_ptr<Connection> connection,
                                     const std::string& message) {
  wire::Hello hello;
  if (!hello.ParseFromString(message) || hello.to() != setup_.rank || !is_remote(hello.from())) {
    return;
  }
  Remote& remote = remote_for(hello.from());
  if (const auto lack = acceptor_.restore_spare()) {
    connection->send(hello_reply(blaming(setup_.rank, *lack)));
  } else if (!hello.has_data()) {
    remote.link.offer(std::move(connection), hello.incarnation());
  } else if (hello.data().traffic() < kTrafficClasses && !remote.has_lost_paths) {
    remote.paths[hello.data().traffic()].offer(hello.data().index(), std::move(connection));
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
  wire::LinkMessage message;
  for (const wire::LinkMessage::Flood& flood : flooder_.latest()) {
    *message.mutable_flood() = flood;
    remote.link.send(message);
  }
  for (const wire::LinkMessage& held : std::exchange(remote.held, {})) remote.link.send(held);
  send_query(remote);
  if (remote.has_lost_paths) return;
  for (Wireup& path : remote.paths) path.on_link_up();
}

void NetworkTransport::on_message(Remote& remote, const wire::LinkMessage& message) {
  remote.heartbeat_monitor.on_heard();
  remote.state.entered = message.entered();
  remote.state.completed = message.completed();
  remote.state.transfer = message.transfer();
  remote.state.successor = message.successor();
  const size_t paths = remote.has_lost_paths ? 0 : kTrafficClasses;
  if (message.has_flood()) {
    on_flood(remote, message.flood());
  } else if (message.has_open() && message.open().traffic() < paths) {
    remote.paths[message.open().traffic()].on_open(message.open());
  } else if (message.has_probe_result() && message.probe_result().traffic() < paths) {
    remote.paths[message.probe_result().traffic()].on_probe_result(
        message.probe_result().arrived());
  } else if (message.has_abandon() && message.abandon().traffic() < paths) {
    remote.paths[message.abandon().traffic()].on_abandon(
        from_wire(message.abandon().failure(), size()));
  } else if (std::cmp_equal(message.heartbeat().offered_size(), kTrafficClasses)) {
    for (int kind = 0; Wireup& path : remote.paths) {
      path.on_heartbeat(message.heartbeat().offered(kind++));
    }
  } else if (message.has_query()) {
    // The reply follows the report of any death that this rank can detect by now.
    local_->progress();
    loop_.post([&remote, query = message.query()] {
      wire::LinkMessage reply;
      reply.set_answer(query);
      remote.link.send(reply);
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
    if (!std::exchange(remote.has_lost_paths, true)) {
      for (Wireup& path : remote.paths) path.on_link_down(error);
    }
  }
  const std::scoped_lock lock(mutex_);
  remote.is_down = remote.is_down || has_broken;
  remote.loss = error;
  answered_.notify_all();
}

}  // namespace xfer::impl
