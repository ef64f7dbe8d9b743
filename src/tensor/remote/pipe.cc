#include "tensor/remote/pipe.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <thread>

#include "core/interrupt.h"
#include "transport/fabric/fabric_stream.h"
#include "transport/shm/local_socket.h"
#include "transport/tcp/tcp_stream.h"

namespace xfer::impl::tensor {
namespace {

/// Attachments are numbered from 1.
constexpr uint64_t kSharedBlockLabel = 0;

FileDescriptor take_labelled(const FileDescriptor& socket, uint64_t wanted) {
  for (;;) {
    uint64_t label = 0;
    ReceiveResult received = receive_local(socket, std::as_writable_bytes(std::span(&label, 1)));
    if (received.status == IoStatus::kClosed) {
      fail(XFER_PEER_FAILED, "the owner has closed the connection");
    }
    if (received.status == IoStatus::kLater) return {};
    if (label != wanted) continue;
    received.require_descriptor();
    return std::move(received.attached);
  }
}

/// A pipe over TCP. Its user sleeps on the sockets themselves.
class TcpPipe final : public Pipe, private StripedStream {
 public:
  explicit TcpPipe(std::vector<FileDescriptor> sockets) : StripedStream(std::move(sockets)) {}

  TransportKind kind() const override { return TransportKind::kTcp; }
  ByteStream& stream() override { return *this; }
  void wake() override { ::eventfd_write(bell_.get(), 1); }

 private:
  void wake_for(bool /*reading*/, bool /*writing*/) override {}
  uint32_t arm() override { return 0; }

  void sleep(uint32_t /*ticket*/, const Attempt& wants, Duration limit) override {
    std::array<pollfd, 3> watched = {{{bell_.get(), POLLIN, 0},
                                      {wants.wants_to_read ? socket_to_read() : -1, POLLIN, 0},
                                      {wants.wants_to_write ? socket_to_write() : -1, POLLOUT, 0}}};
    ::poll(watched.data(), watched.size(),
           static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(limit).count()));
    if (eventfd_t rings = 0; watched[0].revents != 0) ::eventfd_read(bell_.get(), &rings);
  }

  FileDescriptor bell_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"};
};

class OwnFabricPipe final : public FabricPipe {
 public:
  OwnFabricPipe(const std::string& provider, const std::vector<NetworkInterface>& interfaces)
      : endpoint_(provider, interfaces, 1), stream_(endpoint_, {&doorbell_}) {
    endpoint_.serve_on(loop_, poller_);
    loop_.start();
  }

  ~OwnFabricPipe() override {
    loop_.stop();
    endpoint_.close();
  }

  TransportKind kind() const override { return TransportKind::kFabric; }
  ByteStream& stream() override { return stream_; }

  proto::FabricContact contact() const override {
    proto::FabricContact contact;
    contact.set_provider(endpoint_.provider());
    contact.set_address(address_);
    *contact.mutable_ring() = stream_.ring();
    return contact;
  }

  void connect(const proto::FabricContact& peer) override {
    if (peer.provider() != endpoint_.provider()) {
      fail(XFER_UNSUPPORTED, "the fabric providers are {} and {}", endpoint_.provider(),
           peer.provider());
    }
    stream_.connect(peer.address(), peer.ring());
  }

 private:
  Doorbell& doorbell() override { return doorbell_; }

  EventLoop loop_;
  Poller poller_{loop_};
  Doorbell doorbell_;
  FabricEndpoint endpoint_;
  std::string address_ = endpoint_.address();
  FabricStream stream_;
};

}  // namespace

std::unique_ptr<ShmPipe> ShmPipe::for_target(FileDescriptor socket) {
  SharedFile file(sizeof(RmaControlBlock));
  file.commit(0, sizeof(RmaControlBlock));
  auto pipe = std::make_unique<ShmPipe>(std::move(socket), std::move(file), true);
  if (!pipe->send_descriptor(kSharedBlockLabel, pipe->file_.descriptor())) {
    fail(XFER_SYSTEM_ERROR, "a descriptor could not be sent to a guest");
  }
  return pipe;
}

std::unique_ptr<ShmPipe> ShmPipe::for_initiator(FileDescriptor socket, Time deadline) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    if (const FileDescriptor file = take_labelled(socket, kSharedBlockLabel)) {
      return std::make_unique<ShmPipe>(
          std::move(socket), SharedFile(file.get(), sizeof(RmaControlBlock), Access::kReadWrite),
          false);
    }
    if (Clock::now() >= deadline) fail(XFER_TIMED_OUT, "the owner has not sent its shared memory");
    caller::check_interrupt();
  }
}

ShmPipe::ShmPipe(FileDescriptor socket, SharedFile file, bool is_target)
    : socket_(std::move(socket)),
      file_(std::move(file)),
      own_(is_target ? shared_block().to_target : shared_block().to_initiator),
      stream_(own_, is_target ? shared_block().to_initiator : shared_block().to_target) {}

bool ShmPipe::send_descriptor(uint64_t label, int descriptor) {
  return send_local(socket_, std::as_bytes(std::span(&label, 1)), descriptor) == IoStatus::kDone;
}

FileDescriptor ShmPipe::take_descriptor(uint64_t label) { return take_labelled(socket_, label); }

std::unique_ptr<Pipe> make_tcp_pipe(std::vector<FileDescriptor> sockets) {
  return std::make_unique<TcpPipe>(std::move(sockets));
}

std::unique_ptr<FabricPipe> FabricPipe::open(const Settings& settings, const Address& near) {
  return std::make_unique<OwnFabricPipe>(
      settings.fabric_provider,
      choose_interfaces(near.is_loopback() ? "" : settings.interface, near.is_loopback(), near));
}

}  // namespace xfer::impl::tensor
