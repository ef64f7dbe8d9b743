#include "store/local_segment.h"

#include <atomic>

namespace xfer::impl::store {

LocalSegment::LocalSegment(uint64_t capacity)
    : memory_(tensor::Tensor::allocate(XFER_UINT8, {capacity}, XFER_HOST)) {}

void LocalSegment::clear_version_tag(uint64_t offset) const {
  std::atomic_ref(*reinterpret_cast<uint64_t*>(memory_.memory().data + offset)) = 0;
}

const std::string& LocalSegment::rekey(tensor::Endpoint& endpoint) {
  if (!handle_.empty() && !endpoint.try_revoke(handle_)) unfenced_.push_back(handle_);
  return handle_ = endpoint.expose(memory_, region_);
}

bool LocalSegment::is_fenced(tensor::Endpoint& endpoint) {
  std::erase_if(unfenced_, [&](const std::string& handle) { return endpoint.try_revoke(handle); });
  return unfenced_.empty();
}

}  // namespace xfer::impl::store
