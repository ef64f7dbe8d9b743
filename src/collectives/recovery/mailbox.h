#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "bootstrap/messages.pb.h"

namespace xfer::impl {

/// Keeps what peers say about a communicator's successor until this rank attends to that. Only a
/// peer's latest notice of each kind matters, so it is bounded. Thread-safe.
class Mailbox {
 public:
  /// By sender and kind.
  using Mail = std::map<std::pair<int, int>, wire::Notice>;

  void put(int peer, const wire::Notice& notice) {
    const std::scoped_lock lock(mutex_);
    mail_[{peer, notice.kind_case()}] = notice;
  }

  Mail take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(mail_, {});
  }

 private:
  std::mutex mutex_;
  Mail mail_;
};

}  // namespace xfer::impl
