#pragma once

#include <rdma/fabric.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "memory/release_listener.h"
#include "net/poller.h"
#include "transport/connection.h"
#include "transport/fabric/domain.h"
#include "transport/fabric/provider_sockets.h"

namespace xfer::impl {

/// How this process's payloads have crossed the fabric, in bytes.
struct FabricCounters {
  static FabricCounters& of_this_process();

  std::atomic<uint64_t> copied{0};    ///< By a processor, to or from the library's buffers.
  std::atomic<uint64_t> in_place{0};  ///< By the network, to or from a caller's own memory.
};

/// The process's reliable, unconnected libfabric endpoint on one NIC, which all connections over
/// that NIC share. It requires little of the provider: messages of 16 KiB, RDMA reads and writes,
/// no order among any of them, and manual progress. The event loop makes progress whenever no
/// caller does.
///
/// Unless a comment says otherwise, callers hold mutex(). The endpoint holds it while it calls its
/// clients.
class FabricEndpoint final : public ReleaseListener,
                             public std::enable_shared_from_this<FabricEndpoint> {
 public:
  /// A send, a receive or an RDMA operation. The endpoint keeps it, and so its memory, while it is
  /// in flight.
  struct Operation {
    fi_context2 scratch{};  ///< Reserved for the provider.
    Connection::Completion state = Connection::Completion::kPending;
    uint64_t client = 0;  ///< 0 for a receive.
    bool is_read = false;
    FabricDomain::BufferLease buffer;
    std::shared_ptr<const FabricDomain::Registration> registration;  ///< If it has no buffer.
  };

  class Client {
   public:
    /// A packet starts with the id of the client that it is for.
    virtual void on_packet(std::span<const std::byte> packet) = 0;
    /// One of the client's operations has ended.
    virtual void on_completion() = 0;
    /// The provider may have room again for what it has refused.
    virtual void on_retry() = 0;
    /// The client has been removed, and all its operations have failed.
    virtual void on_fenced() = 0;

   protected:
    ~Client() = default;
  };

  /// A region that peers may access. Its owner needs no mutex.
  class Exposure {
   public:
    Exposure(std::shared_ptr<FabricEndpoint> endpoint, const BufferView& region, bool is_writable);
    Exposure(const Exposure&) = delete;
    Exposure& operator=(const Exposure&) = delete;
    /// Providers cache registrations, so only a fence is sure to end the peers' access.
    ~Exposure();

    /// The address and the key of the region's first byte, until the next fence.
    std::pair<uint64_t, uint64_t> address_and_key() const;

   private:
    std::shared_ptr<FabricEndpoint> endpoint_;
    const std::byte* start_;
    std::optional<FabricDomain::Registration> registration_;
  };

  /// Opens the first of the request's providers that works. Throws if none does.
  static std::shared_ptr<FabricEndpoint> open(const FabricRequest& request);

  explicit FabricEndpoint(FabricInfo info);
  FabricEndpoint(const FabricEndpoint&) = delete;
  FabricEndpoint& operator=(const FabricEndpoint&) = delete;
  ~FabricEndpoint() override;

  // These need no mutex.
  std::mutex& mutex() { return mutex_; }
  std::string provider() const { return domain_.info().fabric_attr->prov_name; }
  std::string name() const { return describe(domain_.info()); }
  size_t max_access() const { return domain_.info().ep_attr->max_msg_size; }
  /// Null if the provider refuses the memory. Call it without the mutex.
  std::unique_ptr<Exposure> expose(const BufferView& region, bool is_writable);

  FabricDomain& domain() { return domain_; }

  /// Returns the client's id, which is hard to guess. Opens the endpoint again after a fence.
  uint64_t add_client(Client& client);
  void remove_client(uint64_t id) { clients_.erase(id); }
  std::string address() const;
  fi_addr_t add_peer(std::string address);

  // These return false if the provider has no room now, as while it connects. The client then gets
  // on_retry(). Completion means delivery. Any other error fails the operation.
  bool send(fi_addr_t peer, size_t bytes, const std::shared_ptr<Operation>& operation);
  bool start_access(fi_addr_t peer, const RemoteAccess& access,
                    const std::shared_ptr<Operation>& operation);

  /// Closes libfabric's endpoint, which is the one portable way to stop operations in flight, its
  /// own and its peers'. The connections that used it break, and are made anew.
  void fence();

  /// Makes progress on the caller's thread.
  void poll();
  /// Like poll(), which may leave completions behind: a provider limits its work in one call.
  void poll_until_idle();
  /// Hands progress over to the loop, when a caller is about to sleep.
  void hand_over();

  /// Takes mutex() itself.
  void on_release(const BufferView& range) override;

 private:
  void start();
  void close_endpoint();
  /// What the TCP provider needs before its endpoint is closed; see provider_sockets.h.
  void prepare_sockets_for_close();
  bool track(ssize_t result, const std::shared_ptr<Operation>& operation);
  /// Returns the provider's first error, or 0.
  ssize_t post_receives();
  /// Returns whether anything had completed.
  bool drain();
  void complete(void* context, size_t bytes, bool has_failed);
  /// Whether the descriptor will show all the work that there is to do.
  bool may_sleep();
  void wake_loop();
  void serve();

  OrphanedSockets orphans_;
  FabricDomain domain_;
  std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<Operation>> in_flight_;
  std::vector<std::shared_ptr<Operation>> unposted_;  ///< The receives that are not posted.

  // Null after a fence.
  FabricObject<fid_av> peers_;
  FabricObject<fid_cq> completions_;
  FabricObject<fid_ep> endpoint_;
  int wait_descriptor_ = -1;
  std::map<std::string, fi_addr_t> known_peers_;

  std::unordered_map<uint64_t, Client*> clients_;
  std::set<uint64_t> to_retry_;

  bool callers_poll_ = false;  ///< A caller has polled since the loop last did.
  bool is_asleep_ = false;     ///< The loop is waiting only on the descriptor.
  Duration interval_{};        ///< The time between the loop's polls otherwise.
  EventLoop loop_;
  Poller poller_{loop_};
  Timer timer_{loop_};
  Poller::Task serve_ = [this] { serve(); };
};

}  // namespace xfer::impl
