#pragma once

#include <string>

#include "collectives/communicator.h"

namespace xfer::impl {

/// The same on all ranks of a communicator. It gives away nothing of the secret.
std::string public_id_of(const Communicator& communicator);

/// What each rank is doing. Asks those on other hosts, which takes up to a second.
wire::StatusReport::Communicator report_on(Communicator& communicator);

}  // namespace xfer::impl
