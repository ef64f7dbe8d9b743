#include "bootstrap/join/client.h"

#include "core/sizes.h"
#include "net/interfaces.h"

namespace xfer::impl {
namespace {

constexpr size_t kMaxReply = 16 * kKiB;
constexpr Duration kRetryInterval = std::chrono::milliseconds(20);

}  // namespace

JoinClient::JoinClient(std::vector<Address> addresses, Credentials credentials)
    : addresses_(std::move(addresses)), credentials_(std::move(credentials)) {
  dial({});
  loop_.start();
}

JoinClient::~JoinClient() { loop_.stop(); }

void JoinClient::dial(Duration delay) {
  const auto on_dial_failed = [this](const Dialer::Round& round) {
    const std::scoped_lock lock(mutex_);
    wait_reason_ = round.text();
    is_denied_ = round.has(CloseReason::kDenied);
    changed_.notify_all();
  };
  dialer_.emplace(loop_, addresses_, credentials_,
                  Dialer::Events{std::bind_front(&JoinClient::on_connected, this), on_dial_failed},
                  delay);
}

void JoinClient::on_connected(std::unique_ptr<MessageSocket> connection) {
  dialer_.reset();
  connection_ = std::move(connection);
  connection_->set_events({nullptr, std::bind_front(&JoinClient::on_message, this),
                           [this](const CloseReason&) { on_closed(); }, kMaxReply});
  wire::JoinRequest request;
  request.set_network_stack(network_stack_id());
  connection_->send(request.SerializeAsString());
  const std::scoped_lock lock(mutex_);
  wait_reason_ = "it waits at " + connection_->peer().text();
}

void JoinClient::on_message(const std::string& message) {
  wire::JoinReply received;
  if (!received.ParseFromString(message)) return;
  const std::scoped_lock lock(mutex_);
  if (reply_) {
    is_confirmed_ = is_confirmed_ || received.confirmed();
  } else if (received.has_assignment()) {
    reply_ = received;
  }
  changed_.notify_all();
}

void JoinClient::on_closed() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = reply_.has_value();
  if (!is_closed_) dial(kRetryInterval);
  changed_.notify_all();
}

wire::JoinReply JoinClient::await_reply(Time deadline) {
  std::unique_lock lock(mutex_);
  InterruptCheck::of_caller().wait(changed_, lock, deadline,
                                   [this] { return reply_ || is_denied_; });
  if (reply_) return *reply_;
  if (is_denied_) fail(XFER_MISMATCH, "cannot enter the job at {}", wait_reason_);
  fail(XFER_TIMED_OUT, "no xfer_comm_grow took this process in within XFER_TIMEOUT ({})",
       wait_reason_);
}

bool JoinClient::await_confirmation(Time deadline, const InterruptCheck& interrupt) {
  std::unique_lock lock(mutex_);
  interrupt.wait(changed_, lock, deadline, [this] { return is_confirmed_ || is_closed_; });
  return is_confirmed_;
}

bool JoinClient::is_rejected() const {
  const std::scoped_lock lock(mutex_);
  return is_closed_ && !is_confirmed_;
}

}  // namespace xfer::impl
