#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "bootstrap/dialer.h"
#include "bootstrap/exchange.h"
#include "bootstrap/meeting_point.h"
#include "core/interrupt.h"

namespace xfer::impl {

/// A rank's connection to its job's MeetingPoint. It keeps dialing until that is there, so ranks
/// may start in any order.
class Meeting final : public Exchange {
 public:
  struct Venue {
    std::vector<Address> addresses;
    Credentials credentials;
    std::optional<int> host_rank;         ///< Whose process serves it, if that is known.
    std::unique_ptr<MeetingPoint> point;  ///< If that is this process.
    std::string_view hint;                ///< Ends the error for a venue that never opens.
    Interrupt interrupt = Interrupt::of_caller();
  };

  Meeting(int rank, int size, Venue venue);
  ~Meeting() override;

  std::vector<std::string> all_gather(const std::string& item, Duration timeout) override;
  std::optional<Address> own_address() const override;

 private:
  // On the loop's thread.
  void enter(std::unique_ptr<Connection> connection);
  void note_failure(const Dialer::Round& round);
  void update(const std::function<void()>& change);

  void send(const std::string& item, double gave_up_after);
  Error blame_host(xfer_status status, std::string_view what, std::string_view why) const;

  int rank_;
  int size_;
  Venue venue_;
  EventLoop loop_;
  std::optional<Dialer> dialer_;
  std::unique_ptr<Connection> connection_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Address> own_address_;  ///< Set once admitted.
  std::string dial_failure_ = "no answer";
  std::deque<std::string> replies_;
  std::optional<Error> end_;
};

}  // namespace xfer::impl
