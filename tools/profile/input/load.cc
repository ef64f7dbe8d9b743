#include "profile/input/load.h"

#include "core/error.h"
#include "profile/input/ascend.h"
#include "profile/input/ascend_tables.h"
#include "profile/input/classification.h"
#include "profile/input/correlation.h"
#include "profile/input/locate.h"
#include "profile/input/profile_builder.h"

namespace xfer::impl::profile {
namespace {

void require_events(const Profile& profile) {
  if (profile.profiler == Profiler::kPyTorch && profile.operators.empty() &&
      profile.kernels.empty() && profile.runtime_calls.empty() && profile.modules.empty()) {
    throw NoTrace("it is no trace: it has no events with a start and a length" +
                  (profile.warnings.empty() ? "" : "; " + profile.warnings.front()));
  }
}

Profile load(const std::filesystem::path& trace, const LoadOptions& options) {
  TextStream stream(trace, options.rules);
  ParsedTrace parsed;
  ProfileBuilder builder(parsed, options.events);
  read_chrome_trace(stream, parsed, [&](const Event& event, EventParser&) { builder.add(event); });
  builder.finish();
  Profile& profile = parsed.profile;
  profile.path = trace;
  if (!profile.rank) profile.rank = rank_by_name(trace);
  classify_ascend_events(parsed);
  classify_unknown_events(parsed);
  require_events(profile);
  // Ascend writes its own account of the time, and then the flows, last.
  if (parsed.is_left_open && profile.profiler == Profiler::kAscend &&
      (profile.overlap.empty() || parsed.launch_flows.empty())) {
    profile.is_cut_short = true;
    profile.warnings = {"it is cut short; it was read as far as it goes"};
  }
  profile.is_one_step = options.step.has_value();
  profile.has_device = !profile.kernels.empty();

  find_launches(parsed);
  std::optional<Step> step;
  if (options.step) step = keep_step(profile, *options.step);
  for (Calls* calls :
       {&profile.operators, &profile.modules, &profile.runtime_calls, &profile.python_calls})
    nest(*calls);
  link_kernels(profile);
  link_backward_pass(parsed);
  link_allocations(parsed, step ? step->on_host : Span{kEarliest, 2 * kLatest});
  find_collectives(profile);

  if (profile.profiler == Profiler::kAscend ||
      trace.filename().string().starts_with("trace_view.json")) {
    read_ascend_tables(trace.parent_path(), options.rules, step, profile);
  }
  return std::move(profile);
}

}  // namespace

Profile load_profile(const std::filesystem::path& trace, const LoadOptions& options) {
  try {
    return load(trace, options);
  } catch (const NoTrace& error) {
    throw NoTrace(error.within(trace.string()).what());
  } catch (const Error& error) {
    throw error.within(trace.string());
  }
}

}  // namespace xfer::impl::profile
