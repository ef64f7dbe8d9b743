#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "trace/cycle_counter.h"
#include "transport/channel/bounce_buffer.h"
#include "transport/channel/message.h"
#include "transport/link/resumable_connection.h"

namespace xfer::impl {

/// Carries a channel's messages over a connection, for a peer that cannot map this rank's memory.
///
/// It makes progress only when called, on the caller's thread. A payload is written straight from
/// its buffer, and stays in the connection until the receiver supplies a destination.
class StreamChannel {
 public:
  struct Received {
    uint64_t bytes = 0;
    /// The cycles for which a payload had begun to arrive, and its rest had not. A sender has the
    /// whole payload ready by then, so this measures the link, and not how late the peer is.
    uint64_t stalled = 0;
    uint64_t stalled_bytes = 0;  ///< Those that arrived in that time.
  };

  /// Receiving a payload longer than `max_payload` is an error that blames the peer.
  StreamChannel(ResumableConnection& connection, int peer, size_t max_payload)
      : connection_(connection), peer_(peer), max_payload_(max_payload) {}
  StreamChannel(const StreamChannel&) = delete;
  StreamChannel& operator=(const StreamChannel&) = delete;
  ~StreamChannel() { cancel(); }

  /// Must precede any other use.
  void count_from(uint64_t number) {
    sent_ = written_cells_ = stamped_ = popped_ = released_ = number;
  }

  /// A cell that is not inline has its Parts as its payload.
  SendQueue& send_queue() { return send_queue_; }

  bool has_rdma() const { return connection_.kind() == TransportKind::kFabric; }
  /// Whether the network would read or write `buffer` in place. Device memory needs that.
  bool moves_in_place(const BufferView& buffer) { return connection_.moves_in_place(buffer); }
  /// Lets the network read a block of staging in place.
  void register_memory(const std::shared_ptr<Memory>& memory);
  /// After a failure: returns once the network has let go of the callers' memory.
  void cancel() { connection_.cancel(); }

  /// Allows message `number` to be written with Connection::write_corked().
  void cork(uint64_t number) { corked_ = number; }
  /// Writes what it can of the published cells. Throws if the peer can no longer take data.
  void write();
  /// Like write(), and also gets back the memory that the connection has borrowed.
  void flush();
  /// The number of messages written in full, whose cells and memory can be reused.
  uint64_t sent() const { return sent_; }

  /// The next message, or null until its header has arrived.
  const Message* peek();
  /// Reads that message's payload, and returns whether it is complete. The payload goes to the
  /// first call's `into`. If that is null it goes to the bounce buffer, which the previous message
  /// may have to release first.
  bool fetch(const BufferView& into);
  void pop();
  void release() { ++released_; }

  /// The payloads that fetch() has completed since the last call.
  Received take_received() { return std::exchange(received_, {}); }

  /// Set once peek() or fetch() has failed for good.
  const Error* end() const { return end_ ? &*end_ : nullptr; }

  /// Arranges for the doorbell to ring once any read or write that blocked since the last call to
  /// this function can make progress.
  void wake_on_progress();

 private:
  /// Lets one system call read a small message together with its header.
  static constexpr size_t kReadAhead = 4 * kKiB;

  /// Precedes each payload on the wire.
  struct FrameHeader {
    MessageHeader header;
    uint32_t element_bytes;
    uint32_t scale_bytes;
    uint64_t acknowledged;
  };
  /// The `element_bytes` of a frame that has no message, and only acknowledges.
  static constexpr uint32_t kNoMessage = UINT32_MAX;

  bool is_published(uint64_t number) const;
  /// The acknowledgement that goes with a message. The first call fixes it.
  uint64_t stamp(uint64_t number);
  void acknowledge();
  /// Returns whether no frame from acknowledge() is left to write.
  bool finish_acknowledging();
  void note_written(size_t bytes);
  void drop_unsent();
  std::byte* take_bounce_buffer(size_t bytes);
  /// Reads to `into`, and any excess to the read-ahead buffer. Returns the amount
  /// read to `into`, or nothing if no data arrived.
  std::optional<size_t> read(const BufferView& into);
  Error why_ended() const;

  SendQueue send_queue_{};
  ResumableConnection& connection_;
  int peer_;
  size_t max_payload_;

  uint64_t sent_ = 0;
  uint64_t written_cells_ = 0;  ///< The connection may have borrowed those after `sent_`.
  size_t written_ = 0;          ///< Bytes written of the next message, including its frame header.
  uint64_t position_ = 0;       ///< All bytes written.
  /// By cell. Once the connection has been given a header, that must not change.
  struct Outgoing {
    uint64_t acknowledged = 0;
    uint64_t end = 0;  ///< As `position_`.
  };
  std::array<Outgoing, SendQueue::kCells> outgoing_{};
  uint64_t stamped_ = 0;     ///< The last cell whose `acknowledged` is set.
  uint64_t idle_polls_ = 0;  ///< How often flush() has waited for an acknowledgement in vain.
  bool owes_acknowledgement_ = false;
  FrameHeader acknowledgement_{};
  size_t acknowledgement_left_ = 0;
  bool wants_write_ = false;
  std::optional<uint64_t> corked_;
  struct RegisteredBlock {
    std::shared_ptr<Memory> memory;
    std::shared_ptr<const void> registration;
  };
  std::vector<RegisteredBlock> registered_;

  std::array<std::byte, kReadAhead> ahead_{};
  size_t ahead_first_ = 0;
  size_t ahead_end_ = 0;
  bool wants_read_ = false;
  std::optional<Error> end_;

  bool has_head_ = false;
  Message head_;
  BufferView destination_;
  size_t fetched_ = 0;
  CycleCounter cycles_;
  uint64_t stalled_since_ = 0;  ///< 0 unless the payload being fetched has stalled.
  size_t stalled_at_ = 0;       ///< `fetched_` at that time.
  Received received_;
  BounceBuffer bounce_buffer_;
  std::shared_ptr<const void> bounce_registration_;
  uint64_t popped_ = 0;
  uint64_t released_ = 0;
};

}  // namespace xfer::impl
