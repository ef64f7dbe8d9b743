#include "transport/fabric/providers.h"

#include <fnmatch.h>

#include <algorithm>
#include <boost/sort/insert_sort/insert_sort.hpp>
#include <cstring>

#include "core/error.h"
#include "core/os/signal_handler_guard.h"
#include "device/device.h"
#include "transport/fabric/library.h"
#include "transport/fabric/nic_affinity.h"

namespace xfer::impl {
namespace {

std::vector<FabricInfo> list_entries(const std::string& provider, bool for_gpus) {
  const FabricLibrary& library = FabricLibrary::get();
  const FabricInfo hints(library.dupinfo(nullptr), library.freeinfo);
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_RECV | FI_SEND | FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ |
                FI_REMOTE_WRITE | (for_gpus ? FI_HMEM : 0);
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  fi_domain_attr& domain = *hints->domain_attr;
  domain.threading = FI_THREAD_SAFE;
  domain.resource_mgmt = FI_RM_ENABLED;
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                   FI_MR_ENDPOINT | (for_gpus ? FI_MR_HMEM : 0);
  if (!provider.empty()) hints->fabric_attr->prov_name = ::strdup(provider.c_str());

  // Below 1.18, the first two generations of EFA emulate RDMA. An older library refuses 1.18.
  const SignalHandlerGuard restored(kFabricSignals);
  fi_info* first = nullptr;
  if (library.getinfo(FI_VERSION(1, 18), nullptr, nullptr, 0, hints.get(), &first) == -FI_ENOSYS) {
    library.getinfo(FI_VERSION(1, 10), nullptr, nullptr, 0, hints.get(), &first);
  }
  const FabricInfo list(first, library.freeinfo);
  std::vector<FabricInfo> entries;
  for (fi_info* each = first; each != nullptr; each = each->next) entries.emplace_back(list, each);
  return entries;
}

/// Those that run on sockets or shared memory would only be slower than xfer's own transports.
bool runs_on_rdma(std::string_view provider) {
  constexpr std::array<std::string_view, 5> kHardware = {"efa", "verbs", "cxi", "opx", "psm2"};
  return !provider.ends_with("ofi_rxd") &&
         std::ranges::count(kHardware, provider.substr(0, provider.find(';'))) > 0;
}

/// Has no IP address unless the provider goes by those.
Address address_of(const fi_info& info) {
  const uint32_t format = info.addr_format;
  const bool is_ip = format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
  return is_ip && info.src_addr != nullptr
             ? Address(static_cast<const sockaddr*>(info.src_addr), info.src_addrlen)
             : Address();
}

Nic nic_of(const fi_info& info) {
  const fi_bus_attr* const bus = info.nic != nullptr ? info.nic->bus_attr : nullptr;
  if (bus == nullptr || bus->bus_type != FI_BUS_PCI) return {info.domain_attr->name, ""};
  const fi_pci_attr& pci = bus->attr.pci;
  return {info.domain_attr->name, fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id,
                                              pci.bus_id, pci.device_id, pci.function_id)};
}

bool is_usable(const fi_info& info, const Settings& settings) {
  const auto is_named = [&](std::string_view pattern) {
    return ::fnmatch(std::string(pattern).c_str(), info.domain_attr->name, 0) == 0;
  };
  const bool is_down = info.nic != nullptr && info.nic->link_attr != nullptr &&
                       info.nic->link_attr->state == FI_LINK_DOWN;
  // efa-direct takes no message longer than a packet.
  return !is_down && std::string_view(info.fabric_attr->name) != "efa-direct" &&
         !address_of(info).is_ipv6_link_local() &&
         (!settings.fabric_provider.empty() || runs_on_rdma(info.fabric_attr->prov_name)) &&
         (settings.fabric_domain.empty() ||
          std::ranges::any_of(split(settings.fabric_domain, ','), is_named));
}

/// Returns a key by which to sort the entries of one NIC. verbs also lists native InfiniBand
/// addresses, which libfabric 1.17 cannot open.
int preference_of(const FabricInfo& info) {
  const Address address = address_of(*info);
  return address.ip().empty() ? INT_MAX : static_cast<int>(address.ip().size());
}

std::vector<FabricInfo> on_interfaces(const std::vector<FabricInfo>& entries,
                                      const std::vector<NetworkInterface>& interfaces) {
  std::vector<FabricInfo> found;
  for (const NetworkInterface& interface : interfaces) {
    std::ranges::copy_if(entries, std::back_inserter(found), [&](const FabricInfo& info) {
      return address_of(*info).ip() == interface.address.ip();
    });
  }
  return found;
}

// Clang takes libstdc++ 12's std::stable_sort for a use of a deprecated function.
void sort_stably(std::vector<FabricInfo>& entries, const auto& key) {
  boost::sort::insert_sort(entries.begin(), entries.end(),
                           [&](const auto& a, const auto& b) { return key(a) < key(b); });
}

std::vector<FabricInfo> in_order_of_nics(std::vector<FabricInfo> entries,
                                         const FabricRequest& request) {
  // XFER_INTERFACE chooses among the NICs, unless it names only the network for TCP.
  const std::vector<FabricInfo> named = on_interfaces(entries, request.interfaces);
  if (!request.settings.interface.empty() && request.settings.fabric_domain.empty() &&
      !named.empty()) {
    entries = named;
  }
  sort_stably(entries, preference_of);
  std::vector<Nic> nics;
  for (const FabricInfo& info : entries) {
    const Nic nic = nic_of(*info);
    if (std::ranges::count(nics, nic.name, &Nic::name) == 0) nics.push_back(nic);
  }
  const std::vector<std::string> ranked =
      rank_nics(nics, find_device(request.device).pci_address(), request.local_rank);
  sort_stably(entries, [&](const FabricInfo& info) {
    return std::pair(address_of(*info).ip().empty(),
                     std::ranges::find(ranked, info->domain_attr->name));
  });
  return entries;
}

}  // namespace

