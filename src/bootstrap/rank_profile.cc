#include "bootstrap/rank_profile.h"

#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <utility>

#include "bootstrap/interfaces.h"
#include "bootstrap/secrets.h"
#include "core/error.h"

namespace xfer::impl {
namespace {

/// For what ranks only compare. Every rank gets every profile, so their bytes count.
std::string shortened(const std::string& id) { return authenticate("xfer id", id).substr(0, 12); }

}  // namespace

wire::Profile profile_of_this_process(int rank, const Settings& settings) {
  wire::Profile profile;
  profile.set_machine(shortened(machine_id()));
  profile.set_network_stack(shortened(network_stack_id()));
  utsname system{};
  ::uname(&system);
  profile.set_host_name(std::string(system.nodename));
  profile.set_pid(::getpid());
  profile.set_host_id(settings.host_id);
  for (const Setting& setting : settings_table()) {
    if (setting.scope == Scope::kJob) {
      *profile.mutable_job_settings() += setting.print(settings) + '\n';
    }
  }
  cpu_set_t cores;
  // It fails on a machine with more cores than the set holds.
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  profile.set_cores(&cores, sizeof cores);
  profile.mutable_cores()->erase(profile.cores().find_last_not_of('\0') + 1);
  if (rank == 0) profile.set_nonce(random_bytes(kSecretBytes));
  return profile;
}

void require_same_settings(Profiles profiles) {
  for (int rank = 1; std::cmp_less(rank, profiles.size()); ++rank) {
    if (profiles[rank].job_settings() == profiles.front().job_settings()) continue;
    std::istringstream expected(profiles.front().job_settings());
    std::istringstream found(profiles[rank].job_settings());
    for (const Setting& setting : settings_table()) {
      if (setting.scope != Scope::kJob) continue;
      std::string a;
      std::string b;
      std::getline(expected, a);
      std::getline(found, b);
      if (a == b) continue;
      throw Error(
          XFER_MISMATCH,
          fmt::format("on rank {0} {1} is {2}, and on rank 0 {1} is {3}; all ranks must agree",
                      rank, setting.key, b, a),
          {rank});
    }
  }
}

bool are_on_one_host(const wire::Profile& a, const wire::Profile& b) {
  return a.machine() == b.machine() && a.host_id() == b.host_id();
}

const std::string& host_name_of(const wire::Profile& profile) {
  return profile.host_id().empty() ? profile.host_name() : profile.host_id();
}

int local_rank_of(Profiles profiles, int rank) {
  return static_cast<int>(std::ranges::count_if(profiles.first(rank), [&](const auto& other) {
    return are_on_one_host(other, profiles[rank]);
  }));
}

bool is_crowded(Profiles profiles, int rank) {
  cpu_set_t all{};
  int ranks = 0;
  for (const wire::Profile& profile : profiles) {
    if (profile.machine() != profiles[rank].machine()) continue;
    cpu_set_t cores{};
    profile.cores().copy(reinterpret_cast<char*>(&cores), sizeof cores);
    CPU_OR(&all, &all, &cores);
    ++ranks;
  }
  return CPU_COUNT(&all) < ranks;
}

}  // namespace xfer::impl
