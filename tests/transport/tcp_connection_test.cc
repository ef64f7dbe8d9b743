#include "transport/tcp/tcp_connection.h"

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <vector>

#include "net/sockets.h"

namespace xfer::impl {
namespace {

class UnhurriedWrite : public testing::Test {
 protected:
  void SetUp() override {
    const FileDescriptor listener = bind_socket(resolve({"127.0.0.1", 0}).front());
    const Address address = Address::of_socket(listener.get());
    std::vector<StreamSocket> sockets;
    const FileDescriptor& socket = sockets.emplace_back(open_socket(address)).descriptor();
    descriptor = socket.get();
    ASSERT_TRUE(::connect(socket.get(), address.get(), address.size()) == 0 ||
                errno == EINPROGRESS);
    ASSERT_TRUE(becomes_readable(listener));
    receiver = accept_socket(listener);
    set_no_delay(socket);
    sender = std::make_unique<TcpConnection>(std::move(sockets), poller, DoorbellRef{&doorbell});
  }

  bool is_corked() const {
    int value = 0;
    socklen_t size = sizeof value;
    EXPECT_EQ(::getsockopt(descriptor, IPPROTO_TCP, TCP_CORK, &value, &size), 0);
    return value != 0;
  }

  static bool becomes_readable(const FileDescriptor& socket) {
    pollfd watched{socket.get(), POLLIN, 0};
    return ::poll(&watched, 1, 60'000) == 1;
  }

  std::vector<std::byte> text{5};
  const std::vector<BufferView> pieces = {{text.data(), text.size()}};
  EventLoop loop;
  Poller poller{loop};
  Doorbell doorbell;
  int descriptor = -1;
  std::unique_ptr<TcpConnection> sender;
  FileDescriptor receiver;
};

TEST_F(UnhurriedWrite, LeavesByItself) {
  EXPECT_EQ(sender->write_corked(pieces).bytes, text.size());
  EXPECT_TRUE(is_corked());
  EXPECT_TRUE(becomes_readable(receiver));
}

TEST_F(UnhurriedWrite, DoesNotHoldUpTheNextWrite) {
  sender->write_corked(pieces);
  sender->write(pieces);
  EXPECT_FALSE(is_corked());
}

TEST_F(UnhurriedWrite, DoesNotHoldUpTheEndOfAnEarlierWrite) {
  std::vector<std::byte> large(kMiB);
  const std::vector<BufferView> more = {{large.data(), large.size()}};
  while (sender->write(more).bytes > 0) {
  }
  sender->write_corked(pieces);
  EXPECT_FALSE(is_corked());
}

}  // namespace
}  // namespace xfer::impl
