#include "transport/channel.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/prefetch.h"
#include "device/pinned_pages.h"

namespace xfer::impl {
namespace {

[[noreturn]] void fail_malformed(int peer) {
  throw Error(XFER_PEER_FAILED,
              fmt::format("rank {} sent a message that lies outside its shared memory", peer),
              {peer});
}

}  // namespace

Channel::Channel(Transport& transport, int peer, Traffic traffic, std::atomic<uint64_t>& bytes_sent,
                 uint64_t count_from)
    : transport_(&transport),
      peer_(peer),
      peer_state_(&transport.state(peer)),
      doorbell_(&transport.doorbells(peer)[traffic]),
      bytes_sent_(&bytes_sent),
      reserved_(count_from),
      published_(count_from),
      known_released_(count_from),
      popped_(count_from),
      released_(count_from) {
  Transport::Ends ends = transport.open(peer, traffic);
  out_ = ends.out;
  in_ = ends.in;
  carrier_ = std::move(ends.carrier);
  if (carrier_) carrier_->count_from(count_from);
}

uint64_t Channel::reserve(const Label& label, const Parts& parts, Carriage carriage) {
  Cell& cell = out_->cells[++reserved_ % Outbox::kCells];
  if (carriage == Carriage::kInline) {
    std::byte* to = cell.payload.data();
    for (const Buffer& part : parts) to = std::copy_n(part.data, part.bytes, to);
  } else if (carrier_) {
    cell.places = {std::bit_cast<uint64_t>(parts[0].data), std::bit_cast<uint64_t>(parts[1].data)};
  } else {
    for (size_t i = 0; i < kParts; ++i) {
      const Buffer& part = parts[i];
      if (part.bytes == 0) continue;
      const uint64_t index = index_of(*part.memory);
      cell.places[i] = index << Cell::kOffsetBits | (part.data - part.memory->base());
    }
    if (const uint64_t frees = host_frees(); out_->frees.load(std::memory_order_relaxed) != frees) {
      out_->frees.store(frees, std::memory_order_relaxed);
    }
  }
  cell.label = label;
  cell.element_bytes = static_cast<uint32_t>(parts[0].bytes);
  cell.scale_bytes = static_cast<uint32_t>(parts[1].bytes);
  cell.carriage = carriage;
  bytes_sent_->store(bytes_sent_->load(std::memory_order_relaxed) + parts[0].bytes + parts[1].bytes,
                     std::memory_order_relaxed);
  return reserved_;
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

void Channel::read_head(const Cell& cell) {
  const size_t element_bytes = cell.element_bytes;
  const size_t scale_bytes = cell.scale_bytes;
  const Carriage carriage = cell.carriage;
  head_.label = cell.label;
  head_.lent = carriage == Carriage::kLent;
  if (carriage == Carriage::kInline) {
    if (element_bytes + scale_bytes > Cell::kInlineBytes) fail_malformed(peer_);
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a receiver only reads the parts.
    auto* const payload = const_cast<std::byte*>(cell.payload.data());
    head_.parts = {Buffer{payload, element_bytes}, Buffer{payload + element_bytes, scale_bytes}};
  } else {
    head_.parts = {resolve(cell.places[0], element_bytes), resolve(cell.places[1], scale_bytes)};
    // The kernels prefetch for themselves once they are under way.
    for (const Buffer& part : head_.parts) {
      if (!part.on_device()) prefetch_for_reading(part.data, std::min(part.bytes, kKiB));
    }
  }
  has_head_ = true;
}

Buffer Channel::resolve(uint64_t place, size_t bytes) {
  if (bytes == 0) return {};
  const auto index = static_cast<uint32_t>(place >> Cell::kOffsetBits);
  const uint64_t offset = place & ((uint64_t{1} << Cell::kOffsetBits) - 1);
  const Memory& memory = attach(index);
  if (offset + bytes > memory.size()) fail_malformed(peer_);
  if (PinnedPages::is_in_use()) {
    memory.note_loan(offset, bytes, in_->frees.load(std::memory_order_relaxed));
  }
  return {memory.base() + offset, bytes, &memory};
}

}  // namespace xfer::impl
