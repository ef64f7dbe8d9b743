#pragma once

// What a rank tells the others about itself at start-up, and what follows from all of that.

#include <span>
#include <string>

#include "bootstrap/messages.pb.h"
#include "core/settings.h"

namespace xfer::impl {

using Profiles = std::span<const wire::Profile>;

wire::Profile profile_of_this_process(int rank, const Settings& settings);

/// Throws, alike on all ranks, unless they agree on the job's settings.
void require_same_settings(Profiles profiles);

bool are_on_one_host(const wire::Profile& a, const wire::Profile& b);

/// The setting host_id, or else the system's name.
const std::string& host_name_of(const wire::Profile& profile);

/// How many lower ranks are on the same host.
int local_rank_of(Profiles profiles, int rank);

/// Whether the ranks on the machine of `rank` outnumber the cores that they may run on.
bool is_crowded(Profiles profiles, int rank);

}  // namespace xfer::impl
