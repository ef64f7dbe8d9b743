#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "net/connection.h"
#include "tensor/remote/rma_target.h"

namespace xfer::impl::tensor {

/// The target's state for one initiator: the control connection, the pipe, and what the initiator
/// has attached. It belongs to the endpoint's loop.
///
/// It lasts until the initiator closes the control connection, which on one host proves that the
/// initiator has died or has stopped writing.
class Session {
 public:
  using Regions = std::map<std::string, std::shared_ptr<const MemoryRegion>>;

  struct Context {
    const Settings& settings;
    FramePool& pool;
    NotificationQueue& notifications;
    const Regions& regions;  ///< By key.
  };

  /// Sends the HelloReply. `on_closed` may destroy the session.
  Session(const Context& context, uint64_t number, std::unique_ptr<Connection> control,
          const proto::Hello::Open& open, std::function<void()> on_closed);

  void join(uint32_t index, std::unique_ptr<Connection> connection);

  /// Takes a region away from the initiator. Returns the attachment that it may still be writing.
  std::optional<uint64_t> withdraw(const MemoryRegion& region);
  bool may_be_writing(uint64_t attachment) const;

  /// For closing: stops serving, and says whether the last replies have arrived.
  bool finish();

 private:
  struct Attachment {
    const MemoryRegion* region = nullptr;
    std::optional<uint32_t> slot;
  };

  proto::HelloReply open_fabric(const proto::FabricContact& peer);
  void serve(std::unique_ptr<Pipe> pipe);
  void on_message(const std::string& message);
  void attach(const proto::Query& query, proto::Response& response);
  std::optional<uint32_t> export_segment(uint64_t attachment, const BufferView& buffer,
                                         proto::Response& response);
  void detach(uint64_t attachment);

  Context context_;
  // In the order of ending, reversed: a closed control connection says that serving has stopped.
  std::unique_ptr<Connection> control_;
  std::vector<FileDescriptor> sockets_;  ///< Until all have joined.
  std::unique_ptr<Pipe> pipe_;
  ShmPipe* shared_ = nullptr;  ///< The same, if it is one.
  std::optional<RmaTarget> target_;
  std::map<uint64_t, Attachment> attachments_;
};

}  // namespace xfer::impl::tensor
