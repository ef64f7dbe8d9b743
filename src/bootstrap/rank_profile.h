#pragma once

#include <span>

#include "bootstrap/rendezvous.h"
#include "core/settings.h"

namespace xfer::impl {

/// What a rank tells the others about itself at start-up.
struct RankProfile {
  FixedText<40> boot_id;  ///< Tells hosts apart where their names do not.
  FixedText<64> host_name;
  FixedText<512> job_settings;  ///< A line "key is value" for each.

  static RankProfile of_this_process(const Settings& settings);
};

/// Throws, alike on all ranks, unless they are on one host and agree on the job's settings.
void require_compatible(std::span<const RankProfile> profiles);

}  // namespace xfer::impl
