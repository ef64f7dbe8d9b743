#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <optional>

#include "collectives/tuning/algorithm_choice.h"
#include "command/mpi_job.h"
#include "command/run_plan.h"
#include "command/sweep.h"
#include "core/error.h"
#include "net/interfaces.h"
#include "reports/json_report.h"
#include "reports/table.h"
#include "workloads/one_sided.h"

namespace xfer::bench {
namespace {

enum ExitCode : uint8_t { kRight = 0, kWrongResult = 1, kCannotStart = 2, kFailed = 3 };

/// Returns this rank's local rank, and the largest number of ranks on any host.
std::pair<int, int> count_local_ranks(const RunPlan& plan, Job& job) {
  std::string host = impl::machine_id();
  try {
    host += plan.settings(job.rank(), job.size()).host_id;
  } catch (const impl::Error&) {
    host.clear();  // Connecting will report it, on all ranks.
  }
  const std::vector<std::string> hosts = job.gather(host);
  const auto local_rank = std::count(hosts.begin(), hosts.begin() + job.rank(), host);
  return {static_cast<int>(local_rank),
          static_cast<int>(job.max(static_cast<double>(local_rank))) + 1};
}

Communicator connect(const RunPlan& plan, const Options& options, int local_rank, Job& job) {
  // A communicator that is split off has the file's settings from its parent.
  Config config = dynamic_cast<XferJob*>(&job) == nullptr ? plan.config() : Config();
  if (!options.device_ids.empty()) {
    config.set("device_id", std::to_string(options.device_ids[local_rank]));
  }
  // Only xfer_alloc makes emulated device memory. With IPC off, it stands for a framework's memory.
  if (options.user_buffers) config.set("device_ipc", "false");
  return job.connect(config);
}

std::string describe_peer(const Options& options) {
  if (options.versus == BaselineKind::kMpi)
    return fmt::format("{}; {}", mpi_name(), options.operation.with_mpi);
  if (options.versus == BaselineKind::kUserBuffers) return "the same call on user buffers";
  return options.has_peer() ? "memcpy of each rank's output, on all ranks at once" : "";
}

RunInfo run_info_of(const Options& options, const impl::Settings& settings, Job& job,
                    const Communicator& comm) {
  const std::string device = device_name(comm.device());
  return {job.gather(fmt::format("Rank {:2} Group  0 Pid {:6} on {} device {:2} [{}]", job.rank(),
                                 ::getpid(), comm.peer(job.rank()).host, comm.device(), device)),
          device, std::string(name_of(impl::Kernels(settings.simd).level())),
          describe_peer(options)};
}

/// Marks the variants that might not be reduced in rank order, so that they are checked on data
/// whose result does not depend on the order.
void allow_for_order(Options& options, const impl::Settings& settings, const Communicator& comm) {
  bool may_differ = settings.algorithm != impl::Algorithm::kAuto;
  for (int rank = 0; rank < comm.size(); ++rank) {
    may_differ = may_differ || comm.peer(rank).transport != std::string_view("shm");
  }
  for (Variant& variant : options.variants) {
    variant.in_any_order = may_differ && options.operation.reduces() &&
                           impl::may_reorder(variant, settings.reduction_order);
  }
}

CaseResults run(Options options, int64_t cycle, const RunPlan& plan, Job& job, Communicator& comm) {
  const impl::Settings settings = plan.settings(job.rank(), job.size());
  allow_for_order(options, settings, comm);
  CaseResults report{options, run_info_of(options, settings, job, comm)};
  report.run_info.cycle = cycle;
  if (job.rank() == 0) print_preamble(options, report.run_info);
  if (options.operation.is_one_sided()) {
    const OneSidedContext context{options, job, comm.device(), settings, plan.file()};
    (options.operation.pattern == Pattern::kStore ? run_store : run_transfers)(context, report);
    if (job.rank() == 0) print_verdict(options, report.wrong());
  } else if (options.pairs) {
    report.pairs = sweep_pairs(options, job, comm);
  } else {
    report.series = sweep(options, job, comm);
  }
  return report;
}

/// Runs `step` on all ranks. If it throws on any rank, prints the error and returns false on all.
template <class Step>
bool succeeds_everywhere(Job& job, Step step) {
  std::string failure;
  try {
    step();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::vector<std::string> failures = job.gather(failure);
  std::erase(failures, "");
  // Ranks that were started one by one each have a terminal of their own.
  if (!failures.empty() && (job.rank() == 0 || !is_under_mpi())) {
    fmt::print(stderr, "xfer-bench: {}\n", failures.front());
  }
  return failures.empty();
}

ExitCode run_all(const RunPlan& plan, Job& job) {
  const auto [local_rank, local_size] = count_local_ranks(plan, job);
  const std::string& json = plan.flags().json;
  std::vector<Options> cases;
  const auto check_options = [&, local_size = local_size] {
    cases = plan.cases(job.size(), local_size);
    if (job.rank() != 0 || json.empty()) return;
    if (const std::string why = probe_output_file(json); !why.empty()) {
      impl::fail(XFER_INVALID_ARGUMENT, "--json: cannot write {}: {}", json, why);
    }
  };
  if (!succeeds_everywhere(job, check_options)) return kCannotStart;

  Communicator comm(nullptr);
  const int64_t cycles = cases.front().cycles;
  for (int64_t cycle = 1; cycles == 0 || cycle <= cycles; ++cycle) {
    std::vector<CaseResults> reports;
    for (const Options& options : cases) {
      const auto reconnect = [&, local_rank = local_rank] {
        comm = Communicator(nullptr);
        comm = connect(plan, options, local_rank, job);
      };
      // A single case keeps its communicator, so that a long run shows how that ages.
      if ((cycle == 1 || cases.size() > 1) && !succeeds_everywhere(job, reconnect))
        return kCannotStart;
      try {
        reports.push_back(run(options, cycle, plan, job, comm));
        if (job.rank() == 0 && !json.empty()) write_json(json, reports, cases.size() > 1);
      } catch (const std::exception& error) {
        std::fflush(stdout);
        fmt::print(stderr, "xfer-bench: rank {}: {}\n", job.rank(), error.what());
        job.abort(kFailed);
      }
    }
    if (std::ranges::any_of(reports, &CaseResults::wrong)) return kWrongResult;
  }
  return kRight;
}

ExitCode start(int argc, char** argv) {
  std::optional<RunPlan> plan;
  std::exception_ptr unreadable;
  try {
    plan = RunPlan::read(argc, argv);
    if (!plan) return kRight;
  } catch (...) {
    unreadable = std::current_exception();
  }

  const Flags flags = plan ? plan->flags() : Flags();
  std::unique_ptr<Job> job;
  if (!flags.distributed && (is_under_mpi() || flags.versus == "mpi")) {
    job = start_mpi_job();
    if (!succeeds_everywhere(*job, [&] {
          if (!plan) std::rethrow_exception(unreadable);
          plan->require_same_as_mpi(job->rank(), job->size());
        })) {
      return kCannotStart;
    }
  } else {
    try {
      if (!plan) std::rethrow_exception(unreadable);
      job = std::make_unique<XferJob>(init(plan->rendezvous_config()));
    } catch (const std::exception& error) {
      fmt::print(stderr, "xfer-bench: {}\n", error.what());
      return kCannotStart;
    }
  }
  return plan ? run_all(*plan, *job) : kCannotStart;
}

}  // namespace
}  // namespace xfer::bench

int main(int argc, char** argv) {
  try {
    return xfer::bench::start(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "xfer-bench: %s\n", error.what());
    return xfer::bench::kFailed;
  }
}
