#pragma once

#include <cstdint>
#include <vector>

#include "core/descriptor.h"
#include "core/doorbell.h"
#include "core/sizes.h"
#include "transport/byte_stream.h"
#include "transport/network/waker.h"

namespace xfer::impl {

/// A stream over connections that have been admitted. With several, it deals out its bytes among
/// them a stripe at a time, since networks limit each connection, or route each by one path.
class TcpStream final : public ByteStream {
 public:
  /// Both ends list the sockets in the same order.
  TcpStream(std::vector<Descriptor> sockets, Waker& waker, Doorbell& doorbell);

  Result write(std::span<const iovec> pieces) override;
  Result read(std::span<const iovec> pieces) override;
  void wake_for(bool reading, bool writing) override;
  bool finish() override;

 private:
  static constexpr size_t kStripe = 256 * kKiB;

  int socket_at(uint64_t position) const {
    return sockets_[position / kStripe % sockets_.size()].get();
  }
  Result move(bool writing, uint64_t& position, std::span<const iovec> pieces);

  std::vector<Descriptor> sockets_;
  Waker& waker_;
  Waker::Task ring_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
};

}  // namespace xfer::impl
