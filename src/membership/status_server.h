#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "membership/membership.pb.h"

namespace xfer::impl {

/// The abstract socket of a process's status server is named <prefix><uid>-<pid>-<random digits>.
inline constexpr std::string_view kStatusSocketPrefix = "xfer-status-";

class StatusServer;

/// Registers a communicator with the process's status server, which `xfer status` queries. The
/// server runs while any communicator is registered. It has a local socket that
/// only the same user can use.
class StatusRegistration {
 public:
  using Report = std::function<wire::StatusReport::Communicator()>;

  /// `report` runs on a callback thread. A failure to start the server is only logged.
  StatusRegistration(std::string id, Report report);
  StatusRegistration(const StatusRegistration&) = delete;
  StatusRegistration& operator=(const StatusRegistration&) = delete;
  /// Waits for any report in progress.
  ~StatusRegistration();

 private:
  friend class StatusServer;

  std::string id_;
  Report report_;
  std::shared_ptr<StatusServer> server_;
};

}  // namespace xfer::impl
