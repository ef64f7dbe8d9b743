#include "command/run_plan.h"

#include "bootstrap/from_config.h"
#include "command/flag_values.h"
#include "config/launcher.h"

namespace xfer::bench {
namespace {

using impl::fail;

std::optional<int> number_in(std::string_view flag, const std::string& text, int lowest) {
  if (text.empty()) return std::nullopt;
  return static_cast<int>(integer(flag, text, lowest, impl::kMaxRanks));
}

std::optional<int> first_of(std::initializer_list<std::optional<int>> sources) {
  for (const std::optional<int>& source : sources) {
    if (source) return source;
  }
  return std::nullopt;
}

}  // namespace

std::optional<RunPlan> RunPlan::read(int argc, char** argv) {
  RunPlan plan;
  plan.arguments_.assign(argv + 1, argv + argc);
  const std::optional<Flags> flags = read_flags(plan.arguments_);
  if (!flags) return std::nullopt;
  plan.flags_ = *flags;
  const std::string path =
      flags->config.empty() ? impl::environment("RANK_TABLE_FILE").value_or("") : flags->config;
  if (!path.empty()) plan.job_.file = std::make_shared<impl::JobFile>(impl::JobFile::load(path));
  if (!flags->timeout.empty() && flags->timeout != "0")
    in_flag("-T", [&] { plan.job_.values.set("timeout", flags->timeout); });
  return plan;
}

Config RunPlan::config() const {
  Config config;
  if (job_.file) config.load(job_.file->path);
  for (const auto& [setting, value] : job_.values.given())
    config.set(std::string(setting->key), value);
  return config;
}

int RunPlan::find_size() const {
  std::optional<int> filed;
  if (job_.file) filed = job_.file->world_size();
  if (job_.file && job_.file->distributed && flags_.distributed && !filed) {
    filed = job_.file->distributed->world_size;
  }
  return first_of({number_in("--world_size", flags_.world_size, 1),
                   job_.for_any_rank().resolve().world_size,
                   impl::LaunchEnv::from_environment(filed).size, filed})
      .value_or(1);
}

int RunPlan::find_rank(int size) const {
  const impl::Settings settings = job_.for_any_rank().resolve();
  if (const auto rank = first_of({number_in("--rank", flags_.rank, 0), settings.rank,
                                  impl::LaunchEnv::from_environment(size).rank})) {
    if (*rank < size) return *rank;
    fail(XFER_INVALID_ARGUMENT, "the rank is {}, and --world_size is {}", *rank, size);
  }
  if (size == 1) return 0;
  // Mooncake's samples for Ascend give each rank every second device.
  const auto device = first_of({number_in("--device_id", flags_.device_id, 0), settings.device_id});
  if (!device) {
    fail(XFER_INVALID_ARGUMENT, "there are {} ranks; say which this is with --rank", size);
  }
  if (*device / 2 < size) return *device / 2;
  fail(XFER_INVALID_ARGUMENT, "device {} stands for rank {}, and there are {} ranks; give --rank",
       *device, *device / 2, size);
}

Config RunPlan::rendezvous_config() const {
  if (flags_.versus == "mpi") {
    fail(XFER_INVALID_ARGUMENT, "--vs mpi needs the ranks of mpirun, so leave out --distributed");
  }
  const int size = find_size();
  const int rank = find_rank(size);
  // Checked before the rendezvous, so that a wrong flag fails without waiting for the other ranks.
  for (const Options& each : cases(size, 1)) {
    if (each.versus != BaselineKind::kMpi) continue;
    fail(XFER_INVALID_ARGUMENT,
         "a case of the file has \"vs: mpi\", which needs the ranks of mpirun; launch with that, "
         "or give --vs memcpy");
  }
  Config rendezvous = config();
  rendezvous.set("world_size", std::to_string(size)).set("rank", std::to_string(rank));
  impl::Settings own = settings(rank, size);
  own.rank = rank;
  own.world_size = size;
  const auto* const section =
      job_.file && job_.file->distributed ? &*job_.file->distributed : nullptr;
  if (flags_.distributed && section != nullptr && !section->enabled && section->master &&
      !own.rendezvous) {
    rendezvous.set("rendezvous", section->master->text());
  } else if (size > 1 && impl::is_job_unnamed(file(), own)) {
    // Ranks that are started by hand need only their numbers. They rendezvous on a local socket
    // that accepts only this user, so the token only has to be a name.
    rendezvous.set("token", fmt::format("xfer-bench {:.100} on {}", flags_.operation, size));
  }
  return rendezvous;
}

void RunPlan::require_same_as_mpi(int rank, int size) const {
  if (number_in("--world_size", flags_.world_size, 1).value_or(size) != size ||
      number_in("--rank", flags_.rank, 0).value_or(rank) != rank) {
    fail(XFER_INVALID_ARGUMENT,
         "--rank and --world_size contradict MPI, for which this is rank {} of {}; under mpirun, "
         "and with --vs mpi, leave them out",
         rank, size);
  }
}

std::vector<Options> RunPlan::cases(int ranks, int local_ranks) const {
  if (!flags_.operation.empty() || !job_.file || job_.file->cases.empty()) {
    return {check_flags(flags_, ranks, local_ranks)};
  }
  std::vector<Options> all;
  for (const impl::Node& each : job_.file->cases) {
    all.push_back(check_case(*job_.file, each, arguments_, ranks, local_ranks));
  }
  return all;
}

}  // namespace xfer::bench
