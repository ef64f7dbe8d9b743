#include "transport/shm/shm_transport.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace xfer::impl {
namespace {

/// Starts each packet. A notice follows it; memory comes as an attached descriptor, and gets the
/// next index.
struct Header {
  enum Kind : uint32_t { kNotice, kMemory };

  Kind kind;
  int32_t device;
  uint64_t bytes;
};

using Packet = std::array<std::byte, sizeof(Header) + Transport::kMaxNotice>;

}  // namespace

ShmTransport::ShmTransport(int rank, std::span<const int> members, std::unique_ptr<Memory> control,
                           std::vector<ShmLink> links, Duration heartbeat_timeout,
                           Listener& listener)
    : rank_(rank),
      members_(members.begin(), members.end()),
      heartbeat_timeout_(heartbeat_timeout),
      listener_(listener),
      epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"),
      peers_(links.size()) {
  const Memory* const own = control.get();
  links[rank].control = std::move(control);
  for (int place = 0; place < std::ssize(members); ++place) {
    const auto i = static_cast<size_t>(members[place]);
    Peer& peer = peers_[i];
    peer.place = place;
    peer.link = std::move(links[i]);
    peer.shared.push_back(own);
    peer.attached.push_back(std::move(peer.link.control));
    epoll_event event{.events = EPOLLIN, .data = {.u64 = i}};
    if (peer.link.socket &&
        ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, peer.link.socket.get(), &event) != 0) {
      fail_errno("watching a peer's socket");
    }
  }
}

void ShmTransport::start() {
  thread_.emplace(ProgressThread::Duties{epoll_.get(), [this] { progress(); },
                                         heartbeat_timeout_ / Pulse::kBeats, [this] { beat(); },
                                         state(rank_).life});
}

Transport::Ends ShmTransport::open(int peer, Traffic traffic) {
  return {&control_of(rank_).outbox(peers_[peer].place, traffic),
          &control_of(peer).outbox(peers_[rank_].place, traffic), nullptr};
}

std::optional<uint32_t> ShmTransport::share(int peer, const Memory& memory) {
  const std::scoped_lock lock(mutex_);
  std::vector<const Memory*>& shared = peers_[peer].shared;
  const auto index = static_cast<uint32_t>(std::ranges::find(shared, &memory) - shared.begin());
  if (index < shared.size()) return index;
  if (index == kMaxShared) return std::nullopt;
  const Header header{Header::kMemory, memory.device(), memory.size()};
  if (peer != rank_ && send_local(peers_[peer].link.socket, std::as_bytes(std::span(&header, 1)),
                                  memory.handle()) != Delivery::kDone) {
    return std::nullopt;
  }
  shared.push_back(&memory);
  return index;
}

const Memory& ShmTransport::attach(int peer, uint32_t index) {
  const std::scoped_lock lock(mutex_);
  const Peer& from = peers_[peer];
  if (peer == rank_) return *from.shared.at(index);
  // The peer sent the descriptor before the message that needs it, so it is in the socket.
  if (index >= from.attached.size()) drain(peer);
  if (index < from.attached.size()) return *from.attached[index];
  if (from.attach_failure) {
    throw from.attach_failure->within(fmt::format("mapping the memory of rank {}", peer));
  }
  throw Error(XFER_PEER_FAILED, fmt::format("rank {} named memory that it never shared", peer),
              {peer});
}

Doorbells& ShmTransport::doorbells(int peer) {
  return *reinterpret_cast<Doorbells*>(peers_[peer].link.doorbells.base());
}

void ShmTransport::notify(std::string_view notice, Audience /*audience*/) {
  for (const int peer : members_) tell(peer, notice);
}

void ShmTransport::tell(int peer, std::string_view notice) {
  Packet packet;
  const Header header{Header::kNotice, 0, 0};
  const size_t length = std::min(notice.size(), kMaxNotice);
  std::memcpy(packet.data(), &header, sizeof header);
  std::memcpy(packet.data() + sizeof header, notice.data(), length);
  const std::scoped_lock lock(mutex_);
  const Descriptor& socket = peers_[peer].link.socket;
  if (socket) send_local(socket, std::span(packet).first(sizeof header + length), -1);
}

std::vector<int> ShmTransport::ask(std::span<const int> /*peers*/) {
  progress();
  return {};
}

void ShmTransport::progress() {
  const std::scoped_lock lock(mutex_);
  std::array<epoll_event, 64> events{};
  // A full list may mean that there is more, but one round over the peers is enough.
  for (size_t seen = 0; seen < peers_.size(); seen += events.size()) {
    const int ready = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < ready; ++i) drain(static_cast<int>(events[i].data.u64));
    if (std::cmp_less(ready, events.size())) break;
  }
  for (const int peer : members_) {
    if (peers_[peer].link.socket) look_for_life(peer);
  }
}

void ShmTransport::look_for_life(int peer) {
  const RankState& theirs = state(peer);
  const uint64_t beats = theirs.beats;
  if (std::exchange(peers_[peer].beats, beats) != beats) peers_[peer].pulse.hear();
  if (!theirs.life.has_holder_died()) return;
  drain(peer);
  drop(peer);
}

void ShmTransport::beat() {
  ++state(rank_).beats;
  if (!is_watching_) return;
  const std::scoped_lock lock(mutex_);
  std::vector<int> silent;
  for (const int peer : members_) {
    if (peers_[peer].link.socket && peers_[peer].pulse.miss()) silent.push_back(peer);
  }
  for (const int peer : silent) listener_.on_silent(peer);
}

void ShmTransport::drain(int peer) {
  Descriptor& socket = peers_[peer].link.socket;
  while (socket) {
    Packet packet;
    const Received received = receive_local(socket, packet);
    if (received.delivery == Delivery::kLater) return;
    if (received.bytes >= sizeof(Header)) {
      handle(peer, std::span(packet).first(received.bytes), received);
    } else {
      drop(peer);
    }
  }
}

void ShmTransport::drop(int peer) {
  Descriptor& socket = peers_[peer].link.socket;
  if (!socket) return;
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  socket = {};
  listener_.on_gone(peer, {});
}

void ShmTransport::handle(int peer, std::span<const std::byte> packet, const Received& received) {
  Header header{};
  std::memcpy(&header, packet.data(), sizeof header);
  if (header.kind == Header::kNotice) {
    const auto notice = packet.subspan(sizeof header);
    listener_.on_notice(peer, {reinterpret_cast<const char*>(notice.data()), notice.size()});
    return;
  }
  Peer& from = peers_[peer];
  if (from.attach_failure || from.attached.size() == kMaxShared) return;
  try {
    from.attached.push_back(find_device(header.device)
                                .open(received.require_descriptor(), header.bytes, Access::kRead));
  } catch (...) {
    // This may be the library's thread. The call that needs the memory reports it.
    from.attach_failure = Error::current();
  }
}

}  // namespace xfer::impl
