#include "store/member/local_segment.h"

#include <atomic>
#include <cstring>

#include "store/protocol.h"

namespace xfer::impl::store {

LocalSegment::LocalSegment(uint64_t capacity)
    : memory_(tensor::Tensor::allocate(XFER_UINT8, {capacity}, XFER_HOST)) {}

BufferView LocalSegment::data_at(uint64_t offset, uint64_t bytes) const {
  const BufferView& whole = memory_.memory();
  if (offset > whole.bytes || bytes > whole.bytes || footprint(bytes) > whole.bytes - offset) {
    fail(XFER_PEER_FAILED, "the directory named a replica outside this member's segment");
  }
  return whole.slice(offset + kHeaderBytes, bytes);
}

void LocalSegment::set_version_tag(uint64_t offset, uint64_t tag) const {
  std::atomic_ref(*reinterpret_cast<uint64_t*>(memory_.memory().data + offset)) = tag;
}

void LocalSegment::copy_replica(uint64_t from, const proto::Record& record) const {
  std::memmove(data_at(record.offset(), record.bytes()).data, data_at(from, record.bytes()).data,
               record.bytes());
  set_version_tag(record.offset(), version_tag_of(record.generation()));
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
