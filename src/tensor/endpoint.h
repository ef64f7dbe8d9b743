#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "tensor/remote/notification_queue.h"
#include "tensor/remote/target_peer.h"
#include "tensor/tensor.h"

namespace xfer::impl::tensor {

class RmaServer;
struct MemoryRegion;

/// An attachment that has been asked for. Several can be on their way at once.
struct PendingAttachment {
  /// Call it once.
  Tensor await();

  Layout layout;
  std::shared_ptr<Attachment> attachment;
};

/// The endpoint for one-sided transfers. As a target it exposes this process's memory, and as an
/// initiator it attaches the memory of others. Thread-safe.
class Endpoint {
 public:
  /// An empty `listen` serves this host only. See xfer_endpoint_create().
  Endpoint(const Settings& settings, std::string_view listen);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  /// Returns the handle.
  std::string expose(const Tensor& tensor, bool is_writable) {
    return expose(tensor, register_region(tensor, is_writable));
  }
  /// The two halves of expose(). The first may take seconds, and so must stay off the event loop. A
  /// region may be exposed again once its handle has been revoked.
  std::shared_ptr<const MemoryRegion> register_region(const Tensor& tensor, bool is_writable);
  std::string expose(const Tensor& tensor, std::shared_ptr<const MemoryRegion> region);
  /// Revokes the handle. Returns whether all writes to its memory have stopped already.
  bool try_revoke(std::string_view handle);
  /// Revokes the handle. Returns whether all writes to its memory have stopped by `deadline`.
  bool revoke(std::string_view handle, Time deadline);
  PendingAttachment start_attach(std::string_view handle);
  Tensor attach(std::string_view handle) { return start_attach(handle).await(); }
  std::optional<std::string> take_notification(Time deadline) {
    return notifications_.take(deadline);
  }

  /// Revokes all handles and stops serving. Returns whether no initiator can write any more.
  bool close();

 private:
  std::shared_ptr<TargetPeer> peer_for(const proto::Handle& handle);
  std::vector<Address> addresses_of(const proto::Handle& handle) const;

  std::shared_ptr<EndpointContext> context_;
  proto::Handle base_handle_;  ///< The fields that all its handles share.
  NotificationQueue notifications_;
  std::unique_ptr<RmaServer> server_;  ///< Used on the loop's thread.

  std::mutex mutex_;
  /// By the target's name. A peer is kept while its connections work, so that transfers open none.
  std::map<std::string, std::shared_ptr<TargetPeer>> targets_;
};

}  // namespace xfer::impl::tensor