std::string FabricRequest::key() const {
  const bool is_on_sockets =
      !settings.fabric_provider.empty() && !runs_on_rdma(settings.fabric_provider);
  return fmt::format(
      "{}|{}|{}|{}|{}", settings.fabric_provider, settings.fabric_domain,
      is_on_sockets && !interfaces.empty() ? interfaces.front().address.host() : settings.interface,
      find_device(device).pci_address(), wants_gpu_memory());
}

bool FabricRequest::wants_gpu_memory() const {
  return settings.device_ipc && device_type() == DeviceType::kCuda;
}

std::string why_not_try_fabric(const Settings& settings) {
  if (settings.transport == TransportKind::kTcp) return "XFER_TRANSPORT is tcp";
  if (settings.encryption == Encryption::kRequired) {
    return "XFER_ENCRYPTION is required, and the fabric is not encrypted";
  }
  const bool is_asked_for =
      settings.transport == TransportKind::kFabric || !settings.fabric_provider.empty();
  return is_asked_for || has_rdma_device() ? "" : "its host has no RDMA device";
}

std::vector<FabricInfo> find_providers(const FabricRequest& request) {
  const Settings& settings = request.settings;
  const std::vector<FabricInfo> all = list_entries(settings.fabric_provider, false);
  std::vector<FabricInfo> entries = all;
  std::erase_if(entries, [&](const FabricInfo& info) { return !is_usable(*info, settings); });
  if (!entries.empty() && runs_on_rdma(entries.front()->fabric_attr->prov_name)) {
    return in_order_of_nics(std::move(entries), request);
  }
  std::vector<FabricInfo> found = on_interfaces(entries, request.interfaces);
  std::ranges::copy_if(entries, std::back_inserter(found),
                       [](const FabricInfo& info) { return address_of(*info).ip().empty(); });
  if (!found.empty()) return found;

  if (!settings.fabric_domain.empty() && entries.empty()) {
    fail(XFER_UNSUPPORTED, "XFER_FABRIC_DOMAIN: '{}' matches no usable NIC; see fi_info",
         settings.fabric_domain);
  }
  if (settings.fabric_provider.empty()) {
    fail(XFER_UNSUPPORTED,
         "libfabric has no provider on RDMA hardware here; XFER_FABRIC_PROVIDER can name another, "
         "such as tcp;ofi_rxm");
  }
  fail(XFER_UNSUPPORTED, "libfabric has no provider '{}' with reliable RDMA{}; see fi_info",
       settings.fabric_provider,
       all.empty() || request.interfaces.empty() ? "" : " on " + request.interfaces.front().name);
}

FabricInfo find_variant_for_gpus(const fi_info& plain) {
  for (const FabricInfo& each : list_entries(plain.fabric_attr->prov_name, true)) {
    if ((each->caps & FI_HMEM) != 0 && address_of(*each).ip() == address_of(plain).ip() &&
        each->ep_attr->protocol == plain.ep_attr->protocol && describe(*each) == describe(plain) &&
        std::string_view(each->fabric_attr->name) == plain.fabric_attr->name) {
      return each;
    }
  }
  return nullptr;
}

std::string describe(const fi_info& info) {
  return fmt::format("{} on {}", info.fabric_attr->prov_name, info.domain_attr->name);
}

}  // namespace xfer::impl
