#include "transport/fabric/nic_affinity.h"

#include <algorithm>
#include <fstream>
#include <functional>
#include <map>

namespace xfer::impl {
namespace {

int numa_node_of(const std::filesystem::path& device) {
  int node = -1;
  std::ifstream(device / "numa_node") >> node;
  return node;
}

/// Sysfs nests a device's folder in those of the bridges above it.
std::pair<std::ptrdiff_t, bool> nearness(const std::filesystem::path& a,
                                         const std::filesystem::path& b) {
  std::error_code missing;
  const std::filesystem::path first = std::filesystem::canonical(a, missing);
  const std::filesystem::path second = std::filesystem::canonical(b, missing);
  const auto fork = std::ranges::mismatch(first, second);
  return {std::distance(first.begin(), fork.in1), numa_node_of(a) == numa_node_of(b)};
}

}  // namespace

std::vector<std::string> rank_nics(std::span<const Nic> nics, const std::string& gpu_address,
                                   int local_rank, const std::filesystem::path& devices) {
  std::map<std::pair<std::ptrdiff_t, bool>, std::vector<std::string>, std::greater<>> by_nearness;
  for (const Nic& nic : nics) {
    const bool is_known = !gpu_address.empty() && !nic.pci_address.empty();
    by_nearness[is_known ? nearness(devices / gpu_address, devices / nic.pci_address)
                         : std::pair<std::ptrdiff_t, bool>()]
        .push_back(nic.name);
  }
  std::vector<std::string> ranked;
  for (auto& [level, names] : by_nearness) {
    std::ranges::sort(names);
    std::ranges::rotate_copy(names, names.begin() + (local_rank % std::ssize(names)),
                             std::back_inserter(ranked));
  }
  return ranked;
}

}  // namespace xfer::impl
