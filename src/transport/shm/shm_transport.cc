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
                           std::vector<ShmLink> links, Listener& listener)
    : rank_(rank),
      members_(static_cast<int>(members.size())),
      listener_(listener),
      epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"),
      peers_(links.size()) {
  const Memory* const own = control.get();
  links[rank].control = std::move(control);
  for (int place = 0; place < members_; ++place) {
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
  thread_.emplace(epoll_.get(), [this] { progress(); });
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
  Packet packet;
  const Header header{Header::kNotice, 0, 0};
  const size_t length = std::min(notice.size(), kMaxNotice);
  std::memcpy(packet.data(), &header, sizeof header);
  std::memcpy(packet.data() + sizeof header, notice.data(), length);
  const std::scoped_lock lock(mutex_);
  for (const Peer& peer : peers_) {
    if (peer.link.socket)
      send_local(peer.link.socket, std::span(packet).first(sizeof header + length), -1);
  }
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
    if (std::cmp_less(ready, events.size())) return;
  }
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
      ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
      socket = {};
      listener_.on_gone(peer);
    }
  }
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
  if (from.attach_failure) return;
  try {
    from.attached.push_back(
        find_device(header.device).open(received.require_descriptor(), header.bytes));
  } catch (...) {
    // This may be the library's thread. The call that needs the memory reports it.
    from.attach_failure = Error::current();
  }
}

}  // namespace xfer::impl
