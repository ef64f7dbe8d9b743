#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "bootstrap/dialer.h"
#include "bootstrap/messages.pb.h"
#include "core/error.h"
#include "transport/control_block.h"

namespace xfer::impl {

/// What all of a rank's links and paths share.
struct LinkContext {
  int rank;
  EventLoop& loop;
  Credentials credentials;
  Duration timeout;
  const RankState& state;
};

/// The connection to a peer that carries everything but data: heartbeats, notices, and the setting
/// up of streams. Whichever side needs it first dials; if both do, the lower rank's call is kept.
/// It belongs to its loop.
class ControlLink {
 public:
  static constexpr size_t kMaxUnsent = kMiB;

  struct Events {
    std::function<std::vector<Address>()> addresses;
    std::function<void()> on_up;
    std::function<void(const wire::Control&)> on_message;
    /// For good, if it has been up or the peer refuses. Otherwise it may be wanted again.
    std::function<void(const Error&, Closing::Kind)> on_down;
  };

  ControlLink(const LinkContext& context, int peer, Events events)
      : context_(context), peer_(peer), events_(std::move(events)) {}

  void want();
  /// Takes the peer's call.
  void offer(std::unique_ptr<Connection> connection);

  /// Dropped unless the link is up, and if the peer has left kMaxUnsent bytes waiting.
  void send(wire::Control message);
  bool has_unsent() const { return connection_->unsent_bytes() > 0; }
  /// Whether the peer's host has all that was sent.
  bool is_delivered() const {
    return connection_->acknowledged_bytes() >= connection_->queued_bytes();
  }

  /// Sends a heartbeat, and notes how far the peer's host has acknowledged the earlier ones.
  void beat();
  /// The last time at which the way to the peer's host is known to have been open.
  Time open_at() const { return open_at_; }

  bool is_up() const { return was_up_ && !is_down_; }
  bool was_up() const { return was_up_; }
  bool is_down() const { return is_down_; }

  // Once it has been up.
  bool was_dialed_here() const { return dialed_here_; }
  const Address& peer_address() const { return connection_->peer(); }

 private:
  void dial(Duration delay);
  void greet(std::unique_ptr<Connection> connection);
  void note_failure(const Dialer::Round& round);
  void go_up(bool dialed_here);
  void go_down(std::string_view why, Closing::Kind kind = Closing::kBroken);

  const LinkContext& context_;
  int peer_;
  Events events_;
  std::optional<Time> deadline_;  ///< Set while it is wanted.
  std::optional<Dialer> dialer_;
  std::unique_ptr<Connection> connection_;
  bool was_up_ = false;
  bool is_down_ = false;
  bool dialed_here_ = false;
  Time open_at_;
  // The oldest heartbeat that is not known to have been acknowledged.
  Time beat_time_;
  uint64_t beat_end_ = 0;
};

/// The acceptor's answer to a Hello.
std::string welcome(bool accepted);
bool is_welcome(const std::string& answer);

}  // namespace xfer::impl
