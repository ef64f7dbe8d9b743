#pragma once

#include <deque>
#include <memory>

#include "transport/fabric/endpoint.h"

namespace xfer::impl {

/// A bounded number of RDMA operations to one peer, which end in the order of their starts. The
/// network reads or writes registered memory in place, and other memory through the domain's
/// buffers. Use it under the endpoint's mutex.
class RdmaWindow {
 public:
  explicit RdmaWindow(FabricEndpoint& endpoint) : endpoint_(endpoint) {}

  /// Returns how many bytes of the access have been started. 0 means that there is no room now.
  size_t start(uint64_t client, fi_addr_t peer, const RemoteAccess& access);
  /// Completes the oldest operations, as far as they have succeeded. Returns their bytes.
  size_t retire();

  bool is_empty() const { return entries_.empty(); }
  bool has_failed() const;
  /// Whether any operation is in flight.
  bool is_busy() const;

  /// Forgets all operations, and returns true, unless one in flight writes to the peer or uses the
  /// caller's memory.
  bool try_clear();
  /// See Connection::take_lost_writes().
  bool take_lost_writes() { return std::exchange(has_lost_writes_, false); }

 private:
  struct Entry {
    Connection::Completion state() const { return operation->state; }

    RemoteAccess access;
    std::shared_ptr<FabricEndpoint::Operation> operation;
  };

  bool overlaps_write(const RemoteAccess& access) const;

  FabricEndpoint& endpoint_;
  std::deque<Entry> entries_;
  size_t bytes_ = 0;
  bool has_lost_writes_ = false;
};

}  // namespace xfer::impl
