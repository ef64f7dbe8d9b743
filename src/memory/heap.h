#pragma once

// The heap behind xfer_alloc, which takes buffers from the process's segments. All functions are
// thread-safe.
//
// A segment stays mapped until the process ends, though its pages are released as its buffers are
// freed. Peers can therefore keep their mappings of it, and locate() needs no lock. For GPU buffers
// see blocks.h.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "core/sizes.h"
#include "memory/buffer_view.h"

namespace xfer::impl {

/// Whether a child forked during a host buffer's lifetime shares the buffer. If it does, the
/// buffer's pages and addresses stay reserved until the child has gone, even if the buffer is
/// freed. A child inherits nothing else of a segment.
enum class Inheritance : uint8_t { kNone, kShared };

/// `alignment` is a power of two up to 2 MiB. Small shared host buffers that need no more than a
/// page's alignment lie side by side. Any other buffer has its huge pages to itself.
std::byte* allocate(size_t bytes, int device, Inheritance inheritance = Inheritance::kNone,
                    size_t alignment = kHugePage);
void deallocate(const void* address);

/// Classifies the memory that a caller passed as the argument `name`. Throws if `address` is null,
/// or if the range is in a segment but not within one buffer.
const Memory* memory_behind(std::string_view name, const void* address, size_t bytes);

/// The buffer with its memory_behind().
inline BufferView locate(std::string_view name, const void* address, size_t bytes) {
  if (bytes == 0) return {};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): inputs are only ever read.
  return {static_cast<std::byte*>(const_cast<void*>(address)), bytes,
          memory_behind(name, address, bytes)};
}

void register_range(std::byte* data, size_t bytes);
void deregister_range(const void* address);

/// The xfer_alloc buffer or the registered range that contains `address`. Empty if there is none.
BufferView registered_range_at(const void* address);

/// Returns a reference to the xfer_alloc buffer that contains `buffer`. While the reference lives,
/// freeing that buffer neither releases its pages nor lets its addresses be reused. For registered
/// device memory, the reference keeps the Memory alive but not the pages. Null for other memory.
std::shared_ptr<const void> hold(const BufferView& buffer);

}  // namespace xfer::impl
