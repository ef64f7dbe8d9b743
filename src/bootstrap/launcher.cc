#include "bootstrap/launcher.h"

#include <sys/socket.h>
#include <unistd.h>

#include "core/error.h"
#include "core/settings.h"

namespace xfer::impl {
namespace {

/// From MASTER_PORT, which PyTorch's store has. The next job's is often the next number.
constexpr int kPortOffset = 150;

std::optional<int> number(const char* variable, int lowest, int highest) {
  const auto text = environment(variable);
  if (!text) return std::nullopt;
  try {
    return static_cast<int>(parse_integer(*text, lowest, highest));
  } catch (const Error& error) {
    throw error.within(variable);
  }
}

Launch read(const char* rank, const char* size, const char* local_size) {
  return {number(rank, 0, kMaxRanks - 1), number(size, 1, kMaxRanks),
          number(local_size, 1, kMaxRanks)};
}

std::string values_of(std::initializer_list<const char*> variables) {
  std::string values;
  for (const char* variable : variables) values += '/' + environment(variable).value_or("");
  return values;
}

/// On the first host of one of Slurm's lists.
std::optional<HostPort> place_in(const char* host_list, const char* step) {
  const auto hosts = environment(host_list);
  if (!hosts) return std::nullopt;
  // Jobs may share a node, so each gets a port of its own, below those that Linux gives out.
  uint32_t hash = 0;
  for (const unsigned char letter : values_of({"SLURM_JOB_ID", step})) hash = (hash * 31) + letter;
  return HostPort{first_of_host_list(*hosts), static_cast<uint16_t>(20000 + (hash % 9000))};
}

/// A step of one task, or a batch script, is a shell from which the real ranks are started.
Launch from_slurm() {
  if (number("SLURM_STEP_NUM_TASKS", 1, kMaxRanks).value_or(1) == 1) return {};
  Launch launch = read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "");
  if (environment("SLURM_STEP_NUM_NODES") == "1") launch.local_size = launch.size;
  launch.place = place_in("SLURM_STEP_NODELIST", "SLURM_STEP_ID");
  return launch;
}

/// MPICH has no name for its job, but serves a host's ranks from one process.
pid_t pmi_server() {
  ucred server{};
  socklen_t length = sizeof server;
  const int socket = number("PMI_FD", 0, INT32_MAX).value_or(-1);
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &server, &length) == 0 ? server.pid
                                                                              : ::getppid();
}

/// mpirun, or else srun, which may speak MPI's protocols too.
Launch from_cluster() {
  Launch slurm = from_slurm();
  Launch launch =
      read("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE");
  if (!launch.rank) {
    launch = read("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
    if (!launch.rank || (launch.size == slurm.size && !launch.local_size)) return slurm;
    launch.job = std::to_string(pmi_server());
  }
  if (!launch.size && slurm.size) return slurm;
  // The step that started mpirun's daemons may leave out its own host.
  launch.place = place_in("SLURM_JOB_NODELIST", "PMIX_NAMESPACE");
  return launch;
}

/// torchrun's variables, or else Ascend's. A whole pair beats half of one.
Launch from_script() {
  Launch script = read("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE");
  if (script.rank && script.size) return script;
  Launch ascend = read("RANK_ID", "RANK_SIZE", "");
  if (ascend.rank && ascend.size) return ascend;
  if (!script.rank) script.rank = ascend.rank;
  if (!script.size) script.size = ascend.size;
  return script;
}

}  // namespace

Launch Launch::from_environment(std::optional<int> known_size) {
  Launch launch = from_cluster();
  Launch script = from_script();
  // torchrun is often started by another launcher, and so is a script that makes more ranks. Fewer
  // are left over from a container's start, and would have each rank work alone without a word.
  const bool is_torchrun = script.size && environment("TORCHELASTIC_RUN_ID");
  const bool is_left_over =
      script.size.value_or(known_size.value_or(1)) < launch.size.value_or(1) && !is_torchrun;
  if (script.rank && !is_left_over) {
    if (!script.local_size && script.size == launch.size) script.local_size = launch.local_size;
    launch = {script.rank, script.size, script.local_size, launch.place};
  }
  if (!launch.size) launch.size = script.size;
  if (const auto host = environment("MASTER_ADDR")) {
    const int port = number("MASTER_PORT", 1, UINT16_MAX).value_or(kDefaultPort - kPortOffset);
    const int offset = port + kPortOffset <= UINT16_MAX ? kPortOffset : -kPortOffset;
    launch.place = HostPort{*host, static_cast<uint16_t>(port + offset)};
  }
  launch.job += values_of(
      {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"});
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
