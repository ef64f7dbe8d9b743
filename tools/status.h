#pragma once

#include <optional>

namespace xfer::tools {

/// Prints what each rank is doing, for the communicators of this user's processes on this host, or
/// of one of them. Throws if none answers.
void print_status(std::optional<int> pid);

}  // namespace xfer::tools
