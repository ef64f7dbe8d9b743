#include "tensor/remote/frames.h"

#include <algorithm>
#include <utility>

namespace xfer::impl::tensor {

FramePool::Block FramePool::take() {
  const std::scoped_lock lock(mutex_);
  if (spare_.empty()) return std::make_unique_for_overwrite<Block::element_type>();
  Block block = std::move(spare_.back());
  spare_.pop_back();
  return block;
}

void FramePool::give_back(Block block) {
  if (!block) return;
  const std::scoped_lock lock(mutex_);
  if (spare_.size() < most_) spare_.push_back(std::move(block));
}

void Remainder::clear() {
  pieces_.clear();
  next_ = 0;
}

void Remainder::append(const void* data, size_t bytes) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a piece serves both directions.
  if (bytes > 0) pieces_.push_back({static_cast<std::byte*>(const_cast<void*>(data)), bytes});
}

bool Remainder::append_in_place(const BufferView& buffer, const StridedPattern& pattern) {
  // Below this, a system call for every few dozen runs costs more than a copy.
  constexpr size_t kShortestRun = 2 * kKiB;
  if (buffer.on_device()) return false;
  const std::vector<StridedPattern::Run> runs = pattern.runs(8 + (pattern.bytes() / kShortestRun));
  for (const StridedPattern::Run& run : runs) append(buffer.data + run.start, run.bytes);
  return !runs.empty();
}

IoResult Remainder::move(ResumableConnection& connection, bool writing, bool may_borrow) {
  const Pieces some = pieces().first(std::min(pieces().size(), Connection::kMaxPieces));
  const IoResult result =
      writing ? connection.write(some, {.may_borrow = may_borrow}) : connection.read(some);
  skip(result.bytes);
  return result;
}

void Remainder::skip(size_t left) {
  while (left > 0) {
    BufferView& piece = pieces_[next_];
    const size_t bytes = std::min(left, piece.bytes);
    piece = piece.slice(bytes, piece.bytes - bytes);
    left -= bytes;
    if (piece.bytes == 0) ++next_;
  }
}

void FrameWriter::lead_with(Header header, std::string_view description) {
  header.description_bytes = static_cast<uint32_t>(description.size());
  header.acknowledged = connection_.take_acknowledgement();
  may_borrow_ = false;
  lead_.assign(reinterpret_cast<const char*>(&header), sizeof header).append(description);
  rest_.clear();
  rest_.append(lead_.data(), lead_.size());
}

void FrameWriter::start(Header header, std::string_view description) {
  header.payload_bytes = 0;
  lead_with(header, description);
}

void FrameWriter::start(Header header, std::string_view description, const BufferView& from,
                        const StridedPattern& pattern, bool may_borrow) {
  header.payload_bytes = static_cast<uint32_t>(pattern.bytes());
  lead_with(header, description);
  try {
    if (rest_.append_in_place(from, pattern)) {
      may_borrow_ = may_borrow && lead_.size() < ReplayBuffer::kLeastBorrowed;
      return;
    }
    if (!block_) block_ = pool_.take();
    CopyEngine::of_this_thread().pack(block_->data(), from, pattern);
    rest_.append(block_->data(), pattern.bytes());
  } catch (...) {
    rest_.clear();
    throw;
  }
}

IoResult FrameWriter::advance() {
  const IoResult result = rest_.move(connection_, true, may_borrow_);
  if (is_idle()) pool_.give_back(std::move(block_));
  return result;
}

void FrameWriter::replace_rest(bool keeps_payload) {
  if (is_idle()) return;
  connection_.cancel();
  may_borrow_ = false;
  std::string copy;
  for (const BufferView& piece : rest_.pieces()) {
    if (keeps_payload ||
        piece.overlaps({reinterpret_cast<std::byte*>(lead_.data()), lead_.size()})) {
      copy.append(reinterpret_cast<const char*>(piece.data), piece.bytes);
    } else {
      copy.append(piece.bytes, '\0');
    }
  }
  lead_ = std::move(copy);
  rest_.clear();
  rest_.append(lead_.data(), lead_.size());
}

IoResult FrameReader::read() {
  // One system call then reads all of a small frame. RDMA needs to be given the destination.
  if (unread_.empty() && stage_ == Stage::kHeader && connection_.kind() == TransportKind::kTcp) {
    const BufferView room{ahead_.data(), ahead_.size()};
    const IoResult result = connection_.read({&room, 1});
    if (result.bytes == 0) return result;
    unread_ = std::span(ahead_).first(result.bytes);
  }
  if (unread_.empty()) return rest_.move(connection_, false);
  const size_t bytes = std::min(unread_.size(), rest_.pieces().front().bytes);
  std::copy_n(unread_.data(), bytes, rest_.pieces().front().data);
  unread_ = unread_.subspan(bytes);
  rest_.skip(bytes);
  return {bytes};
}

FrameReader::Event FrameReader::advance() {
  if (stage_ == Stage::kBetween) {
    pool_.give_back(std::move(block_));
    staged_.reset();
    rest_.clear();
    rest_.append(&header_, sizeof header_);
    stage_ = Stage::kHeader;
  }
  if (stage_ == Stage::kUnplaced) stage_rest(header_.payload_bytes);
  if (!rest_.is_empty()) {
    const IoResult result = read();
    if (result.ended) return Event::kEnded;
    if (!rest_.is_empty()) return result.bytes > 0 ? Event::kMoved : Event::kNothing;
  }
  rest_.clear();
  if (stage_ == Stage::kPayload) {
    stage_ = Stage::kBetween;
    return Event::kComplete;
  }
  if (stage_ == Stage::kHeader) {
    if (header_.description_bytes > Header::kMaxDescription ||
        header_.payload_bytes > StridedPattern::kMaxBytes) {
      fail(XFER_PEER_FAILED, "the peer sent a malformed frame");
    }
    connection_.acknowledge(header_.acknowledged);
    description_.resize(header_.description_bytes);
    rest_.append(description_.data(), description_.size());
  }
  stage_ = rest_.is_empty() ? Stage::kUnplaced : Stage::kDescription;
  return rest_.is_empty() ? Event::kDescribed : Event::kMoved;
}

void FrameReader::stage_rest(size_t bytes) {
  if (bytes > 0 && !block_) block_ = pool_.take();
  rest_.clear();
  if (bytes > 0) rest_.append(block_->data(), bytes);
  stage_ = Stage::kPayload;
}

void FrameReader::place(const BufferView& to, StridedPattern pattern, AddedAs added_as) {
  if (!added_as && rest_.append_in_place(to, pattern)) {
    stage_ = Stage::kPayload;
    return;
  }
  stage_rest(pattern.bytes());
  staged_ = {to, std::move(pattern), added_as};
}

void FrameReader::deliver() {
  if (const std::optional<Staged> staged = std::exchange(staged_, std::nullopt)) {
    CopyEngine::of_this_thread().unpack(staged->to, staged->pattern, block_->data(),
                                        staged->added_as);
  }
  pool_.give_back(std::move(block_));
}

void FrameReader::let_go() {
  staged_.reset();
  if (stage_ != Stage::kPayload) return;
  connection_.cancel();
  stage_rest(total_bytes(rest_.pieces()));
}

}  // namespace xfer::impl::tensor
