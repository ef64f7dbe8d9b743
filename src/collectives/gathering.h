#pragma once

#include <memory>
#include <span>

#include "bootstrap/exchange.h"
#include "collectives/communicator.h"

namespace xfer::impl {

/// Among the `members`, of which this rank is one, by the sends and receives of `parent`. Each has
/// to do with at most 2 log2 n others. What the parent throws passes through.
std::unique_ptr<Exchange> exchange_by_parent(Communicator& parent, std::span<const int> members);

}  // namespace xfer::impl
