#include "bootstrap/meeting.h"

#include <thread>

#include "bootstrap/wire.h"

namespace xfer::impl {
namespace {

/// For the meeting point to say who is missing.
constexpr Duration kVerdictTime = std::chrono::seconds(2);
constexpr Duration kLingerInterval = std::chrono::milliseconds(1);

}  // namespace

Meeting::Meeting(int rank, int size, Venue venue)
    : rank_(rank),
      size_(size),
      venue_(std::move(venue)),
      relay_(loop_, venue_.credentials,
             {std::bind_front(&Meeting::hear, this), [this] { ask_point(); }, max_bytes(size)}) {
  dialer_.emplace(loop_, venue_.addresses, venue_.credentials,
                  Dialer::Events{std::bind_front(&Meeting::enter, this),
                                 std::bind_front(&Meeting::note_failure, this)});
  loop_.start("xfer-start");
}

Meeting::~Meeting() {
  // A start-up that succeeds ends with a short reply. One that fails sends all ranks away at once,
  // and those that had yet to learn why would all turn to the point.
  const Time deadline = Clock::now() + venue_.patience;
  for (bool is_needed = true; Clock::now() < deadline;
       std::this_thread::sleep_for(kLingerInterval)) {
    loop_.call([&] { is_needed = was_referred_ && relay_.is_needed(); });
    if (!is_needed) break;
  }
  loop_.stop();
}

void Meeting::update(const std::function<void()>& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

void Meeting::enter(std::unique_ptr<Connection> connection) {
  connection_ = std::move(connection);
  connection_->set_events({nullptr, std::bind_front(&Meeting::hear, this),
                           std::bind_front(&Meeting::note_closing, this), max_bytes(size_)});
  update([&] { own_address_ = Address::of_socket(connection_->socket()); });
}

void Meeting::note_failure(const Dialer::Round& round) {
  const bool denied = round.has(Closing::kDenied);
  update([&] {
    dial_failure_ = round.text();
    if (round.has(Closing::kNoSocket)) {
      end_.emplace(XFER_SYSTEM_ERROR, "cannot call the rendezvous: " + dial_failure_);
    } else if (venue_.point && venue_.point->has_run_short()) {
      end_.emplace(XFER_SYSTEM_ERROR,
                   "this process has no descriptor for the rendezvous to take a connection; raise "
                   "`ulimit -n`");
    }
    if (!denied) return;
    end_.emplace(XFER_MISMATCH, fmt::format("cannot join the rendezvous at {}{}", dial_failure_,
                                            venue_.denial_hint));
  });
  if (denied) dialer_.reset();
}

void Meeting::hear(const std::string& message) {
  wire::MeetingReply reply;
  if (!reply.ParseFromString(message)) reply.Clear();
  if (reply.has_failure()) {
    Error error = from_wire(reply.failure(), size_);
    if (error.status() == XFER_SYSTEM_ERROR && venue_.host_rank) {
      error = Error(error.status(), error.what(), {*venue_.host_rank});
    }
    update([&] { end_ = end_.value_or(error); });
    return;
  }
  // Once the second round is complete, every child has called. The rank may need the port itself.
  if (rounds_ > 1 || (reply.has_referral() && reply.referral().children() == 0))
    relay_.close_door();
  if (reply.has_referral()) {
    update([&] { was_referred_ = is_fetching_ = true; });
    relay_.fetch(reply.referral(), patience_ * reply.referral().depth());
    return;
  }
  if (is_fetching_) relay_.hold(message);
  auto items = from_wire(reply.items(), size_);
  update([&] {
    was_referred_ = std::exchange(is_fetching_, false);
    items_ = std::move(items);
    if (items_ || end_) return;
    end_ = blame_host(XFER_PEER_FAILED, "sent a malformed message", "it holds the rendezvous");
  });
}

void Meeting::ask_point() {
  wire::MeetingRequest request;
  request.set_wants_items(true);
  send(request);
  if (connection_->socket() < 0) update([&] { is_fetching_ = false; });
}

void Meeting::note_closing(const Closing& closing) {
  update([&] {
    if (!end_) end_ = blame_host(XFER_PEER_FAILED, "has gone", closing.text);
    is_fetching_ = relay_.is_fetching();
  });
}

Error Meeting::blame_host(xfer_status status, std::string_view what, std::string_view why) const {
  if (!venue_.host_rank) {
    return {status, fmt::format("the process that made the root info {} ({})", what, why)};
  }
  return {
      status, fmt::format("rank {} {} ({})", *venue_.host_rank, what, why), {*venue_.host_rank}};
}

void Meeting::send(wire::MeetingRequest request) {
  request.set_rank(rank_);
  request.set_size(size_);
  connection_->send(request.SerializeAsString());
}

void Meeting::give(const std::string& item, Duration timeout) {
  // The ranks that have the items sooner are waiting for this one in the next round.
  patience_ = std::min(venue_.patience, timeout / 8);
  wire::MeetingRequest request;
  request.set_item(item);
  if (++rounds_ == 1 && ports_ && size_ > venue_.most_without_relays) {
    request.set_relay(relay_.open_door(Address::of_socket(connection_->socket()), *ports_));
  }
  send(request);
}

std::vector<std::string> Meeting::all_gather(const std::string& item, Duration timeout) {
  const Time deadline = Clock::now() + timeout;
  const double seconds = to_seconds(timeout);
  const Interrupt& interrupt = venue_.interrupt;
  interrupt.check();
  std::unique_lock lock(mutex_);
  if (!interrupt.wait(changed_, lock, deadline, [this] { return own_address_ || end_; })) {
    throw blame_host(XFER_TIMED_OUT, fmt::format("did not arrive within {:g} s", seconds),
                     dial_failure_ + std::string(venue_.hint));
  }
  if (own_address_) loop_.post([this, item, timeout] { give(item, timeout); });

  const auto silence = [&] {
    return blame_host(XFER_TIMED_OUT, fmt::format("did not answer within {:g} s", seconds),
                      "it holds the rendezvous");
  };
  const auto is_answered = [this] { return items_ || is_fetching_ || end_; };
  if (!interrupt.wait(changed_, lock, deadline, is_answered)) {
    wire::MeetingRequest request;
    request.set_gave_up_after(seconds);
    loop_.post([this, request] { send(request); });
    if (!changed_.wait_for(lock, kVerdictTime, is_answered)) throw silence();
  }
  if (!interrupt.wait(changed_, lock, Clock::now() + std::max(timeout, kVerdictTime),
                      [this] { return !is_fetching_; })) {
    throw silence();
  }
  if (auto items = std::exchange(items_, std::nullopt)) return std::move(*items);
  throw end_.value_or(silence());
}

uint64_t Meeting::bytes_sent() {
  uint64_t bytes = 0;
  loop_.call(
      [&] { bytes = relay_.bytes_sent() + (connection_ ? connection_->queued_bytes() : 0); });
  return bytes;
}

std::optional<Address> Meeting::own_address() const {
  const std::scoped_lock lock(mutex_);
  return own_address_;
}

}  // namespace xfer::impl
