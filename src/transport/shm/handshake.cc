#include "transport/shm/handshake.h"

#include <poll.h>
#include <sys/random.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "transport/control_block.h"
#include "transport/shm/local_socket.h"

namespace xfer::impl {
namespace {

/// Connections that have not said who they are. Past this many, the oldest is dropped.
constexpr size_t kMaxStrangers = 64;

/// A full queue or a refused descriptor gives no event when it clears.
constexpr int kRetryMilliseconds = 10;

struct Hello {
  std::array<uint64_t, 2> secret;  ///< The receiver's.
  int64_t rank;
};

std::string socket_name(const ShmAddress& address) {
  return fmt::format("xfer-{:016x}{:016x}", address.name[0], address.name[1]);
}

[[noreturn]] void fail_peer(int peer, std::string_view what) {
  throw Error(XFER_PEER_FAILED, fmt::format("rank {} {}", peer, what), {peer});
}

bool is_done(int peer, Delivery delivery) {
  if (delivery == Delivery::kClosed) fail_peer(peer, "closed its connection during start-up");
  return delivery == Delivery::kDone;
}

}  // namespace

ShmHandshake::ShmHandshake(int rank, int size, Duration timeout)
    : rank_(rank), timeout_(timeout), links_(size) {
  if (::getrandom(&address_, sizeof address_, 0) != sizeof address_) fail_errno("getrandom");
  listener_ = listen_local(socket_name(address_));
}

template <class Step>
void ShmHandshake::for_each_peer(int peers, Step step) {
  std::vector<int> missing(peers);
  std::iota(missing.begin(), missing.end(), 0);
  const Time deadline = Clock::now() + timeout_;
  for (;;) {
    admit();
    std::erase_if(missing, [&](int peer) { return peer == rank_ || step(peer); });
    if (missing.empty()) return;
    if (Clock::now() > deadline) {
      throw Error(XFER_TIMED_OUT,
                  fmt::format("{} did not connect within {:g} s", format_ranks(missing),
                              to_seconds(timeout_)),
                  missing);
    }
    wait();
  }
}

void ShmHandshake::dial(std::span<const ShmAddress> addresses) {
  for_each_peer(rank_, [&](int peer) {
    Descriptor& socket = links_[peer].socket;
    if (!socket) {
      Dialed dialed = connect_local(socket_name(addresses[peer]));
      if (dialed.delivery == Delivery::kClosed) {
        fail_peer(peer, "cannot be reached: it has died, or is in another network namespace");
      }
      if (dialed.delivery == Delivery::kLater) return false;
      if (!is_same_user(dialed.socket)) fail_peer(peer, "runs as another user");
      socket = std::move(dialed.socket);
    }
    const Hello hello{addresses[peer].secret, rank_};
    return is_done(peer, send_local(socket, std::as_bytes(std::span(&hello, 1)), -1));
  });
}

std::vector<ShmLink> ShmHandshake::exchange(const Memory& control) {
  links_[rank_].doorbells = Mapping(control.handle(), sizeof(Doorbells), Access::kReadWrite);
  std::vector<bool> sent(links_.size());
  std::array<std::byte, 1> token{};  // A descriptor cannot travel without a message.
  for_each_peer(static_cast<int>(links_.size()), [&](int peer) -> bool {
    ShmLink& link = links_[peer];
    if (!link.socket) return false;
    if (!sent[peer]) sent[peer] = is_done(peer, send_local(link.socket, token, control.handle()));
    if (!link.control) {
      const Received received = receive_local(link.socket, token);
      if (!is_done(peer, received.delivery)) return false;
      const int file = received.require_descriptor();
      link.control = find_device(XFER_HOST).open(file, control.size());
      link.doorbells = Mapping(file, sizeof(Doorbells), Access::kReadWrite);
    }
    return sent[peer];
  });
  return std::move(links_);
}

void ShmHandshake::wait() const {
  std::vector<pollfd> fds = {{listener_.get(), POLLIN, 0}};
  for (const Descriptor& stranger : strangers_) fds.push_back({stranger.get(), POLLIN, 0});
  for (const ShmLink& link : links_) {
    if (link.socket && !link.control) fds.push_back({link.socket.get(), POLLIN, 0});
  }
  ::poll(fds.data(), fds.size(), kRetryMilliseconds);
}

void ShmHandshake::admit() {
  for (Descriptor& socket : std::exchange(strangers_, {})) identify(std::move(socket));
  // Bounded, so that a flood of strangers cannot keep the caller from its deadline.
  for (size_t accepted = 0; accepted < kMaxStrangers + links_.size(); ++accepted) {
    Descriptor socket = accept_local(listener_);
    if (!socket) return;
    if (is_same_user(socket)) identify(std::move(socket));
  }
}

void ShmHandshake::identify(Descriptor socket) {
  Hello hello{};
  const Received received = receive_local(socket, std::as_writable_bytes(std::span(&hello, 1)));
  if (received.delivery == Delivery::kLater) {
    strangers_.push_back(std::move(socket));
    if (strangers_.size() > kMaxStrangers + links_.size()) strangers_.pop_front();
  } else if (received.bytes == sizeof hello && hello.secret == address_.secret &&
             hello.rank > rank_ && std::cmp_less(hello.rank, links_.size())) {
    links_[hello.rank].socket = std::move(socket);
  }
}

}  // namespace xfer::impl
