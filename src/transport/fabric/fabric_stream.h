#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <deque>

#include "core/os/doorbell.h"
#include "core/sizes.h"
#include "transport/byte_stream.h"
#include "transport/fabric/endpoint.h"
#include "transport/transport.pb.h"

namespace xfer::impl {

/// A byte stream of remote writes from this rank's ring buffer to the same offset in the peer's.
///
/// Only the rings and memory passed to register_memory() are registered, so the network never
/// touches a caller's memory. Writes may arrive in any order: each is a packet with its length in
/// front and its offset in the completion data. The receiver returns credit for a quarter of the
/// ring at a time, with a write that is only counted. A packet from a GPU takes two writes: the
/// payload and, once that is delivered, the length. The stream must outlive the endpoint's close().
class FabricStream final : public ByteStream, private FabricEndpoint::Client {
 public:
  FabricStream(FabricEndpoint& endpoint, DoorbellRef doorbell);

  /// For the peer's connect().
  wire::Ring ring() const;
  void connect(const std::string& peer_address, const wire::Ring& peer_ring);

  Result write(std::span<const iovec> pieces) override;
  Result read(std::span<const iovec> pieces) override;
  bool reads_gpu_memory() const override { return endpoint_.reads_gpu_memory(); }
  bool register_memory(const std::shared_ptr<Memory>& memory) override;
  void wake_for(bool reading, bool writing) override;
  bool finish() override;
  void on_peer_gone() override { gone_ = true; }

 private:
  using Length = uint64_t;

  static constexpr size_t kRing = 512 * kKiB;
  static constexpr size_t kUnit = 64;  ///< Packets start on multiples of it.
  static constexpr size_t kMaxPacket = 64 * kKiB;
  static constexpr size_t kCreditBytes = kRing / 4;
  /// The signal of a credit, which writes the unit after the ring. A packet's signal is the index
  /// of its first unit.
  static constexpr uint32_t kCredit = kRing / kUnit;
  static_assert(kCredit < 1U << FabricEndpoint::kSignalBits);

  struct Write {
    FabricEndpoint::Operation operation;
    uint64_t position = 0;  ///< This write does not use the ring before this position.
  };

  /// A packet from a GPU whose length has yet to be written.
  struct Unannounced {
    size_t offset;
    Length length;
    uint64_t write;  ///< The number of the write that carries its payload.
  };

  void on_signal(uint32_t signal) override;
  void on_done(bool failed) override;
  void on_retry() override;

  size_t room() const;
  size_t write_from_host(std::span<const iovec> pieces);
  size_t write_from_gpu(FabricEndpoint::Region from, size_t bytes);
  template <class Start>
  bool track(const Start& start);
  bool post(size_t offset, size_t bytes, uint32_t signal);
  bool announce(size_t offset, Length length, size_t bytes);
  void give_credit();

  FabricEndpoint& endpoint_;
  DoorbellRef doorbell_;
  FabricEndpoint::Region out_;
  FabricEndpoint::Region in_;
  FabricEndpoint::Target target_;
  uint32_t id_ = 0;
  bool broken_ = false;
  std::atomic<bool> gone_{false};

  // Positions count bytes since the stream began.
  uint64_t written_ = 0;
  uint64_t credited_ = 0;  ///< Credit received from the peer.
  std::array<Write, 256> writes_;
  uint64_t oldest_write_ = 0;
  uint64_t next_write_ = 0;
  std::deque<Unannounced> unannounced_;
  size_t unannounced_bytes_ = 0;

  std::bitset<kRing / kUnit> arrived_;
  uint64_t read_ = 0;      ///< The start of the packet being read.
  size_t taken_ = 0;       ///< Bytes read of its payload.
  uint64_t returned_ = 0;  ///< Credit returned to the peer.
};

}  // namespace xfer::impl
