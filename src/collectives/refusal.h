#pragma once

#include "collectives/communicator.h"

namespace xfer::impl {

/// Returns what `check` makes of a collective's arguments. If that throws, the peers hear why, and
/// do not wait for the call.
template <class Check>
auto check_or_refuse(Communicator& communicator, Check check) {
  try {
    return check();
  } catch (...) {
    communicator.refuse_collective(Error::current());
    throw;
  }
}

}  // namespace xfer::impl
