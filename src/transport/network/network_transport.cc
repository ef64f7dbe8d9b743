#include "transport/network/network_transport.h"

#include <algorithm>
#include <future>
#include <limits>

#include "transport/fabric/endpoint.h"

namespace xfer::impl {
namespace {

constexpr size_t kRememberedNotices = 64;
constexpr Duration kAnswerTime = std::chrono::seconds(1);
constexpr Duration kLingerInterval = std::chrono::microseconds(500);

}  // namespace

struct NetworkTransport::Remote {
  Remote(NetworkTransport& owner, int peer)
      : rank(peer),
        link(owner.context_, peer,
             {[&owner, peer] { return owner.addresses_of(peer); },
              [&owner, this] { owner.on_up(*this); },
              [&owner, this](const wire::Control& message) { owner.on_message(*this, message); },
              [&owner, this](const Error& error) { owner.on_down(*this, error); }}),
        pair{owner.context_,
             link,
             owner.waker_,
             peer,
             owner.site_.card,
             owner.setup_.peers[peer].card,
             owner.site_.fabric.get(),
             owner.setup_.settings.transport == TransportKind::kFabric,
             owner.setup_.peers[peer].why_not_mapped},
        paths{
            {{pair, Traffic::kCollective, owner.doorbells(owner.setup_.rank)[Traffic::kCollective]},
             {pair, Traffic::kTransfer, owner.doorbells(owner.setup_.rank)[Traffic::kTransfer]}}} {}

  Path& path(Traffic traffic) { return paths[static_cast<size_t>(traffic)]; }

  RankState state{};
  int rank;
  ControlLink link;
  Path::Pair pair;
  std::array<Path, kTrafficKinds> paths;
  bool said_goodbye = false;

