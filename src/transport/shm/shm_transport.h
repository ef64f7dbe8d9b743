#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.h"
#include "transport/shm/handshake.h"
#include "transport/shm/local_socket.h"
#include "transport/transport.h"

namespace xfer::impl {

/// Peers map each other's memory, read-only. The socket to a peer carries descriptors and
/// notices, and its closing is the only sign that the peer has died.
class ShmTransport final : public Transport {
 public:
  ShmTransport(int rank, std::unique_ptr<Memory> control, std::vector<ShmLink> links,
               Listener& listener);

  std::optional<uint32_t> share(int peer, const Memory& memory) override;
  const Memory& attach(int peer, uint32_t index) override;
  Doorbells& doorbells(int peer) override;
  void notify(int peer, std::string_view notice) override;
  void progress() override;
  int descriptor() const override { return epoll_.get(); }

 private:
  struct Peer {
    ShmLink link;
    std::vector<const Memory*> shared;              ///< This rank's memory, by index.
    std::vector<std::unique_ptr<Memory>> attached;  ///< The peer's, by index.
    std::optional<Error> attach_failure;
  };

  void drain(int peer);
  void handle(int peer, std::span<const std::byte> packet, const Received& received);

  int rank_;
  Listener& listener_;
  Descriptor epoll_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
};

}  // namespace xfer::impl
