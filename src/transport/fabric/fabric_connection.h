#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/os/doorbell.h"
#include "transport/connection.h"
#include "transport/fabric/endpoint.h"
#include "transport/fabric/rdma_window.h"
#include "transport/transport.pb.h"

namespace xfer::impl {

/// A connection over the process's libfabric endpoint. Its packets may arrive in any order, so each
/// has its position in the stream.
///
/// A short piece is sent in packets (the eager protocol), under credit. For a long piece, a packet
/// only says where it lies, and the receiver reads it by RDMA into its destination (the rendezvous
/// protocol). Such a piece counts as written once the receiver has confirmed it.
///
/// A sender that gives up may reuse its memory during such a read. It therefore first clears its
/// *token*, a word that the receiver reads after the data and before it trusts the data.
class FabricConnection final : public Connection, private FabricEndpoint::Client {
 public:
  /// Longer than any send that must complete without its receive.
  static constexpr size_t kSmallestRendezvous = 64 * kKiB;

  /// `on_broken` is called under the endpoint's mutex, on any thread.
  FabricConnection(std::shared_ptr<FabricEndpoint> endpoint, DoorbellRef doorbell,
                   std::function<void()> on_broken);
  ~FabricConnection() override;

  /// For the peer's connect().
  const wire::FabricContact& contact() const { return contact_; }
  void connect(const wire::FabricContact& peer);
  /// Polled after connect(): whether the peer can be reached. It fails only if this end is fenced.
  Completion probe();

  TransportKind kind() const override { return TransportKind::kFabric; }
  IoResult write(Pieces pieces) override;
  IoResult read(Pieces pieces) override;
  void wake_for(bool reading, bool writing) override;
  bool has_input() override;
  uint64_t confirmed_bytes() const override { return confirmed_; }
  Completion flush() override;
  void on_peer_gone() override;

  bool moves_in_place(const BufferView& buffer) override;
  std::shared_ptr<const void> register_memory(const BufferView& buffer) override;
  IoResult start_access(const RemoteAccess& access) override;
  Completion finish_accesses() override;
  bool is_stuck() override;
  bool cancel() override;
  void fence() override;
  bool take_lost_writes() override;

 private:
  using Operation = FabricEndpoint::Operation;

  /// Where a long piece lies.
  struct Rendezvous {
    uint64_t bytes = 0;
    uint64_t address = 0;
    uint64_t key = 0;
  };

  /// Starts each packet. An eager packet's bytes follow.
  struct PacketHeader {
    uint64_t connection;
    uint64_t position;
    uint64_t confirmed;  ///< How much its sender has read of the other direction.
    Rendezvous rendezvous;
  };

  /// A long piece that the peer has yet to read.
  struct Offer {
    uint64_t start;
    uint64_t end;
    FabricDomain::BufferLease copy;
    std::shared_ptr<const FabricDomain::Registration> registration;  ///< If it has no copy.
  };

  /// What one packet has brought.
  struct Arrival {
    Arrival(std::vector<std::byte> its_bytes, Rendezvous source)
        : eager(std::move(its_bytes)), rendezvous(source) {}

    uint64_t bytes() const { return eager.size() + rendezvous.bytes; }

    std::vector<std::byte> eager;
    Rendezvous rendezvous;
  };

  /// The members that must be destroyed under the endpoint's mutex.
  struct Resources {
    explicit Resources(FabricEndpoint& endpoint) : fetches(endpoint), accesses(endpoint) {}

    FabricDomain::BufferLease token;
    std::deque<std::shared_ptr<Operation>> sends;
    std::deque<Offer> offers;
    RdmaWindow fetches;  ///< The reads of the peer's offers.
    RdmaWindow accesses;
    std::shared_ptr<Operation> token_read;
  };

  void on_packet(std::span<const std::byte> packet) override;
  void on_completion() override;
  void on_retry() override;
  void on_fenced() override;

  /// Returns whether the connection still works.
  bool poll();
  void set_broken();

  // These return how many bytes of the piece they have sent.
  size_t send_eager(Pieces pieces, size_t skip);
  size_t offer(const BufferView& piece);
  /// Fills in the header of the operation's packet, and sends that.
  bool send_packet(const std::shared_ptr<Operation>& packet, size_t eager_bytes,
                   Rendezvous rendezvous);
  std::shared_ptr<Operation> make_operation();
  void confirm();

  /// The arrival that contains `position`, or the end of `arrivals_`.
  std::map<uint64_t, Arrival>::iterator arrival_at(uint64_t position);
  /// Whether no part of this range of the stream has arrived.
  bool is_missing(uint64_t position, uint64_t bytes);
  size_t read_eager(Pieces pieces);
  size_t fetch(Pieces pieces);
  /// Starts to read the peer's token, or takes the result.
  Completion check_token();

  std::shared_ptr<FabricEndpoint> endpoint_;
  DoorbellRef doorbell_;
  std::function<void()> on_broken_;
  std::unique_ptr<Resources> own_;
  wire::FabricContact contact_;
  wire::FabricContact peer_contact_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  bool is_broken_ = false;
  bool is_fenced_ = false;
  bool is_flushed_ = true;
  bool is_peer_gone_ = false;
  bool is_refused_ = false;  ///< The provider has had no room, since the last is_stuck().
  bool was_busy_ = false;    ///< At the last is_stuck(), and no operation has ended since.

  // Positions in the outgoing stream.
  std::atomic<uint64_t> confirmed_{0};
  uint64_t written_ = 0;  ///< As reported to the caller.
  uint64_t sent_ = 0;

  // Positions in the incoming stream.
  uint64_t confirmed_to_peer_ = 0;
  uint64_t read_ = 0;
  uint64_t checking_ = 0;  ///< The end of what the token read in flight will vouch for.
  uint64_t landed_ = 0;
  uint64_t fetching_ = 0;
  bool owes_confirmation_ = false;
  std::map<uint64_t, Arrival> arrivals_;  ///< By their starts.
  size_t buffered_ = 0;                   ///< Their eager bytes, and one more for each.
};

}  // namespace xfer::impl
