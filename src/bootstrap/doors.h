#pragma once

// The sockets of a meeting point whose place is handed to its ranks.

#include <cstdint>
#include <vector>

#include "bootstrap/meeting_point.h"
#include "bootstrap/wire.h"
#include "core/settings.h"

namespace xfer::impl {

/// Where the ranks of a meeting are.
enum class Spread : uint8_t { kThisHost, kUnknown, kOtherHosts };

/// Binds the doors of a new meeting point, and says in `info` where they are.
MeetingPoint::Doors bind_doors(const Settings& settings, Spread spread, wire::RootInfo& info);
/// Those that this process can try. Throws if there is none.
std::vector<Address> find_doors(const wire::RootInfo& info);

}  // namespace xfer::impl
