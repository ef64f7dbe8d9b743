#include "command/nccl_flags.h"

#include <climits>

#include "command/flag_values.h"

namespace xfer::bench {
namespace {

using impl::fail;

void require_defaults(const Flags& flags) {
  for (size_t i = 0; i < kInertFlags.size(); ++i) {
    const InertFlag& flag = kInertFlags[i];
    if (flags.inert[i].empty()) continue;
    const int64_t value = integer(flag.names, flags.inert[i], INT_MIN, INT_MAX);
    if (value >= flag.lowest && value <= flag.highest) continue;
    fail(XFER_INVALID_ARGUMENT, "{} {}: {}; leave it out, or give {}", flag.names, value,
         flag.reason, flag.lowest);
  }
}

/// Memory from xfer_alloc is what xfer has for registered, symmetric and zero-copy buffers.
void choose_buffers(const Flags& flags, Options& options) {
  if ((flags.local_register + flags.zero_copy + flags.symmetric_memory).empty()) return;
  const auto level = [](std::string_view flag, const std::string& text, int highest) {
    return text.empty() ? 0 : integer(flag, text, 0, highest);
  };
  options.user_buffers = level("-R", flags.local_register, 2) +
                             level("--zero_copy", flags.zero_copy, 1) +
                             level("--symmetric_memory", flags.symmetric_memory, 1) ==
                         0;
}

}  // namespace

void check_nccl_flags(const Flags& flags, Options& options) {
  require_defaults(flags);
  choose_buffers(flags, options);
  TimingOptions& timing = options.timing;
  timing.average = static_cast<Average>(integer("-a", flags.average, 0, 3));
  timing.blocking = static_cast<Blocking>(integer("-z", flags.blocking, 0, 3));
  // In hccl_test, -m is a switch that is off by default.
  timing.aggregated = std::max<int64_t>(integer("-m", flags.aggregated, 0, 10'000), 1);
  options.cycles = integer("-N", flags.cycles, 0, INT_MAX);
  options.unalign = integer("-u", flags.unalign, 0, 1 << 20);
  options.timestamps = integer("-S", flags.timestamps, 0, 1) == 1;

  const Operation& operation = options.operation;
  if ((operation.is_one_sided() || operation.is_routed()) &&
      (timing.aggregated > 1 || options.unalign > 0)) {
    fail(XFER_INVALID_ARGUMENT, "{} is for the operations of nccl-tests and their variants, not {}",
         options.unalign > 0 ? "-u" : "-m", operation.name);
  }
  if (operation.pattern == Pattern::kStore && timing.has_barriers()) {
    fail(XFER_INVALID_ARGUMENT, "-z {}: store times each batch by itself, after a barrier",
         flags.blocking);
  }
}

}  // namespace xfer::bench
