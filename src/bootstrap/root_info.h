#pragma once

// The way in of HCCL and NCCL: one process opens a meeting point, and the caller hands its address
// and secret to all ranks.

#include <xfer/xfer.h>

#include "bootstrap/rendezvous.h"
#include "core/settings.h"

namespace xfer::impl {

xfer_root_info make_root_info(const Settings& settings);

Rendezvous meet_by_root_info(int rank, int size, const xfer_root_info& info);

}  // namespace xfer::impl
