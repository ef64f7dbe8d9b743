#include "memory/segment.h"

#include <sys/mman.h>

#include <bit>

namespace xfer::impl {

Segment::Segment(std::unique_ptr<Memory> memory, size_t block_size)
    : memory_(std::move(memory)),
      block_shift_(std::countr_zero(block_size)),
      blocks_(memory_->size() / block_size),
      ends_(memory_->size() / block_size) {
  if (memory_->device() == XFER_HOST) ::madvise(memory_->base(), memory_->size(), MADV_DOFORK);
}

void Segment::hide_from_child(size_t start, size_t end) const {
  start = round_up(start, kHugePage);
  end = round_down(end, kHugePage);
  if (start >= end) return;
  std::byte* const gap = memory_->base() + start;
  if (::mmap(gap, end - start, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED,
             -1, 0) == MAP_FAILED) {
    ::mprotect(gap, end - start, PROT_NONE);
  }
}

bool Segment::starts_buffer(size_t offset) const {
  const size_t end = buffer_end(offset);
  return end != 0 && offset % block_size() == 0 && (offset == 0 || buffer_end(offset - 1) != end);
}

std::optional<size_t> Segment::reserve(size_t bytes) {
  const auto block = blocks_.allocate(divide_up(bytes, block_size()));
  return block ? std::optional(*block * block_size()) : std::nullopt;
}

void Segment::release(size_t offset, size_t bytes) {
  blocks_.free(offset / block_size(), divide_up(bytes, block_size()));
}

void Segment::set_ends(size_t offset, size_t bytes, size_t end) {
  for (size_t block = offset / block_size(); block < divide_up(offset + bytes, block_size());
       ++block) {
    ends_[block].store(end, std::memory_order_relaxed);
  }
}

}  // namespace xfer::impl
