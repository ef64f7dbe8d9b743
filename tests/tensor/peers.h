#pragma once

// What the tests of one-sided access and of the store share.

#include <sys/types.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <span>
#include <thread>
#include <xfer/tensor.hpp>

#include "support/arrays.h"
#include "support/ranks.h"

namespace xfer::test {

class OnTransport : public testing::TestWithParam<const char*> {
 protected:
  static Config config() {
    // rxm's pool and its ring of completions are large, and become resident only as they are used.
    ::setenv("FI_UNIVERSE_SIZE", "16", 0);
    ::setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 1);
    return {{"transport", GetParam()},
            {"fabric_provider", GetParam() == std::string("fabric") ? fabric_provider() : ""},
            {"tcp_connections", "2"}};
  }
};

inline constexpr std::array kTransports = {"shm", "tcp", "fabric"};
inline constexpr auto kNameOfTransport = [](const auto& each) { return std::string(each.param); };

/// Fails the test unless `condition` comes true within a minute.
void wait_until(const std::function<bool()>& condition);

/// Return once the process is in that state.
void wait_until_stopped(pid_t pid);
void stop_process(pid_t pid);
void kill_process(pid_t pid);

/// Memory that calls a function when its middle is first touched, and so holds up a copy midway. A
/// process has one at a time.
class Tripwire {
 public:
  Tripwire(size_t bytes, std::byte filling, std::function<void()> on_touch);
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;
  ~Tripwire();

  std::span<std::byte> span() const { return memory_; }

 private:
  std::span<std::byte> memory_;
};

/// Forwards TCP connections to a target on loopback, and can delay what is sent to it.
class Relay {
 public:
  explicit Relay(const xfer_handle& handle);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  /// The handle, by way of the relay.
  const xfer_handle& handle() const { return handle_; }
  /// Holds up all connections from the `first` on. An initiator's first is for control.
  void hold_from(size_t first) { held_from_ = first; }
  void hold_only(size_t connection) {
    held_until_ = connection + 1;
    hold_from(connection);
  }
  void release() { held_from_ = SIZE_MAX; }
  /// Closes the initiator's first connection, and hides that from the target.
  void close_control() { closes_control_ = true; }

 private:
  void serve(int listener, uint16_t target);

  xfer_handle handle_{};
  std::atomic<size_t> held_from_{SIZE_MAX};
  std::atomic<size_t> held_until_{SIZE_MAX};
  std::atomic<bool> closes_control_{false};
  std::atomic<bool> is_closing_{false};
  std::thread thread_;
};

}  // namespace xfer::test
