#pragma once

#include <cstdint>
#include <vector>

#include "core/os/doorbell.h"
#include "core/os/file_descriptor.h"
#include "core/sizes.h"
#include "net/poller.h"
#include "transport/byte_stream.h"

namespace xfer::impl {

/// A byte stream over authenticated connections. With several, it stripes its bytes across them,
/// since networks limit the rate of each connection, or route each along a single path.
class StripedStream : public ByteStream {
 public:
  /// Both ends list the sockets in the same order.
  explicit StripedStream(std::vector<FileDescriptor> sockets) : sockets_(std::move(sockets)) {}

  Result write(std::span<const iovec> pieces) final;
  Result read(std::span<const iovec> pieces) final;
  Result write_corked(std::span<const iovec> pieces) final;
  bool finish() final;

 protected:
  int socket_to_read() const { return socket_at(read_); }
  int socket_to_write() const { return socket_at(written_); }

 private:
  static constexpr size_t kStripe = 256 * kKiB;

  int socket_at(uint64_t position) const {
    return sockets_[position / kStripe % sockets_.size()].get();
  }
  /// Called when reading or writing moves on to the next socket.
  virtual void on_next_stripe() {}
  Result move(bool writing, uint64_t& position, std::span<const iovec> pieces);
  void cork(bool is_on);

  std::vector<FileDescriptor> sockets_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  bool is_corked_ = false;
};

/// A StripedStream whose user sleeps on a doorbell, in order to wait for other events too.
class TcpStream final : public StripedStream {
 public:
  TcpStream(std::vector<FileDescriptor> sockets, Poller& poller, DoorbellRef doorbell);

  void wake_for(bool reading, bool writing) override;

 private:
  // Another thread may be asleep on the socket that this one has just finished with.
  void on_next_stripe() override { ring_(); }

  Poller& poller_;
  Poller::Task ring_;
};

}  // namespace xfer::impl
