#include "profile/input/classification.h"

#include <fmt/core.h>

#include <set>

#include "profile/model/unicode.h"
#include "profile/model/vendor_names.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kMostCategoryWarnings = 8;

enum class Guess : uint8_t { kOperator, kKernel, kLeftOut };

std::set<Name> host_processes(const ParsedTrace& parsed) {
  std::set<Name> processes;
  for (const Calls* calls : {&parsed.profile.operators, &parsed.profile.runtime_calls}) {
    for (const HostOp& call : *calls) processes.insert(parsed.threads[call.thread].process);
  }
  return processes;
}

void warn_of_guesses(const std::map<std::pair<Name, Guess>, size_t>& counts, Profile& profile) {
  constexpr std::array kFates = {"taken for operators", "taken for a device's work", "left out"};
  for (size_t shown = 0; const auto& [key, count] : counts) {
    const auto [category, guess] = key;
    if (category == 0 && guess == Guess::kOperator) continue;  // As PyTorch's oldest traces are.
    if (++shown > kMostCategoryWarnings) {
      profile.warnings.emplace_back("it has still more categories that are not known");
      return;
    }
    profile.warnings.push_back(fmt::format(
        "the category '{}' is not known; its {} events were {}, so totals may be wrong",
        shortened(profile.names[category], 80), count, kFates[static_cast<size_t>(guess)]));
  }
}

/// The collective that each operator launches, by the operator's name.
class Launchers {
 public:
  explicit Launchers(Profile& profile) : profile_(profile) {}

  /// 0 if the kernel's operator is no collective.
  Name collective_of(const Kernel& kernel) {
    if (kernel.op == kNoIndex) return 0;
    const HostOp& op = profile_.operators[kernel.op];
    const auto [known, is_new] = known_.try_emplace(op.name);
    if (is_new) {
      known->second = profile_.names.intern(
          collective_launched_by(profile_.names[op.name], op.is_annotation).value_or(""));
    }
    return known->second;
  }

 private:
  Profile& profile_;
  std::unordered_map<Name, Name> known_;
};

/// All kernels of one operator make one collective. If the host has already shown that collective,
/// as it does xfer's, the kernels tell when it really ran.
void add_launched_collectives(Profile& profile, Launchers& launchers) {
  std::map<std::pair<Nanos, Nanos>, Collective*> on_host;
  std::unordered_map<Index, Collective*> by_operator;
  for (Collective& each : profile.collectives) {
    if (each.kernel == kNoIndex) {
      on_host[{each.span.begin, each.span.end}] = &each;
    } else {
      by_operator[profile.kernels[each.kernel].op] = &each;
    }
  }
  for (Index index = 0; index < profile.kernels.size(); ++index) {
    Kernel& kernel = profile.kernels[index];
    const Name name = kernel.work == KernelKind::kCompute ? launchers.collective_of(kernel) : 0;
    if (name == 0) continue;
    kernel.work = KernelKind::kCommunication;
    Collective*& collective = by_operator[kernel.op];
    if (collective == nullptr) {
      const Span launch = profile.operators[kernel.op].span;
      const auto shown = on_host.find({launch.begin, launch.end});
      collective = shown != on_host.end() ? shown->second : &profile.collectives.emplace_back();
      collective->span = kernel.span;
      collective->name = name;
      collective->kernel = index;
    }
    collective->span.cover(kernel.span);
  }
}

}  // namespace

void classify_unknown_events(ParsedTrace& parsed) {
  if (parsed.unclassified.empty()) return;
  Profile& profile = parsed.profile;
  const std::set<Name> hosts = host_processes(parsed);
  const bool has_kernels = !profile.kernels.empty();
  std::map<std::pair<Name, Guess>, size_t> counts;
  for (const UnclassifiedEvent& event : parsed.unclassified) {
    const std::string category = lower_case(profile.names[event.category]);
    const auto has = [&](const char* word) { return category.find(word) != std::string::npos; };
    Guess guess = Guess::kLeftOut;
    if (!has_kernels && hosts.empty()) {
      guess = Guess::kOperator;
      profile.operators.push_back({event.span, event.thread, event.name});
    } else if (!has_kernels && event.correlation != 0 && !has("annotation") &&
               !hosts.contains(parsed.threads[event.thread].process)) {
      guess = Guess::kKernel;
      const auto work = has("memcpy") || has("memset") ? KernelKind::kCopy : KernelKind::kCompute;
      profile.kernels.push_back({event.span, event.thread, event.name, 0, work, event.correlation});
    }
    ++counts[{event.category, guess}];
  }
  parsed.unclassified.clear();
  warn_of_guesses(counts, profile);
}

void find_collectives(Profile& profile) {
  NameTable& names = profile.names;
  Launchers launchers(profile);
  // Ascend's collectives have events of their own, apart from the tasks that serve them.
  if (profile.profiler != Profiler::kAscend) add_launched_collectives(profile, launchers);
  for (Collective& collective : profile.collectives) {
    if (collective.name == 0 && collective.kernel != kNoIndex) {
      // A kernel's own name tells least: all-to-all runs as SendRecv, and RCCL's all as Generic.
      const Kernel& kernel = profile.kernels[collective.kernel];
      collective.name = launchers.collective_of(kernel);
      if (collective.name == 0) {
        collective.name = names.intern(collective_of_kernel(names[kernel.name]));
      }
    }
    const std::string_view name = names[collective.name];
    collective.is_pairwise = name.starts_with("send") || name.starts_with("recv");
  }
}

}  // namespace xfer::impl::profile
