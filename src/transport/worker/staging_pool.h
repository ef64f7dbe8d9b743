#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "memory/buffer_view.h"
#include "transport/channel/control_block.h"

namespace xfer::impl {

/// A message that a peer on this host may still be reading. It outlives its communicator.
struct PendingRead {
  bool has_ended() const {
    return queue->released.load(std::memory_order_acquire) >= number || reader->has_closed ||
           reader->liveness.has_holder_died();
  }

  uint64_t number = 0;
  // In the reader's control block.
  const SendQueue* queue = nullptr;
  const PublishedRankState* reader = nullptr;
  std::shared_ptr<const Memory> control_block;
};

/// The process's memory for staging and scratch space, on the host and on devices. A call takes
/// blocks when it first needs them, and gives them back when it ends. The pool never refuses or
/// delays a call, so it grows to what the calls in progress need at once. It frees nothing before
/// it is destroyed, so peers can keep their mappings of its blocks. Thread-safe.
class StagingPool {
  struct Block;

 public:
  using Reserve = std::unique_ptr<Memory> (*)(int device, size_t bytes);

  static std::unique_ptr<Memory> reserve_on_device(int device, size_t bytes);

  /// A user's claim on one block at a time. One thread uses it at a time.
  class Lease {
   public:
    explicit Lease(StagingPool& pool) : pool_(pool) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { give_back(); }

    bool is_held() const { return is_held_; }
    /// While a block is held.
    const std::shared_ptr<Memory>& memory() const { return block_->memory; }

    /// Returns a block of `capacity` bytes, of which the first `used` have pages. It is the block
    /// that this lease had last, if that fits and no other lease has taken it since. If a block is
    /// still held, it must fit.
    BufferView take(int device, size_t capacity, size_t used);
    /// Other leases may take the block once the `reads` have ended.
    void give_back(std::span<const PendingRead> reads = {});

   private:
    StagingPool& pool_;
    Block* block_ = nullptr;
    uint64_t tenure_ = 0;  ///< The block's, as of this lease's last take().
    bool is_held_ = false;
  };

  explicit StagingPool(Reserve reserve) : reserve_(reserve) {}

 private:
  struct Block {
    bool fits(int device, size_t capacity) const {
      return memory->device() == device && memory->size() >= capacity;
    }

    std::shared_ptr<Memory> memory;
    size_t committed = 0;
    bool is_held = true;
    uint64_t tenure = 0;  ///< Counts the times that it was taken.
    std::vector<PendingRead> reads;
  };

  /// Under the mutex. Null if no block is free.
  Block* find_free(int device, size_t capacity, size_t used);

  Reserve reserve_;
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace xfer::impl
