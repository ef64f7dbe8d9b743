#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "store/store.pb.h"
#include "tensor/endpoint.h"

namespace xfer::impl::store {

/// The host memory that this member contributes to the store, and the handles to it.
class LocalSegment {
 public:
  explicit LocalSegment(uint64_t capacity);

  /// The data of the replica at `offset`. Throws if it is not within the segment.
  BufferView data_at(uint64_t offset, uint64_t bytes) const;
  void set_version_tag(uint64_t offset, uint64_t tag) const;
  void copy_replica(uint64_t from, const proto::Record& record) const;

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
