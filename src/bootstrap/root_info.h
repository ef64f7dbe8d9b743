#pragma once

// The way in of HCCL and NCCL: one process opens a meeting point, and the caller hands its address
// and secret to all ranks.

#include <xfer/xfer.h>

#include "bootstrap/meeting_point.h"
#include "bootstrap/rendezvous.h"
#include "core/settings.h"

namespace xfer::impl {

/// Where the ranks of a meeting are.
enum class Spread : uint8_t { kThisHost, kUnknown, kOtherHosts };

/// Binds the doors of a new meeting point, and says in `info` where they are.
MeetingPoint::Doors bind_doors(const Settings& settings, Spread spread, wire::RootInfo& info);
/// Those that this process can try. Throws if there is none.
std::vector<Address> find_doors(const wire::RootInfo& info);

xfer_root_info make_root_info(const Settings& settings);

Rendezvous meet_by_root_info(int rank, int size, const xfer_root_info& info);

}  // namespace xfer::impl
