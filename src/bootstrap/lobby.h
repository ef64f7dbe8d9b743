#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "bootstrap/acceptor.h"
#include "bootstrap/entrance.h"
#include "bootstrap/messages.pb.h"
#include "core/interrupt.h"

namespace xfer::impl {

/// Keeps newcomers waiting at a running job's entrance, on a thread of its own. Destroying it sends
/// them away, and they knock again. Applicant is the other end.
class Lobby {
 public:
  static constexpr size_t kMaxWaiting = 4096;

  explicit Lobby(const Entrance& entrance);
  Lobby(const Lobby&) = delete;
  Lobby& operator=(const Lobby&) = delete;
  ~Lobby();

  /// Those that have been called in.
  struct Party {
    int size = 0;
    bool has_other_hosts = false;
  };

  /// Waits for `count` newcomers or the deadline, and calls in up to so many, the oldest first.
  Party call_in(int count, Time deadline, const Interrupt& interrupt);
  bool is_party_whole() const { return is_party_whole_; }

  /// Gives the party the last seats of the meeting, and its secret.
  void invite(wire::Invitation invitation, std::string_view secret);
  void confirm();

 private:
  struct Guest {
    std::unique_ptr<Connection> connection;
    bool is_on_other_host = false;
    bool is_called = false;
  };

  // On the loop's thread.
  void arrive(std::unique_ptr<Connection> connection, const std::string& message);
  void remove(std::list<Guest>::iterator guest);
  void count_guests();

  std::string token_;
  EventLoop loop_;
  Acceptor acceptor_;
  std::list<Guest> guests_;
  Party party_;
  std::atomic<bool> is_party_whole_{true};

  std::mutex mutex_;
  std::condition_variable changed_;
  int waiting_ = 0;
};

/// Hides a meeting's secret from all who lack the token, or shows it again. Each meeting has
/// another name, so no pad is used twice.
std::string toggle_seal(std::string_view secret, std::string_view token,
                        const wire::RootInfo& meeting);

}  // namespace xfer::impl
