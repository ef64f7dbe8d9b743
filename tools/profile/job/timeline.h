#pragma once

#include <functional>
#include <vector>

#include "profile/model/span.h"

namespace xfer::impl::profile {

/// The index of an Activity in a table. 0 is time outside operators, of which nothing is known.
using ActivityId = uint32_t;

/// What a rank did at each moment. It takes 12 bytes for each change of activity.
class Timeline {
 public:
  /// Leaves out the part of `span` that lies before the end of what was appended earlier.
  void append(Span span, ActivityId activity);

  /// Calls `visit(span, activity)` for consecutive spans that make up `window`.
  template <class Visit>
  void for_each(Span window, const Visit& visit) const {
    size_t next = std::ranges::upper_bound(begins_, window.begin) - begins_.begin();
    for (Nanos at = window.begin; at < window.end; ++next) {
      const Nanos end = next < begins_.size() ? std::min(begins_[next], window.end) : window.end;
      if (end > at) visit(Span{at, end}, next == 0 ? 0 : activities_[next - 1]);
      at = end;
    }
  }

  Span extent() const {
    return begins_.empty() ? Span::none() : Span{begins_.front(), begins_.back()};
  }

  /// At each moment, the activity of the higher priority, or else that of `first`.
  static Timeline overlay(const Timeline& first, const Timeline& second,
                          const std::function<int(ActivityId)>& priority);

  /// Leaves no activity wherever `holes` has any.
  Timeline without(const Timeline& holes) const;

  void renumber(const std::vector<ActivityId>& new_ids);
  void shift(Nanos by);

 private:
  /// An activity lasts until the next begins, and the last is 0.
  std::vector<Nanos> begins_;
  std::vector<ActivityId> activities_;
};

}  // namespace xfer::impl::profile
