#include "workloads/bench_buffer.h"

#include <algorithm>

#include "core/error.h"
#include "core/os/free_memory.h"
#include "core/sizes.h"
#include "core/text.h"

namespace xfer::bench {

BenchBuffer::BenchBuffer(size_t bytes, BufferLocation placement) : offset_(placement.offset) {
  bytes += offset_;
  if (placement.on_device() || !placement.user) {
    from_xfer_ = Buffer<std::byte>(bytes, placement.device);
  } else if (bytes > impl::free_memory()) {
    impl::fail(XFER_OUT_OF_MEMORY, "a buffer of {} does not fit the free memory; lower -e",
               impl::format_size(bytes));
  } else {
    from_heap_.resize(bytes);
  }
}

void BenchBuffer::poison() {
  const std::vector<std::byte> block(std::min(span().size(), impl::kMiB), std::byte{0xfe});
  for (std::span<std::byte> rest = span(); !rest.empty();) {
    const size_t bytes = std::min(block.size(), rest.size());
    xfer::copy(rest.first(bytes), std::span(block).first(bytes));
    rest = rest.subspan(bytes);
  }
}

}  // namespace xfer::bench
