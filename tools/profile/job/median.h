#pragma once

#include <algorithm>
#include <vector>

namespace xfer::impl::profile {

/// Of an even number of values, the lower of the middle two: beside one slow rank, that is still a
/// usual one's, even in a job of two. There must be a value.
template <class Value>
Value median(std::vector<Value> values) {
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace xfer::impl::profile
