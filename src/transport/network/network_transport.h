#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/interrupt.h"
#include "core/os/mapping.h"
#include "net/acceptor.h"
#include "net/interfaces.h"
#include "transport/link/peer_connections.h"
#include "transport/network/flooder.h"
#include "transport/network/local_endpoint.h"
#include "transport/transport.h"

namespace xfer::impl {

/// The transport for peers on the network. It wraps another transport for the mapped peers. Over
/// each peer's PeerConnections, it sends the heartbeats and the control messages of the
/// communicator.
///
/// Connections and memory for a peer are set up on first use, so a rank has them only for the peers
/// that it communicates with, and for its ring neighbour on the next host. These connections span
/// the whole job, and a control message for all ranks floods over them.
class NetworkTransport final : public Transport {
 public:
  struct Peer {
    wire::NetworkContact contact;
    bool shares_loopback = false;
    std::string_view why_not_mapped;  ///< Empty for a mapped peer.
  };

  struct Setup {
    int rank;
    Settings settings;
    std::string secret;
    std::vector<Peer> peers;
    int ring_neighbour;  ///< The rank that start() connects to.
    size_t max_payload;
    InterruptCheck interrupt;  ///< For start().
  };

  NetworkTransport(Setup setup, LocalEndpoint local_endpoint, std::unique_ptr<Transport> local,
                   Listener& listener);
  ~NetworkTransport() override;

  void start() override;
  void expect_heartbeats() override;
  void close(Duration linger) override;
  TransportKind path_to(int peer) const override;
  ChannelEnds open(int peer, TrafficClass traffic) override;
  bool is_connected(int peer, TrafficClass traffic) const override;
  std::optional<uint32_t> share(int peer, const Memory& memory) override {
    return local_->share(peer, memory);
  }
  const Memory& attach(int peer, uint32_t index) override { return local_->attach(peer, index); }
  BufferView staging() override { return local_->staging(); }
  PublishedRankState& state(int peer) override;
  void set_successor(int rank, uint64_t word) override;
  const HeartbeatMonitor& heartbeat_monitor(int peer) const override;
  DoorbellRef doorbell(int peer, TrafficClass traffic) override;
  void broadcast_control(std::string_view message, Recipients recipients) override;
  void send_control(int peer, std::string_view message) override;
  void progress() override { local_->progress(); }
  std::vector<int> query(std::span<const int> peers) override;

 private:
  struct Remote;

  /// The state for a peer that is not mapped, created on first use.
  Remote& remote_for(int peer);
  /// The Remotes created so far.
  std::vector<Remote*> remotes() const;
  bool is_remote(int64_t peer) const { return peer >= 0 && peer < size() && !is_mapped_[peer]; }
  int size() const { return static_cast<int>(setup_.peers.size()); }

  // On the loop's thread.
  void on_connection(std::unique_ptr<MessageSocket> connection, const std::string& message);
  std::vector<Address> addresses_of(int peer) const;
  LinkSetup link_setup(int peer);
  void on_up(Remote& remote);
  void on_message(Remote& remote, const std::string& bytes);
  void on_flood(const Remote& from, const wire::RankMessage::Flood& flood);
  void on_down(Remote& remote, const Error& error, bool has_broken);
  bool witness_death(int peer);
  void beat();
  /// Adds this rank's state to the message.
  std::string encode(wire::RankMessage message) const;
  void spread(const wire::RankMessage::Flood& flood, const Remote* from);
  void send_query(Remote& remote);

  std::vector<int> query_until(std::span<const int> peers, Time deadline,
                               const InterruptCheck& interrupt);
  /// On the loop's thread.
  bool flush();
  void stop();

  Setup setup_;
  std::unique_ptr<Transport> local_;
  Listener& listener_;
  std::vector<NetworkInterface> interfaces_;
  EventLoop loop_;
  const PublishedRankState& own_state_;
  Poller poller_;
  LocalEndpoint local_endpoint_;
  Acceptor acceptor_;
  Timer beat_timer_;

  // By rank.
  std::vector<bool> is_mapped_;
  Mapping states_;  ///< RankStates. A page is allocated only once a message from its peers arrives.
  std::vector<HeartbeatMonitor> heartbeat_monitors_;
  std::vector<std::atomic<Remote*>> remotes_;  ///< Null until created.

  mutable std::mutex made_mutex_;  ///< No other lock is taken while it is held.
  std::vector<std::unique_ptr<Remote>> made_;

  std::map<int, LivenessPage> liveness_pages_;  ///< Of peers not yet seen to have died.
  Flooder flooder_;
  std::atomic<bool> is_running_{false};
  bool is_closing_ = false;  ///< The loop's.
  std::atomic<bool> is_watching_{false};

  std::mutex mutex_;  ///< Guards queries and their replies.
  std::condition_variable answered_;
  uint64_t last_query_ = 0;
};

}  // namespace xfer::impl
