#include "net/stream_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "net/sockets.h"

namespace xfer::impl {
namespace {

struct SocketMessage {
  explicit SocketMessage(std::span<const iovec> pieces) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): msghdr serves both directions.
    header.msg_iov = const_cast<iovec*>(pieces.data());
    header.msg_iovlen = pieces.size();
  }

  cmsghdr& make_room_for(size_t descriptors) {
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(descriptors * sizeof(int));
    return *new (control.data()) cmsghdr{header.msg_controllen, SOL_SOCKET, SCM_RIGHTS};
  }

  msghdr header{};
  alignas(cmsghdr)
      std::array<std::byte, CMSG_SPACE(StreamSocket::kMaxDescriptors * sizeof(int))> control{};
};

IoResult result_of_call(ssize_t moved) {
  if (moved > 0) return {static_cast<size_t>(moved)};
  if (moved == 0) errno = 0;
  return {0, !would_block()};
}

}  // namespace

TlsSession& StreamSocket::start_tls(TlsSession::Role role, std::string_view secret) {
  tls_ = std::make_unique<TlsSession>(descriptor_.get(), role, secret);
  return *tls_;
}

IoResult StreamSocket::write(std::span<const iovec> pieces,
                             std::span<const FileDescriptor> descriptors) {
  if (tls_) return tls_->write(pieces);
  SocketMessage message(pieces);
  if (!descriptors.empty()) {
    unsigned char* next = CMSG_DATA(&message.make_room_for(descriptors.size()));
    for (const FileDescriptor& each : descriptors) {
      const int number = each.get();
      std::memcpy(std::exchange(next, next + sizeof number), &number, sizeof number);
    }
  }
  const ssize_t sent = ::sendmsg(descriptor_.get(), &message.header, MSG_NOSIGNAL);
  // This user has too many descriptors in flight. The receiver finds that they are missing.
  if (sent < 0 && errno == ETOOMANYREFS) return write(pieces);
  return result_of_call(sent);
}

IoResult StreamSocket::read(std::span<const iovec> pieces, Descriptors* descriptors) {
  if (tls_) return tls_->read(pieces);
  // It is polled, and takes less time than recvmsg.
  if (pieces.size() == 1 && descriptors == nullptr)
    return result_of_call(::recv(descriptor_.get(), pieces[0].iov_base, pieces[0].iov_len, 0));
  SocketMessage message(pieces);
  if (descriptors != nullptr) message.make_room_for(kMaxDescriptors);
  const ssize_t received = ::recvmsg(descriptor_.get(), &message.header, MSG_CMSG_CLOEXEC);
  const cmsghdr* const rights = received > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (descriptors != nullptr && rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
      descriptors->emplace_back(number, "receiving a descriptor");
    }
  }
  return result_of_call(received);
}

bool StreamSocket::has_input() const {
  pollfd watched{descriptor_.get(), POLLIN, 0};
  return (tls_ && tls_->has_buffered_input()) || ::poll(&watched, 1, 0) > 0;
}

void StreamSocket::reset_on_close() const {
  const linger at_once{1, 0};
  ::setsockopt(descriptor_.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

}  // namespace xfer::impl
