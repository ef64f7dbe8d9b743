#pragma once

// The process's compute threads, which help a caller with large copies and kernels. Thread-safe.
//
// They start when they are first needed. Between jobs they spin briefly, since a collective is a
// run of short jobs, and then they sleep. A caller never waits for a thread that has not begun.

#include <cstddef>
#include <functional>

#include "core/settings.h"

namespace xfer::impl {

/// The most threads that the settings allow for one job, including the caller's.
int allowed_threads(const Settings& settings);

/// Records that `ranks` ranks, including this one, run on this process's cores.
void share_cores_among(int ranks);

/// How many of `allowed` threads have a core to themselves.
int threads_with_cores(int allowed);

/// Calls `body` once with each index below `pieces`, on this thread and on up to `threads` - 1
/// others. `bytes` is the memory that the whole job touches. Rethrows what any call throws.
void parallel_for(int threads, size_t pieces, size_t bytes,
                  const std::function<void(size_t)>& body);

}  // namespace xfer::impl
