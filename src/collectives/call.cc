#include "collectives/call.h"

#include <algorithm>

namespace xfer::impl {

uint64_t Partition::end(int ranks) const {
  uint64_t last = each_ * ranks;
  for (const Extent& part : parts_) {
    if (part.count > 0) last = std::max(last, part.first + part.count);
  }
  return last;
}

}  // namespace xfer::impl
