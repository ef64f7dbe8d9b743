#pragma once

// A function that returns an optional returns nothing unless the whole text is a number in range.

#include <optional>
#include <string_view>

#include "profile/model/span.h"

namespace xfer::impl::profile {

/// Converts microseconds to nanoseconds, and keeps the digits that a double would lose.
std::optional<Nanos> nanos_in(std::string_view microseconds);

std::optional<int64_t> integer_in(std::string_view text);

/// From 0 to INT32_MAX. Other text gives the nearest of those, or 0.
int small_number_in(std::string_view text);

/// The range is -1e19 to 1e19, so that sums stay finite.
std::optional<double> real_in(std::string_view text);

}  // namespace xfer::impl::profile
