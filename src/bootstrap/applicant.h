#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "bootstrap/dialer.h"
#include "bootstrap/messages.pb.h"
#include "core/error.h"
#include "core/interrupt.h"

namespace xfer::impl {

/// A newcomer's wait in a running job's Lobby. It knocks until it has one invitation.
class Applicant {
 public:
  Applicant(std::vector<Address> addresses, Credentials credentials);
  Applicant(const Applicant&) = delete;
  Applicant& operator=(const Applicant&) = delete;
  ~Applicant();

  /// Throws at the deadline, and if the job has another token.
  wire::Invitation await_invitation(Time deadline);

  /// Whether the job has gone on with this newcomer. If not, it has sent it away, or says nothing.
  bool await_confirmation(Time deadline, const Interrupt& interrupt);
  bool is_sent_away() const;

 private:
  // On the loop's thread.
  void dial(Duration delay);
  void knock(std::unique_ptr<Connection> connection);
  void hear(const std::string& message);
  void note_closing();

  std::vector<Address> addresses_;
  Credentials credentials_;
  EventLoop loop_;
  std::optional<Dialer> dialer_;
  std::unique_ptr<Connection> connection_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::string obstacle_ = "no answer";
  bool is_denied_ = false;
  std::optional<wire::Invitation> invitation_;
  bool is_confirmed_ = false;
  bool is_closed_ = false;
};

}  // namespace xfer::impl
