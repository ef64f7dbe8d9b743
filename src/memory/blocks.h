#pragma once

// The buffers that lie in no segment: those of xfer_alloc on a card, where each is an allocation of
// its own, and registered ranges. Peers give one back as it goes. All of this is thread-safe.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "device/device.h"

namespace xfer::impl {

struct Block {
  enum class Origin : uint8_t { kAllocated, kRegistered };

  std::byte* data = nullptr;
  size_t bytes = 0;
  Origin origin = Origin::kAllocated;
  std::shared_ptr<const Memory> memory;  ///< Null for host memory.
};

/// `memory` may be null. Throws if the range overlaps another block.
void add_block(std::byte* data, size_t bytes, Block::Origin origin, std::unique_ptr<Memory> memory);

/// The block that starts at `address`, if it has that origin.
std::optional<Block> take_block(const void* address, Block::Origin origin);

/// An allocated block is found by all of its memory, which may go on past its bytes.
std::optional<Block> find_block(const void* address);

uint64_t allocated_in_blocks(int device);

}  // namespace xfer::impl
