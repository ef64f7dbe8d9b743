#include "profile/text/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "core/sizes.h"
#include "core/text.h"

namespace xfer::impl::profile {
namespace {

constexpr uint64_t kLarge = 64 * kMiB;

bool is_terminal() { return ::isatty(STDERR_FILENO) != 0; }

}  // namespace

Progress::~Progress() {
  if (shown_ > 0 && is_terminal()) std::fputs("\r\x1b[K", stderr);
}

void Progress::advance(uint64_t stored, uint64_t unzipped) {
  if (is_stopped_) throw Stopped();
  const std::scoped_lock lock(mutex_);
  stored_ += stored;
  unzipped_ += unzipped;
  if (total_ == 0 || unzipped_ < kLarge) return;
  const uint64_t step = is_terminal() ? 1 : 20;
  const uint64_t percent = std::min<uint64_t>(100 * stored_ / total_, 100) / step * step;
  if (percent <= shown_) return;
  shown_ = percent;
  fmt::print(stderr, "xfer: read {}% of {}{}", percent, format_size(total_),
             is_terminal() ? '\r' : '\n');
}

}  // namespace xfer::impl::profile
