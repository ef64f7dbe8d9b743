#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/settings.h"
#include "net/poller.h"
#include "transport/byte_stream.h"
#include "transport/network/control_link.h"

namespace xfer::impl {

class FabricEndpoint;
class FabricStream;

/// Selects and connects the transport for one traffic class between this rank and a peer, when
/// either side first needs it.
///
/// If both have the same fabric provider, each writes a probe into the other's ring, and reports
/// over the control link whether the other's probe arrived. Unless both arrived, the rank that
/// dialed the link also dials TCP connections for the data. Only the loop's thread may use it,
/// except for slot() and kind().
class Wireup {
 public:
  struct Pair {
    const LinkContext& context;
    ControlLink& link;
    Poller& poller;
    int peer;
    const wire::NetworkContact& own_contact;
    const wire::NetworkContact& peer_contact;
    FabricEndpoint* fabric;
    bool needs_fabric;
    std::string_view why_not_mapped;
  };

  Wireup(const Pair& pair, TrafficClass traffic, DoorbellRef doorbell);
  ~Wireup();

  StreamSlot& slot() { return slot_; }
  TransportKind kind() const { return kind_; }

  void want();
  void on_link_up() { advance(); }
  void on_link_down(const Error& error);
  void on_open(const wire::LinkMessage::Open& open);
  void on_probe_result(bool arrived);
  void on_abandon(const Error& error) { fail(error); }
  void on_heartbeat(uint64_t offered) { stall_detector_.on_heartbeat(offered); }
  /// Handles an incoming TCP connection from the peer.
  void offer(uint32_t index, std::unique_ptr<Connection> connection);
  /// This rank cannot accept connections. Fails the wireup if it is waiting for the peer's.
  void on_cannot_accept(const Error& error) {
    if (stage_ == Stage::kConnecting && attempts_.empty()) give_up(error);
  }

  /// Called on each of this rank's heartbeats. Watches connection set-up, and then the stream.
  StallDetector::Beat beat(const HeartbeatMonitor& peer);

 private:
  enum class Stage : uint8_t { kIdle, kWanted, kOpened, kProbing, kConnecting, kSettled };

  struct ConnectAttempt {
    std::optional<Dialer> dialer;
    std::unique_ptr<Connection> connection;
  };

  void advance();
  void send_open();
  void begin_probe(const wire::LinkMessage::Open& peer_open);
  void probe();
  void use_tcp();
  void dial(uint32_t index);
  void add_socket(uint32_t index, FileDescriptor socket);
  void settle(ByteStream& stream, TransportKind kind, const std::string& how);
  /// Like fail(), but also informs the peer, where a call may be waiting for the stream.
  void give_up(const Error& error);
  void fail(const Error& error);

  const Pair& pair_;
  TrafficClass traffic_;
  DoorbellRef doorbell_;
  Stage stage_ = Stage::kIdle;
  std::optional<wire::LinkMessage::Open> peer_open_;
  std::string why_no_fabric_;
  bool has_lost_link_ = false;
  int connecting_beats_ = 0;
  StallDetector stall_detector_;

  std::unique_ptr<FabricStream> fabric_stream_;
  std::optional<Timer> probe_timer_;
  Time probe_deadline_;
  bool probe_sent_ = false;
  std::optional<bool> own_probe_result_;
  std::optional<bool> peer_probe_result_;

  std::list<ConnectAttempt> attempts_;
  std::vector<FileDescriptor> sockets_;
  std::unique_ptr<ByteStream> tcp_stream_;

  std::optional<Error> failure_;
  StreamSlot slot_;
  std::atomic<TransportKind> kind_{TransportKind::kAuto};
};

}  // namespace xfer::impl
