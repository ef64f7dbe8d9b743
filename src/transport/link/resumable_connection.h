#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "core/os/doorbell.h"
#include "transport/connection.h"
#include "transport/link/replay_buffer.h"
#include "transport/link/stall_detector.h"

namespace xfer::impl {

struct WriteOptions {
  bool may_cork = false;
  /// Large pieces stay valid and unchanged for as long as ResumableConnection::borrowed() says.
  bool may_borrow = false;
};

/// A stream that outlives the Connections that carry it. When one breaks, the next *generation*
/// goes on from the last byte that each end has read, so no byte is lost or doubled. For that it
/// keeps what it writes, until the peer acknowledges it.
///
/// It has two users. The first moves data, on one thread at a time, and sees a broken connection
/// only as a delay. The second, on the event loop, supplies the connections. It uses no socket.
class ResumableConnection {
 public:
  using Completion = Connection::Completion;

  /// The most unacknowledged bytes before a write has to wait.
  static constexpr uint64_t kWindow = 16 * kMiB;

  /// They are called under a lock, on any thread.
  struct Events {
    std::function<void()> on_broken;
    std::function<void()> on_acknowledgement_due;
  };

  ResumableConnection(DoorbellRef doorbell, Events events)
      : doorbell_(doorbell), events_(std::move(events)) {}

  // For the user that moves data. See Connection.

  /// kAuto until the first generation is connected.
  TransportKind kind() const { return kind_; }
  uint32_t generation() const { return generation_; }
  /// Valid once it is connected.
  DoorbellRef doorbell() const { return doorbell_; }
  /// Set before a read or a write ends.
  std::optional<Error> failure() const;

  IoResult write(Pieces pieces, WriteOptions options = {});
  IoResult read(Pieces pieces);
  void wake_for(bool reading, bool writing);

  /// How many of the last bytes written may still be read from the writer's memory. It falls as the
  /// peer acknowledges them, and is 0 after copy_borrowed() or cancel().
  uint64_t borrowed() const;
  void copy_borrowed(size_t bytes = SIZE_MAX);
  /// For the writer to put in its next frame, and the peer's reader to pass to acknowledge(). That
  /// is sooner and cheaper than an acknowledgement on the control link.
  uint64_t take_acknowledgement();
  void acknowledge(uint64_t peer_received);

  bool moves_in_place(const BufferView& buffer);
  std::shared_ptr<const void> register_memory(const BufferView& buffer);
  /// It ends unless `generation` is the current one. A key is valid for one generation.
  IoResult start_access(const RemoteAccess& access, uint32_t generation);
  /// Fails if any access since the last call may not have taken place.
  Completion finish_accesses();

  /// Returns once the network has let go of the memory of whatever is not complete. That takes
  /// a quarter of a second at most. The stream goes on from the last byte that was complete.
  void cancel();
  /// Whether an RDMA write has failed that may yet land.
  bool has_lost_writes();

  // For the user that supplies connections.

  /// Stops using the current generation, and returns how much has been read.
  uint64_t suspend();
  bool is_suspended() const;
  /// Like cancel(), but does not wait: it returns false, or else fences.
  bool try_cancel(bool may_fence);
  /// Whether the peer has to fence, because of lost writes. True once for them.
  bool take_lost_writes();
  void fence();

  /// Goes on over `next`, whose doorbell may be its own. Throws if `peer_received` is impossible.
  void resume(std::unique_ptr<Connection> next, uint32_t generation, uint64_t peer_received,
              std::optional<DoorbellRef> doorbell = std::nullopt);
  /// Sends more of what the peer has missed. Returns whether any is left.
  bool replay();

  /// No generation follows. What has arrived on the last can still be read, until cut().
  void end(const Error& error);
  void cut();

  uint64_t received() const;
  /// For a heartbeat; see StallDetector.
  uint64_t take_offered();
  /// `is_beat` must be true once in each heartbeat.
  ConnectionActivity activity(bool is_beat);

  /// Polled while closing: whether all that was written has reached the peer's host or never will.
  bool flush();

 private:
  bool is_usable() const { return current_ && !is_suspended_ && !is_cut_; }
  IoResult when_unusable() const { return {0, failure_.has_value()}; }
  IoResult on_ended();
  IoResult try_write(Pieces pieces, bool may_cork);
  /// Writes to the current generation.
  IoResult send(Pieces pieces, bool may_cork);
  IoResult send_missed();
  /// For a transport that takes no device memory.
  IoResult move_through_host(bool writing, Pieces pieces);

  DoorbellRef doorbell_;
  Events events_;
  std::atomic<TransportKind> kind_{TransportKind::kAuto};
  std::atomic<uint32_t> generation_{0};

  mutable std::mutex mutex_;
  std::unique_ptr<Connection> current_;
  bool is_suspended_ = false;
  bool is_cut_ = false;
  bool is_flushing_ = false;  ///< Input is discarded, and so never counts as received.
  std::optional<Error> failure_;

  // Positions in the outgoing stream. What has been written ends at `replay_.end()`.
  ReplayBuffer replay_;
  uint64_t base_ = 0;  ///< Where the current generation began.
  /// How far the current generation has got. It is behind during a replay, and ahead if the peer
  /// has read bytes that the last generation did not get to count as written.
  uint64_t sent_ = 0;
  uint64_t acknowledged_ = 0;
  uint64_t uncorked_ = 0;
  bool was_blocked_ = false;
  bool has_refused_write_ = false;

  uint64_t received_ = 0;
  uint64_t reported_ = 0;  ///< What was received when `on_acknowledgement_due` was last called.
  uint64_t unacknowledged_cost_ = 0;

  bool has_accesses_ = false;
  bool has_failed_accesses_ = false;
  bool has_lost_writes_ = false;
  bool must_report_lost_writes_ = false;
};

}  // namespace xfer::impl
