#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace xfer::impl {

struct Nic {
  std::string name;
  std::string pci_address;  ///< Empty if it is unknown.
};

/// Returns the names of `nics`, best first for a rank whose GPU is at `gpu_address`, which may be
/// empty. A NIC is the nearer the more PCI bridges it shares with the GPU, and else if it is on the
/// GPU's NUMA node. The ranks of a host take equally near NICs in turn.
std::vector<std::string> rank_nics(std::span<const Nic> nics, const std::string& gpu_address,
                                   int local_rank,
                                   const std::filesystem::path& devices = "/sys/bus/pci/devices");

}  // namespace xfer::impl
