#pragma once

#include <span>

#include "collectives/p2p/send_recv_request.h"

namespace xfer::impl {

// These throw XFER_INVALID_ARGUMENT.

SendRecvArgs checked_transfer(const xfer_transfer& transfer, int ranks);

/// Requires that no receive's buffer overlaps another buffer of the batch.
void require_apart(std::span<const SendRecvRequest> batch);

}  // namespace xfer::impl
