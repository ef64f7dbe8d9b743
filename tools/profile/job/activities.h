#pragma once

#include "profile/job/rank_trace.h"

namespace xfer::impl::profile {

/// Fills the trace's timeline with what the rank did apart from communicating, and notes the sizes
/// of its operators' inputs. On a device, that is the running kernel's operator, or else whatever
/// the host was doing.
void find_activities(Profile& profile, InternTable<Activity>& activities, RankTrace& trace);

}  // namespace xfer::impl::profile
