#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "net/acceptor.h"
#include "tensor/remote/session.h"

namespace xfer::impl::tensor {

/// The target's side of an endpoint, which exposes memory and accepts initiators. It is used on the
/// loop's thread only.
class RmaServer {
 public:
  RmaServer(EventLoop& loop, const Settings& settings, const std::string& secret, FramePool& pool,
            NotificationQueue& notifications);
  RmaServer(const RmaServer&) = delete;
  RmaServer& operator=(const RmaServer&) = delete;

  void listen(FileDescriptor socket) { acceptor_.listen(std::move(socket)); }

  /// Returns the region's key.
  std::string expose(const BufferView& buffer, bool is_writable);
  void revoke(const std::string& key);
  /// After revoke(): whether an initiator may still write the region.
  bool is_in_doubt(const std::string& key);

  /// Stops accepting initiators, and revokes all regions.
  void close();
  /// After close(): whether no write is in doubt, and all replies have arrived.
  bool finish();
  bool has_writes_in_doubt() const { return !writes_in_doubt_.empty(); }
  /// Leaks the memory of the writes still in doubt, so that it is never reused.
  void quarantine_writes_in_doubt();

 private:
  /// A write by an initiator on this host that was in progress when its region was revoked.
  struct WriteInDoubt {
    std::string key;
    std::shared_ptr<const MemoryRegion> region;  ///< Keeps its memory from being reused.
    uint64_t session = 0;
    uint64_t attachment = 0;
  };

  void on_connection(std::unique_ptr<Connection> connection, const std::string& message);
  void poll_writes_in_doubt();

  Session::Regions regions_;
  Session::Context context_;
  std::map<uint64_t, Session> sessions_;
  uint64_t sessions_made_ = 0;
  std::list<WriteInDoubt> writes_in_doubt_;
  Timer timer_;
  Acceptor acceptor_;
};

}  // namespace xfer::impl::tensor
