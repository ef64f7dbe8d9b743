#include "bootstrap/launcher.h"

#include <unistd.h>

#include <array>

#include "core/error.h"
#include "core/settings.h"

namespace xfer::impl {
namespace {

struct Variables {
  const char* rank;
  const char* size;
  const char* local_size;
};

/// The innermost launcher first: torchrun is often started by mpirun, and either by Slurm.
constexpr std::array<Variables, 5> kLaunchers = {{
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"RANK_ID", "RANK_SIZE", ""},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    // Not SLURM_NTASKS, which a batch script has too, though it is one process.
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""},
}};

/// Each launcher's names for its job.
constexpr std::array kJobVariables = {"MASTER_PORT",  "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE",
                                      "SLURM_JOB_ID", "SLURM_STEP_ID"};

std::optional<int> number(const char* variable, int lowest, int highest) {
  const auto text = environment(variable);
  if (!text) return std::nullopt;
  try {
    return static_cast<int>(parse_integer(*text, lowest, highest));
  } catch (const Error& error) {
    throw error.within(variable);
  }
}

std::optional<HostPort> find_place() {
  if (const auto host = environment("MASTER_ADDR")) {
    // MASTER_PORT itself is taken by PyTorch's store.
    const auto port = number("MASTER_PORT", 1, UINT16_MAX - 1);
    return HostPort{*host, port ? static_cast<uint16_t>(*port + 1) : kDefaultPort};
  }
  if (const auto hosts = environment("SLURM_STEP_NODELIST")) {
    // Jobs may share a node, so each gets a port of its own, below those that Linux gives out.
    const int64_t job = number("SLURM_JOB_ID", 0, INT32_MAX).value_or(0);
    const int64_t step = number("SLURM_STEP_ID", 0, INT32_MAX).value_or(0);
    return HostPort{first_of_host_list(*hosts),
                    static_cast<uint16_t>(20000 + (((job * 17) + step) % 9000))};
  }
  return std::nullopt;
}

}  // namespace

Launch Launch::from_environment() {
  Launch launch;
  for (const Variables& names : kLaunchers) {
    if (!environment(names.rank)) continue;
    launch.rank = number(names.rank, 0, kMaxRanks - 1);
    launch.size = number(names.size, 1, kMaxRanks);
    launch.local_size = number(names.local_size, 1, kMaxRanks);
    // MPICH has no name for its job, but starts a host's ranks from one process.
    if (names.rank == std::string_view("PMI_RANK")) launch.job = std::to_string(::getppid());
    break;
  }
  if (!launch.size) launch.size = number("WORLD_SIZE", 1, kMaxRanks);
  if (environment("SLURM_STEP_NUM_NODES") == "1" && !launch.local_size) {
    launch.local_size = number("SLURM_STEP_NUM_TASKS", 1, kMaxRanks);
  }
  launch.place = find_place();
  for (const char* variable : kJobVariables) launch.job += '/' + environment(variable).value_or("");
  return launch;
}

std::string first_of_host_list(std::string_view list) {
  std::string name;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

}  // namespace xfer::impl
