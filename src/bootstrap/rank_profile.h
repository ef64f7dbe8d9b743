#pragma once

#include <sched.h>

#include <span>

#include "bootstrap/rendezvous.h"
#include "core/settings.h"

namespace xfer::impl {

/// What a rank tells the others about itself at start-up.
struct RankProfile {
  FixedText<40> boot_id;  ///< Tells hosts apart where their names do not.
  FixedText<64> host_name;
  FixedText<384> job_settings;  ///< A line "key is value" for each.
  cpu_set_t cores;              ///< Those that it may run on.

  static RankProfile of_this_process(const Settings& settings);
};

/// Throws, alike on all ranks, unless they are on one host and agree on the job's settings.
void require_compatible(std::span<const RankProfile> profiles);

/// Whether the ranks outnumber the cores that they may run on.
bool are_crowded(std::span<const RankProfile> profiles);

}  // namespace xfer::impl
