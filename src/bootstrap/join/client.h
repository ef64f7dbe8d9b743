#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "bootstrap/bootstrap.pb.h"
#include "core/error.h"
#include "core/interrupt.h"
#include "net/dialer.h"

namespace xfer::impl {

/// A newcomer's connection to the JoinServer of a running job. It reconnects and repeats its
/// request until it gets a reply.
class JoinClient {
 public:
  JoinClient(std::vector<Address> addresses, Credentials credentials);
  JoinClient(const JoinClient&) = delete;
  JoinClient& operator=(const JoinClient&) = delete;
  ~JoinClient();

  /// Throws at the deadline, and if the job has another token.
  wire::JoinReply await_reply(Time deadline);

  /// Whether the job has continued with this newcomer. False if the job has dropped the connection
  /// or has not answered by the deadline.
  bool await_confirmation(Time deadline, const InterruptCheck& interrupt);
  bool is_rejected() const;

 private:
  // On the loop's thread.
  void dial(Duration delay);
  void on_connected(std::unique_ptr<MessageSocket> connection);
  void on_message(const std::string& message);
  void on_closed();

  std::vector<Address> addresses_;
  Credentials credentials_;
  EventLoop loop_;
  std::optional<Dialer> dialer_;
  std::unique_ptr<MessageSocket> connection_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::string wait_reason_ = "no answer";
  bool is_denied_ = false;
  std::optional<wire::JoinReply> reply_;
  bool is_confirmed_ = false;
  bool is_closed_ = false;
};

}  // namespace xfer::impl