  // Under the transport's mutex.
  uint64_t question = 0;
  uint64_t answer = 0;
  std::optional<Error> loss;
};

NetworkTransport::NetworkTransport(Setup setup, Site site, std::unique_ptr<Transport> local,
                                   Listener& listener)
    : setup_(std::move(setup)),
      local_(std::move(local)),
      listener_(listener),
      interfaces_(list_interfaces()),
      context_{
          setup_.rank, loop_, {setup_.secret}, setup_.settings.timeout, local_->state(setup_.rank)},
      waker_(loop_),
      site_(std::move(site)),
      acceptor_(loop_, context_.credentials, std::bind_front(&NetworkTransport::arrive, this)),
      remotes_(setup_.peers.size()),
      last_sequence_(setup_.peers.size()) {
  for (int peer = 0; peer < std::ssize(remotes_); ++peer) {
    if (!local_->is_mapped(peer)) remotes_[peer] = std::make_unique<Remote>(*this, peer);
  }
  for (Descriptor& socket : site_.listeners) acceptor_.listen(std::move(socket));
}

NetworkTransport::~NetworkTransport() { stop(); }

void NetworkTransport::start() {
  local_->start();
  if (site_.fabric) site_.fabric->serve_on(loop_, waker_);
  loop_.start("xfer-network");
  is_running_ = true;

  const int anchor = setup_.anchor;
  const Duration timeout = setup_.settings.timeout;
  if (ask_until({&anchor, 1}, Clock::now() + timeout).empty()) return;
  const std::scoped_lock lock(mutex_);
  throw remotes_[anchor]->loss.value_or(
      Error(XFER_TIMED_OUT,
            fmt::format("rank {} did not answer at {} within {:g} s; check XFER_INTERFACE, and "
                        "that a firewall lets XFER_PORT_RANGE through",
                        anchor, setup_.peers[anchor].card.addresses(0), to_seconds(timeout)),
            {anchor}));
}

void NetworkTransport::stop() {
  loop_.stop();
  is_running_ = false;
  if (site_.fabric) site_.fabric->close();
}

void NetworkTransport::close(Duration linger) {
  if (is_running_) {
    loop_.post([this] {
      acceptor_.close();
      wire::Control goodbye;
      goodbye.set_goodbye(true);
      for (const auto& remote : remotes_) {
        if (remote) remote->link.send(goodbye);
      }
    });
    const Time deadline = Clock::now() + linger;
    while (!has_finished() && Clock::now() < deadline) std::this_thread::sleep_for(kLingerInterval);
  }
  stop();
  local_->close(linger);
}

bool NetworkTransport::has_finished() {
  std::packaged_task<bool()> check([this] {
    bool finished = true;
    for (const auto& remote : remotes_) {
      if (!remote || !remote->link.is_up()) continue;
      finished = finished && !remote->link.has_unsent();
      for (const Path& path : remote->paths) {
        ByteStream* const stream = path.slot().stream;
        finished = (stream == nullptr || stream->finish()) && finished;
      }
    }
    return finished;
  });
  std::future<bool> result = check.get_future();
  loop_.post([task = std::make_shared<decltype(check)>(std::move(check))] { (*task)(); });
  return result.get();
}

TransportKind NetworkTransport::path_to(int peer) const {
  if (!remotes_[peer]) return TransportKind::kShm;
  return std::max(remotes_[peer]->paths[0].kind(), remotes_[peer]->paths[1].kind());
}

Transport::Ends NetworkTransport::open(int peer, Traffic traffic) {
  if (!remotes_[peer]) return local_->open(peer, traffic);
  Path& path = remotes_[peer]->path(traffic);
  loop_.post([&path] { path.want(); });
  auto carrier = std::make_unique<Carrier>(path.slot(), peer, setup_.max_payload);
  Outbox* const out = &carrier->outbox();
  return {out, nullptr, std::move(carrier)};
}

bool NetworkTransport::is_connected(int peer, Traffic traffic) const {
  return !remotes_[peer] || remotes_[peer]->path(traffic).slot().stream != nullptr;
}

RankState& NetworkTransport::state(int peer) {
  return remotes_[peer] ? remotes_[peer]->state : local_->state(peer);
}

Doorbells& NetworkTransport::doorbells(int peer) {
  return local_->doorbells(remotes_[peer] ? setup_.rank : peer);
}

void NetworkTransport::notify(std::string_view notice, Audience audience) {
  local_->notify(notice, audience);
  loop_.post([this, body = std::string(notice.substr(0, kMaxNotice)), audience] {
    wire::Control::Notice message;
    message.set_origin(setup_.rank);
    message.set_sequence(audience == Audience::kAll ? ++last_sequence_[setup_.rank] : 0);
    message.set_body(body);
    spread(message, nullptr);
  });
}

void NetworkTransport::spread(const wire::Control::Notice& notice, const Remote* from) {
  if (notices_.size() == kRememberedNotices) notices_.pop_front();
  notices_.push_back(notice);
  wire::Control message;
  *message.mutable_notice() = notice;
  for (const auto& remote : remotes_) {
    if (remote && remote.get() != from) remote->link.send(message);
  }
}

void NetworkTransport::on_notice(const Remote& from, const wire::Control::Notice& notice) {
  if (notice.sequence() == 0) {
    listener_.on_notice(from.rank, notice.body());
    return;
  }
  // Every rank passes notices on in order, so each origin's come in order by any way.
  const int origin = notice.origin();
  if (origin < 0 || origin >= std::ssize(remotes_) || notice.sequence() <= last_sequence_[origin]) {
    return;
  }
  last_sequence_[origin] = notice.sequence();
  spread(notice, &from);
  if (remotes_[origin]) listener_.on_notice(origin, notice.body());
}

std::vector<int> NetworkTransport::ask(std::span<const int> peers) {
  local_->progress();
  return ask_until(peers, Clock::now() + kAnswerTime);
}

std::vector<int> NetworkTransport::ask_until(std::span<const int> peers, Time deadline) {
  std::vector<int> silent(peers.begin(), peers.end());
  std::erase_if(silent, [&](int peer) { return !remotes_[peer]; });
  std::unique_lock lock(mutex_);
  const uint64_t question = ++last_question_;
  for (const int peer : silent) {
    remotes_[peer]->question = question;
    loop_.post([this, &remote = *remotes_[peer]] {
      remote.link.want();
      send_question(remote);
    });
  }
  answered_.wait_until(lock, deadline, [&] {
    std::erase_if(silent, [&](int peer) { return remotes_[peer]->answer >= question; });
    return std::ranges::all_of(silent, [&](int peer) { return remotes_[peer]->loss.has_value(); });
  });
  return silent;
}

void NetworkTransport::send_question(Remote& remote) {
  const std::scoped_lock lock(mutex_);
  wire::Control message;
  message.set_question(remote.question);
  if (remote.answer < remote.question) remote.link.send(message);
}

std::vector<Address> NetworkTransport::addresses_of(int peer) const {
  std::vector<Address> addresses;
  for (const std::string& text : setup_.peers[peer].card.addresses()) {
    if (const auto address = Address::numeric(parse_host_port(text))) addresses.push_back(*address);
  }
  return setup_.peers[peer].shares_loopback ? addresses : order_for_dialing(addresses, interfaces_);
}

void NetworkTransport::arrive(std::unique_ptr<Connection> connection, const std::string& message) {
  wire::Hello hello;
  if (!hello.ParseFromString(message) || hello.to() != setup_.rank || hello.from() < 0 ||
      hello.from() >= std::ssize(remotes_) || !remotes_[hello.from()]) {
    return;
  }
  Remote& remote = *remotes_[hello.from()];
  if (!hello.has_data()) {
    remote.link.offer(std::move(connection));
  } else if (hello.data().traffic() < kTrafficKinds) {
    remote.paths[hello.data().traffic()].offer(hello.data().index(), std::move(connection));
  }
}

void NetworkTransport::on_up(Remote& remote) {
  wire::Control message;
  for (const wire::Control::Notice& notice : notices_) {
    *message.mutable_notice() = notice;
    remote.link.send(message);
  }
  send_question(remote);
  for (Path& path : remote.paths) path.on_link_up();
}

void NetworkTransport::on_message(Remote& remote, const wire::Control& message) {
  remote.state.entered = message.entered();
  remote.state.completed = message.completed();
  if (message.has_notice()) {
    on_notice(remote, message.notice());
  } else if (message.has_open() && message.open().traffic() < kTrafficKinds) {
    remote.paths[message.open().traffic()].on_open(message.open());
  } else if (message.has_verdict() && message.verdict().traffic() < kTrafficKinds) {
    remote.paths[message.verdict().traffic()].on_verdict(message.verdict().arrived());
  } else if (message.has_question()) {
    wire::Control reply;
    reply.set_answer(message.question());
    remote.link.send(reply);
  } else if (message.has_answer()) {
    const std::scoped_lock lock(mutex_);
    remote.answer = message.answer();
    answered_.notify_all();
  } else if (message.has_goodbye()) {
    remote.said_goodbye = true;
  }
}

void NetworkTransport::on_down(Remote& remote, const Error& error) {
  if (remote.link.was_up()) {
    // It may have done its part before it died. Its channels tell.
    if (!remote.said_goodbye) remote.state.completed = std::numeric_limits<uint64_t>::max();
    listener_.on_gone(remote.rank);
  }
  for (Path& path : remote.paths) path.on_link_down(error);
  const std::scoped_lock lock(mutex_);
  remote.loss = error;
  answered_.notify_all();
}

}  // namespace xfer::impl
