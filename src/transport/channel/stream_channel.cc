#include "transport/channel/stream_channel.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "memory/copy.h"

namespace xfer::impl {
namespace {

static_assert(std::endian::native == std::endian::little, "the wire is little-endian");

/// Later frames wait for the next write, so that their acknowledgements are fresh.
constexpr size_t kLongestWrite = kMiB;
/// After so many polls in which nothing has moved, each further one copies some borrowed memory.
constexpr uint64_t kIdlePolls = 4;
constexpr size_t kCopiedInOnePoll = 32 * kKiB;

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

uint64_t StreamChannel::stamp(uint64_t number) {
  uint64_t& acknowledged = outgoing_[number % SendQueue::kCells].acknowledged;
  if (number > stamped_) {
    stamped_ = number;
    acknowledged = connection_.take_acknowledgement();
    owes_acknowledgement_ = false;
  }
  return acknowledged;
}

void StreamChannel::write() {
  while (finish_acknowledging() && is_published(written_cells_ + 1)) {
    std::array<FrameHeader, Connection::kMaxPieces / (1 + kParts)> frames;
    PieceList list(written_);
    size_t bytes = 0;
    uint64_t number = written_cells_;
    for (FrameHeader& frame : frames) {
      if (!is_published(++number)) break;
      if (bytes >= kLongestWrite && number > stamped_ && !has_rdma()) break;
      Cell& cell = send_queue_.cells[number % SendQueue::kCells];
      frame = {cell.header, cell.element_bytes, cell.scale_bytes, stamp(number)};
      list.add({reinterpret_cast<std::byte*>(&frame), sizeof frame});
      Parts parts{BufferView{cell.payload.data(), payload_of(cell)}};
      if (cell.protocol != Protocol::kInline)
        std::memcpy(static_cast<void*>(&parts), cell.payload.data(), sizeof parts);
      for (const BufferView& part : parts) list.add(part);
      bytes += payload_of(cell);
    }
    const bool may_cork = corked_ == written_cells_ + 1 && !is_published(written_cells_ + 2);
    const IoResult result = connection_.write(list.pieces(), {may_cork, true});
    const bool had_lent = sent_ < written_cells_;
    note_written(result.bytes);
    if (result.ended) drop_unsent();
    if (!had_lent && bytes < ReplayBuffer::kLeastBorrowed) sent_ = written_cells_;
    if (result.bytes == 0) {
      wants_write_ = !result.ended;
      return;
    }
  }
}

void StreamChannel::flush() {
  write();
  if (owes_acknowledgement_ && !has_head_ && ahead_first_ == ahead_end_) acknowledge();
  if (sent_ == written_cells_) return;
  // Behind a message that has yet to be fetched, no acknowledgement can be seen.
  if (connection_.borrowed() > 0) peek();
  if (++idle_polls_ > kIdlePolls && !is_published(written_cells_ + 1))
    connection_.copy_borrowed(kCopiedInOnePoll);
  const uint64_t borrowed = connection_.borrowed();
  while (sent_ < written_cells_ &&
         outgoing_[(sent_ + 1) % SendQueue::kCells].end + borrowed <= position_) {
    ++sent_;
  }
}

void StreamChannel::acknowledge() {
  // It cannot go before a frame that the connection has been given.
  if (stamped_ > written_cells_ || acknowledgement_left_ > 0) return;
  owes_acknowledgement_ = false;
  acknowledgement_ = {{}, kNoMessage, 0, connection_.take_acknowledgement()};
  acknowledgement_left_ = sizeof acknowledgement_;
  finish_acknowledging();
}

bool StreamChannel::finish_acknowledging() {
  if (acknowledgement_left_ == 0) return true;
  const BufferView rest{reinterpret_cast<std::byte*>(&acknowledgement_ + 1) - acknowledgement_left_,
                        acknowledgement_left_};
  const IoResult result = connection_.write({&rest, 1});
  position_ += result.bytes;
  acknowledgement_left_ = result.ended ? 0 : acknowledgement_left_ - result.bytes;
  wants_write_ = acknowledgement_left_ > 0;
  return !wants_write_;
}

void StreamChannel::note_written(size_t bytes) {
  position_ += bytes;
  if (bytes > 0) idle_polls_ = 0;
  for (written_ += bytes; is_published(written_cells_ + 1); ++written_cells_) {
    const size_t index = (written_cells_ + 1) % SendQueue::kCells;
    const size_t whole = sizeof(FrameHeader) + payload_of(send_queue_.cells[index]);
    if (written_ < whole) return;
    written_ -= whole;
    outgoing_[index].end = position_ - written_;
  }
}

void StreamChannel::drop_unsent() {
  // A peer may finish and exit without waiting for a header-only message.
  for (written_ = 0; is_published(written_cells_ + 1); ++written_cells_) {
    const size_t index = (written_cells_ + 1) % SendQueue::kCells;
    if (payload_of(send_queue_.cells[index]) > 0) throw why_ended();
    outgoing_[index].end = position_;
  }
  stamped_ = written_cells_;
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
  idle_polls_ = 0;
  ahead_end_ += result.bytes - std::min(result.bytes, into.bytes);
  return std::min(result.bytes, into.bytes);
}

const Message* StreamChannel::peek() {
  if (has_head_) return &head_;
  FrameHeader frame{};
  for (;; ahead_first_ += sizeof frame) {
    while (ahead_end_ - ahead_first_ < sizeof frame) {
      if (!read({})) return nullptr;
    }
    std::memcpy(&frame, ahead_.data() + ahead_first_, sizeof frame);
    connection_.acknowledge(frame.acknowledged);
    if (frame.element_bytes != kNoMessage) break;
  }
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
    if (!more) {
      if (stalled_since_ == 0) {
        stalled_since_ = cycles_.now();
        stalled_at_ = fetched_;
      }
      return false;
    }
    fetched_ += *more;
  }
  received_.bytes += bytes;
  if (stalled_since_ != 0) {
    received_.stalled += cycles_.now() - std::exchange(stalled_since_, 0);
    received_.stalled_bytes += bytes - stalled_at_;
  }
  head_.parts = {destination_.slice(0, elements.bytes),
                 destination_.slice(elements.bytes, scales.bytes)};
  return true;
}

void StreamChannel::pop() {
  has_head_ = false;
  ++popped_;
  if (fetched_ >= ReplayBuffer::kLeastBorrowed && !has_rdma()) owes_acknowledgement_ = true;
  // If more has arrived, one acknowledgement serves for all of it.
  if (owes_acknowledgement_ && ahead_end_ - ahead_first_ <= sizeof(FrameHeader)) acknowledge();
}

void StreamChannel::wake_on_progress() {
  if (sent_ < written_cells_) {
    connection_.copy_borrowed();
    connection_.doorbell().ring();
  }
  const bool reading = std::exchange(wants_read_, false);
  const bool writing = std::exchange(wants_write_, false) && is_published(written_cells_ + 1);
  if (reading || writing) connection_.wake_for(reading, writing);
}

}  // namespace xfer::impl
