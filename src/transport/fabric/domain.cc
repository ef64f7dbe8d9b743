#include "transport/fabric/domain.h"

#include <rdma/fi_endpoint.h>

#include <algorithm>

#include "core/crypto.h"
#include "core/log.h"
#include "memory/heap.h"

namespace xfer::impl {
namespace {

constexpr size_t kSlabBytes = 2 * kMiB;
/// A long buffer is registered in parts, so that one transfer does not wait for all of it.
constexpr size_t kMaxCachedBytes = 256 * kMiB;
constexpr uint64_t kLocalAndRemoteRead = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ;

}  // namespace

FabricDomain::Registration::Registration(FabricDomain& domain, const BufferView& range,
                                         uint64_t access)
    : domain_(domain), range_(range), access_(access) {
  open();
}

FabricDomain::Registration::~Registration() {
  if (is_active_) domain_.active_.erase(this);
}

void FabricDomain::Registration::open() {
  const iovec range{range_.data, range_.bytes};
  // Newer releases read fields that these headers lack.
  struct {
    fi_mr_attr known;
    std::array<uint64_t, 8> newer;
  } padded{{.mr_iov = &range, .iov_count = 1, .access = access_}, {}};
  fi_mr_attr& attributes = padded.known;
  // Where xfer chooses the key, the key is what keeps other processes out.
  const size_t key_bytes = std::clamp<size_t>(domain_.info().domain_attr->mr_key_size, 1, 8);
  attributes.requested_key = random_id() >> (64 - (8 * key_bytes));
  if (range_.on_device()) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = range_.device();
  }
  open_object(handle_,
              range_.on_device() ? "registering it" : "registering memory (see `ulimit -l`)",
              [&](auto made) { return ::fi_mr_regattr(domain_.get(), &attributes, 0, made); });
}

void FabricDomain::Registration::activate() {
  is_active_ = true;
  domain_.active_.insert(this);
  if ((domain_.info().domain_attr->mr_mode & FI_MR_ENDPOINT) == 0 || domain_.endpoint_ == nullptr)
    return;
  if (!handle_) open();
  FabricLibrary::get().check(::fi_mr_bind(handle_.get(), &domain_.endpoint_->fid, 0), "fi_mr_bind");
  FabricLibrary::get().check(::fi_mr_enable(handle_.get()), "fi_mr_enable");
}

BufferView FabricDomain::Registration::clip(const BufferView& buffer) const {
  return buffer.slice(0, std::min<size_t>(buffer.bytes, range_.data + range_.bytes - buffer.data));
}

uint64_t FabricDomain::Registration::address_of(const std::byte* data) const {
  const bool is_virtual = (domain_.info().domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  return is_virtual ? reinterpret_cast<uintptr_t>(data) : data - range_.data;
}

FabricDomain::FabricDomain(FabricInfo info)
    : info_(std::move(info)), takes_gpu_memory_((info_->caps & FI_HMEM) != 0) {
  open_object(fabric_, "fi_fabric", [&](auto made) {
    return FabricLibrary::get().fabric(info_->fabric_attr, made, nullptr);
  });
  open_object(domain_, "fi_domain",
              [&](auto made) { return ::fi_domain(fabric_.get(), info_.get(), made, nullptr); });
}

void FabricDomain::set_endpoint(fid_ep* endpoint) {
  endpoint_ = endpoint;
  if ((info_->domain_attr->mr_mode & FI_MR_ENDPOINT) == 0) return;
  for (Registration* const each : active_) {
    endpoint != nullptr ? each->activate() : each->handle_.reset();
  }
}

FabricDomain::BufferLease FabricDomain::take_buffer(size_t bytes) {
  std::vector<Buffer*>& free_list = bytes <= kPacketBytes ? free_packets_ : free_staging_;
  if (free_list.empty()) {
    Slab slab{Mapping::of_private_pages(kSlabBytes), nullptr, {}};
    slab.registration = std::make_unique<Registration>(
        *this, BufferView{slab.memory.base(), kSlabBytes}, kLocalAndRemoteRead);
    slab.registration->activate();
    for (size_t at = 0; at < kSlabBytes;
         at += bytes <= kPacketBytes ? kPacketBytes : kStagingBytes) {
      slab.buffers.push_back({slab.memory.base() + at, slab.registration.get(), &free_list});
    }
    for (Buffer& buffer : slabs_.emplace_back(std::move(slab)).buffers)
      free_list.push_back(&buffer);
  }
  BufferLease lease(free_list.back());
  free_list.pop_back();
  return lease;
}

void FabricDomain::note_refusal(const BufferView& range, const Error& error) {
  if (range.on_device() && takes_gpu_memory_.exchange(false)) {
    log(LogLevel::kWarn, "GPU data goes to {} through host memory: {}", describe(*info_),
        error.what());
  } else if (!range.on_device() && !has_refused_host_memory_.exchange(true)) {
    log(LogLevel::kWarn, "some data is copied on its way to {}: {}", describe(*info_),
        error.what());
  }
}

FabricDomain::Cached& FabricDomain::cache(const BufferView& range, bool is_callers_memory) {
  Cached& cached = by_end_[range.data + range.bytes];
  if (std::exchange(cached.start, range.data) == range.data || !may_register(range)) return cached;
  try {
    auto registration = std::make_shared<Registration>(*this, range, kLocalAndRemoteRead);
    registration->activate();
    registration->is_callers_memory = is_callers_memory;
    cached.registration = std::move(registration);
  } catch (const Error& error) {
    note_refusal(range, error);
  }
  return cached;
}

std::shared_ptr<const FabricDomain::Registration> FabricDomain::find(const BufferView& buffer) {
  const auto found = by_end_.upper_bound(buffer.data);
  if (found != by_end_.end() &&
      !std::less()(static_cast<const std::byte*>(buffer.data), found->second.start)) {
    return found->second.registration;
  }
  const BufferView whole = may_register(buffer) ? registered_range_at(buffer.data) : BufferView();
  if (!whole.overlaps(buffer.slice(0, 1))) return nullptr;
  const size_t offset = round_down(buffer.data - whole.data, kMaxCachedBytes);
  return cache(whole.slice(offset, std::min(kMaxCachedBytes, whole.bytes - offset)), true)
      .registration;
}

void FabricDomain::forget(const BufferView& range) {
  by_end_.erase(by_end_.upper_bound(range.data), by_end_.upper_bound(range.data + range.bytes));
}

void FabricDomain::add(const BufferView& range) { ++cache(range, false).additions; }

void FabricDomain::remove(const BufferView& range) {
  if (--by_end_[range.data + range.bytes].additions == 0) forget(range);
}

}  // namespace xfer::impl
