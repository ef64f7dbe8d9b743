#pragma once

#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/bootstrap.pb.h"
#include "core/error.h"
#include "core/os/fork.h"
#include "net/acceptor.h"

namespace xfer::impl {

/// The rendezvous server: it serves the all-gathers of one job's start-up, on its own thread. Every
/// rank connects to it, including a rank in the same process. It listens until all have connected.
///
/// If the ranks offer relays, it replaces a long reply with a Redirect to a relay. The bytes that
/// it sends then grow linearly with the number of ranks, not quadratically.
class RendezvousServer {
 public:
  /// How many ranks get the items from the server itself, and from each relay.
  static constexpr size_t kFanOut = 8;
  /// A reply of up to this size is sent directly, without a Redirect.
  static constexpr size_t kShortReply = 1024;

  struct ListenSockets {
    std::vector<FileDescriptor> now;
    /// These listen only if ranks are still missing after a second. A job that turns out to be on
    /// one host thus usually opens no port to the network.
    std::vector<FileDescriptor> late;
  };

  /// The server closes if no rank connects within `timeout`.
  RendezvousServer(ListenSockets listeners, const Credentials& credentials, Duration timeout);
  RendezvousServer(const RendezvousServer&) = delete;
  RendezvousServer& operator=(const RendezvousServer&) = delete;
  /// Waits briefly for the other ranks to read their last replies.
  ~RendezvousServer();

  /// Makes the destructor skip its wait. For an owner that knows the rendezvous to be abandoned.
  void abandon() { is_dismissed_ = true; }

  bool is_over() const { return over_.wait_for(Duration()) == std::future_status::ready; }
  /// Whether it has ever lacked a descriptor for a connection. Any thread may call it.
  bool has_lacked_descriptors() const { return has_lacked_descriptors_; }
  bool inherited() const { return fork_guard_.inherited(); }
  uint64_t bytes_sent();

 private:
  struct Client {
    std::unique_ptr<MessageSocket> connection;
    std::optional<std::string> item;
    std::optional<Address> relay;
    wire::Redirect redirect;
    bool may_fetch = false;  ///< Whether it may request the last round's items.
  };

  void on_accept(std::unique_ptr<MessageSocket> connection, const std::string& message);
  void on_message(int rank, const std::string& message);
  void on_closed(int rank);
  bool has_descriptors_for(int ranks, size_t connected);
  void build_relay_trees();
  void finish_round();
  Error timeout_error(double waited) const;
  void fail_all(const Error& error);

  ForkGuard fork_guard_;
  EventLoop loop_;
  Acceptor acceptor_;
  std::vector<FileDescriptor> late_listeners_;
  Timer late_timer_;
  Timer deadline_;
  int size_ = 0;
  int first_rank_ = 0;  ///< The first rank to connect, which set `size_`.
  std::map<int, Client> clients_;
  int items_ = 0;
  bool has_relays_ = false;
  std::shared_ptr<const std::string> reply_;  ///< Holds the last round's items.
  int disconnects_ = 0;
  bool is_dismissed_ = false;
  std::atomic<bool> has_lacked_descriptors_{false};
  std::string failure_;  ///< Once the rendezvous has failed, the reply to every request.
  std::promise<void> set_over_;
  std::future<void> over_;
};

}  // namespace xfer::impl
