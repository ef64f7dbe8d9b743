#pragma once

#include <memory>
#include <string_view>

#include "collectives/communicator.h"

namespace xfer::impl {

/// The abstract name of a process's desk is this, its user's id, a dash, its process id, a dash
/// and random digits.
inline constexpr std::string_view kStatusDeskPrefix = "xfer-status-";

class StatusDesk;

/// Lets `xfer status` ask about a communicator. A process has one desk for all of them, with a
/// thread and a local socket that only its own user can use, for as long as it has any.
class StatusEntry {
 public:
  /// A desk that cannot open is only logged.
  explicit StatusEntry(Communicator& communicator);
  StatusEntry(const StatusEntry&) = delete;
  StatusEntry& operator=(const StatusEntry&) = delete;
  /// Waits for a report that is being made.
  ~StatusEntry();

 private:
  Communicator& communicator_;
  std::shared_ptr<StatusDesk> desk_;
};

}  // namespace xfer::impl
