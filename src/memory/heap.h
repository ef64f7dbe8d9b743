#pragma once

// The process's segments, from which xfer_alloc takes its buffers. All of this is thread-safe.
//
// A segment stays until the process ends, though its pages go back as its buffers are freed. So
// peers keep their mappings of it, and locate() needs no lock. A card's buffers are in blocks.h.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "memory/buffer.h"

namespace xfer::impl {

/// Whether a child that is forked while a host buffer lives shares it. If so, the buffer's pages
/// and addresses stay its own until the child has gone, even if it is freed. A child gets nothing
/// else of a segment.
enum class Inheritance : uint8_t { kNone, kShared };

std::byte* allocate(size_t bytes, int device, Inheritance inheritance = Inheritance::kNone);
void deallocate(const void* address);

/// Finds out what kind of memory a caller passed as the argument `name`. Throws if it is null, or
/// if it is in a segment and not within one buffer.
Buffer locate(std::string_view name, const void* address, size_t bytes);

void register_range(std::byte* data, size_t bytes);
void deregister_range(const void* address);

/// While the result lives, freeing the xfer_alloc buffer that `buffer` lies in neither returns its
/// pages nor lets its addresses be handed out again. The same keeps registered device memory's
/// Memory, but not its pages. Null for any other memory.
std::shared_ptr<const void> hold(const Buffer& buffer);

}  // namespace xfer::impl
