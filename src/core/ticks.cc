#include "core/ticks.h"

#include <fstream>
#include <string>

namespace xfer::impl {
namespace {

/// Linux keeps time by the counter only if it runs evenly, and alike on all cores.
bool is_counter_trusted() {
  std::string source;
  std::ifstream("/sys/devices/system/clocksource/clocksource0/current_clocksource") >> source;
  return source == "tsc";
}

}  // namespace

Ticks::Ticks() {
  static const bool trusted = is_counter_trusted();
  has_counter_ = trusted;
}

TickScale::Reading TickScale::read() {
  const Ticks ticks;
  Reading best{};
  uint64_t narrowest = UINT64_MAX;
  // One try may be interrupted.
  for (int tries = 0; tries < 4; ++tries) {
    const uint64_t before = ticks.now();
    const Time time = Clock::now();
    const uint64_t width = ticks.now() - before;
    if (width >= narrowest) continue;
    narrowest = width;
    best = {before + (width / 2), time};
  }
  return best;
}

void TickScale::update() {
  latest_ = read();
  if (latest_.tick == first_.tick) return;
  rate_ = static_cast<double>((latest_.time - first_.time).count()) /
          static_cast<double>(latest_.tick - first_.tick);
}

}  // namespace xfer::impl
