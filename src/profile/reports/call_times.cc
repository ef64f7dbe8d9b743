#include "profile/reports/call_times.h"

#include <numeric>

namespace xfer::impl::profile {

CallTimes::CallTimes(const Profile& profile, const Calls& calls, Index Kernel::* owner)
    : profile_(profile), calls_(calls), before_{0} {
  if (!profile.has_device) return;
  first_.resize(calls.size() + 1);
  for (Index index = 0; index < profile.kernels.size(); ++index) {
    if (const Index call = profile.kernels[index].*owner; call != kNoIndex) {
      kernels_.push_back(index);
      ++first_[call + 1];
    }
  }
  std::partial_sum(first_.begin(), first_.end(), first_.begin());
  std::ranges::stable_sort(kernels_, {}, [&](Index index) {
    return std::pair(profile.kernels[index].*owner, profile.kernels[index].span.begin);
  });
  before_.reserve(kernels_.size() + 1);
  for (const Index index : kernels_) {
    before_.push_back(before_.back() + profile.kernels[index].span.length());
  }
}

std::pair<size_t, size_t> CallTimes::range_of(Index call, Reach reach) const {
  if (first_.empty()) return {};
  return {first_[call], first_[reach == Reach::kSelf ? call + 1 : calls_[call].after]};
}

std::span<const Index> CallTimes::kernels_of(Index call, Reach reach) const {
  const auto [first, after] = range_of(call, reach);
  return std::span(kernels_).subspan(first, after - first);
}

double CallTimes::time_of(Index call, Reach reach) const {
  if (!profile_.has_device) {
    return reach == Reach::kSelf ? self_time_of(calls_, call) : calls_[call].span.length();
  }
  const auto [first, after] = range_of(call, reach);
  return before_[after] - before_[first];
}

}  // namespace xfer::impl::profile
