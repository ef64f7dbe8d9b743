#include "transport/channel/stream_channel.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "memory/copy.h"

namespace xfer::impl {
namespace {

static_assert(std::endian::native == std::endian::little, "the wire is little-endian");

size_t payload_of(const Cell& cell) { return size_t{cell.element_bytes} + cell.scale_bytes; }

/// Builds a list of pieces, skipping a given number of bytes at the start.
class PieceList {
 public:
  explicit PieceList(size_t skip) : skip_(skip) {}

  void add(const BufferView& piece) {
    const size_t skipped = std::min(skip_, piece.bytes);
    skip_ -= skipped;
    if (skipped < piece.bytes) pieces_[count_++] = piece.slice(skipped, piece.bytes - skipped);
  }

  Pieces pieces() const { return {pieces_.data(), count_}; }

 private:
  std::array<BufferView, Connection::kMaxPieces> pieces_;
  size_t count_ = 0;
  size_t skip_;
};

}  // namespace

bool StreamChannel::is_published(uint64_t number) const {
  return send_queue_.cells[number % SendQueue::kCells].sequence.load(std::memory_order_relaxed) ==
         number;
}

void StreamChannel::register_memory(const std::shared_ptr<Memory>& memory) {
  if (!has_rdma() || std::ranges::count(registered_, memory, &RegisteredBlock::memory) > 0) return;
  if (auto registration =
          connection_.register_memory({memory->base(), memory->size(), memory.get()})) {
    registered_.push_back({memory, std::move(registration)});
  }
}

void StreamChannel::flush() {
  while (is_published(sent_ + 1)) {
    std::array<FrameHeader, Connection::kMaxPieces / (1 + kParts)> frames;
    PieceList list(written_);
    for (size_t i = 0; i < frames.size() && is_published(sent_ + 1 + i); ++i) {
      Cell& cell = send_queue_.cells[(sent_ + 1 + i) % SendQueue::kCells];
      frames[i] = {cell.header, cell.element_bytes, cell.scale_bytes};
      list.add({reinterpret_cast<std::byte*>(&frames[i]), sizeof(FrameHeader)});
      Parts parts{BufferView{cell.payload.data(), payload_of(cell)}};
      if (cell.protocol != Protocol::kInline)
        std::memcpy(static_cast<void*>(&parts), cell.payload.data(), sizeof parts);
      for (const BufferView& part : parts) list.add(part);
    }
    const IoResult result =
        connection_.write(list.pieces(), corked_ == sent_ + 1 && !is_published(sent_ + 2));
    note_written(result.bytes);
    if (result.ended) drop_unsent();
    if (result.bytes == 0) {
      wants_write_ = !result.ended;
      return;
    }
  }
}

void StreamChannel::note_written(size_t bytes) {
  for (written_ += bytes; is_published(sent_ + 1); ++sent_) {
    const size_t whole =
        sizeof(FrameHeader) + payload_of(send_queue_.cells[(sent_ + 1) % SendQueue::kCells]);
    if (written_ < whole) return;
    written_ -= whole;
  }
}

void StreamChannel::drop_unsent() {
  // A peer may finish and exit without waiting for a header-only message.
  for (written_ = 0; is_published(sent_ + 1); ++sent_) {
    if (payload_of(send_queue_.cells[(sent_ + 1) % SendQueue::kCells]) > 0) throw why_ended();
  }
}

Error StreamChannel::why_ended() const {
  return connection_.failure().value_or(
      Error(XFER_PEER_FAILED, fmt::format("the connection to rank {} has closed", peer_), {peer_}));
}

std::optional<size_t> StreamChannel::read(const BufferView& into) {
  // What is left is less than a header.
  std::memmove(ahead_.data(), ahead_.data() + ahead_first_, ahead_end_ - ahead_first_);
  ahead_end_ -= std::exchange(ahead_first_, 0);
  const std::array pieces = {into,
                             BufferView{ahead_.data() + ahead_end_, ahead_.size() - ahead_end_}};
  const IoResult result = connection_.read(Pieces(pieces).subspan(into.bytes == 0 ? 1 : 0));
  wants_read_ = result.bytes == 0 && !result.ended;
  if (result.ended && !end_) end_ = why_ended();
  if (result.bytes == 0) return std::nullopt;
  ahead_end_ += result.bytes - std::min(result.bytes, into.bytes);
  return std::min(result.bytes, into.bytes);
}

const Message* StreamChannel::peek() {
  if (has_head_) return &head_;
  while (ahead_end_ - ahead_first_ < sizeof(FrameHeader)) {
    if (!read({})) return nullptr;
  }
  FrameHeader frame{};
  std::memcpy(&frame, ahead_.data() + ahead_first_, sizeof frame);
  if (size_t{frame.element_bytes} + frame.scale_bytes > max_payload_) {
    throw Error(XFER_PEER_FAILED, fmt::format("rank {} sent a message that is too long", peer_),
                {peer_});
  }
  ahead_first_ += sizeof frame;
  head_ = {frame.header, {BufferView{nullptr, frame.element_bytes}, {nullptr, frame.scale_bytes}}};
  has_head_ = true;
  destination_ = {};
  fetched_ = 0;
  return &head_;
}

std::byte* StreamChannel::take_bounce_buffer(size_t bytes) {
  if (bytes > 4 * kReadAhead && !bounce_registration_ && has_rdma() && popped_ == released_) {
    bounce_registration_ =
        connection_.register_memory({bounce_buffer_.make_registrable(max_payload_), max_payload_});
  }
  return bounce_buffer_.acquire(popped_ + 1, bytes, released_);
}

bool StreamChannel::fetch(const BufferView& into) {
  auto& [elements, scales] = head_.parts;
  const size_t bytes = elements.bytes + scales.bytes;
  if (fetched_ == bytes) return true;
  if (destination_.data == nullptr) {
    destination_ = into.data != nullptr ? into : BufferView{take_bounce_buffer(bytes), bytes};
  }
  if (destination_.data == nullptr) return false;
  const size_t buffered = std::min(bytes - fetched_, ahead_end_ - ahead_first_);
  copy_and_wait(destination_.slice(fetched_, buffered), {ahead_.data() + ahead_first_, buffered});
  ahead_first_ += buffered;
  for (fetched_ += buffered; fetched_ < bytes;) {
    const std::optional<size_t> more = read(destination_.slice(fetched_, bytes - fetched_));
    if (!more) return false;
    fetched_ += *more;
  }
  head_.parts = {destination_.slice(0, elements.bytes),
                 destination_.slice(elements.bytes, scales.bytes)};
  return true;
}

void StreamChannel::pop() {
  has_head_ = false;
  ++popped_;
}

void StreamChannel::wake_on_progress() {
  const bool reading = std::exchange(wants_read_, false);
  const bool writing = std::exchange(wants_write_, false) && is_published(sent_ + 1);
  if (reading || writing) connection_.wake_for(reading, writing);
}

}  // namespace xfer::impl
