#include "profile/input/ascend.h"

#include <cmath>

#include "core/text.h"
#include "profile/model/vendor_names.h"
#include "profile/text/numbers.h"

namespace xfer::impl::profile {
namespace {

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Nothing for a task that only orders others, or is a piece of a collective.
std::optional<KernelKind> work_of(std::string_view name, std::string_view task_type) {
  if (has(name, "MEMCPY") || has(name, "MEMSET") || task_type.ends_with("DMA_SQE")) {
    return KernelKind::kCopy;
  }
  for (const char* unit : {"AI_", "AIC", "AIV", "DSA", "DVPP", "FFTS_PLUS"}) {
    if (has(task_type, unit)) return KernelKind::kCompute;
  }
  return std::nullopt;
}

std::optional<OverlapSpan::Kind> overlap_of(std::string_view name) {
  if (name == "Computing") return OverlapSpan::Kind::kCompute;
  if (name == "Communication") return OverlapSpan::Kind::kCommunication;
  if (name == "Communication(Not Overlapped)") return OverlapSpan::Kind::kExposed;
  if (name == "Free") return OverlapSpan::Kind::kFree;
  return std::nullopt;
}

void add_task(Profile& profile, const UnclassifiedEvent& event) {
  const std::string_view name = profile.names[event.name];
  if (is_hccl_collective(name)) return;  // HCCL's own process has it too.
  const auto work =
      event.task_type == 0 ? KernelKind::kCompute : work_of(name, profile.names[event.task_type]);
  if (work) profile.kernels.push_back({event.span, event.thread, event.name, 0, *work});
}

void add_collective(Profile& profile, const UnclassifiedEvent& event) {
  NameTable& names = profile.names;
  const std::string_view name = names[event.name];
  Collective collective{event.span, names.intern(collective_name(name))};
  // "hcom_allReduce__586_0_1" is call 0 of group 586.
  if (const auto parts = split(name, '_'); name.starts_with("hcom_") && parts.size() >= 5) {
    const int64_t number = integer_in(parts[parts.size() - 2]).value_or(-1);
    collective.group = names.intern(parts[parts.size() - 3]);
    collective.number = number < 0 ? 0 : static_cast<uint64_t>(number) + 1;
  }
  collective.format = event.format;
  collective.method = event.algorithm;
  collective.bytes = event.elements * element_bytes(names[event.format]);
  collective.kernel = profile.kernels.size();
  profile.collectives.push_back(collective);
  profile.kernels.push_back({event.span, event.thread, event.name, 0, KernelKind::kCommunication});
}

/// HCCL's tasks show the bytes that a collective moved between this rank and others. Each group
/// has a thread for its collectives, and the threads with the next ids have their tasks.
void add_traffic(ParsedTrace& parsed, const std::vector<UnclassifiedEvent>& tasks) {
  Profile& profile = parsed.profile;
  std::map<int, std::map<Nanos, Collective*>> groups;
  for (Collective& each : profile.collectives) {
    if (each.kernel == kNoIndex) continue;
    groups[parsed.threads[profile.kernels[each.kernel].stream].id][each.span.begin] = &each;
  }
  for (const UnclassifiedEvent& task : tasks) {
    const auto next_group = groups.upper_bound(parsed.threads[task.thread].id);
    if (next_group == groups.begin()) continue;
    const auto& calls = std::prev(next_group)->second;
    const auto next_call = calls.upper_bound(task.span.begin);
    if (next_call == calls.begin()) continue;
    Collective& collective = *std::prev(next_call)->second;
    if (!collective.span.holds(task.span.begin)) continue;
    collective.traffic = collective.traffic.value_or(Traffic{}) + Traffic{task.peer_bytes, NAN};
  }
}

}  // namespace

void classify_ascend_events(ParsedTrace& parsed) {
  Profile& profile = parsed.profile;
  const NameTable& names = profile.names;
  const auto process_of = [&](const UnclassifiedEvent& event) {
    return names[parsed.process_names[parsed.threads[event.thread].process]];
  };
  const auto is_ascend = [&](const UnclassifiedEvent& event) {
    return event.task_type != 0 || process_of(event) == "Overlap Analysis" ||
           process_of(event) == "Ascend Hardware" || process_of(event) == "CANN";
  };
  if (std::ranges::none_of(parsed.unclassified, is_ascend)) return;
  profile.profiler = Profiler::kAscend;

  std::vector<UnclassifiedEvent> transfers;
  for (; !parsed.unclassified.empty(); parsed.unclassified.pop_front()) {
    const UnclassifiedEvent& event = parsed.unclassified.front();
    const std::string_view name = names[event.name];
    const std::string_view process = process_of(event);
    const std::string_view thread = names[parsed.threads[event.thread].name];
    const bool is_hccl = process == "HCCL" || process == "Communication";
    // A file that is cut short may lack the names of its processes.
    if (process == "Ascend Hardware" || (process.empty() && event.task_type != 0)) {
      add_task(profile, event);
    } else if (name.starts_with("hcom_") ||
               (is_hccl && (is_hccl_collective(name) || has(thread, "Communication")))) {
      add_collective(profile, event);
    } else if (is_hccl && event.peer_bytes > 0) {
      transfers.push_back(event);
    } else if (process == "CANN") {
      profile.runtime_calls.push_back({event.span, event.thread, event.name});
    } else if (process == "MindSpore" || process == "Python") {
      profile.operators.push_back({event.span, event.thread, event.name});
    } else if (const auto kind = overlap_of(name);
               kind && (process == "Overlap Analysis" || process.empty())) {
      profile.overlap.push_back({event.span, *kind});
    }
  }
  add_traffic(parsed, transfers);
}

}  // namespace xfer::impl::profile
