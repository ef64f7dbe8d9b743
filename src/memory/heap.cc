#include "memory/heap.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "core/error.h"
#include "core/settings.h"
#include "core/text.h"
#include "device/gpu/pinned_pages.h"
#include "memory/blocks.h"
#include "memory/child_tracker.h"
#include "memory/release_listener.h"
#include "memory/segment.h"

namespace xfer::impl {
namespace {

/// A buffer of at least this size gets a huge page.
constexpr size_t kLargeBuffer = kMiB;
/// The first segment for small buffers is short, because its table has an entry for each page.
constexpr size_t kFirstSegmentOfPages = 64 * kMiB;

/// Append-only: an entry is written before the count that makes it visible.
class SegmentList {
 public:
  static constexpr size_t kCapacity = 4096;

  std::span<Segment* const> all() const {
    return std::span(segments_).first(count_.load(std::memory_order_acquire));
  }

  void append(std::unique_ptr<Segment> segment) {
    const size_t count = count_.load(std::memory_order_relaxed);
    if (count == kCapacity) {
      fail(XFER_OUT_OF_MEMORY,
           "the process has {} segments, the most; raise XFER_ALLOC_SEGMENT_SIZE", count);
    }
    segments_[count] = segment.release();
    count_.store(count + 1, std::memory_order_release);
  }

 private:
  std::array<Segment*, kCapacity> segments_{};
  std::atomic<size_t> count_{0};
};

constinit SegmentList segments;

struct Location {
  Segment* segment = nullptr;
  size_t offset = 0;
};

Location find(const void* address) {
  for (Segment* const segment : segments.all()) {
    if (const auto offset = segment->offset_of(address)) return {segment, *offset};
  }
  return {};
}

[[noreturn]] void fail_inside(const void* address) {
  fail(XFER_INVALID_ARGUMENT, "{} is inside a buffer; pass the pointer that xfer_alloc gave",
       address);
}

void require_room(const Device& owner, size_t bytes) {
  if (const uint64_t room = std::min(owner.free_bytes(), kTiB); bytes > room) {
    fail(XFER_OUT_OF_MEMORY, "{} were asked for, and {} has room for {}", format_size(bytes),
         owner.name(), format_size(room));
  }
}

void require_limit(const Device& owner, size_t bytes, uint64_t held, uint64_t limit) {
  if (limit != 0 && held + bytes > limit) {
    fail(XFER_OUT_OF_MEMORY, "{} were asked for, {} holds {} already, and XFER_MEMORY_LIMIT is {}",
         format_size(bytes), owner.name(), format_size(held), format_size(limit));
  }
}

void require_within(std::string_view name, const void* address, size_t bytes, size_t offset,
                    size_t end) {
  if (offset >= end) {
    fail(XFER_INVALID_ARGUMENT, "{} ({}) is in no xfer_alloc buffer; was it freed?", name, address);
  }
  if (bytes > end - offset) {
    fail(XFER_INVALID_ARGUMENT, "{} ({}) needs {} bytes, and its xfer_alloc buffer ends after {}",
         name, address, bytes, end - offset);
  }
}

std::byte* allocate_block(const Device& owner, size_t bytes, int device) {
  require_room(owner, bytes);
  require_limit(owner, bytes, allocated_in_blocks(device), process_settings().memory_limit);
  std::unique_ptr<Memory> memory = owner.reserve(bytes);
  std::byte* const data = memory->base();
  add_block(data, bytes, StandaloneRegion::Origin::kAllocated, std::move(memory));
  return data;
}

const Memory* memory_outside_segments(std::string_view name, const std::byte* data, size_t bytes) {
  if (const std::optional<StandaloneRegion> block = find_block(data)) {
    const size_t offset = data - block->data;
    if (block->origin == StandaloneRegion::Origin::kAllocated) {
      require_within(name, data, bytes, offset, block->bytes);
    }
    // A buffer that is only partly registered counts as unregistered.
    if (bytes <= block->bytes - offset) return block->memory.get();
  }
  return find_foreign(name, data, bytes);
}

/// The allocator behind xfer_alloc, for the devices that have segments.
class Heap {
 public:
  static Heap& get() {
    static auto* const instance = new Heap;
    return *instance;
  }

