#include "transport/shm/handshake.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "core/crypto.h"
#include "core/error.h"
#include "core/text.h"
#include "net/sockets.h"
#include "transport/channel/cma.h"
#include "transport/channel/control_block.h"
#include "transport/shm/local_socket.h"
#include "transport/worker/worker.h"

namespace xfer::impl {
namespace {

/// The limit on connections that have not identified themselves. Beyond it, the oldest is dropped.
constexpr size_t kMaxUnauthenticated = 64;

/// No event signals when a full queue or a refused descriptor can be retried.
constexpr int kRetryMilliseconds = 10;

/// The dialer's first message, which identifies its rank ahead of authentication.
struct Hello {
  Hello() = default;
  Hello(int dialer, const std::string& secret, const std::string& acceptor) : rank(dialer) {
    hmac(secret, fmt::format("{} dials {}", dialer, acceptor)).copy(tag.data(), tag.size());
  }

  bool operator==(const Hello&) const = default;

  std::array<char, 32> tag{};
  int32_t rank = 0;
};

[[noreturn]] void fail_peer(int peer, std::string_view what) {
  throw Error(XFER_PEER_FAILED, fmt::format("rank {} {}", peer, what), {peer});
}

bool is_done(int peer, IoStatus status) {
  if (status == IoStatus::kClosed) fail_peer(peer, "closed its connection during start-up");
  return status == IoStatus::kDone;
}

/// For the few short messages of authentication, which always fit in the socket's buffer.
void send_auth_message(int peer, const FileDescriptor& socket, const std::string& message) {
  if (!is_done(peer, send_local(socket, std::as_bytes(std::span(message)), -1))) {
    fail_errno("writing to a local socket");
  }
}

}  // namespace

ShmHandshake::ShmHandshake(int rank, int size, Duration timeout, InterruptCheck interrupt)
    : rank_(rank),
      timeout_(timeout),
      interrupt_(std::move(interrupt)),
      name_("xfer-" + random_name()),
      listener_(listen_local(name_)),
      links_(size) {}

template <class Step>
void ShmHandshake::for_each_peer(std::vector<int> missing, Step step) {
  const Time deadline = Clock::now() + timeout_;
  for (;;) {
    accept();
    std::erase_if(missing, [&](int peer) { return peer == rank_ || step(peer); });
    if (missing.empty()) return;
    if (Clock::now() > deadline) {
      throw Error(XFER_TIMED_OUT,
                  fmt::format("{} did not connect within {:g} s", format_ranks(missing),
                              to_seconds(timeout_)),
                  missing);
    }
    interrupt_.check();
    wait();
  }
}

int ShmHandshake::dial(const std::map<int, std::string>& names, const std::string& secret) {
  hello_secret_ = auth_secret_ = secret;
  int first = rank_;
  std::vector<int> peers;
  peers.reserve(names.size());
  for (const auto& entry : names) peers.push_back(entry.first);
  for_each_peer(peers, [&](int peer) {
    FileDescriptor& socket = links_[peer].socket;
    if (!socket) {
      ConnectResult connected = connect_local(names.at(peer));
      if (connected.status != IoStatus::kDone) return connected.status == IoStatus::kClosed;
      if (is_same_user(connected.socket) != true) fail_peer(peer, "runs as another user");
      socket = std::move(connected.socket);
      first = std::min(first, peer);
    }
    const Hello hello(rank_, hello_secret_, names.at(peer));
    return is_done(peer, send_local(socket, std::as_bytes(std::span(&hello, 1)), -1));
  });
  return first;
}

bool ShmHandshake::is_authenticated(int peer, AuthHandshake& handshake) {
  const FileDescriptor& socket = links_[peer].socket;
  while (!handshake.is_done()) {
    std::array<char, AuthHandshake::kMaxMessage> message{};
    const ReceiveResult received =
        receive_local(socket, std::as_writable_bytes(std::span(message)));
    if (!is_done(peer, received.status)) return false;
    const AuthHandshake::Result result = handshake.receive({message.data(), received.bytes});
    if (!result.reply.empty()) send_auth_message(peer, socket, result.reply);
    if (!result.rejection.empty()) fail_peer(peer, result.rejection);
  }
  return true;
}

std::vector<ShmLink> ShmHandshake::exchange(std::span<const int> members, const Memory& control,
                                            Worker& worker) {
  links_[rank_].doorbells = Mapping(control.handle(), sizeof(Doorbells), Access::kReadWrite);
  links_[rank_].worker_event = worker.event();
  links_[rank_].probe_word = publish_probe(ControlBlock(control).state());
  std::map<int, AuthHandshake> handshakes;
  // Each descriptor travels with the name of its sender's Worker.
  const std::array descriptors = {worker.event()->get(), control.handle()};
  std::vector<size_t> sent(links_.size());
  for_each_peer({members.begin(), members.end()}, [&](int peer) -> bool {
    ShmLink& link = links_[peer];
    if (!link.socket) return false;
    const auto role = peer < rank_ ? AuthHandshake::Role::kDialer : AuthHandshake::Role::kAcceptor;
    const auto [entry, is_new] = handshakes.try_emplace(peer, role, auth_secret_);
    if (is_new && peer > rank_) send_auth_message(peer, link.socket, entry->second.challenge());
    if (!is_authenticated(peer, entry->second)) return false;
    while (sent[peer] < descriptors.size() &&
           is_done(peer, send_local(link.socket, std::as_bytes(std::span(worker.name())),
                                    descriptors.at(sent[peer])))) {
      ++sent[peer];
    }
    while (!link.control) {
      std::string name(worker.name().size(), '\0');
      ReceiveResult received = receive_local(link.socket, std::as_writable_bytes(std::span(name)));
      if (!is_done(peer, received.status)) return false;
      const int file = received.require_descriptor();
      if (!link.worker_event) {
        link.worker_event = worker.keep_peer_event(name, std::move(received.attached));
        continue;
      }
      link.control = find_device(XFER_HOST).open(file, control.size(), Access::kRead);
      link.doorbells = Mapping(file, sizeof(Doorbells), Access::kReadWrite);
    }
    return sent[peer] == descriptors.size();
  });
  return std::move(links_);
}

void ShmHandshake::wait() const {
  std::vector<pollfd> fds = {{listener_.get(), POLLIN, 0}};
  for (const FileDescriptor& socket : unauthenticated_) fds.push_back({socket.get(), POLLIN, 0});
  for (const ShmLink& link : links_) {
    if (link.socket && !link.control) fds.push_back({link.socket.get(), POLLIN, 0});
  }
  ::poll(fds.data(), fds.size(), kRetryMilliseconds);
}

void ShmHandshake::accept() {
  for (FileDescriptor& socket : std::exchange(unauthenticated_, {})) identify(std::move(socket));
  // Bounded, so that a flood of connections cannot make the caller miss its deadline.
  for (size_t accepted = 0; accepted < kMaxUnauthenticated + links_.size(); ++accepted) {
    FileDescriptor socket = accept_socket(listener_);
    if (!socket) return;
    if (is_same_user(socket) == true) identify(std::move(socket));
  }
}

void ShmHandshake::identify(FileDescriptor socket) {
  Hello hello;
  const ReceiveResult received =
      receive_local(socket, std::as_writable_bytes(std::span(&hello, 1)));
  if (received.status == IoStatus::kLater) {
    unauthenticated_.push_back(std::move(socket));
    if (unauthenticated_.size() > kMaxUnauthenticated + links_.size()) unauthenticated_.pop_front();
  } else if (received.bytes == sizeof hello && hello == Hello(hello.rank, hello_secret_, name_) &&
             hello.rank > rank_ && std::cmp_less(hello.rank, links_.size())) {
    links_[hello.rank].socket = std::move(socket);
  }
}

}  // namespace xfer::impl
