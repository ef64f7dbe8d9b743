#include "transport/tcp/tcp_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "net/sockets.h"

namespace xfer::impl {
namespace {

bool must_wait() {
  return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM;
}

/// Discards input first: closing a socket with unread input resets it and drops undelivered data.
bool has_delivered(const FileDescriptor& socket) {
  const ssize_t dropped = ::recv(socket.get(), nullptr, kGiB, MSG_TRUNC);
  if (dropped == 0 || (dropped < 0 && !must_wait())) return true;
  if (unacknowledged_bytes(socket) == 0) return true;
  // Otherwise a peer that is also closing would wait for this rank in turn.
  ::shutdown(socket.get(), SHUT_WR);
  return false;
}

}  // namespace

TcpStream::TcpStream(std::vector<FileDescriptor> sockets, Poller& poller, DoorbellRef doorbell)
    : StripedStream(std::move(sockets)), poller_(poller), ring_([doorbell] { doorbell.ring(); }) {}

ByteStream::Result StripedStream::write(std::span<const iovec> pieces) {
  const Result result = move(true, written_, pieces);
  cork(false);
  return result;
}

// A cork holds for 200 ms at most. MSG_MORE would hold only until the peer's next acknowledgement.
ByteStream::Result StripedStream::write_corked(std::span<const iovec> pieces) {
  // A cork would also delay the tail of an earlier write. With several sockets, the next write
  // might use another one.
  if (!is_corked_ && sockets_.size() == 1 && unsent_bytes(sockets_.front()) == 0) cork(true);
  return move(true, written_, pieces);
}

void StripedStream::cork(bool is_on) {
  if (std::exchange(is_corked_, is_on) == is_on) return;
  const int value = is_on ? 1 : 0;
  ::setsockopt(sockets_.front().get(), IPPROTO_TCP, TCP_CORK, &value, sizeof value);
}

ByteStream::Result StripedStream::read(std::span<const iovec> pieces) {
  return move(false, read_, pieces);
}

ByteStream::Result StripedStream::move(bool writing, uint64_t& position,
                                       std::span<const iovec> pieces) {
  std::array<iovec, kMaxPieces> within_stripe;
  msghdr message{.msg_iov = within_stripe.data()};
  size_t room = sockets_.size() == 1 ? SIZE_MAX : kStripe - (position % kStripe);
  for (const iovec& piece : pieces) {
    if (room == 0) break;
    within_stripe[message.msg_iovlen++] = {piece.iov_base, std::min(piece.iov_len, room)};
    room -= std::min(piece.iov_len, room);
  }
  const int socket = socket_at(position);
  const ssize_t moved =
      writing ? ::sendmsg(socket, &message, MSG_NOSIGNAL) : ::recvmsg(socket, &message, 0);
  if (moved < 0 && errno == EFAULT) {
    fail(XFER_INVALID_ARGUMENT, "a buffer is not memory that this process can {}",
         writing ? "read" : "write");
  }
  if (moved <= 0) return {0, moved == 0 || !must_wait()};
  position += moved;
  if (sockets_.size() > 1 && position % kStripe == 0) on_next_stripe();
  return {static_cast<size_t>(moved), false};
}

void TcpStream::wake_for(bool reading, bool writing) {
  if (reading && writing && socket_to_read() == socket_to_write()) {
    poller_.arm(socket_to_read(), EPOLLIN | EPOLLOUT, ring_);
    return;
  }
  if (reading) poller_.arm(socket_to_read(), EPOLLIN, ring_);
  if (writing) poller_.arm(socket_to_write(), EPOLLOUT, ring_);
}

bool StripedStream::finish() {
  cork(false);
  return std::ranges::count_if(sockets_, has_delivered) == std::ssize(sockets_);
}

}  // namespace xfer::impl