  std::byte* allocate(size_t bytes, int device, Inheritance inheritance, size_t block_size) {
    reclaim_from_children();
    const Location location = reserve(bytes, device, block_size);
    try {
      location.segment->memory().commit(location.offset, bytes);
    } catch (...) {
      release(location, bytes);
      throw;
    }
    const std::scoped_lock lock(mutex_);
    location.segment->mark_buffer(location.offset, bytes);
    if (inheritance == Inheritance::kShared && device == XFER_HOST) {
      inheritable_[{location.segment, location.offset + bytes}] = location.offset;
    }
    return location.segment->memory().base() + location.offset;
  }

  void deallocate(Location location, const void* address) {
    reclaim_from_children();
    std::unique_lock lock(mutex_);
    const size_t end = location.segment->buffer_end(location.offset);
    if (end == 0) {
      fail(XFER_INVALID_ARGUMENT, "{} is not allocated; was it freed already?", address);
    }
    if (!location.segment->starts_buffer(location.offset)) fail_inside(address);
    const size_t bytes = end - location.offset;
    location.segment->unmark_buffer(location.offset, bytes);
    inheritable_.erase({location.segment, end});
    if (const auto held = holds_.find({location.segment, end}); held != holds_.end()) {
      held->second.freed_at = location.offset;
      return;
    }
    lock.unlock();
    free_range(location, bytes);
  }

  std::shared_ptr<const void> hold(Location location) {
    std::unique_lock lock(mutex_);
    const BufferEnd buffer{location.segment, location.segment->buffer_end(location.offset)};
    ++holds_[buffer].count;
    lock.unlock();
    return {location.segment, [this, buffer](const void* /*segment*/) { release_hold(buffer); }};
  }

 private:
  using BufferEnd = std::pair<Segment*, size_t>;

  struct Holds {
    size_t count = 0;
    std::optional<size_t> freed_at;  ///< The buffer's offset, once its user has freed it.
  };

  /// A forked child. It holds a reference to each buffer that it shares.
  struct Child {
    ChildTracker tracker;
    std::vector<BufferEnd> buffers;
  };

  Heap() {
    // Registers the fork handlers of fork.h first, so that the handlers below run outside them.
    const ForkGuard first;
    ::pthread_atfork([] { get().prepare_fork(); }, [] { get().resume_parent(); },
                     [] { get().enter_child(); });
  }

  void prepare_fork() {
    mutex_.lock();
    forget_gone_children();
    is_sharing_ = false;
    for (const auto& [buffer, offset] : inheritable_) {
      // The process that allocated an inherited buffer has a ChildTracker, which this child
      // inherits too.
      if (buffer.first->inherited()) continue;
      if (!std::exchange(is_sharing_, true)) children_.emplace_back();
      children_.back().buffers.push_back(buffer);
      ++holds_[buffer].count;
    }
  }

  void resume_parent() {
    if (is_sharing_) children_.back().tracker.leave_to_child();
    mutex_.unlock();
  }

  void enter_child() {
    for (Segment* const segment : segments.all()) {
      if (segment->memory().device() != XFER_HOST) continue;
      size_t gap = 0;
      for (auto each = inheritable_.lower_bound({segment, 0});
           each != inheritable_.end() && each->first.first == segment; ++each) {
        segment->hide_from_child(gap, each->second);
        gap = each->first.second;
      }
      segment->hide_from_child(gap, segment->memory().size());
    }
    mutex_.unlock();
  }

  /// The caller holds the mutex.
  void forget_gone_children() {
    children_.remove_if([this](const Child& child) {
      if (!child.tracker.is_child_gone()) return false;
      for (const BufferEnd& buffer : child.buffers) drop_hold(buffer);
      return true;
    });
  }

