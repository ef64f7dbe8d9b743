#pragma once

// Checks the arguments of the routed calls, as collectives/arguments.h does for the others.

#include "collectives/arguments.h"
#include "collectives/experts/routing.h"
#include "collectives/tuning/staging_layout.h"

namespace xfer::impl {

std::shared_ptr<Routing> make_routing(const xfer_routing_options* given, uint64_t communicator,
                                      const Topology& ranks, const StagingLayout& staging);

/// `arguments.send` holds the ids, and `arguments.count` is the number of tokens.
Call route_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments);

// In these, `arguments.count` is a row's length. `how` may be null.
Call dispatch_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments,
                   const xfer_compression* how);
Call quant_dispatch_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments,
                         const void* scales, void* recv_scales, xfer_quant format);
Call combine_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments,
                  const float* weights, xfer_dtype output, const xfer_compression* how);

}  // namespace xfer::impl
