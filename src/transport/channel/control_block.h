#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/os/doorbell.h"
#include "core/os/liveness_mutex.h"
#include "core/seqlock_ring.h"
#include "core/sizes.h"
#include "memory/buffer_view.h"

namespace xfer::impl {

/// Collectives and point-to-point transfers use separate channels, so neither blocks the other.
enum class TrafficClass : uint8_t { kCollective, kTransfer };
inline constexpr size_t kTrafficClasses = 2;

/// Identifies a message to the layer above. The transport does not interpret it.
using MessageHeader = std::array<uint64_t, 4>;

/// Avoids the memcmp call that operator!= would make.
inline bool differ(const MessageHeader& a, const MessageHeader& b) {
  return ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3])) != 0;
}

/// A message has up to two parts: elements, and their scales.
inline constexpr size_t kParts = 2;

/// How a message's payload reaches the receiver.
enum class Protocol : uint8_t {
  kInline,  ///< The parts follow each other in the cell.
  kBcopy,   ///< The cell points to the parts, in the library's own memory.
  kZcopy,   ///< Zero-copy: some part is the caller's memory, revoked if its call fails.
  /// Also the caller's memory, but the receiver copies it by cross-memory attach (CMA).
  kCma,
};

/// CPUs fetch cache lines in pairs, so words with different readers are kept two lines apart.
inline constexpr size_t kFalseSharingDistance = 2 * kCacheLine;

/// A send queue's slot for one message. A tiny payload shares a cache line with the sequence number
/// and the header.
struct alignas(kFalseSharingDistance) Cell {
  static constexpr size_t kInlineBytes = 336;
  static constexpr int kOffsetBits = 40;

  bool matches(const MessageHeader& expected, size_t elements, size_t scales = 0) const {
    return !differ(header, expected) && element_bytes == elements && scale_bytes == scales;
  }

  /// The message's number in its channel, from 1. Storing it publishes the rest.
  std::atomic<uint64_t> sequence;
  MessageHeader header;
  uint32_t element_bytes;
  uint32_t scale_bytes : 30;
  Protocol protocol : 2;
  union {
    std::array<std::byte, kInlineBytes> payload;
    /// The index of a shared Memory in the bits above kOffsetBits, and an offset into it in the
    /// bits below. For CMA, an address.
    std::array<uint64_t, kParts> locations;
  };
};
static_assert(sizeof(Cell) == 384 && offsetof(Cell, payload) == 48);

/// Everything that a rank writes for one peer and one traffic class.
struct SendQueue {
  static constexpr uint64_t kCells = 64;

  /// How many of the peer's messages this rank is done with.
  alignas(kFalseSharingDistance) std::atomic<uint64_t> released;
  std::atomic<float> reading_cost;  ///< This rank's CopyCost for the peer's CMA messages.
  /// This rank's host_frees(), as of its last zero-copy send.
  alignas(kFalseSharingDistance) std::atomic<uint64_t> frees;
  /// Set once this rank has found that it can read the peer's memory by CMA.
  std::atomic<bool> supports_cma;
  /// The number of the peer's last CMA message that this rank failed to read.
  std::atomic<uint64_t> unread;
  /// This rank's last CMA message that it copied because the peer failed to read it, and where to.
  std::atomic<uint64_t> copied;
  uint64_t copy;
  std::array<Cell, kCells> cells;
};

/// The start of a control block, and the only part of it that peers write.
struct Doorbells {
  struct alignas(kFalseSharingDistance) Padded {
    Doorbell bell;
  };
  std::array<Padded, kTrafficClasses> by_traffic;

  Doorbell& operator[](TrafficClass traffic) {
    return by_traffic[static_cast<size_t>(traffic)].bell;
  }
};

/// The state that a rank publishes to its peers.
struct PublishedRankState {
  /// Incremented before a failed call returns, and so before its caller reuses a zero-copy buffer.
  alignas(kFalseSharingDistance) std::atomic<uint64_t> generation;

  // What the rank is doing. Peers read it only when something is wrong. See activity.h.
  alignas(kFalseSharingDistance) std::atomic<uint64_t> entered;  ///< The last collective begun.
  std::atomic<uint64_t> completed;  ///< The number of the last one that succeeded.
  std::atomic<uint64_t> transfer;   ///< The transfer that it is waiting for, or 0.
  /// 0, kAccepted, or the communicator's successor once the rank knows it. See agreement.h.
  std::atomic<uint64_t> successor;
  static constexpr uint64_t kAccepted = 1;

  // Used only by mapped peers.
  alignas(kFalseSharingDistance) std::atomic<uint64_t> beats;
  LivenessMutex liveness;
  std::atomic<bool> has_closed;         ///< It will read no more of its peers' memory.
  std::atomic<uint64_t> probe_address;  ///< See publish_probe().
  std::atomic<uint64_t> probe_word;
  /// The headers of its recent collectives, back to the oldest that it may have left unchecked.
  alignas(kFalseSharingDistance)
      SeqlockRing<std::tuple_size_v<MessageHeader>, (SendQueue::kCells / 2) + 2> calls;
};

/// The layout of the shared memory that a rank writes for its mapped peers: its doorbells, its
/// state, two send queues for each peer, and staging for small messages. The memory starts zeroed,
/// and gets its pages as they are first used.
class ControlBlock {
 public:
  static constexpr size_t bytes(int ranks, size_t staging_bytes) {
    return staging_offset(ranks) + staging_bytes;
  }

  explicit ControlBlock(const Memory& memory) : memory_(&memory) {}

  PublishedRankState& state() const {
    return *reinterpret_cast<PublishedRankState*>(memory_->base() + kStateOffset);
  }

  SendQueue& send_queue(int local_rank, TrafficClass traffic) const {
    auto* const send_queues = reinterpret_cast<SendQueue*>(memory_->base() + kSendQueueOffset);
    return send_queues[(local_rank * kTrafficClasses) + static_cast<size_t>(traffic)];
  }

  BufferView staging(int ranks) const {
    return {memory_->base() + staging_offset(ranks), memory_->size() - staging_offset(ranks),
            memory_};
  }

 private:
  // Past the doorbells' page, on every page size that Linux has.
  static constexpr size_t kStateOffset = 64 * kKiB;
  static constexpr size_t kSendQueueOffset =
      kStateOffset + round_up(sizeof(PublishedRankState), alignof(SendQueue));

  static constexpr size_t staging_offset(int ranks) {
    return round_up(kSendQueueOffset + (ranks * kTrafficClasses * sizeof(SendQueue)), 4 * kKiB);
  }

  const Memory* memory_;
};

}  // namespace xfer::impl
