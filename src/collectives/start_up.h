#pragma once

#include <functional>
#include <memory>

#include "bootstrap/rendezvous.h"
#include "collectives/communicator.h"

namespace xfer::impl {

/// Makes this rank's communicator, with all the others. If any of them fails, all throw.
/// `check_arguments` runs first, so that what it throws reaches the other ranks too. `crowded`
/// says that the cores are known to be shared with further ranks.
std::unique_ptr<Communicator> start_communicator(Rendezvous rendezvous, const Config& config,
                                                 const std::function<void()>& check_arguments,
                                                 bool crowded = false);

}  // namespace xfer::impl
