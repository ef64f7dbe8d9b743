#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.h"
#include "transport/shm/handshake.h"
#include "transport/shm/local_socket.h"
#include "transport/shm/progress_thread.h"
#include "transport/transport.h"

namespace xfer::impl {

/// Peers map each other's memory, read-only. The socket to a peer carries descriptors and
/// notices, and its closing is the only sign that the peer has died.
class ShmTransport final : public Transport {
 public:
  /// `links` has an entry for every rank, and `control` an outbox for each of the `members`.
  ShmTransport(int rank, std::span<const int> members, std::unique_ptr<Memory> control,
               std::vector<ShmLink> links, Listener& listener);

  void start() override;
  void close(Duration /*linger*/) override { thread_.reset(); }
  TransportKind path_to(int peer) const override {
    return peers_[peer].link.doorbells.base() != nullptr ? TransportKind::kShm
                                                         : TransportKind::kAuto;
  }
  Ends open(int peer, Traffic traffic) override;
  bool is_connected(int peer, Traffic /*traffic*/) const override { return is_mapped(peer); }
  std::optional<uint32_t> share(int peer, const Memory& memory) override;
  const Memory& attach(int peer, uint32_t index) override;
  Buffer staging() override { return control_of(rank_).staging(members_); }
  RankState& state(int peer) override { return control_of(peer).state(); }
  Doorbells& doorbells(int peer) override;
  void notify(std::string_view notice, Audience audience) override;
  void progress() override;
  std::vector<int> ask(std::span<const int> peers) override;

 private:
  struct Peer {
    ShmLink link;
    int place = 0;                                  ///< Among the members.
    std::vector<const Memory*> shared;              ///< This rank's memory, by index.
    std::vector<std::unique_ptr<Memory>> attached;  ///< The peer's, by index.
    std::optional<Error> attach_failure;
  };

  ControlBlock control_of(int peer) { return ControlBlock(attach(peer, kControlBlock)); }
  void drain(int peer);
  void handle(int peer, std::span<const std::byte> packet, const Received& received);

  int rank_;
  int members_;
  Listener& listener_;
  Descriptor epoll_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::optional<ProgressThread> thread_;  ///< Last, so that it stops first.
};

}  // namespace xfer::impl
