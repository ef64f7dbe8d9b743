#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/settings.h"
#include "net/interfaces.h"

struct fi_info;  // NOLINT(readability-identifier-naming)

namespace xfer::impl {

/// One entry of libfabric's list: a provider on one NIC, at one of its addresses.
using FabricInfo = std::shared_ptr<fi_info>;

/// What decides which provider and NIC a process uses.
struct FabricRequest {
  /// Equal for requests that can share an endpoint.
  std::string key() const;
  bool wants_gpu_memory() const;

  const Settings& settings;
  /// Best first. Only a provider that runs on sockets is bound to these, unless the settings name
  /// them: RDMA hardware is seldom on the interface of the rendezvous.
  std::vector<NetworkInterface> interfaces;
  int device = 0;
  int local_rank = 0;
};

/// The reason not to load libfabric, or an empty string if it is worth trying.
std::string why_not_try_fabric(const Settings& settings);

/// The entries to try, best first. Throws if there is none.
std::vector<FabricInfo> find_providers(const FabricRequest& request);

/// The same provider on the same NIC, with FI_HMEM. Null if it lacks that.
FabricInfo find_variant_for_gpus(const fi_info& plain);

/// Such as "verbs;ofi_rxm on mlx5_0".
std::string describe(const fi_info& info);

}  // namespace xfer::impl