  /// The caller holds the mutex.
  void drop_hold(BufferEnd buffer) {
    if (--holds_[buffer].count > 0) return;
    if (const auto offset = holds_.extract(buffer).mapped().freed_at) {
      unheld_.emplace_back(buffer, *offset);
    }
  }

  /// Unlocks first, because releasing pages is slow and may call a GPU driver.
  void free_unheld(std::unique_lock<std::mutex> lock) {
    const auto unheld = std::exchange(unheld_, {});
    lock.unlock();
    for (const auto& [buffer, offset] : unheld) {
      free_range({buffer.first, offset}, buffer.second - offset);
    }
  }

  void reclaim_from_children() {
    std::unique_lock lock(mutex_);
    forget_gone_children();
    free_unheld(std::move(lock));
  }

  void release_hold(BufferEnd buffer) {
    std::unique_lock lock(mutex_);
    drop_hold(buffer);
    free_unheld(std::move(lock));
  }

  void free_range(Location location, size_t bytes) {
    if (Memory& memory = location.segment->memory(); !location.segment->inherited()) {
      ReleaseListener::notify_all({memory.base() + location.offset, bytes, &memory});
      memory.decommit(location.offset, round_up(bytes, location.segment->block_size()));
    }
    release(location, bytes);
  }

  Location reserve(size_t bytes, int device, size_t block_size) {
    const Settings settings = process_settings();
    const Device& owner = find_device(device);
    const bool is_small = block_size < kHugePage;
    if (!is_small) require_room(owner, bytes);
    std::unique_lock lock(mutex_);
    for (;;) {
      require_limit(owner, bytes, held_[device], settings.memory_limit);
      size_t in_full_segments = 0;
      for (Segment* const segment : segments.all()) {
        if (segment->memory().device() != device || segment->block_size() != block_size ||
            segment->inherited())
          continue;
        in_full_segments += segment->memory().size();
        if (const auto offset = segment->reserve(bytes)) {
          held_[device] += bytes;
          return {segment, *offset};
        }
      }
      // Powers of two keep the segments few when oversized buffers come in growing sizes.
      size_t size =
          bytes <= settings.alloc_segment_size ? settings.alloc_segment_size : std::bit_ceil(bytes);
      if (is_small) size = std::min(size, std::max(kFirstSegmentOfPages, in_full_segments));
      // Reserving memory is slow, so the lock is released. At worst, two threads each add a
      // segment.
      lock.unlock();
      std::unique_ptr<Memory> memory = owner.reserve(size);
      log(LogLevel::kDebug, "new segment of {} on {}", format_size(size), owner.name());
      lock.lock();
      // Appended under the lock, so that no child inherits the mapping without finding it in the
      // list.
      segments.append(std::make_unique<Segment>(std::move(memory), block_size));
    }
  }

  void release(Location location, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    location.segment->release(location.offset, bytes);
    held_[location.segment->memory().device()] -= bytes;
  }

