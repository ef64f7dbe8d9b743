#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "net/message_socket.h"

namespace xfer::impl {

/// Connects to one of several addresses. It tries them in turn, round after round, until a
/// connection authenticates. Use it on its loop's thread.
class Dialer {
 public:
  /// Why each address failed in one round.
  struct Round {
    std::vector<CloseReason> failures;

    bool has(CloseReason::Kind kind) const;
    std::string text() const;
  };

  struct Events {
    /// The handler must set the connection's events or release it.
    std::function<void(std::unique_ptr<MessageSocket>)> on_authenticated;
    /// Another round follows unless this destroys the dialer.
    std::function<void(const Round&)> on_failed;
  };

  /// Starts after `delay`. `addresses` is not empty.
  Dialer(EventLoop& loop, std::vector<Address> addresses, Credentials credentials, Events events,
         Duration delay = {});

 private:
  void try_next();
  void on_attempt_failed(const CloseReason& reason);

  EventLoop& loop_;
  std::vector<Address> addresses_;
  Credentials credentials_;
  Events events_;
  Timer retry_timer_;
  Duration backoff_ = std::chrono::milliseconds(2);
  Round round_;
  std::unique_ptr<MessageSocket> attempt_;
};

}  // namespace xfer::impl
