#include <fmt/core.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <optional>

#include "core/error.h"
#include "job.h"
#include "json_report.h"
#include "measure.h"
#include "table.h"

namespace xfer::bench {
namespace {

enum ExitCode : uint8_t { kRight = 0, kWrongResult = 1, kCannotStart = 2, kFailed = 3 };

Communicator connect(const Options& options, const Job& job) {
  Config config;
  if (!options.device_ids.empty()) {
    config.set("device_id", std::to_string(options.device_ids[job.local_rank()]));
  }
  // Only xfer_alloc makes emulated device memory. Kept from peers, it stands for a framework's own.
  if (options.user_buffers) config.set("device_ipc", "false");
  return job.connect(config);
}

Circumstances circumstances_of(const Options& options, const Job& job, const Communicator& comm) {
  utsname system{};
  ::uname(&system);
  const std::string device = device_name(comm.device());
  return {job.gather(fmt::format("Rank {:2} Group  0 Pid {:6} on {} device {:2} [{}]", job.rank(),
                                 ::getpid(), system.nodename, comm.device(), device)),
          device, std::string(name_of(impl::Kernels(impl::process_settings().simd).level())),
          fmt::format("{}; {}", mpi_name(), options.operation.with_mpi)};
}

ExitCode run(const Options& options, const Job& job, Communicator& comm) {
  const bool prints = job.rank() == 0;
  const Circumstances circumstances = circumstances_of(options, job, comm);
  const auto placement = [&](bool on_device) {
    return Placement{on_device ? comm.device() : XFER_HOST, options.user_buffers};
  };
  if (prints) print_preamble(options, circumstances);

  std::vector<Series> all;
  uint64_t wrong = 0;
  for (const Schema& schema : options.schemas) {
    for (const Variant& variant : options.variants) {
      Series& series = all.emplace_back(Series{schema, variant});
      if (prints) print_heading(options, series);
      for (const uint64_t bytes : options.sizes) {
        Workload workload(comm, options.operation, variant, bytes,
                          placement(schema.input_on_device), placement(schema.output_on_device));
        const Row& row = series.rows.emplace_back(measure(workload, options, job));
        wrong += row.wrong();
        if (prints) print_row(options, series, row);
      }
      if (prints) print_summary(options, series);
    }
  }
  if (prints) print_closing(options, all);
  if (prints && !options.json.empty()) write_json(options, circumstances, all);
  return wrong == 0 ? kRight : kWrongResult;
}

/// Runs `step` on all ranks. If it throws on any, one of them says why, and all get false.
template <class Step>
bool succeeds_everywhere(const Job& job, Step step) {
  std::string failure;
  try {
    step();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::vector<std::string> failures = job.gather(failure);
  std::erase(failures, "");
  if (job.rank() == 0 && !failures.empty())
    fmt::print(stderr, "xfer-bench: {}\n", failures.front());
  return failures.empty();
}

ExitCode start(int argc, char** argv) {
  Flags flags;
  std::exception_ptr unreadable;
  try {
    const std::optional<Flags> read = read_flags(argc, argv);
    if (!read) return kRight;
    flags = *read;
  } catch (...) {
    unreadable = std::current_exception();
  }

  const Job job;
  Options options;
  const auto check_options = [&] {
    if (unreadable) std::rethrow_exception(unreadable);
    options = check_flags(flags, job.size(), job.local_size());
    if (job.rank() != 0 || options.json.empty()) return;
    if (const std::string why = probe_output_file(options.json); !why.empty()) {
      impl::fail(XFER_INVALID_ARGUMENT, "--json: cannot write {}: {}", options.json, why);
    }
  };
  Communicator comm(nullptr);
  if (!succeeds_everywhere(job, check_options) ||
      !succeeds_everywhere(job, [&] { comm = connect(options, job); })) {
    return kCannotStart;
  }
  try {
    return run(options, job, comm);
  } catch (const std::exception& error) {
    std::fflush(stdout);
    fmt::print(stderr, "xfer-bench: rank {}: {}\n", job.rank(), error.what());
    job.abort(kFailed);
  }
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
