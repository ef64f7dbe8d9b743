#include "bootstrap/meeting.h"

#include "bootstrap/wire.h"

namespace xfer::impl {
namespace {

/// For the meeting point to say who is missing.
constexpr Duration kVerdictTime = std::chrono::seconds(2);

}  // namespace

Meeting::Meeting(int rank, int size, Venue venue)
    : rank_(rank), size_(size), venue_(std::move(venue)) {
  dialer_.emplace(loop_, venue_.addresses, venue_.credentials,
                  Dialer::Events{std::bind_front(&Meeting::enter, this),
                                 std::bind_front(&Meeting::note_failure, this)});
  loop_.start("xfer-start");
}

Meeting::~Meeting() { loop_.stop(); }

void Meeting::update(const std::function<void()>& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

void Meeting::enter(std::unique_ptr<Connection> connection) {
  connection_ = std::move(connection);
  connection_->set_events(
      {nullptr, [this](const std::string& reply) { update([&] { replies_.push_back(reply); }); },
       [this](const Closing& closing) {
         update([&] { end_ = blame_host(XFER_PEER_FAILED, "has gone", closing.text); });
       },
       (size_ + 1) * (MeetingPoint::kMaxItem + 8)});
  update([&] { own_address_ = Address::of_socket(connection_->socket()); });
}

void Meeting::note_failure(const Dialer::Round& round) {
  const bool denied = round.has(Closing::kDenied);
  update([&] {
    dial_failure_ = round.text();
    if (denied) end_.emplace(XFER_MISMATCH, "cannot join the rendezvous at " + dial_failure_);
  });
  if (denied) dialer_.reset();
}

Error Meeting::blame_host(xfer_status status, std::string_view what, std::string_view why) const {
  if (!venue_.host_rank) {
    return {status, fmt::format("the process that made the root info {} ({})", what, why)};
  }
  return {
      status, fmt::format("rank {} {} ({})", *venue_.host_rank, what, why), {*venue_.host_rank}};
}

void Meeting::send(const std::string& item, double gave_up_after) {
  wire::MeetingRequest request;
  request.set_rank(rank_);
  request.set_size(size_);
  request.set_item(item);
  request.set_gave_up_after(gave_up_after);
  loop_.post([this, bytes = request.SerializeAsString()] { connection_->send(bytes); });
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
  if (own_address_) send(item, 0);

  const auto is_answered = [this] { return !replies_.empty() || end_; };
  if (!interrupt.wait(changed_, lock, deadline, is_answered)) {
    send("", seconds);
    if (!changed_.wait_for(lock, kVerdictTime, is_answered)) {
      throw blame_host(XFER_TIMED_OUT, fmt::format("did not answer within {:g} s", seconds),
                       "it holds the rendezvous");
    }
  }
  if (replies_.empty() && end_) throw Error(*end_);

  auto reply = parse_from_rank<wire::MeetingReply>(replies_.front(), venue_.host_rank.value_or(0));
  replies_.pop_front();
  if (reply.has_failure()) throw from_wire(reply.failure(), size_);
  if (reply.items_size() != size_) {
    throw blame_host(XFER_PEER_FAILED, "sent a malformed message", "it holds the rendezvous");
  }
  return {reply.items().begin(), reply.items().end()};
}

std::optional<Address> Meeting::own_address() const {
  const std::scoped_lock lock(mutex_);
  return own_address_;
}

}  // namespace xfer::impl
