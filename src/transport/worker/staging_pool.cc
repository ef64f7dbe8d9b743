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

StagingPool::Block* StagingPool::find_free(int device, size_t capacity, size_t used) {
  // Prefer the block that needs the fewest new pages, and then the one that wastes the least.
  const auto cost = [used](const Block& block) {
    return std::tuple(used - std::min(used, block.committed), block.committed,
                      block.memory->size());
  };
  Block* best = nullptr;
  for (Block& block : blocks_) {
    if (block.is_held) continue;
    std::erase_if(block.reads, [](const PendingRead& read) { return read.has_ended(); });
    if (block.reads.empty() && block.fits(device, capacity) &&
        (best == nullptr || cost(block) < cost(*best))) {
      best = &block;
    }
  }
  return best;
}

BufferView StagingPool::Lease::take(int device, size_t capacity, size_t used) {
  if (!is_held_) {
    std::unique_lock lock(pool_.mutex_);
    if (block_ == nullptr || block_->tenure != tenure_ || !block_->fits(device, capacity)) {
      block_ = pool_.find_free(device, capacity, used);
    }
    if (block_ == nullptr) {
      lock.unlock();
      std::unique_ptr<Memory> memory = pool_.reserve_(device, round_up(capacity, kHugePage));
      lock.lock();
      block_ = &pool_.blocks_.emplace_back(Block{std::move(memory)});
    }
    tenure_ = ++block_->tenure;
    is_held_ = block_->is_held = true;
  }

  Memory& memory = *block_->memory;
  if (block_->committed < used) {
    const size_t end = std::min(round_up(used, kHugePage), memory.size());
    memory.commit(block_->committed, end - block_->committed);
    block_->committed = end;
  }
  return {memory.base(), capacity, &memory};
}

void StagingPool::Lease::give_back(std::span<const PendingRead> reads) {
  if (!std::exchange(is_held_, false)) return;
  const std::scoped_lock lock(pool_.mutex_);
  block_->reads.assign(reads.begin(), reads.end());
  block_->is_held = false;
}

}  // namespace xfer::impl
