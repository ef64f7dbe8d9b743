#include "profile/input/steps.h"

#include <fmt/format.h>

#include <ranges>

#include "core/error.h"

namespace xfer::impl::profile {
namespace {

Span find_step(const std::map<int64_t, Span>& steps, int64_t number) {
  if (const auto found = steps.find(number); found != steps.end()) return found->second;
  if (steps.empty()) {
    fail(XFER_INVALID_ARGUMENT, "it has no step {}, nor any other ProfilerStep", number);
  }
  if (steps.size() > 10) {
    fail(XFER_INVALID_ARGUMENT, "it has no step {}; its {} steps go from {} to {}", number,
         steps.size(), steps.begin()->first, steps.rbegin()->first);
  }
  fail(XFER_INVALID_ARGUMENT, "it has no step {}, only {}", number,
       fmt::format("{}", fmt::join(std::views::keys(steps), ", ")));
}

/// From when the device is done with earlier steps until it is done with this one.
Span span_on_device(const Profile& profile, Span step) {
  Span own = Span::none();
  Nanos busy_until = step.begin;
  for (const Kernel& kernel : profile.kernels) {
    if (kernel.launch.thread == 0) continue;
    if (step.holds(kernel.launch.time)) own.cover(kernel.span);
    if (kernel.launch.time < step.begin) busy_until = std::max(busy_until, kernel.span.end);
  }
  return {std::min(busy_until, own.begin), std::max(step.end, own.end)};
}

void keep_kernels(Profile& profile, const Step& step) {
  const auto is_dropped = [&](const Kernel& kernel) {
    return kernel.launch.thread == 0 ? !step.on_device.holds(kernel.span.begin)
                                     : !step.on_host.holds(kernel.launch.time);
  };
  std::erase_if(profile.collectives, [&](const Collective& each) {
    return each.kernel == kNoIndex ? !step.on_host.holds(each.span.begin)
                                   : is_dropped(profile.kernels[each.kernel]);
  });
  std::vector<Index> places;
  places.reserve(profile.kernels.size());
  for (Index kept = 0; const Kernel& kernel : profile.kernels) {
    places.push_back(is_dropped(kernel) ? kNoIndex : kept++);
  }
  for (Collective& collective : profile.collectives) {
    if (collective.kernel != kNoIndex) collective.kernel = places[collective.kernel];
  }
  std::erase_if(profile.kernels, is_dropped);
}

}  // namespace

Step keep_step(Profile& profile, int64_t number) {
  const Span on_host = find_step(profile.steps, number);
  const Step step{number, on_host, span_on_device(profile, on_host)};

  for (Calls* calls : {&profile.operators, &profile.modules, &profile.runtime_calls}) {
    std::erase_if(*calls, [&](const HostOp& call) { return !on_host.holds(call.span.begin); });
  }
  keep_kernels(profile, step);
  profile.steps = {{number, on_host}};
  for (auto& [span, kind] : profile.overlap) {
    span = {std::max(span.begin, step.on_device.begin), std::min(span.end, step.on_device.end)};
  }
  std::erase_if(profile.overlap, [](const OverlapSpan& each) { return each.span.length() == 0; });
  return step;
}

}  // namespace xfer::impl::profile
