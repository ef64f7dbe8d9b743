#include "transport/tcp/tcp_connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "core/error.h"
#include "net/sockets.h"

namespace xfer::impl {
namespace {

/// Discards input first: closing a socket with unread input resets it and drops undelivered data.
Connection::Completion flush_socket(const FileDescriptor& socket) {
  using enum Connection::Completion;
  const ssize_t dropped = ::recv(socket.get(), nullptr, kGiB, MSG_TRUNC);
  const bool has_failed = dropped < 0 && !would_block();
  if (unacknowledged_bytes(socket) == 0) return kDone;
  // A reset that an earlier call has reported leaves only an end of stream.
  tcp_info info{};
  socklen_t length = sizeof info;
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  if (has_failed || info.tcpi_state == TCP_CLOSE) return kFailed;
  // Even a peer's end of stream proves no delivery, since a proxy may have sent it.
  return kPending;
}

}  // namespace

TcpConnection::TcpConnection(std::vector<StreamSocket> sockets, Poller& poller,
                             DoorbellRef doorbell)
    : sockets_(std::move(sockets)), poller_(poller), ring_([doorbell] { doorbell.ring(); }) {}

TcpConnection::~TcpConnection() {
  for (const StreamSocket& socket : sockets_) poller_.disarm(socket.descriptor().get());
}

IoResult TcpConnection::write(Pieces pieces) {
  const IoResult result = move(true, written_, pieces);
  cork(false);
  return result;
}

// A cork holds for 200 ms at most. MSG_MORE would hold only until the peer's next acknowledgement.
IoResult TcpConnection::write_corked(Pieces pieces) {
  // A cork would also delay the tail of an earlier write. With several sockets, the next write
  // might use another one.
  if (!is_corked_ && sockets_.size() == 1 && unsent_bytes(sockets_[0].descriptor()) == 0)
    cork(true);
  return move(true, written_, pieces);
}

void TcpConnection::cork(bool is_on) {
  if (std::exchange(is_corked_, is_on) == is_on) return;
  const int value = is_on ? 1 : 0;
  ::setsockopt(sockets_[0].descriptor().get(), IPPROTO_TCP, TCP_CORK, &value, sizeof value);
}

IoResult TcpConnection::move(bool writing, uint64_t& position, Pieces pieces) {
  std::array<iovec, kMaxPieces> within_stripe;
  size_t count = 0;
  size_t room = sockets_.size() == 1 ? SIZE_MAX : kStripe - (position % kStripe);
  for (const BufferView& piece : pieces) {
    if (room == 0) break;
    within_stripe[count++] = {piece.data, std::min(piece.bytes, room)};
    room -= std::min(piece.bytes, room);
  }
  StreamSocket& socket = socket_at(position);
  const std::span<const iovec> iovecs(within_stripe.data(), count);
  const IoResult result = writing ? socket.write(iovecs) : socket.read(iovecs);
  if (result.ended && errno == EFAULT) {
    fail(XFER_INVALID_ARGUMENT, "a buffer is not memory that this process can {}",
         writing ? "read" : "write");
  }
  position += result.bytes;
  // Another thread may be asleep on the socket that this one has just finished with.
  if (result.bytes > 0 && sockets_.size() > 1 && position % kStripe == 0) ring_();
  return result;
}

void TcpConnection::wake_for(bool reading, bool writing) {
  const int to_read = socket_at(read_).descriptor().get();
  const int to_write = socket_at(written_).descriptor().get();
  if (reading && writing && to_read == to_write) {
    poller_.arm(to_read, EPOLLIN | EPOLLOUT, ring_);
    return;
  }
  if (reading) poller_.arm(to_read, EPOLLIN, ring_);
  if (writing) poller_.arm(to_write, EPOLLOUT, ring_);
}

Connection::Completion TcpConnection::flush() {
  cork(false);
  Completion all = Completion::kDone;
  for (const StreamSocket& socket : sockets_) {
    const Completion one = flush_socket(socket.descriptor());
    if (one != Completion::kDone && all != Completion::kFailed) all = one;
  }
  return all;
}

}  // namespace xfer::impl
