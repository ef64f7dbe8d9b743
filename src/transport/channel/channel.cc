#include "transport/channel/channel.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "core/error.h"
#include "core/log.h"
#include "device/device.h"
#include "device/gpu/pinned_pages.h"
#include "transport/channel/cma.h"

namespace xfer::impl {
namespace {

[[noreturn]] void fail_malformed(int peer) {
  throw Error(XFER_PEER_FAILED,
              fmt::format("rank {} sent a message that lies outside its shared memory", peer),
              {peer});
}

void note_unreadable(int peer, int error) {
  log(LogLevel::kInfo, "the ordinary memory of rank {} is staged, since process_vm_readv says: {}",
      peer, std::generic_category().message(error));
}

}  // namespace

Error zero_copy_revoked(int peer) {
  return {
      XFER_PEER_FAILED, fmt::format("rank {} failed while its data was being read", peer), {peer}};
}

Channel::Channel(Transport& transport, int peer, TrafficClass traffic,
                 std::atomic<uint64_t>& bytes_sent, uint64_t count_from)
    : transport_(&transport),
      peer_(peer),
      peer_state_(&transport.state(peer)),
      doorbell_(transport.doorbell(peer, traffic)),
      bytes_sent_(&bytes_sent),
      reserved_(count_from),
      published_(count_from),
      known_released_(count_from),
      popped_(count_from),
      released_(count_from),
      popped_at_wait_(count_from) {
  Transport::ChannelEnds ends = transport.open(peer, traffic);
  out_ = ends.out;
  in_ = ends.in;
  stream_channel_ = std::move(ends.stream_channel);
  control_block_ = std::move(ends.control_block);
  process_ = ends.process;
  if (stream_channel_) stream_channel_->count_from(count_from);
}

void Channel::offer_cma(size_t max_payload) {
  max_cma_ = max_payload;
  if (process_ == 0) return;
  if (const int error = probe_process(process_, *peer_state_); error != 0) {
    note_unreadable(peer_, error);
    return;
  }
  out_->supports_cma = true;
}

uint64_t Channel::reserve(const MessageHeader& header, const Parts& parts, Protocol protocol) {
  Cell& cell = out_->cells[++reserved_ % SendQueue::kCells];
  if (protocol == Protocol::kInline) {
    fill(cell, parts);
  } else if (stream_channel_) {
    std::memcpy(cell.payload.data(), &parts, sizeof parts);
  } else if (protocol == Protocol::kCma) {
    cell.locations = {std::bit_cast<uint64_t>(parts[0].data),
                      std::bit_cast<uint64_t>(parts[1].data)};
  } else {
    for (size_t i = 0; i < kParts; ++i) {
      if (parts[i].bytes > 0) cell.locations[i] = location_of(parts[i]);
    }
    if (const uint64_t frees = host_frees(); out_->frees.load(std::memory_order_relaxed) != frees) {
      out_->frees.store(frees, std::memory_order_relaxed);
    }
  }
  describe(cell, header, parts, protocol);
  return reserved_;
}

bool Channel::has_arrived(uint64_t count) const {
  if (stream_channel_) return true;
  const uint64_t last = popped_ + count;
  if (in_->cells[last % SendQueue::kCells].sequence.load(std::memory_order_relaxed) != last)
    return false;
  for (uint64_t number = popped_ + 1; number < last; ++number)
    __builtin_prefetch(bytes_of_cell(*in_, number));
  return true;
}

uint64_t Channel::location_of(const BufferView& buffer) {
  const uint64_t index = index_of(*buffer.memory);
  return index << Cell::kOffsetBits | (buffer.data - buffer.memory->base());
}

uint32_t Channel::share(const Memory& memory) {
  const std::optional<uint32_t> index = transport_->share(peer_, memory);
  if (index && memory.device() == XFER_HOST) shared_.emplace_back(&memory, *index);
  return index.value_or(kUnreachable);
}

const Memory& Channel::attach(uint32_t index) {
  for (const auto& [known, memory] : attached_) {
    if (known == index) return *memory;
  }
  const Memory& memory = transport_->attach(peer_, index);
  if (memory.device() == XFER_HOST) attached_.emplace_back(index, &memory);
  return memory;
}

const std::byte* Channel::staged_payload(const Cell& cell) {
  const size_t element_bytes = cell.element_bytes;
  const size_t scale_bytes = cell.scale_bytes;
  if (cell.protocol != Protocol::kBcopy || element_bytes == 0 ||
      (scale_bytes > 0 && cell.locations[1] != cell.locations[0] + element_bytes))
    return nullptr;
  const BufferView payload = resolve(cell.locations[0], element_bytes + scale_bytes);
  if (payload.on_device()) return nullptr;
  prefetch_for_reading(payload.data, std::min(payload.bytes, kKiB));
  return payload.data;
}

void Channel::read_head(const Cell& cell) {
  const size_t element_bytes = cell.element_bytes;
  const size_t scale_bytes = cell.scale_bytes;
  const Protocol protocol = cell.protocol;
  head_.header = cell.header;
  head_.is_zero_copy = protocol >= Protocol::kZcopy;
  if (protocol == Protocol::kInline) {
    if (element_bytes + scale_bytes > Cell::kInlineBytes) fail_malformed(peer_);
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a receiver only reads the parts.
    auto* const payload = const_cast<std::byte*>(cell.payload.data());
    head_.parts = {BufferView{payload, element_bytes},
                   BufferView{payload + element_bytes, scale_bytes}};
  } else if (protocol == Protocol::kCma) {
    if (process_ == 0 || element_bytes == 0 || element_bytes + scale_bytes > max_cma_)
      fail_malformed(peer_);
    head_.parts = {BufferView{std::bit_cast<std::byte*>(cell.locations[0]), element_bytes},
                   BufferView{std::bit_cast<std::byte*>(cell.locations[1]), scale_bytes}};
    is_cma_ = true;
  } else {
    head_.parts = {resolve(cell.locations[0], element_bytes),
                   resolve(cell.locations[1], scale_bytes)};
    // The kernels prefetch for themselves once they are under way.
    for (const BufferView& part : head_.parts) {
      if (!part.on_device()) prefetch_for_reading(part.data, std::min(part.bytes, kKiB));
    }
  }
  has_head_ = true;
}

bool Channel::read_by_cma(std::byte* into) {
  auto& [elements, scales] = head_.parts;
  const size_t bytes = elements.bytes + scales.bytes;
  const uint64_t number = popped_ + 1;
  const bool uses_bounce_buffer = into == nullptr;
  if (uses_bounce_buffer) into = bounce_buffer_.acquire(number, bytes, released_);
  if (into == nullptr) return false;
  int error = 0;
  if (out_->unread.load(std::memory_order_relaxed) != number) {
    const Time start = Clock::now();
    error = read_process_memory(process_, head_.parts, into);
    // Data in the bounce buffer is read a second time, which adds about half, as for staging.
    reading_cost_.add((Clock::now() - start) * (uses_bounce_buffer ? 3 : 2) / 2, bytes);
    out_->reading_cost.store(reading_cost_.value(), std::memory_order_relaxed);
  } else if (in_->copied.load(std::memory_order_acquire) == number) {
    std::copy_n(resolve(in_->copy, bytes).data, bytes, into);
  } else {
    return false;
  }
  // A PID is reused only after the liveness mutex shows the death, so the bytes are the peer's.
  if (peer_state_->liveness.has_holder_died() || !is_zero_copy_valid())
    throw zero_copy_revoked(peer_);
  if (error != 0) {
    // The pages may be a driver's, or the peer may have given up privileges.
    if (out_->supports_cma.exchange(false)) note_unreadable(peer_, error);
    out_->unread = number;
    doorbell_.ring();
    return false;
  }
  elements.data = into;
  scales.data = into + elements.bytes;
  is_cma_ = false;
  return true;
}

bool Channel::copy_failed_cma() {
  const uint64_t number = in_->unread.load(std::memory_order_acquire);
  if (number == out_->copied.load(std::memory_order_relaxed)) return false;
  const Cell& cell = out_->cells[number % SendQueue::kCells];
  if (cell.sequence != number || cell.protocol != Protocol::kCma || is_released(number)) {
    throw Error(XFER_PEER_FAILED, fmt::format("rank {} asked for what it was not lent", peer_),
                {peer_});
  }
  if (!copy_) {
    auto made = find_device(XFER_HOST).reserve(max_cma_);
    made->commit(0, max_cma_);
    copy_ = std::move(made);
  }
  const BufferView copy{copy_->base(), max_cma_, copy_.get()};
  if (!can_reach(copy)) fail(XFER_SYSTEM_ERROR, "no more memory can be shared with rank {}", peer_);
  std::copy_n(std::bit_cast<const std::byte*>(cell.locations[1]), size_t{cell.scale_bytes},
              std::copy_n(std::bit_cast<const std::byte*>(cell.locations[0]), cell.element_bytes,
                          copy.data));
  out_->copy = location_of(copy);
  out_->copied = number;
  doorbell_.ring();
  return true;
}

BufferView Channel::resolve(uint64_t location, size_t bytes) {
  if (bytes == 0) return {};
  const auto index = static_cast<uint32_t>(location >> Cell::kOffsetBits);
  const uint64_t offset = location & ((uint64_t{1} << Cell::kOffsetBits) - 1);
  const Memory& memory = attach(index);
  if (offset + bytes > memory.size()) fail_malformed(peer_);
  if (PinnedPages::is_in_use()) {
    memory.note_zero_copy(offset, bytes, in_->frees.load(std::memory_order_relaxed));
  }
  return {memory.base() + offset, bytes, &memory};
}

}  // namespace xfer::impl
