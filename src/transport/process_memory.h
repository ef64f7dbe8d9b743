#pragma once

#include "transport/message.h"

namespace xfer::impl {

/// Has the kernel copy `parts` of another process, to lie back to back. Returns 0, or else errno:
/// Linux allows it only where it would allow ptrace, and only from pages that it can pin.
int read_process_memory(int process, const Parts& parts, std::byte* into);

}  // namespace xfer::impl
