#pragma once

#include <rdma/fi_domain.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "core/error.h"
#include "core/os/mapping.h"
#include "core/sizes.h"
#include "memory/buffer_view.h"
#include "transport/fabric/library.h"
#include "transport/fabric/providers.h"

namespace xfer::impl {

/// A libfabric domain, which stands for one NIC, and the memory that is registered with it. It
/// follows whichever registration modes the provider requires. Unless a comment says otherwise, use
/// it and destroy what it returns under its endpoint's mutex.
class FabricDomain {
 public:
  /// The sizes of the buffers that it keeps registered. A packet fits ofi_rxm's eager protocol.
  static constexpr size_t kPacketBytes = 16 * kKiB;
  static constexpr size_t kStagingBytes = 256 * kKiB;

  class Registration {
   public:
    /// Needs no mutex, and may take seconds. The registration is usable after activate().
    Registration(FabricDomain& domain, const BufferView& range, uint64_t access);
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

    void activate();

    /// The start of `buffer`, as far as it is registered here.
    BufferView clip(const BufferView& buffer) const;
    void* descriptor() const { return ::fi_mr_desc(handle_.get()); }
    uint64_t key() const { return ::fi_mr_key(handle_.get()); }
    /// The address by which peers know `data`.
    uint64_t address_of(const std::byte* data) const;

    bool is_callers_memory = false;

   private:
    friend class FabricDomain;

    void open();

    FabricDomain& domain_;
    BufferView range_;
    uint64_t access_;
    FabricObject<fid_mr> handle_;
    bool is_active_ = false;
  };

  /// A registered buffer of the domain's own, which peers can read.
  struct Buffer {
    std::byte* data;
    const Registration* registration;
    std::vector<Buffer*>* free_list;
  };
  struct GiveBack {
    void operator()(Buffer* buffer) const { buffer->free_list->push_back(buffer); }
  };
  using BufferLease = std::unique_ptr<Buffer, GiveBack>;

  explicit FabricDomain(FabricInfo info);

  fi_info& info() const { return *info_; }
  fid_fabric* fabric() const { return fabric_.get(); }
  fid_domain* get() const { return domain_.get(); }

  /// Some providers tie each registration to an endpoint. Those registrations are made anew, with
  /// new keys. Pass null after closing the endpoint.
  void set_endpoint(fid_ep* endpoint);
  void disallow_gpu_memory() { takes_gpu_memory_ = false; }

  /// `bytes` is at most kStagingBytes.
  BufferLease take_buffer(size_t bytes);

  /// The registration in which `buffer` starts, or null if it has to be copied. Memory from
  /// xfer_alloc and xfer_register is registered at its first use, and stays so until forget().
  std::shared_ptr<const Registration> find(const BufferView& buffer);
  void forget(const BufferView& range);
  /// Makes find() accept the library's own `range`, until there has been a remove() for each add().
  void add(const BufferView& range);
  void remove(const BufferView& range);

  /// False for a device's memory that the provider cannot reach. Needs no mutex.
  bool may_register(const BufferView& range) const {
    return !range.on_device() || takes_gpu_memory_;
  }
  /// Reports, once, that memory could not be registered. Needs no mutex.
  void note_refusal(const BufferView& range, const Error& error);

 private:
  struct Slab {
    Mapping memory;
    std::unique_ptr<Registration> registration;
    std::vector<Buffer> buffers;
  };

  struct Cached {
    const std::byte* start = nullptr;
    std::shared_ptr<const Registration> registration;  ///< Null if the provider has refused it.
    int additions = 0;
  };

  Cached& cache(const BufferView& range, bool is_callers_memory);

  FabricInfo info_;
  FabricObject<fid_fabric> fabric_;
  FabricObject<fid_domain> domain_;
  fid_ep* endpoint_ = nullptr;
  std::atomic<bool> takes_gpu_memory_;
  std::atomic<bool> has_refused_host_memory_{false};

  std::set<Registration*> active_;
  std::vector<Buffer*> free_packets_;
  std::vector<Buffer*> free_staging_;
  std::list<Slab> slabs_;
  std::map<const std::byte*, Cached> by_end_;
};

}  // namespace xfer::impl
