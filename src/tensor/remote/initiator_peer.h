#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/os/shared_file.h"
#include "tensor/remote/endpoint_context.h"
#include "tensor/remote/rma_control_block.h"
#include "tensor/remote/rma_target.h"
#include "tensor/tensor.pb.h"
#include "transport/link/peer_connections.h"

namespace xfer::impl::tensor {

/// A target's state for one initiator: the connections, and what the initiator has attached. It
/// belongs to the loop's thread.
///
/// It lasts until the control link goes down, which on one host proves that the initiator has died
/// or has stopped writing.
class InitiatorPeer {
 public:
  using Regions = std::map<std::string, std::shared_ptr<const MemoryRegion>>;

  /// What all initiators of a target share.
  struct Target {
    EndpointContext& context;
    std::string secret;
    FabricAccess fabric;
    NotificationQueue& notifications;
    Regions regions;  ///< By key.
  };

  /// An attachment of a revoked region, which the initiator may still be using.
  struct Withdrawn {
    uint64_t attachment = 0;
    bool is_rdma = false;  ///< Otherwise it is mapped.
  };

  /// `on_gone` must not destroy the peer at once.
  InitiatorPeer(const Target& target, int64_t id, std::function<void()> on_gone);
  InitiatorPeer(const InitiatorPeer&) = delete;
  InitiatorPeer& operator=(const InitiatorPeer&) = delete;
  ~InitiatorPeer();

  void offer(const wire::Hello& hello, std::unique_ptr<MessageSocket> socket) {
    connections_.offer(hello, std::move(socket));
  }

  /// Takes a region away from the initiator.
  std::vector<Withdrawn> withdraw(const MemoryRegion& region);
  bool may_be_using(const Withdrawn& withdrawn) const;

  /// Abandons the frame in progress, without another look at its memory.
  void stop_serving() { target_.reset(); }
  /// For closing: stops serving, and says whether the last replies have arrived.
  bool finish();

 private:
  struct Attachment {
    const MemoryRegion* region = nullptr;
    std::optional<uint32_t> slot;
    bool has_rdma_key = false;
  };

  RmaControlBlock& control_block() const {
    return *reinterpret_cast<RmaControlBlock*>(control_file_->base());
  }

  void beat();
  void on_lane_change();
  void on_message(const std::string& message);
  void answer(const proto::Query& query);
  void attach(const proto::Query& query, proto::Response& response, Descriptors& descriptors);
  std::optional<uint32_t> export_segment(uint64_t attachment, const BufferView& buffer,
                                         proto::Response& response, Descriptors& descriptors);
  void give_rdma_key(uint64_t number, Attachment& attachment, proto::Response& response);
  void detach(uint64_t attachment, RmaTarget::Removal cause);

  const Target& shared_;
  Doorbell doorbell_;
  EventLoop loop_;
  Timer timer_{loop_};
  PeerConnections connections_;
  std::vector<proto::Query> early_;  ///< The attachments asked for before the lane has connected.
  std::unique_ptr<SharedFile> control_file_;
  std::optional<RmaTarget> target_;
  bool has_stopped_ = false;
  std::map<uint64_t, Attachment> attachments_;
  std::set<uint64_t> revoked_keys_;  ///< Until the initiator has detached them.
};

}  // namespace xfer::impl::tensor
