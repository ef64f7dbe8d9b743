#include "scaling/simulated_plan.h"

namespace xfer::bench {

using namespace impl;

SimulatedPlan::SimulatedPlan(const Plan& plan, const CollectiveDesc& desc, const Topology& ranks)
    : pipeline_steps(plan.pipeline_steps), period(plan.schedule.period()) {
  const Schedule& schedule = plan.schedule;
  if (plan.expects_announcement) {
    actions.push_back({Action::kReceive, static_cast<uint16_t>(ranks.after(-1)), 1, 1, 0});
  }
  for (const Step& step : schedule.steps()) {
    const Slice& moved = step.moved();
    const uint64_t chunks = schedule.chunks_in(moved);
    const uint64_t count = ((chunks - 1) * schedule.chunk_of(moved, 0).count) +
                           schedule.chunk_of(moved, chunks - 1).count;
    const auto bytes_in = [&](const Slice& slice) {
      return encoding_of(slice.area, desc).bytes(count) / chunks;
    };
    const auto add = [&](Action::Kind kind, int peer, uint64_t bytes) {
      actions.push_back({kind, static_cast<uint16_t>(peer), step.stage_offset,
                         static_cast<uint32_t>(chunks), static_cast<uint32_t>(bytes)});
    };
    const bool is_send = step.kind == Step::kSend;
    const uint64_t message = bytes_in(step.kind == Step::kCopy ? step.to : step.from);
    for (const int peer : step.peers) {
      if (peer == ranks.rank()) continue;
      const bool is_partial = step.continues && peer == step.peers[0];
      add(is_send ? Action::kSend : Action::kReceive, peer,
          is_partial ? bytes_in({Area::kPartial}) : message);
    }
    if (is_send) {
      messages += step.peers.size() * chunks;
    } else if (step.kind != Step::kCopy) {
      add(Action::kWork, 0, (std::max<size_t>(step.peers.size(), 1) * message) + bytes_in(step.to));
    }
  }
  // The announcement is received after the first sends.
  if (plan.expects_announcement) {
    const auto sends =
        std::ranges::find_if(actions.begin() + 1, actions.end(),
                             [](const Action& action) { return action.stage_offset > 0; });
    std::rotate(actions.begin(), actions.begin() + 1, sends);
    pipeline_steps = std::max<uint64_t>(pipeline_steps, 2);
  }
  actions.shrink_to_fit();
}

}  // namespace xfer::bench
