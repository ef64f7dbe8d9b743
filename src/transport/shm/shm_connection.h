#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/os/doorbell.h"
#include "core/os/shared_file.h"
#include "core/sizes.h"
#include "quant/kernels.h"
#include "transport/connection.h"

namespace xfer::impl {

/// A connection over two ring buffers in shared memory. Each end makes the ring that it reads.
class ShmConnection final : public Connection {
 public:
  ShmConnection();

  /// For the peer's connect().
  int descriptor() const { return own_file_.descriptor(); }
  /// It lies in the ring's memory, where the peer can ring it.
  Doorbell& doorbell() const { return own().doorbell; }
  /// `worker_event` is that of the peer's Worker.
  void connect(int descriptor, std::shared_ptr<const FileDescriptor> worker_event);

  TransportKind kind() const override { return TransportKind::kShm; }
  IoResult write(Pieces pieces) override;
  IoResult read(Pieces pieces) override;
  void wake_for(bool /*reading*/, bool /*writing*/) override {}
  bool has_input() override { return own().written != own().read || is_peer_gone_; }
  uint64_t confirmed_bytes() const override { return UINT64_MAX / 2; }
  Completion flush() override { return Completion::kDone; }
  void on_peer_gone() override { is_peer_gone_ = true; }

 private:
  /// Both rings together fit in the L2 cache of most CPUs.
  static constexpr size_t kRingBytes = 384 * kKiB;

  /// Zeroed memory is an empty ring.
  struct Ring {
    alignas(kCacheLine) std::atomic<uint64_t> written;
    alignas(kCacheLine) std::atomic<uint64_t> read;
    alignas(kCacheLine) Doorbell doorbell;
    alignas(kCacheLine) std::array<std::byte, kRingBytes> bytes;
  };

  Ring& own() const { return *reinterpret_cast<Ring*>(own_file_.base()); }
  size_t move(bool writing, uint64_t available, Pieces pieces);

  Kernels kernels_{process_settings().simd};
  SharedFile own_file_{sizeof(Ring)};
  std::optional<SharedFile> peers_file_;
  Ring* peers_ = nullptr;
  std::shared_ptr<const FileDescriptor> peers_worker_event_;
  bool is_peer_gone_ = false;
};

}  // namespace xfer::impl
