#pragma once

#include <cstdint>
#include <vector>

#include "core/os/doorbell.h"
#include "core/sizes.h"
#include "net/poller.h"
#include "net/stream_socket.h"
#include "transport/connection.h"

namespace xfer::impl {

/// A connection over authenticated sockets. With several, it stripes its bytes across them, since
/// networks limit the rate of each flow, or route each along a single path. Destroy it on the
/// poller's thread, or after that has stopped.
class TcpConnection final : public Connection {
 public:
  /// Both ends list the sockets in the same order.
  TcpConnection(std::vector<StreamSocket> sockets, Poller& poller, DoorbellRef doorbell);
  ~TcpConnection() override;

  TransportKind kind() const override { return TransportKind::kTcp; }
  IoResult write(Pieces pieces) override;
  IoResult read(Pieces pieces) override { return move(false, read_, pieces); }
  IoResult write_corked(Pieces pieces) override;
  void wake_for(bool reading, bool writing) override;
  bool has_input() override { return socket_at(read_).has_input(); }
  Completion flush() override;

 private:
  static constexpr size_t kStripe = 256 * kKiB;

  StreamSocket& socket_at(uint64_t position) {
    return sockets_[position / kStripe % sockets_.size()];
  }
  IoResult move(bool writing, uint64_t& position, Pieces pieces);
  void cork(bool is_on);

  std::vector<StreamSocket> sockets_;
  Poller& poller_;
  Poller::Task ring_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  bool is_corked_ = false;
};

}  // namespace xfer::impl
