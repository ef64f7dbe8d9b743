#include "bootstrap/applicant.h"

#include "bootstrap/interfaces.h"
#include "core/sizes.h"

namespace xfer::impl {
namespace {

constexpr size_t kMaxInvitation = 16 * kKiB;
constexpr Duration kKnockInterval = std::chrono::milliseconds(20);

}  // namespace

Applicant::Applicant(std::vector<Address> addresses, Credentials credentials)
    : addresses_(std::move(addresses)), credentials_(std::move(credentials)) {
  dial({});
  loop_.start("xfer-join");
}

Applicant::~Applicant() { loop_.stop(); }

void Applicant::dial(Duration delay) {
  const auto note_failure = [this](const Dialer::Round& round) {
    const std::scoped_lock lock(mutex_);
    obstacle_ = round.text();
    is_denied_ = round.has(Closing::kDenied);
    changed_.notify_all();
  };
  dialer_.emplace(loop_, addresses_, credentials_,
                  Dialer::Events{std::bind_front(&Applicant::knock, this), note_failure}, delay);
}

void Applicant::knock(std::unique_ptr<Connection> connection) {
  dialer_.reset();
  connection_ = std::move(connection);
  connection_->set_events({nullptr, std::bind_front(&Applicant::hear, this),
                           [this](const Closing&) { note_closing(); }, kMaxInvitation});
  wire::Knock knock;
  knock.set_network_stack(network_stack_id());
  connection_->send(knock.SerializeAsString());
  const std::scoped_lock lock(mutex_);
  obstacle_ = "it waits at " + connection_->peer().text();
}

void Applicant::hear(const std::string& message) {
  wire::Invitation heard;
  if (!heard.ParseFromString(message)) return;
  const std::scoped_lock lock(mutex_);
  if (invitation_) {
    is_confirmed_ = is_confirmed_ || heard.confirmed();
  } else if (heard.has_seat()) {
    invitation_ = heard;
  }
  changed_.notify_all();
}

void Applicant::note_closing() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = invitation_.has_value();
  if (!is_closed_) dial(kKnockInterval);
  changed_.notify_all();
}

wire::Invitation Applicant::await_invitation(Time deadline) {
  std::unique_lock lock(mutex_);
  Interrupt::of_caller().wait(changed_, lock, deadline,
                              [this] { return invitation_ || is_denied_; });
  if (invitation_) return *invitation_;
  if (is_denied_) fail(XFER_MISMATCH, "cannot enter the job at {}", obstacle_);
  fail(XFER_TIMED_OUT, "no xfer_comm_grow took this process in within XFER_TIMEOUT ({})",
       obstacle_);
}

bool Applicant::await_confirmation(Time deadline, const Interrupt& interrupt) {
  std::unique_lock lock(mutex_);
  interrupt.wait(changed_, lock, deadline, [this] { return is_confirmed_ || is_closed_; });
  return is_confirmed_;
}

bool Applicant::is_sent_away() const {
  const std::scoped_lock lock(mutex_);
  return is_closed_ && !is_confirmed_;
}

}  // namespace xfer::impl
