#include "storage.h"

#include <algorithm>

#include "core/error.h"
#include "core/free_memory.h"
#include "core/sizes.h"
#include "core/text.h"

namespace xfer::bench {

Storage::Storage(size_t bytes, Placement placement) : on_device_(placement.device != XFER_HOST) {
  if (on_device_ || !placement.user) {
    from_xfer_ = Buffer<std::byte>(bytes, placement.device);
  } else if (bytes > impl::free_memory()) {
    impl::fail(XFER_OUT_OF_MEMORY, "a buffer of {} does not fit the free memory; lower -e",
               impl::format_size(bytes));
  } else {
    from_heap_.resize(bytes);
  }
}

void Storage::write(size_t offset, std::span<const std::byte> bytes) {
  copy(span().subspan(offset, bytes.size()), bytes);
}

std::vector<std::byte> Storage::read(size_t offset, size_t bytes) {
  std::vector<std::byte> result(bytes);
  copy(result, span().subspan(offset, bytes));
  return result;
}

void Storage::poison() {
  const std::vector<std::byte> block(std::min(size(), impl::kMiB), std::byte{0xfe});
  for (size_t at = 0; at < size(); at += block.size()) {
    write(at, std::span(block).first(std::min(block.size(), size() - at)));
  }
}

}  // namespace xfer::bench
