#include "transport/shm/shm_connection.h"

#include <algorithm>

namespace xfer::impl {
namespace {

/// The most bytes copied between two updates of a position, so that both ends copy in parallel.
constexpr uint64_t kStride = 64 * kKiB;

}  // namespace

ShmConnection::ShmConnection() { own_file_.commit(0, sizeof(Ring)); }

void ShmConnection::connect(int descriptor, std::shared_ptr<const FileDescriptor> worker_event) {
  peers_ = reinterpret_cast<Ring*>(
      peers_file_.emplace(descriptor, sizeof(Ring), Access::kReadWrite).base());
  peers_worker_event_ = std::move(worker_event);
}

IoResult ShmConnection::write(Pieces pieces) {
  if (is_peer_gone_) return {0, true};
  return {move(true, kRingBytes - (peers_->written - peers_->read), pieces)};
}

IoResult ShmConnection::read(Pieces pieces) {
  const size_t bytes = move(false, own().written - own().read, pieces);
  return {bytes, bytes == 0 && is_peer_gone_};
}

size_t ShmConnection::move(bool writing, uint64_t available, Pieces pieces) {
  std::atomic<uint64_t>& position = writing ? peers_->written : own().read;
  std::byte* const ring = (writing ? *peers_ : own()).bytes.data();
  const uint64_t start = position.load(std::memory_order_relaxed);
  const uint64_t most = std::min(available, kStride);
  size_t moved = 0;
  for (const BufferView& piece : pieces) {
    for (size_t done = 0; done < piece.bytes && moved < most;) {
      const size_t at = (start + moved) % kRingBytes;
      const size_t bytes = std::min({piece.bytes - done, most - moved, kRingBytes - at});
      std::byte* const outside = piece.data + done;
      writing ? kernels_.copy(ring + at, outside, bytes) : kernels_.copy(outside, ring + at, bytes);
      done += bytes;
      moved += bytes;
    }
  }
  if (moved == 0) return 0;
  position.store(start + moved, std::memory_order_release);
  peers_->doorbell.ring(peers_worker_event_->get());
  return moved;
}

}  // namespace xfer::impl
