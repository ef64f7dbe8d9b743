#include "device/device.h"

#include <deque>

#include "core/error.h"
#include "device/emulated.h"
#include "device/host.h"

namespace xfer::impl {

int device_count() { return EmulatedDevice::kCount; }

const Device& find_device(int id) {
  // Never destroyed: buffers and streams may be in use while the process exits.
  static const auto* const host = new HostDevice;
  static const auto* const devices = [] {
    auto* made = new std::deque<EmulatedDevice>;
    for (int each = 0; each < device_count(); ++each) made->emplace_back(each);
    return made;
  }();
  if (id == XFER_HOST) return *host;
  if (id < 0 || id >= device_count()) {
    fail(XFER_INVALID_ARGUMENT,
         "there is no device {}; choose 0 to {} (emulated devices), or -1 for the host", id,
         device_count() - 1);
  }
  return (*devices)[id];
}

}  // namespace xfer::impl
