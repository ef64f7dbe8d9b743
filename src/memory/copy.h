#pragma once

#include "memory/buffer_view.h"

namespace xfer::impl {

/// Copies `from` to the start of `to`, and waits for that. It is slow if either is on a device.
void copy_and_wait(const BufferView& to, const BufferView& from);

}  // namespace xfer::impl
