#include "profile/job/rank_trace.h"

#include <filesystem>
#include <utility>

#include "profile/job/activities.h"
#include "profile/model/unicode.h"
#include "trace/trace_file.h"

namespace xfer::impl::profile {
namespace {

Span extent_of(const Profile& profile) {
  Span extent = Span::none();
  for (const HostOp& call : profile.operators) extent.cover(call.span);
  for (const Kernel& kernel : profile.kernels) extent.cover(kernel.span);
  for (const auto& [number, span] : profile.steps) extent.cover(span);
  return extent;
}

/// Without ProfilerStep, a step ends with each step of the optimizer that runs last.
Steps steps_on_host(const Profile& profile, Span extent) {
  Steps steps{extent.begin};
  if (!profile.steps.empty()) {
    Nanos last_start = kEarliest;
    for (const HostOp& call : profile.operators) last_start = std::max(last_start, call.span.begin);
    for (const auto& [written, span] : profile.steps) {
      // A profiler that is left just after step() has begun one more step, which is empty.
      if (span.begin > last_start && !steps.ends.empty()) break;
      // Of several cycles in one file, the last counts.
      const int64_t number = std::clamp<int64_t>(written, 0, kLatest);
      if (steps.ends.empty() || number != steps.first_number + std::ssize(steps.ends)) {
        steps = {span.begin, {}, number};
      }
      steps.ends.push_back(span.end);
    }
    return steps;
  }
  const HostOp* last = nullptr;
  for (const HostOp& call : profile.operators) {
    if (profile.names[call.name].starts_with("Optimizer.step#") &&
        (last == nullptr || call.span.end > last->span.end)) {
      last = &call;
    }
  }
  for (const HostOp& call : profile.operators) {
    if (last != nullptr && call.name == last->name && call.thread == last->thread &&
        (steps.ends.empty() || call.span.begin >= steps.ends.back())) {
      steps.ends.push_back(call.span.end);
    }
  }
  if (steps.ends.size() == 1) steps.ends.clear();
  return steps;
}

/// A step lasts until the device has run what the step launched.
Steps steps_of(const Profile& profile, Span extent) {
  Steps steps = steps_on_host(profile, extent);
  const auto make_ascending = [&] {
    for (Nanos reached = steps.begin; Nanos& end : steps.ends)
      end = reached = std::max(end, reached);
  };
  make_ascending();
  const std::vector<Nanos> on_host = steps.ends;
  for (const Kernel& kernel : profile.kernels) {
    const size_t step = std::ranges::upper_bound(on_host, kernel.launch.time) - on_host.begin();
    if (kernel.launch.thread == 0 || step == on_host.size()) continue;
    steps.ends[step] = std::max(steps.ends[step], kernel.span.end);
  }
  make_ascending();
  for (size_t step = 0; profile.has_device && step < on_host.size(); ++step) {
    steps.host_leads.push_back(step == 0 ? 0 : steps.ends[step - 1] - on_host[step - 1]);
  }
  return steps;
}

void add_load(const Collective& collective, NameTable& names, RankTrace& trace) {
  const std::string_view name = names[collective.name];
  const ExpertLoad& load = collective.load;
  // Each load is noted at the end of the work that it has caused.
  if (name == "route") {
    trace.work.push_back(
        {collective.span.begin, names.intern(kTokensLoad), static_cast<float>(load.tokens)});
  } else if (name == "combine") {
    trace.work.push_back(
        {collective.span.begin, names.intern(kRowsLoad), static_cast<float>(load.rows)});
  } else if (name == "dispatch") {
    trace.dispatches.emplace_back(collective.span.begin, load);
  }
}

/// The start of the first collective whose launch the trace has. A device that runs behind its
/// host may run earlier ones, which not every rank's trace has caught.
Nanos start_of_launched_collectives(const Profile& profile) {
  Nanos start = kLatest;
  for (const Collective& each : profile.collectives) {
    if (each.kernel == kNoIndex || profile.kernels[each.kernel].launch.thread == 0) continue;
    start = std::min(start, each.span.begin);
  }
  return start == kLatest ? kEarliest : start;
}

void add_calls(Profile& profile, InternTable<CallKind>& kinds, RankTrace& trace) {
  const bool is_xfer = profile.profiler == Profiler::kXfer;
  trace.calls.reserve(profile.collectives.size());
  const Nanos first_launched = start_of_launched_collectives(profile);
  size_t annotations = 0;
  for (const Collective& each : profile.collectives) {
    if (each.kernel != kNoIndex && each.number == 0 && each.span.begin < first_launched) continue;
    if (each.has_failed) {
      ++trace.failed_calls;
      continue;
    }
    const bool is_annotation = each.kernel == kNoIndex && profile.names[each.method] == "xfer";
    const uint32_t kind =
        kinds.intern({each.name, each.group, each.format, each.method, each.ranks, each.is_pairwise,
                      is_xfer, is_annotation, each.traffic.has_value()});
    const auto stall = static_cast<float>(each.wait);
    trace.calls.push_back(
        {.span = each.span,
         .bytes = each.bytes,
         .traffic = each.traffic.value_or(Traffic{}),
         .number = static_cast<uint32_t>(each.is_pairwise ? each.peer : each.number),
         .stall = stall,
         .wait = each.is_pairwise ? stall : 0,
         .kind = kind,
         .blocks_main_thread = each.thread == profile.process ? 1U : 0U});
    if (each.thread >= TraceFile::kFirstPostedTrack) trace.has_posted_calls = true;
    if (is_xfer) add_load(each, profile.names, trace);
    if (is_annotation) ++annotations;
  }
  trace.shows_only_launches = profile.has_device && 2 * annotations > trace.calls.size();
  std::ranges::sort(trace.calls, {},
                    [](const Call& call) { return std::pair(call.span.begin, call.span.end); });
}

/// Replaces the trace's own indices by those of the job.
void share_symbols(const NameTable& names, const InternTable<Activity>& activities,
                   const InternTable<CallKind>& kinds, SymbolTable& symbols, RankTrace& trace) {
  std::vector<Name> known(names.size());
  const auto share = [&](Name& name) {
    if (known[name] == 0) known[name] = symbols.names.intern(names[name]);
    name = known[name];
  };
  std::vector<uint32_t> ids;
  for (uint32_t id = 0; id < activities.size(); ++id) {
    Activity activity = activities[id];
    share(activity.name);
    share(activity.within);
    ids.push_back(symbols.activities.intern(activity));
  }
  trace.timeline.renumber(ids);

  ids.clear();
  for (uint32_t id = 0; id < kinds.size(); ++id) {
    CallKind kind = kinds[id];
    for (Name* name : {&kind.name, &kind.group, &kind.format, &kind.method}) share(*name);
    ids.push_back(symbols.kinds.intern(kind));
  }
  for (Call& call : trace.calls) call.kind = ids[call.kind];
  for (WorkSize& size : trace.work) share(size.name);
  for (LinkSample& sample : trace.link_samples) share(sample.group);
  for (const auto& [own_name, rank] : std::exchange(trace.groups, {})) {
    Name group = own_name;
    share(group);
    trace.groups[group] = rank;
  }
}

}  // namespace

std::string RankTrace::file_name() const {
  return valid_utf8(std::filesystem::path(source().path).filename().string());
}

void RankTrace::shift(Nanos by) {
  const auto move = [by](Nanos& time) { time = shifted(time, by); };
  timeline.shift(by);
  for (Call& call : calls) {
    move(call.span.begin);
    move(call.span.end);
  }
  for (WorkSize& size : work) move(size.time);
  for (LinkSample& sample : link_samples) move(sample.time);
  for (auto& [time, load] : dispatches) move(time);
  for (Nanos& end : steps.ends) move(end);
  move(steps.begin);
  move(extent.begin);
  move(extent.end);
  for (TraceSource& source : sources) {
    source.time_offset = std::clamp(source.time_offset + by, -kLatest, kLatest);
  }
}

RankTrace condense(Profile profile, SymbolTable& symbols, std::mutex& mutex) {
  const bool is_xfer = profile.profiler == Profiler::kXfer;
  RankTrace trace{.sources = {{profile.path, profile.profiler, profile.has_device, profile.warnings,
                               profile.is_cut_short}},
                  .rank = profile.rank,
                  .ranks = profile.ranks,
                  .host = profile.host,
                  .has_subgroups = profile.has_subgroups,
                  .has_shared_clock = is_xfer,
                  .clock_shift = profile.clock_shift,
                  .extent = extent_of(profile),
                  .groups = profile.groups};
  if (trace.extent.is_none()) trace.extent = {};

  InternTable<Activity> activities;
  if (!is_xfer) {
    find_activities(profile, activities, trace);
    trace.steps = steps_of(profile, trace.extent);
  }
  InternTable<CallKind> kinds;
  add_calls(profile, kinds, trace);
  std::ranges::sort(trace.work, {}, &WorkSize::time);
  trace.work.shrink_to_fit();
  trace.link_samples.assign(profile.link_samples.begin(), profile.link_samples.end());
  trace.shift(profile.base_time);

  const std::scoped_lock lock(mutex);
  share_symbols(profile.names, activities, kinds, symbols, trace);
  return trace;
}

}  // namespace xfer::impl::profile
