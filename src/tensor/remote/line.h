#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "core/os/fork.h"
#include "net/connection.h"
#include "net/pending_rpcs.h"
#include "tensor/remote/rma_initiator.h"
#include "transport/worker/worker.h"

namespace xfer::impl::tensor {

/// The state that an endpoint shares with its links, which may outlive the endpoint.
struct EndpointContext {
  explicit EndpointContext(Settings given)
      : settings(std::move(given)), pool(settings.staging_size) {
    loop.start();
  }
  ~EndpointContext() { loop.stop(); }

  ForkGuard fork_guard;
  Settings settings;
  std::shared_ptr<Worker> worker = Worker::of_this_process();
  EventLoop loop;
  FramePool pool;
};

/// How to reach a target.
struct Route {
  std::vector<Address> addresses;  ///< They are tried in order; a local one leads to shared memory.
  std::string secret;
  std::optional<Address> local;  ///< Its local socket, if it is on this host.
};

/// An initiator's connections to one target: the pipe, and a control connection whose messages
/// overtake the data. It is thread-safe, and is made on another thread than the loop's.
class Line {
 public:
  /// They come on the loop's thread.
  struct Events {
    std::function<void(uint64_t request)> on_cancelled;
    /// The target has died or stopped serving, so no write of this initiator's lands any more.
    std::function<void()> on_dead;
  };

  Line(EndpointContext& context, Route route, bool tries_fabric, Events events);
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() { close(); }

  Pipe& pipe() const { return *pipe_; }
  RmaControlBlock* shared_block() const {
    return shared_ != nullptr ? &shared_->shared_block() : nullptr;
  }
  const std::atomic<bool>& is_down() const { return is_down_; }

  /// Throws unless the region has `bytes`.
  std::shared_ptr<const RemoteKey> attach(const proto::Handle& handle, uint64_t bytes);
  void detach(uint64_t attachment);
  void cancel(uint64_t request);

 private:
  void open(const std::vector<Address>& addresses, const std::string& secret, bool tries_fabric);
  std::vector<FileDescriptor> join(const proto::HelloReply& hello_reply, const Address& address,
                                   const std::string& secret, Time deadline);
  void close();
  void send(const proto::Query& query);
  void on_message(const std::string& message);
  void on_closed(const CloseReason& closing);
  /// Looks for proof of the target's end, that many times.
  void check_target(int times);
  void map(RemoteKey& rkey, const proto::Response& response, Access access);

  EndpointContext& context_;
  Route route_;
  Events events_;
  EventLoop loop_;
  std::unique_ptr<Timer> check_;         ///< The loop's.
  std::unique_ptr<Connection> control_;  ///< The loop's.
  std::unique_ptr<Pipe> pipe_;           ///< Set on the loop's thread.
  ShmPipe* shared_ = nullptr;
  std::atomic<bool> is_down_{false};
  PendingRpcs<proto::Response> pending_rpcs_;
  std::mutex attaching_;  ///< So that descriptors are taken in order.
};

}  // namespace xfer::impl::tensor
