#include "device/host.h"

#include "core/free_memory.h"
#include "device/file_memory.h"

namespace xfer::impl {
namespace {

std::unique_ptr<Memory> as_host_memory(SharedFile file) {
  std::byte* const base = file.base();
  return std::make_unique<FileMemory>(std::move(file), base, XFER_HOST);
}

}  // namespace

uint64_t HostDevice::free_bytes() const { return free_memory(); }

std::unique_ptr<Memory> HostDevice::reserve(size_t bytes) const {
  return as_host_memory(SharedFile(bytes));
}

std::unique_ptr<Memory> HostDevice::open(int handle, size_t bytes, Access access) const {
  return as_host_memory(SharedFile(handle, bytes, access));
}

std::unique_ptr<Executor> HostDevice::make_executor(const Kernels& kernels) const {
  return std::make_unique<HostExecutor>(kernels);
}

}  // namespace xfer::impl