  std::mutex mutex_;              ///< Held across a fork. Locked before any fork-safe mutex.
  std::map<int, uint64_t> held_;  ///< Bytes, by device.
  std::map<BufferEnd, Holds> holds_;
  std::vector<std::pair<BufferEnd, size_t>> unheld_;  ///< Freed buffers, and their offsets.
  std::map<BufferEnd, size_t> inheritable_;           ///< Live shared buffers, and their offsets.
  std::list<Child> children_;
  bool is_sharing_ = false;  ///< The last of `children_` belongs to the fork in progress.
};

}  // namespace

std::byte* allocate(size_t bytes, int device, Inheritance inheritance, size_t alignment) {
  const Device& owner = find_device(device);
  if (bytes == 0) return nullptr;
  const bool is_small = bytes < kLargeBuffer && alignment <= page_size() && device == XFER_HOST &&
                        inheritance == Inheritance::kShared;
  return owner.has_segments()
             ? Heap::get().allocate(bytes, device, inheritance, is_small ? page_size() : kHugePage)
             : allocate_block(owner, bytes, device);
}

void deallocate(const void* address) {
  if (address == nullptr) return;
  const Location location = find(address);
  if (location.segment != nullptr) {
    Heap::get().deallocate(location, address);
    return;
  }
  if (const auto block = take_block(address, StandaloneRegion::Origin::kAllocated)) {
    ReleaseListener::notify_all({block->data, block->bytes, block->memory.get()});
    return;
  }
  if (const auto block = find_block(address);
      block && block->origin == StandaloneRegion::Origin::kAllocated) {
    fail_inside(address);
  }
  fail(XFER_INVALID_ARGUMENT, "{} did not come from xfer_alloc, or was freed already", address);
}

void register_range(std::byte* data, size_t bytes) {
  if (bytes == 0) fail(XFER_INVALID_ARGUMENT, "bytes is 0; register at least one");
  const BufferView buffer = locate("ptr", data, bytes);
  if (find(data).segment != nullptr) {
    fail(XFER_INVALID_ARGUMENT, "{} is from xfer_alloc, and needs no registration",
         static_cast<const void*>(data));
  }
  // If the range is already a block, add_block() reports the error.
  const bool is_foreign = buffer.on_device() && !find_block(data);
  add_block(data, bytes, StandaloneRegion::Origin::kRegistered,
            is_foreign ? find_device(buffer.device()).adopt(data, bytes) : nullptr);
  if (!buffer.on_device()) PinnedPages::get().add_range(data, bytes, Access::kReadWrite);
}

void deregister_range(const void* address) {
  const std::optional<StandaloneRegion> block =
      take_block(address, StandaloneRegion::Origin::kRegistered);
  if (!block) fail(XFER_INVALID_ARGUMENT, "{} does not start a registered range", address);
  ReleaseListener::notify_all({block->data, block->bytes, block->memory.get()});
  if (!block->memory) PinnedPages::get().remove_range(block->data, block->bytes);
}

const Memory* memory_behind(std::string_view name, const void* address, size_t bytes) {
  if (address == nullptr) {
    fail(XFER_INVALID_ARGUMENT, "{} is null; pass host or device memory of {} bytes", name, bytes);
  }
  const auto [segment, offset] = find(address);
  if (segment == nullptr)
    return memory_outside_segments(name, static_cast<const std::byte*>(address), bytes);
  require_within(name, address, bytes, offset, segment->buffer_end(offset));
  if (!segment->inherited()) return &segment->memory();
  // A forked child has the pages but not their descriptor, so it cannot send them zero-copy.
  if (segment->memory().device() != XFER_HOST) {
    fail(XFER_INVALID_ARGUMENT, "{} ({}) is device memory of the parent process", name, address);
  }
  return nullptr;
}

BufferView registered_range_at(const void* address) {
  const auto [segment, offset] = find(address);
  if (segment == nullptr) {
    const std::optional<StandaloneRegion> block = find_block(address);
    return block ? BufferView{block->data, block->bytes, block->memory.get()} : BufferView();
  }
  const size_t end = segment->buffer_end(offset);
  if (offset >= end || segment->inherited()) return {};
  size_t start = round_down(offset, segment->block_size());
  // Another thread may free the buffer meanwhile.
  while (start > 0 && segment->buffer_end(start - 1) == end) start -= segment->block_size();
  return {segment->memory().base() + start, end - start, &segment->memory()};
}

std::shared_ptr<const void> hold(const BufferView& buffer) {
  const Location location = find(buffer.data);
  if (location.segment != nullptr) return Heap::get().hold(location);
  const std::optional<StandaloneRegion> block = find_block(buffer.data);
  return block ? block->memory : nullptr;
}

}  // namespace xfer::impl
