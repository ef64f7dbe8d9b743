#pragma once

#include <cstdint>

#include "collectives/method.h"

namespace xfer::impl {

/// Roughly how many nanoseconds a call takes, on hosts joined by 10 Gbit/s.
double cost_of(const Method& method, const Shape& shape, const Topology& ranks,
               uint64_t chunk_bytes);

}  // namespace xfer::impl
