#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "memory/buffer_view.h"
#include "transport/channel/control_block.h"

namespace xfer::impl {

/// The last message that each peer on this host was sent from a staging ring. It tells any thread
/// when the ring's memory is free, even after the communicator has gone.
class StagingReaders {
 public:
  /// Where a peer shows what it has read.
  struct Reader {
    const SendQueue* queue = nullptr;
    const PublishedRankState* state = nullptr;
    std::shared_ptr<const Memory> control_block;  ///< Keeps those two mapped.
  };

  explicit StagingReaders(size_t peers) : entries_(peers) {}

  /// Only the ring's user calls this. `describe` returns the Reader.
  void add(int peer, uint64_t number, const auto& describe) {
    Entry& entry = entries_[peer];
    if (entry.reader.queue == nullptr) entry.reader = describe();
    entry.number.store(number, std::memory_order_release);
  }

  bool have_finished() const;

 private:
  struct Entry {
    std::atomic<uint64_t> number{0};  ///< Once it is not 0, `reader` is set.
    Reader reader;
  };

  std::vector<Entry> entries_;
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

  /// A user's claim on one block at a time. One thread uses it at a time. Taking the same block
  /// again takes no lock, and giving it back is a plain store.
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
    /// still held, it must fit. No other lease gets the block until `readers` have finished.
    BufferView take(int device, size_t capacity, size_t used,
                    const std::shared_ptr<StagingReaders>& readers = nullptr);
    void give_back() {
      if (std::exchange(is_held_, false)) block_->state.store(tenure_, std::memory_order_release);
    }

   private:
    bool take_again(int device, size_t capacity);
    void take_another(int device, size_t capacity, size_t used);

    StagingPool& pool_;
    Block* block_ = nullptr;
    uint64_t tenure_ = 0;
    bool is_held_ = false;
  };

  explicit StagingPool(Reserve reserve) : reserve_(reserve) {}

 private:
  struct Block {
    bool fits(int device, size_t capacity) const {
      return memory->device() == device && memory->size() >= capacity;
    }

    std::shared_ptr<Memory> memory;
    /// kHeld, or else the tenure of the lease that had it last.
    std::atomic<uint64_t> state{kHeld};
    // Only the holder uses these.
    size_t committed = 0;
    std::shared_ptr<StagingReaders> readers;
  };

  static constexpr uint64_t kHeld = 0;

  /// Under the mutex. Returns a block that is now held, or null if none is free.
  Block* take_free(int device, size_t capacity, size_t used);

  Reserve reserve_;
  std::mutex mutex_;
  std::list<Block> blocks_;
  uint64_t last_tenure_ = 0;
};

}  // namespace xfer::impl
