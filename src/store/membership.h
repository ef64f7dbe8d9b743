#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/answers.h"
#include "bootstrap/dialer.h"
#include "store/shelf.h"

namespace xfer::impl::store {

/// A member's side of its connection to the directory. On a thread of its own it joins, joins again
/// whenever that is lost, keeps the lease, and obeys orders.
class Membership {
 public:
  struct Setup {
    Settings settings;
    HostPort directory;
    uint64_t capacity = 0;
    std::string listen;
  };

  /// Counts the times that it has joined. Versions and segments' numbers hold within one.
  using Term = uint64_t;

  struct Heard {
    Term term = 0;
    proto::Answer answer;
  };

  /// Waits until it has joined.
  explicit Membership(Setup setup);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  /// How long to try a transfer again: by then the directory has dismissed a holder that is lost.
  Duration patience() const {
    return std::min(setup_.settings.timeout, 2 * setup_.settings.heartbeat_timeout);
  }

  /// Asks again of each new directory until XFER_TIMEOUT has passed.
  Heard ask(const proto::Question& question);
  /// Nothing if that term ends before the answer has come.
  std::optional<proto::Answer> ask_within(Term term, const proto::Question& question);
  /// Does not wait.
  void tell_within(Term term, const proto::Question& question);

  /// Throws if the segment is no longer valid, or cannot be reached.
  tensor::Tensor attach(Term term, uint64_t segment);
  bool is_own(uint64_t segment);

 private:
  struct Segment {
    std::string handle;
    std::optional<tensor::Tensor> attached;
  };

  Term await_term(Time deadline);
  std::optional<proto::Answer> ask_until(Term term, const proto::Question& question, Time deadline);
  void post(Term term, proto::Question question, uint64_t number);

  // On the loop's thread.
  void dial();
  void on_admitted(std::unique_ptr<Connection> connection);
  void on_round_failed(const Dialer::Round& round);
  /// The directory may start again at another address.
  void follow_name();
  void hear(const std::string& bytes);
  void join(const proto::ToMember::Greeting& greeting);
  void send_records(const std::map<uint64_t, proto::Record>& records);
  void obey(const proto::ToMember::Orders& orders);
  void rekey(uint64_t round);
  void report_fence();
  void take_segment(const proto::ToMember::Segment& segment);
  void release_puts(const proto::Answer& answer);
  /// Drops the objects if it has been out of touch for too long.
  void keep_in_touch(Time proof);
  void tick();
  void lose(const std::string& why);
  void send(const proto::ToDirectory& message);

  Setup setup_;
  std::vector<Address> addresses_;
  Credentials credentials_;
  std::unique_ptr<Shelf> shelf_;                ///< Null for a pure client.
  std::unique_ptr<tensor::Endpoint> endpoint_;  ///< From the first greeting on.
  Answers<proto::Answer> answers_;

  std::mutex mutex_;
  std::condition_variable joined_;
  Term term_ = 0;
  bool is_joined_ = false;
  std::optional<Error> refusal_;  ///< What makes a first join hopeless.
  std::string trouble_;           ///< Why it is not joined.
  std::map<uint64_t, Segment> segments_;
  std::string own_handle_;

  EventLoop loop_;
  Timer timer_{loop_};
  std::unique_ptr<Dialer> dialer_;
  std::unique_ptr<Connection> connection_;
  std::string directory_;  ///< The one whose objects it holds.
  std::string greeted_by_;
  Duration lease_;
  Time resolved_at_ = Clock::now();
  Time in_touch_at_;
  Time asked_at_;  ///< When it last dialed, or sent its records.
  uint64_t orders_obeyed_ = 0;
  std::optional<uint64_t> unfenced_round_;
};

}  // namespace xfer::impl::store
