#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/link/link_setup.h"

namespace xfer::impl {

/// The link for small messages to one peer, which overtake the data. The end that needs it first
/// dials. If both do, the socket of the end with the lower id is kept.
///
/// The link heals. When its socket closes or falls silent, each end that has an address for the
/// other dials again, and sends again what was not acknowledged. It goes down if that is
/// refused or takes a heartbeat timeout, or 750 ms after an orderly close, or if 16 new sockets in
/// a row carry nothing. Only the loop's thread may use it.
class ControlLink {
 public:
  static constexpr size_t kMaxMessage = 4096;
  static constexpr size_t kMaxUnacknowledged = kMiB;

  enum class Loss : uint8_t {
    kUnreached,  ///< An attempt to bring it up has failed.
    kBroken,     ///< This says nothing about the peer's process.
    kClosed,     ///< The peer has said goodbye, or closed a local socket.
  };

  struct Events {
    std::function<std::vector<Address>()> addresses;
    /// `has_healed` if it was up already, and has a new socket.
    std::function<void(bool has_healed)> on_up;
    std::function<void(const wire::LinkMessage&, Descriptors)> on_message;
    std::function<void(const Error&, Loss)> on_down;
  };

  ControlLink(const LinkSetup& setup, Events events) : setup_(setup), events_(std::move(events)) {}

  /// Dials if the link is down, even after it has broken.
  void want();
  /// Handles an incoming socket from the peer.
  void offer(std::unique_ptr<MessageSocket> socket, uint32_t incarnation);
  /// Takes the link down, for something that the peer has sent.
  void reject(std::string_view why) { go_down(setup_.peer_error(why), Loss::kBroken); }

  /// The message arrives once and in order, whenever the link is up. It is dropped if the peer has
  /// left kMaxUnacknowledged bytes unread, or twice that for the lanes' own messages. Only a local
  /// link that is up passes descriptors.
  void send(wire::LinkMessage message, Descriptors descriptors = {});
  /// For a message that the next one makes up for. It is dropped unless it can leave at once.
  void send_unreliable(wire::LinkMessage message);

  /// Call it kBeatsPerTimeout times in each heartbeat timeout, and send something each time.
  void beat();
  /// The beats since the peer's last message.
  int missed_beats() const { return missed_beats_; }
  /// A healthy peer can miss one beat.
  bool is_heard() const { return is_up_ && missed_beats_ <= 2; }

  /// Whether all messages have left this process or, with `must_arrive`, reached the peer's host.
  bool is_flushed(bool must_arrive) const;
  void say_goodbye();

  bool is_up() const { return is_up_; }
  /// Whether its socket has closed and the peer refuses a new one, though the peer may still dial.
  bool is_refused() const { return is_refused_; }
  bool has_been_up() const { return peer_address_.size() > 0; }

  // Valid once the link has been up.
  bool is_local() const { return peer_address_.is_local(); }
  bool was_dialed_here() const { return was_dialed_here_; }
  const Address& own_address() const { return own_address_; }
  const Address& peer_address() const { return peer_address_; }
  /// Where the peer can be dialed.
  std::vector<Address> addresses() const;

 private:
  struct Attempt {
    std::optional<Dialer> dialer;
    std::unique_ptr<MessageSocket> socket;  ///< Set once it has sent its Hello.
    int hello_tick = 0;
  };
  using Attempts = std::list<Attempt>;

  void start_dialing(Duration delay);
  void stop_dialing();
  void tick();
  void add_attempt(Duration delay);
  void dial(Attempts::iterator attempt, std::vector<Address> candidates, Duration delay);
  void on_round_failed(Attempts::iterator attempt, const Dialer::Round& round);
  void send_hello(Attempts::iterator attempt, std::unique_ptr<MessageSocket> socket);
  void on_hello_reply(Attempts::iterator attempt, uint32_t incarnation, const std::string& bytes);
  void retry(Attempts::iterator attempt);

  void go_up(std::unique_ptr<MessageSocket> socket, uint32_t incarnation, bool was_dialed_here);
  void on_bytes(const std::string& bytes);
  void on_closed(const CloseReason& reason);
  void go_down(const Error& error, Loss loss);
  void give_up(std::string_view why);

  const LinkSetup& setup_;
  Events events_;
  std::unique_ptr<MessageSocket> socket_;  ///< Null while the link is down, or has lost it.
  bool is_up_ = false;
  uint32_t incarnations_ = 0;  ///< How many sockets the link has had. Both ends agree on it.
  bool was_dialed_here_ = false;
  Address own_address_;
  Address peer_address_;
  int missed_beats_ = 0;

  std::deque<std::string> unacknowledged_;
  size_t unacknowledged_bytes_ = 0;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;

  // While dialing. The first attempt goes on for as long as that lasts.
  bool is_dialing_ = false;
  bool is_refused_ = false;
  Attempts attempts_;
  Timer ticker_{setup_.loop};
  int ticks_ = 0;
  Time wanted_at_;
  CloseReason closed_by_;  ///< Why the last socket was lost.
  int losses_since_beat_ = 0;
  int fruitless_sockets_ = 0;  ///< Those lost since a message was last acknowledged.
};

}  // namespace xfer::impl
