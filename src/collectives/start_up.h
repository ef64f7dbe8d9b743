#pragma once

#include <functional>
#include <memory>

#include "bootstrap/job_file.h"
#include "bootstrap/rendezvous.h"
#include "collectives/communicator.h"

namespace xfer::impl {

struct StartOptions {
  /// Runs first, so that what it throws reaches the other ranks too.
  std::function<void()> check_arguments = [] {};
  bool crowded = false;  ///< The cores are known to be shared with further ranks.
};

/// Makes this rank's communicator, with all the others. If any of them fails, all throw.
std::unique_ptr<Communicator> start_communicator(Rendezvous rendezvous, const JobConfig& config,
                                                 const StartOptions& options);

}  // namespace xfer::impl
