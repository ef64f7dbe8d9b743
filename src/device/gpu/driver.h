#pragma once

// The interface that a device module implements. A module supplies memory, queues and the compiled
// kernels. It knows nothing of jobs, formats or peers, which libxfer handles for all modules.
//
// A module is a shared library, xfer-modules/NAME.so beside libxfer, that exports
// xfer_open_driver(). All functions throw Error on failure. Everything except a Queue is
// thread-safe.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/os/mapping.h"
#include "device/kernels/parameters.h"
#include "device/native_stream.h"

namespace xfer::impl {

/// An allocation in this process's address space. The host may be unable to access it.
class Allocation {
 public:
  virtual ~Allocation() = default;

  virtual std::byte* base() const = 0;
  /// A new descriptor for Driver::open() in any process of this host, or -1 if there is none.
  virtual int make_handle() const { return -1; }
  /// See Memory::free_without_waiting().
  virtual void free_without_waiting() {}
};

/// A point in a queue or in one of the program's streams, like a CUDA event.
class Fence {
 public:
  virtual ~Fence() = default;

  virtual bool is_reached() = 0;
  virtual void wait() = 0;
};

/// An in-order work queue, like a CUDA stream. It waits for no other queue or stream.
class Queue {
 public:
  virtual ~Queue() = default;

  /// One side may be host memory, which must be pinned.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void fill(std::byte* to, size_t bytes, std::byte value) = 0;
  /// Runs `blocks` times kernel::kBlockItems work items. Operands are device addresses, or null.
  virtual void launch(kernel::Id id, uint64_t blocks, std::span<const std::byte> parameters,
                      const kernel::Operands& operands) = 0;
  /// The fence must not outlive the queue.
  virtual std::unique_ptr<Fence> fence() = 0;
};

/// A module's entry object: it lists the devices and creates their memory and queues.
class Driver {
 public:
  /// Increase this when this file, native_stream.h or kernels/parameters.h changes.
  static constexpr int kVersion = 4;

  struct DeviceInfo {
    std::string model;
    bool is_gpu = true;
    bool has_fp64 = true;
    std::string pci_address;  ///< As in /sys/bus/pci/devices. Empty if it is unknown.
  };

  /// What kind of memory an address points to.
  struct Address {
    enum Kind : uint8_t { kPageable, kPinned, kDevice };

    Kind kind = kPageable;
    int device = 0;
    size_t extent = SIZE_MAX;  ///< Bytes from the address to its allocation's end, if known.
  };

  virtual ~Driver() = default;

  /// Never empty. The `device` parameters below are indices into this list.
  virtual std::span<const DeviceInfo> devices() const = 0;
  virtual uint64_t free_bytes(int device) = 0;
  virtual Address classify(const void* address) = 0;

  /// `bytes` is a multiple of 2 MiB, to which the result is aligned.
  virtual std::unique_ptr<Allocation> allocate(int device, size_t bytes) = 0;
  /// Wraps memory that the program owns.
  virtual std::unique_ptr<Allocation> adopt(int device, std::byte* data) = 0;
  virtual std::unique_ptr<Allocation> open(int device, int handle, size_t bytes, Access access) = 0;

  virtual std::unique_ptr<Allocation> allocate_pinned(int device, size_t bytes) = 0;
  /// Pins host memory for all devices while the result lives. Returns null if it cannot.
  virtual std::unique_ptr<Allocation> pin(int device, std::byte* data, size_t bytes,
                                          Access access) = 0;

  virtual std::unique_ptr<Queue> make_queue(int device) = 0;
  /// Loads the kernels now, if loading them later could wait for the device's streams.
  virtual void load_kernels(int /*device*/) {}
  /// Records a fence on the program's stream, or the default one. Returns null if that is idle.
  virtual std::unique_ptr<Fence> fence(int device, void* stream) = 0;
  virtual std::unique_ptr<NativeStream> wrap(int device, void* stream) = 0;
};

}  // namespace xfer::impl

/// Returns null unless `version` matches the module's. Throws XFER_UNSUPPORTED, naming what is
/// missing, if there is no usable device. The driver is never destroyed.
extern "C" [[gnu::visibility("default")]] xfer::impl::Driver* xfer_open_driver(int version);
