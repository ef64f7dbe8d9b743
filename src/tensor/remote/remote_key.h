#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "core/os/shared_file.h"
#include "memory/buffer_view.h"
#include "tensor/remote/rma_control_block.h"

namespace xfer::impl::tensor {

/// An initiator's access to one memory region of a target.
class RemoteKey {
 public:
  /// Set if the initiator has mapped the memory.
  struct Mapped {
    RmaControlBlock& control_block() const {
      return *reinterpret_cast<RmaControlBlock*>(control->base());
    }

    std::unique_ptr<Memory> segment;
    BufferView region;
    std::shared_ptr<const SharedFile> control;
    uint32_t slot = 0;
  };

  /// Set while the NIC can reach the memory, over one generation of the connection.
  struct Rdma {
    uint32_t generation = 0;
    uint64_t address = 0;
    uint64_t key = 0;
  };

  explicit RemoteKey(uint64_t number) : attachment(number) {}

  bool is_mapped() const { return mapped.segment != nullptr; }

  // These two are thread-safe.
  std::optional<Rdma> rdma() const {
    const std::scoped_lock lock(mutex_);
    return rdma_;
  }
  void set_rdma(std::optional<Rdma> rdma) {
    const std::scoped_lock lock(mutex_);
    rdma_ = rdma;
  }

  const uint64_t attachment;
  Mapped mapped;

 private:
  mutable std::mutex mutex_;
  std::optional<Rdma> rdma_;
};

}  // namespace xfer::impl::tensor
