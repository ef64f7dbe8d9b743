#include "transport/link/replay_buffer.h"

#include <sys/mman.h>

#include <array>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "core/os/fork.h"
#include "core/sizes.h"
#include "memory/copy.h"

namespace xfer::impl {
namespace {

/// Short enough for the fabric to send eagerly, so that a replay does not wait for a reader.
constexpr size_t kBlockBytes = (64 * kKiB) - kCacheLine;

}  // namespace

struct ReplayBuffer::Block {
  std::array<std::byte, kBlockBytes> bytes;
  Block* next = nullptr;
};

/// The process's spare blocks. The last one freed is the first one taken, since it may be in the
/// cache.
class ReplayBuffer::BlockPool {
 public:
  static BlockPool& get() {
    static auto* const instance = new BlockPool;
    return *instance;
  }

  Block* take() {
    std::unique_lock lock(mutex_);
    void* pages = spare_;
    if (spare_ != nullptr) {
      spare_ = spare_->next;
      --count_;
    } else {
      lock.unlock();
      pages = ::mmap(nullptr, sizeof(Block), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                     -1, 0);
      if (pages == MAP_FAILED) fail_errno("keeping a copy of what is sent");
    }
    return new (pages) Block;
  }

  void give_back(Block* block) {
    const std::scoped_lock lock(mutex_);
    if (count_ == kMaxSpare) {
      ::munmap(block, sizeof(Block));
      return;
    }
    block->next = std::exchange(spare_, block);
    ++count_;
  }

 private:
  static constexpr size_t kMaxSpare = 16 * kMiB / sizeof(Block);

  std::mutex& mutex_ = make_fork_safe_mutex();
  Block* spare_ = nullptr;
  size_t count_ = 0;
};

void ReplayBuffer::append(Pieces pieces, size_t bytes, bool may_borrow) {
  const uint64_t last = end_ + bytes;
  for (const BufferView& piece : pieces) {
    const uint64_t start = end_;
    const uint64_t stop = std::min(last, start + piece.bytes);
    for (end_ = std::clamp(begin_, start, stop); end_ < stop;) {
      if (oldest_ == nullptr) oldest_start_ = end_;
      const size_t offset = (end_ - oldest_start_) % kBlockBytes;
      if (offset == 0)
        newest_ = (oldest_ == nullptr ? oldest_ : newest_->next) = BlockPool::get().take();
      const size_t length = std::min(stop - end_, kBlockBytes - offset);
      const Loan copy{end_, piece.slice(end_ - start, length), &newest_->bytes[offset]};
      if (may_borrow && piece.bytes >= kLeastBorrowed) {
        loans_.push_back(copy);
      } else {
        copy_and_wait({copy.to, length}, copy.from);
      }
      end_ += length;
    }
  }
}

void ReplayBuffer::copy_borrowed(size_t bytes) {
  for (size_t copied = 0; copied < bytes && !loans_.empty(); loans_.pop_back()) {
    const Loan& loan = loans_.back();
    copy_and_wait({loan.to, loan.from.bytes}, loan.from);
    copied += loan.from.bytes;
  }
}

void ReplayBuffer::release(uint64_t position) {
  if (position <= begin_) return;
  begin_ = position;
  std::erase_if(loans_,
                [&](const Loan& loan) { return loan.position + loan.from.bytes <= begin_; });
  for (; oldest_ != nullptr && begin_ >= std::min(end_, oldest_start_ + kBlockBytes);
       oldest_start_ += kBlockBytes) {
    BlockPool::get().give_back(std::exchange(oldest_, oldest_->next));
  }
}

Pieces ReplayBuffer::read(uint64_t position, std::span<BufferView> pieces) {
  copy_borrowed();
  size_t count = 0;
  uint64_t start = oldest_start_;
  for (Block* block = oldest_; block != nullptr && count < pieces.size();
       block = block->next, start += kBlockBytes) {
    const uint64_t from = std::max(position, start);
    const uint64_t to = std::min(end_, start + kBlockBytes);
    if (from < to) pieces[count++] = {&block->bytes[from - start], to - from};
  }
  return pieces.first(count);
}

}  // namespace xfer::impl
