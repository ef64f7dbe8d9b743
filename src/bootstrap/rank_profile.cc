#include "bootstrap/rank_profile.h"

#include <sys/utsname.h>

#include <fstream>
#include <sstream>
#include <utility>

#include "core/error.h"

namespace xfer::impl {
namespace {

bool on_one_host(const RankProfile& a, const RankProfile& b) {
  // A rank may have been unable to read its boot id.
  if (a.boot_id.view().empty() || b.boot_id.view().empty()) {
    return a.host_name.view() == b.host_name.view();
  }
  return a.boot_id.view() == b.boot_id.view();
}

void require_same_settings(const RankProfile& first, const RankProfile& other, int rank) {
  std::istringstream expected{std::string(first.job_settings.view())};
  std::istringstream found{std::string(other.job_settings.view())};
  for (std::string a, b; std::getline(expected, a) && std::getline(found, b);) {
    if (a != b) {
      throw Error(XFER_MISMATCH,
                  fmt::format("on rank {} {}, and on rank 0 {}; all ranks must agree", rank, b, a),
                  {rank});
    }
  }
}

}  // namespace

RankProfile RankProfile::of_this_process(const Settings& settings) {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  utsname system{};
  ::uname(&system);
  std::string lines;
  for (const Setting& setting : settings_table()) {
    if (setting.scope == Scope::kJob) {
      lines += fmt::format("{} is {}\n", setting.key, setting.print(settings));
    }
  }
  cpu_set_t cores;
  // It fails on a machine with more cores than the set holds.
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  return {FixedText<40>(boot_id), FixedText<64>(system.nodename), FixedText<384>(lines), cores};
}

void require_compatible(std::span<const RankProfile> profiles) {
  const RankProfile& first = profiles.front();
  for (int rank = 1; std::cmp_less(rank, profiles.size()); ++rank) {
    const RankProfile& other = profiles[rank];
    if (!on_one_host(first, other)) {
      throw Error(XFER_UNSUPPORTED,
                  fmt::format("rank {} is on {} and rank 0 on {}, but this version connects the "
                              "ranks of one host only",
                              rank, other.host_name.view(), first.host_name.view()),
                  {rank});
    }
    require_same_settings(first, other, rank);
  }
}

bool are_crowded(std::span<const RankProfile> profiles) {
  cpu_set_t cores{};
  for (const RankProfile& profile : profiles) CPU_OR(&cores, &cores, &profile.cores);
  return CPU_COUNT(&cores) < std::ssize(profiles);
}

}  // namespace xfer::impl
