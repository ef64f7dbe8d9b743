#include "profile/job/timeline.h"

namespace xfer::impl::profile {

void Timeline::append(Span span, ActivityId activity) {
  if (!begins_.empty()) span.begin = std::max(span.begin, begins_.back());
  if (span.end <= span.begin || activity == 0) return;
  if (!begins_.empty() && begins_.back() == span.begin) {
    begins_.pop_back();
    activities_.pop_back();
  }
  if (activities_.empty() || activities_.back() != activity) {
    begins_.push_back(span.begin);
    activities_.push_back(activity);
  }
  begins_.push_back(span.end);
  activities_.push_back(0);
}

Timeline Timeline::overlay(const Timeline& first, const Timeline& second,
                           const std::function<int(ActivityId)>& priority) {
  Timeline both;
  Span whole = first.extent();
  whole.cover(second.extent());
  first.for_each(whole, [&](Span span, ActivityId upper) {
    second.for_each(span, [&](Span part, ActivityId lower) {
      both.append(part, priority(lower) > priority(upper) ? lower : upper);
    });
  });
  both.begins_.shrink_to_fit();
  both.activities_.shrink_to_fit();
  return both;
}

Timeline Timeline::without(const Timeline& holes) const {
  Timeline rest;
  holes.for_each(extent(), [&](Span span, ActivityId hole) {
    if (hole == 0)
      for_each(span, [&](Span part, ActivityId activity) { rest.append(part, activity); });
  });
  return rest;
}

void Timeline::renumber(const std::vector<ActivityId>& new_ids) {
  for (ActivityId& activity : activities_) activity = new_ids[activity];
}

void Timeline::shift(Nanos by) {
  for (Nanos& begin : begins_) begin = shifted(begin, by);
}

}  // namespace xfer::impl::profile
