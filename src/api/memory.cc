#include "api/entry.h"
#include "collectives/arguments.h"
#include "memory/heap.h"

using namespace xfer::impl;

namespace {

void copy_now(const Buffer& to, const Buffer& from, Stores stores) {
  static const Kernels kernels;
  const Device& device = find_device(to.on_device() ? to.device() : from.device());
  const std::unique_ptr<Executor> executor = device.make_executor(kernels);
  executor->copy(to.data, from.data, to.bytes, stores);
  executor->synchronize();
}

}  // namespace

xfer_status xfer_device_count(int* count) {
  return enter(__func__, [&] {
    process_settings();
    *require("count", count) = device_count();
  });
}

xfer_status xfer_device_name(const char** name, int device) {
  return enter(__func__, [&] { *require("name", name) = find_device(device).name().c_str(); });
}

xfer_status xfer_alloc(void** ptr, size_t bytes, int device) {
  return enter(__func__, [&] {
    *require("ptr", ptr) = nullptr;
    *ptr = allocate(bytes, device);
  });
}

xfer_status xfer_free(void* ptr) {
  return enter(__func__, [&] { deallocate(ptr); });
}

xfer_status xfer_memcpy(void* dst, const void* src, size_t bytes, xfer_stream* stream) {
  return enter(__func__, [&] {
    require_count(bytes);
    const Buffer to = locate("dst", dst, bytes);
    const Buffer from = locate("src", src, bytes);
    require_apart("dst", to, "src", from);
    const Stores stores =
        bytes >= process_settings().streaming_size ? Stores::kStreaming : Stores::kCached;
    if (stream == nullptr) {
      copy_now(to, from, stores);
    } else {
      stream->enqueue([=] { copy_now(to, from, stores); });
    }
  });
}
