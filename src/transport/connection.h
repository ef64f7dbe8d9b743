#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/settings.h"
#include "memory/buffer_view.h"
#include "net/io_result.h"

namespace xfer::impl {

/// The buffers of one read or write, in order. None is empty.
using Pieces = std::span<const BufferView>;

inline size_t total_bytes(Pieces pieces) {
  size_t total = 0;
  for (const BufferView& piece : pieces) total += piece.bytes;
  return total;
}

/// An RDMA read or write of the peer's memory.
struct RemoteAccess {
  bool is_write = false;
  BufferView local;
  uint64_t address = 0;
  uint64_t key = 0;
};

/// The data connection to one peer, which shared memory, TCP and the fabric each implement: an
/// ordered stream of bytes in each direction and, with RDMA, access to the peer's memory. No
/// function blocks, and one thread uses a connection at a time.
///
/// A connection may break. Its users have it through a ResumableConnection, which then goes on over
/// a new one.
class Connection {
 public:
  static constexpr size_t kMaxPieces = 48;

  enum class Completion : uint8_t { kPending, kDone, kFailed };

  Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  virtual ~Connection() = default;

  virtual TransportKind kind() const = 0;

  // These return how many bytes are complete. Work on the rest may have begun, so the next call
  // must pass it again. Only a connection with RDMA takes device memory.
  virtual IoResult write(Pieces pieces) = 0;
  virtual IoResult read(Pieces pieces) = 0;
  /// Like write(), but may hold the data back, for under a second, to send it with the next write.
  virtual IoResult write_corked(Pieces pieces) { return write(pieces); }

  /// Arranges for the connection's doorbell to ring once a read or a write may make progress.
  virtual void wake_for(bool reading, bool writing) = 0;
  /// Whether a read would make progress.
  virtual bool has_input() = 0;
  /// How many of the written bytes will never have to be sent again, as far as the transport knows.
  virtual uint64_t confirmed_bytes() const { return 0; }

  /// Polled while closing: whether all that was written has reached the peer's host. It may discard
  /// incoming data.
  virtual Completion flush() = 0;
  /// The peer has closed its end or died. Reads end once they have taken what has arrived.
  virtual void on_peer_gone() {}

  // The rest is for RDMA.

  /// Whether the network would move `buffer` in place. Registers it if need be.
  virtual bool moves_in_place(const BufferView& /*buffer*/) { return false; }
  /// Treats the library's own `buffer` like registered memory while the result lives.
  virtual std::shared_ptr<const void> register_memory(const BufferView& /*buffer*/) {
    return nullptr;
  }
  /// Starts an access to as many bytes as there is room for. Overlapping writes keep their order.
  virtual IoResult start_access(const RemoteAccess& /*access*/) { return {0, true}; }
  virtual Completion finish_accesses() { return Completion::kDone; }
  /// Polled once in each heartbeat: whether operations are in flight, and none has ended since.
  virtual bool is_stuck() { return false; }

  /// Gives up the reads, writes and accesses that are not complete, which may break the connection.
  /// Returns whether the network has let go of their memory.
  virtual bool cancel() { return true; }
  /// Makes the network let go at once, in both directions. That breaks all connections on the NIC.
  virtual void fence() {}
  /// Whether a write has failed that may yet land, unless the peer fences. True at most once.
  virtual bool take_lost_writes() { return false; }
};

}  // namespace xfer::impl
