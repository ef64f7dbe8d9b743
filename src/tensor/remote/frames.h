#pragma once

// What goes through a connection: a header, a description, and a payload. The target answers each
// frame with one of its own, in order.

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "tensor/copy_engine.h"
#include "transport/link/resumable_connection.h"
#include "transport/worker/backoff.h"

namespace xfer::impl::tensor {

// Either end may be the one that finds these.
inline Error revoked() { return {XFER_REVOKED, "the owner has revoked the handle"}; }
inline Error cancelled() { return {XFER_CANCELLED, "the request was cancelled"}; }

/// The fixed-size start of a frame.
struct Header {
  static constexpr uint32_t kMaxDescription = kMiB;

  enum Kind : uint32_t {  // NOLINT(performance-enum-size): the wire's.
    kRead = 1,            ///< Described by a pattern, as are the next two.
    kWrite,
    kAdd,
    kNotify,  ///< Described by its text.
    kReply,   ///< Described by the failure's text, if there is one.
  };

  uint32_t kind = 0;
  int32_t code = 0;  ///< An addition's type, or a reply's status.
  uint64_t request = 0;
  uint64_t attachment = 0;
  uint32_t description_bytes = 0;
  uint32_t payload_bytes = 0;
  uint64_t acknowledged = 0;  ///< See ResumableConnection::take_acknowledgement().
};

/// A pool of staging buffers, each used for one frame whose payload cannot move in place.
class FramePool {
 public:
  using Block = std::unique_ptr<std::array<std::byte, StridedPattern::kMaxBytes>>;

  /// It keeps no more than `bytes` of idle buffers.
  explicit FramePool(uint64_t bytes) : most_(bytes / StridedPattern::kMaxBytes) {}

  Block take();
  void give_back(Block block);

 private:
  size_t most_;
  std::mutex mutex_;
  std::vector<Block> spare_;
};

/// The pieces of one frame that have yet to be sent or received.
class Remainder {
 public:
  bool is_empty() const { return next_ == pieces_.size(); }
  Pieces pieces() const { return std::span(pieces_).subspan(next_); }

  void clear();
  void append(const void* data, size_t bytes);
  /// False, and appends nothing, if the pattern is on a device or too finely cut.
  bool append_in_place(const BufferView& buffer, const StridedPattern& pattern);
  IoResult move(ResumableConnection& connection, bool writing, bool may_borrow = false);
  void skip(size_t left);

 private:
  std::vector<BufferView> pieces_;
  size_t next_ = 0;
};

/// Writes one frame at a time to a connection, without blocking.
class FrameWriter {
 public:
  FrameWriter(ResumableConnection& connection, FramePool& pool)
      : connection_(connection), pool_(pool) {}

  bool is_idle() const { return rest_.is_empty(); }

  /// While it is idle. They fill in the header's sizes. With `may_borrow`, the connection may
  /// read `from` until the peer has acknowledged it.
  void start(Header header, std::string_view description);
  void start(Header header, std::string_view description, const BufferView& from,
             const StridedPattern& pattern, bool may_borrow);

  IoResult advance();
  /// Goes on from a copy of what it has yet to read.
  void let_go() { replace_rest(true); }
  /// Goes on with zeros for the rest of the payload, which it does not read again.
  void pad_with_zeros() { replace_rest(false); }

 private:
  void lead_with(Header header, std::string_view description);
  void replace_rest(bool keeps_payload);

  ResumableConnection& connection_;
  FramePool& pool_;
  std::string lead_;
  FramePool::Block block_;
  bool may_borrow_ = false;  ///< No large piece is the writer's own, which the next frame reuses.
  Remainder rest_;
};

/// The result of one attempt to make progress on a connection.
struct Attempt {
  bool has_moved = false;
  bool wants_to_read = false;
  bool wants_to_write = false;
};

inline Backoff make_backoff(const ResumableConnection& connection) {
  return {ClockSource::of_system(), *connection.doorbell().doorbell, Duration::max(), false};
}

/// Reads one frame at a time from a connection, without blocking.
class FrameReader {
 public:
  enum class Event : uint8_t {
    kNothing,
    kMoved,
    kDescribed,  ///< The header and the description have come. Unless placed, a payload is dropped.
    kComplete,
    kEnded,
  };

  FrameReader(ResumableConnection& connection, FramePool& pool)
      : connection_(connection), pool_(pool) {}

  /// Throws if a header is malformed.
  Event advance();

  const Header& header() const { return header_; }
  const std::string& description() const { return description_; }

  /// After kDescribed. The pattern has the payload's size.
  void place(const BufferView& to, StridedPattern pattern, AddedAs added_as);
  /// After kComplete: moves a payload that was staged to its place.
  void deliver();
  /// Drops the rest of the payload.
  void let_go();

 private:
  enum class Stage : uint8_t { kBetween, kHeader, kDescription, kUnplaced, kPayload };

  struct Staged {
    BufferView to;
    StridedPattern pattern;
    AddedAs added_as;
  };

  IoResult read();
  void stage_rest(size_t bytes);

  ResumableConnection& connection_;
  FramePool& pool_;
  Stage stage_ = Stage::kBetween;
  Header header_;
  std::string description_;
  FramePool::Block block_;
  std::optional<Staged> staged_;
  std::array<std::byte, 4 * kKiB> ahead_{};
  std::span<const std::byte> unread_;  ///< Of `ahead_`.
  Remainder rest_;
};

}  // namespace xfer::impl::tensor
