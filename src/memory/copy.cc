#include "memory/copy.h"

#include <cstring>

#include "core/settings.h"
#include "quant/kernels.h"

namespace xfer::impl {

void copy_and_wait(const BufferView& to, const BufferView& from) {
  if (from.bytes == 0) return;
  if (!to.on_device() && !from.on_device()) {
    std::memcpy(to.data, from.data, from.bytes);
    return;
  }
  const Kernels kernels(process_settings());
  const auto executor = find_device((to.on_device() ? to : from).device()).make_executor(kernels);
  executor->copy(to.data, from.data, from.bytes, Stores::kCached);
  executor->synchronize();
}

}  // namespace xfer::impl
