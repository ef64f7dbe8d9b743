#pragma once

#include <xfer/xfer.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/mapping.h"
#include "device/executor.h"

namespace xfer::impl {

/// A block of host or device addresses, aligned to 2 MiB.
class Memory {
 public:
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  std::byte* base() const { return base_; }
  size_t size() const { return size_; }
  int device() const { return device_; }

  /// Backs a range that starts on a 2 MiB boundary, or throws.
  virtual void commit(size_t offset, size_t bytes) = 0;
  virtual void decommit(size_t offset, size_t bytes) = 0;
  /// The descriptor with which another process opens it, or -1 if none can.
  virtual int handle() const = 0;

 protected:
  Memory(std::byte* base, size_t size, int device) : base_(base), size_(size), device_(device) {}

 private:
  std::byte* base_;
  size_t size_;
  int device_;
};

/// An accelerator, or the host.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual const std::string& name() const = 0;
  virtual uint64_t free_bytes() const = 0;
  /// Addresses with nothing committed.
  virtual std::unique_ptr<Memory> reserve(size_t bytes) const = 0;
  /// Another process's memory.
  virtual std::unique_ptr<Memory> open(int handle, size_t bytes, Access access) const = 0;
  /// `kernels` serve whatever work falls to the processor.
  virtual std::unique_ptr<Executor> make_executor(const Kernels& kernels) const = 0;
};

int device_count();

/// `id` may be XFER_HOST. Throws if there is no such device.
const Device& find_device(int id);

}  // namespace xfer::impl
