#include "memory/segment.h"

#include <sys/mman.h>

namespace xfer::impl {

Segment::Segment(std::unique_ptr<Memory> memory)
    : memory_(std::move(memory)),
      blocks_(memory_->size() / kHugePage),
      ends_(memory_->size() / kHugePage) {
  if (memory_->device() == XFER_HOST) ::madvise(memory_->base(), memory_->size(), MADV_DOFORK);
}

void Segment::hide_from_child(size_t offset, size_t bytes) const {
  if (bytes == 0) return;
  std::byte* const start = memory_->base() + offset;
  if (::mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1,
             0) == MAP_FAILED) {
    ::mprotect(start, bytes, PROT_NONE);
  }
}

bool Segment::starts_buffer(size_t offset) const {
  const size_t end = buffer_end(offset);
  return end != 0 && offset % kHugePage == 0 && (offset == 0 || buffer_end(offset - 1) != end);
}

std::optional<size_t> Segment::reserve(size_t bytes) {
  const auto block = blocks_.allocate(divide_up(bytes, kHugePage));
  return block ? std::optional(*block * kHugePage) : std::nullopt;
}

void Segment::release(size_t offset, size_t bytes) {
  blocks_.free(offset / kHugePage, divide_up(bytes, kHugePage));
}

void Segment::set_ends(size_t offset, size_t bytes, size_t end) {
  for (size_t block = offset / kHugePage; block < divide_up(offset + bytes, kHugePage); ++block) {
    ends_[block].store(end, std::memory_order_relaxed);
  }
}

}  // namespace xfer::impl
