#include "transport/worker/staging_pool.h"

#include <algorithm>

namespace xfer::impl {
namespace {

/// On the host, addresses cost nothing, and blocks of one size can serve every purpose.
constexpr size_t kSmallestHostBlock = 16 * kMiB;

}  // namespace

std::unique_ptr<Memory> StagingPool::reserve_on_device(int device, size_t bytes) {
  return find_device(device).reserve(device == XFER_HOST ? std::max(bytes, kSmallestHostBlock)
                                                         : bytes);
}

bool StagingReaders::have_finished() const {
  return std::ranges::all_of(entries_, [](const Entry& entry) {
    const uint64_t number = entry.number.load(std::memory_order_acquire);
    const Reader& reader = entry.reader;
    return number == 0 || reader.queue->released.load(std::memory_order_acquire) >= number ||
           reader.state->has_closed || reader.state->liveness.has_holder_died();
  });
}

StagingPool::Block* StagingPool::take_free(int device, size_t capacity, size_t used) {
  // Prefer the block that needs the fewest new pages, and then the one that wastes the least.
  const auto cost = [used](const Block& block) {
    return std::tuple(used - std::min(used, block.committed), block.committed,
                      block.memory->size());
  };
  Block* best = nullptr;
  uint64_t best_tenure = kHeld;
  for (Block& each : blocks_) {
    // A block is held while it is looked at, or its last lease might take it meanwhile.
    uint64_t tenure = each.state.load(std::memory_order_relaxed);
    if (tenure == kHeld || !each.fits(device, capacity) ||
        !each.state.compare_exchange_strong(tenure, kHeld, std::memory_order_acquire)) {
      continue;
    }
    Block* unwanted = &each;
    if ((!each.readers || each.readers->have_finished()) &&
        (best == nullptr || cost(each) < cost(*best))) {
      std::swap(unwanted, best);
      std::swap(tenure, best_tenure);
    }
    if (unwanted != nullptr) unwanted->state.store(tenure, std::memory_order_release);
  }
  return best;
}

bool StagingPool::Lease::take_again(int device, size_t capacity) {
  uint64_t expected = tenure_;
  return block_ != nullptr && block_->fits(device, capacity) &&
         block_->state.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
}

void StagingPool::Lease::take_another(int device, size_t capacity, size_t used) {
  std::unique_lock lock(pool_.mutex_);
  if (take_again(device, capacity)) return;  // Another lease had only looked at it.
  tenure_ = ++pool_.last_tenure_;
  block_ = pool_.take_free(device, capacity, used);
  if (block_ != nullptr) return;
  lock.unlock();
  std::unique_ptr<Memory> memory = pool_.reserve_(device, round_up(capacity, kHugePage));
  lock.lock();
  block_ = &pool_.blocks_.emplace_back();
  block_->memory = std::move(memory);
}

BufferView StagingPool::Lease::take(int device, size_t capacity, size_t used,
                                    const std::shared_ptr<StagingReaders>& readers) {
  if (!is_held_) {
    if (!take_again(device, capacity)) take_another(device, capacity, used);
    is_held_ = true;
    if (block_->readers != readers) block_->readers = readers;
  }

  Memory& memory = *block_->memory;
  if (block_->committed < used) {
    const size_t end = std::min(round_up(used, kHugePage), memory.size());
    memory.commit(block_->committed, end - block_->committed);
    block_->committed = end;
  }
  return {memory.base(), capacity, &memory};
}

}  // namespace xfer::impl
