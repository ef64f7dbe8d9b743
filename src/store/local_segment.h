#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensor/endpoint.h"

namespace xfer::impl::store {

/// The host memory that this member contributes to the store, and the handles to it.
class LocalSegment {
 public:
  explicit LocalSegment(uint64_t capacity);

  void clear_version_tag(uint64_t offset) const;

  /// Must precede rekey(). With RDMA it may take seconds.
  void register_with(tensor::Endpoint& endpoint) {
    region_ = endpoint.register_region(memory_, true);
  }
  /// Revokes the handle, and returns a new one.
  const std::string& rekey(tensor::Endpoint& endpoint);
  /// Whether no write through an earlier handle can still arrive.
  bool is_fenced(tensor::Endpoint& endpoint);

 private:
  tensor::Tensor memory_;
  std::shared_ptr<const tensor::MemoryRegion> region_;
  std::string handle_;
  std::vector<std::string> unfenced_;  ///< Revoked, but a write may still be in progress.
};

}  // namespace xfer::impl::store
