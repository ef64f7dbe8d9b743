#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transport/link/control_link.h"
#include "transport/link/resumable_connection.h"

namespace xfer::impl {

class FabricConnection;
class ShmConnection;

/// Connects one *lane*, a stream of data beside a control link, when either end first needs it. It
/// connects the lane anew, as its next generation, whenever that breaks or stops moving.
///
/// For each generation, both ends send an Open. On a local link they then share memory. Otherwise,
/// if both have the same fabric provider, each probes the other and reports the result. Unless both
/// probes arrive, the end that dialed the link also dials TCP sockets. Only the loop's thread may
/// use it, except for connection().
class Wireup {
 public:
  /// `purpose` is for the log. `on_change` is called when the lane has connected or failed.
  Wireup(const LinkSetup& setup, ControlLink& link, uint32_t lane, std::string_view purpose,
         DoorbellRef doorbell, std::function<void()> on_change);
  ~Wireup();

  ResumableConnection& connection() { return connection_; }
  const ResumableConnection& connection() const { return connection_; }

  void want();
  void on_link_up() { send_open(); }
  void on_message(const wire::LinkMessage& message, Descriptors descriptors);
  void on_status(const wire::LinkMessage::LaneStatus& status);
  /// Handles an incoming TCP socket from the peer.
  void offer(const wire::Hello::Data& hello, std::unique_ptr<MessageSocket> socket);
  /// This process cannot accept sockets. Fails the lane if it is waiting for the peer's.
  void on_cannot_accept(const Error& error);
  /// Fails the lane and informs the peer, where a call may be waiting for it.
  void give_up(const Error& error);
  /// The link has gone down for good.
  void end(const Error& error);

  /// Makes the peer fence the RDMA writes that have failed, before it takes any later message.
  void report_lost_writes();

  void beat();
  /// Adds this lane's status, if it is in use.
  void describe(wire::LinkMessage& heartbeat);

 private:
  enum class Stage : uint8_t { kIdle, kWanted, kOpened, kProbing, kDialing, kConnected, kFailed };

  struct Attempt {
    std::optional<Dialer> dialer;
    std::unique_ptr<MessageSocket> socket;
  };

  /// The state of one generation while it connects.
  struct Handshake {
    Time since = Clock::now();
    wire::LinkMessage::Open own;
    wire::LinkMessage::Open peer;
    bool has_peers_open = false;
    Descriptors peer_descriptors;
    std::unique_ptr<ShmConnection> shm;
    std::unique_ptr<FabricConnection> fabric;
    std::optional<bool> own_probe;
    std::optional<bool> peer_probe;
    std::list<Attempt> attempts;
    std::map<uint32_t, StreamSocket> sockets;
  };

  wire::LinkMessage message() const;
  void begin(uint32_t generation);
  void reconnect_soon();
  void send_open();
  void advance();
  void choose_transport();
  void probe();
  void use_tcp(const std::string& why);
  uint32_t tcp_sockets() const;
  void dial(uint32_t index);
  void on_hello_reply(Attempt& attempt, uint32_t index, const std::string& bytes);
  void settle(std::unique_ptr<Connection> connection, const std::string& how,
              std::optional<DoorbellRef> doorbell = std::nullopt);
  void replay(Duration pause);
  void fail(const Error& error);

  const LinkSetup& setup_;
  ControlLink& link_;
  uint32_t lane_;
  std::string_view purpose_;
  DoorbellRef doorbell_;
  std::function<void()> on_change_;

  ResumableConnection connection_;
  Stage stage_ = Stage::kIdle;
  uint32_t generation_ = 0;
  std::unique_ptr<Handshake> handshake_;
  std::string why_no_fabric_;
  std::optional<Error> link_loss_;
  StallDetector stall_detector_;
  int breaks_since_beat_ = 0;
  int beats_since_failure_ = 0;
  Timer timer_{setup_.loop};
};

}  // namespace xfer::impl
