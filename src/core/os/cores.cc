#include "core/os/cores.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>

#include "core/os/cgroups.h"

namespace xfer::impl {

cpu_set_t allowed_cores() {
  cpu_set_t cores;
  // It fails on a machine with more cores than the set holds.
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  return cores;
}

int usable_cores(const std::string& root) {
  const cpu_set_t allowed = allowed_cores();
  int64_t cores = CPU_COUNT(&allowed);
  // Without a limit, the quota is "max" or -1.
  const auto obey = [&](std::istream& quota_file, std::istream& period_file) {
    int64_t quota = 0;
    int64_t period = 0;
    if (quota_file >> quota && period_file >> period && quota > 0 && period > 0) {
      cores = std::clamp<int64_t>(quota / period, 1, cores);
    }
  };
  for (const std::string& folder : cgroup_folders("", root)) {
    std::ifstream both(folder + "/cpu.max");
    obey(both, both);
  }
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    std::ifstream quota(folder + "/cpu.cfs_quota_us");
    std::ifstream period(folder + "/cpu.cfs_period_us");
    obey(quota, period);
  }
  return static_cast<int>(cores);
}

}  // namespace xfer::impl
