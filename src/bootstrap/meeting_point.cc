#include "bootstrap/meeting_point.h"

#include "bootstrap/wire.h"
#include "core/settings.h"

namespace xfer::impl {
namespace {

constexpr Duration kLateDoorDelay = std::chrono::seconds(1);
constexpr Duration kLastRepliesTime = std::chrono::seconds(5);

std::string failure_reply(const Error& error) {
  wire::MeetingReply reply;
  *reply.mutable_failure() = to_wire(error);
  return reply.SerializeAsString();
}

}  // namespace

MeetingPoint::MeetingPoint(Doors doors, const Credentials& credentials, Duration timeout)
    : acceptor_(loop_, credentials, std::bind_front(&MeetingPoint::arrive, this)),
      late_doors_(std::move(doors.late)),
      late_timer_(loop_),
      deadline_(loop_),
      over_(set_over_.get_future()) {
  for (Descriptor& socket : doors.now) acceptor_.listen(std::move(socket));
  late_timer_.set(kLateDoorDelay, [this] {
    for (Descriptor& socket : std::exchange(late_doors_, {})) acceptor_.listen(std::move(socket));
  });
  deadline_.set(timeout, [this] {
    late_doors_.clear();
    acceptor_.close();
    set_over_.set_value();
  });
  loop_.start("xfer-meeting");
}

MeetingPoint::~MeetingPoint() {
  if (!is_dismissed_) over_.wait_for(kLastRepliesTime);
  loop_.stop();
}

void MeetingPoint::arrive(std::unique_ptr<Connection> connection, const std::string& message) {
  wire::MeetingRequest request;
  if (!request.ParseFromString(message) || request.size() > kMaxRanks || request.rank() < 0 ||
      request.rank() >= request.size()) {
    return;
  }
  const int rank = request.rank();
  if (size_ == 0) {
    size_ = request.size();
    first_rank_ = rank;
    deadline_.cancel();  // The ranks have their own.
  }
  if (request.size() != size_) {
    fail_all({XFER_MISMATCH,
              fmt::format("rank {} expects {} ranks, and rank {} expects {}", rank, request.size(),
                          first_rank_, size_),
              {std::min(rank, first_rank_), std::max(rank, first_rank_)}});
  } else if (guests_.contains(rank)) {
    fail_all({XFER_MISMATCH,
              fmt::format("two processes call themselves rank {}: one at {}, and one at {}", rank,
                          guests_[rank].connection->peer().text(), connection->peer().text()),
              {rank}});
  }
  if (!failure_.empty()) {
    connection->send(failure_);
    return;
  }
  connection->set_events({nullptr, std::bind_front(&MeetingPoint::hear, this, rank),
                          [this, rank](const Closing&) { leave(rank); },
                          Acceptor::kMaxFirstMessage});
  guests_[rank].connection = std::move(connection);
  if (std::ssize(guests_) == size_) {
    // Before any reply, so that a rank that goes on to a second meeting here cannot enter this one.
    late_doors_.clear();
    acceptor_.close();
  }
  hear(rank, message);
}

void MeetingPoint::hear(int rank, const std::string& message) {
  wire::MeetingRequest request;
  std::optional<std::string>& item = guests_[rank].item;
  if (!request.ParseFromString(message) || request.item().size() > kMaxItem ||
      (item && request.gave_up_after() == 0)) {
    fail_all({XFER_PEER_FAILED, fmt::format("rank {} sent a malformed message", rank), {rank}});
  } else if (request.gave_up_after() != 0) {
    // Without an item, its reply is on the way.
    if (item) fail_all(absence(request.gave_up_after()));
  } else {
    item = request.item();
    if (++items_ == size_) finish_round();
  }
}

void MeetingPoint::finish_round() {
  if (!failure_.empty()) return;
  wire::MeetingReply reply;
  for (auto& [rank, guest] : guests_) reply.add_items(std::exchange(guest.item, {}).value_or(""));
  items_ = 0;
  const std::string bytes = reply.SerializeAsString();
  for (auto& [rank, guest] : guests_) guest.connection->send(bytes);
}

void MeetingPoint::leave(int rank) {
  // After the last all-gather, the others have their replies ahead of this one, and never read it.
  fail_all({XFER_PEER_FAILED,
            fmt::format("the process of rank {} has ended, or given up", rank),
            {rank}});
  if (++departures_ == std::ssize(guests_)) {
    late_doors_.clear();
    acceptor_.close();
    set_over_.set_value();
  }
}

Error MeetingPoint::absence(double waited) const {
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    const auto guest = guests_.find(rank);
    if (guest == guests_.end() || !guest->second.item) missing.push_back(rank);
  }
  std::string text = fmt::format("{} did not {} within {:g} s", format_ranks(missing),
                                 std::ssize(guests_) < size_ ? "arrive" : "go on", waited);
  if (!acceptor_.last_complaint().empty()) text += "; the rendezvous " + acceptor_.last_complaint();
  return {XFER_TIMED_OUT, text, missing};
}

void MeetingPoint::fail_all(const Error& error) {
  if (!failure_.empty()) return;
  failure_ = failure_reply(error);
  for (auto& [rank, guest] : guests_) guest.connection->send(failure_);
}

}  // namespace xfer::impl
