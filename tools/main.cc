#include <fmt/core.h>
#include <xfer/xfer.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "check.h"
#include "core/text.h"
#include "info.h"
#include "profiles.h"
#include "status.h"
#include "store.h"

namespace {

constexpr int kUsageError = 2;
constexpr int kRegression = 3;

/// "7" or "3-9".
std::pair<int64_t, int64_t> parse_range(const char* flag, std::string_view text, int64_t highest) {
  try {
    const size_t dash = text.find('-');
    const int64_t first = xfer::impl::parse_integer(text.substr(0, dash), 0, highest);
    if (dash == std::string_view::npos) return {first, first};
    return {first, xfer::impl::parse_integer(text.substr(dash + 1), first, highest)};
  } catch (const std::exception&) {
    throw CLI::ValidationError(
        flag, fmt::format("'{}' is neither a number nor a range such as 3-9", text));
  }
}

void add_force_flag(CLI::App& command, bool& force) {
  command.add_flag("--force", force, "Skip the checks on an input's owner, permissions and size");
}

void add_job_flags(CLI::App& command, xfer::tools::JobRequest& request) {
  command.add_option("folder", request.folder, "With a trace of each rank")->required();
  command
      .add_option_function<std::string>(
          "--steps",
          [&request](std::string_view text) {
            const auto [first, last] = parse_range("--steps", text, INT64_MAX);
            request.steps = {first, last};
          },
          "Keep only these steps")
      ->type_name("N[-M]");
  add_force_flag(command, request.force);
}

CLI::App* add_merge(CLI::App& app, xfer::tools::JobRequest& request, std::vector<int>& ranks,
                    std::string& path) {
  CLI::App& command =
      *app.add_subcommand("merge", "Merge a job's traces into one file for Perfetto");
  add_job_flags(command, request);
  command
      .add_option_function<std::string>(
          "--ranks",
          [&ranks](std::string_view list) {
            for (const std::string_view text : xfer::impl::split(list, ',')) {
              const auto [first, last] = parse_range("--ranks", text, 1'000'000);
              for (int64_t rank = first; rank <= last; ++rank)
                ranks.push_back(static_cast<int>(rank));
            }
          },
          "Keep only these ranks, such as 0,8-15")
      ->type_name("LIST");
  command.add_option("-o,--output", path, "The file to write; gzipped if it ends in .gz")
      ->type_name("FILE")
      ->capture_default_str();
  return &command;
}

void add_report_flags(CLI::App& command, xfer::tools::Destination& destination) {
  command
      .add_option("-o,--output_path", destination.folder, "Where the page, workbook and JSON go")
      ->type_name("DIR")
      ->capture_default_str();
  command.add_option("--json", destination.json, "Write the JSON here")->type_name("FILE");
}

CLI::App* add_compare(CLI::App& app, xfer::tools::CompareRequest& request) {
  CLI::App& command =
      *app.add_subcommand("compare", "Compare two profiles, or two runs rank by rank");
  auto& options = request.options;
  command.add_option("base", request.base, "A PyTorch, Ascend or xfer trace, or its folder")
      ->required();
  command.add_option("other", request.comparison, "The one to compare with it")->required();
  for (const auto& [name, chosen, report] :
       {std::tuple{"profiling", &options.chosen.overall, "overall times and peak memory"},
        {"operator", &options.chosen.operators, "operators and modules"},
        {"memory", &options.chosen.memory, "allocations"},
        {"communication", &options.chosen.communication, "collectives"},
        {"api", &options.chosen.api, "host calls"},
        {"kernel", &options.chosen.kernels, "kernels"}}) {
    command
        .add_flag(fmt::format("--enable_{}_compare", name), *chosen,
                  fmt::format("Report on {}", report))
        ->group("Reports (none given means all)");
  }
  command.add_flag("--disable_details", options.without_details, "Totals only, no row per call");
  command.add_flag("--disable_module", options.without_modules, "No report by nn.Module");
  command
      .add_option(
          "--max_kernel_num", options.most_kernels,
          "Replace a pair of operators by their children while either launches more kernels")
      ->check(CLI::Range(0, INT32_MAX).description(""))
      ->type_name("N");
  command.add_option("--op_name_map", request.aliases, R"(Names to treat as equal: "{'a': 'b'}")");
  command.add_flag("--use_input_shape", options.by_shapes, "Match operators on their shapes too");
  command.add_flag("--use_kernel_type", options.by_kernel_type, "Report on kernels by type");
  command
      .add_option("--gpu_flow_cat", request.flow_category,
                  "The category of the flows that tie kernels to operators")
      ->type_name("CAT");
  command.add_option("--base_step", request.base_step, "Keep ProfilerStep#N of the base")
      ->type_name("N");
  command.add_option("--comparison_step", request.comparison_step, "Keep that of the other")
      ->type_name("N");
  command
      .add_option_function<std::string>(
          "--fail_above",
          [&request](std::string_view text) {
            if (text.ends_with('%')) text.remove_suffix(1);
            try {
              request.most_slowdown = xfer::impl::parse_real(text, -100, 1e9);
            } catch (const std::exception& error) {
              throw CLI::ValidationError("--fail_above", error.what());
            }
          },
          "Exit with 3 if the total time has risen by more")
      ->type_name("PERCENT");
  add_report_flags(command, request.destination);
  add_force_flag(command, request.force);
  return &command;
}

int run(int argc, char** argv) {
  CLI::App app("Looks at xfer's set-up, at running jobs and at profiles, and serves a store.",
               "xfer");
  app.set_version_flag("--version", xfer_version());

  bool markdown = false;
  CLI::App* const info =
      app.add_subcommand("info", "Show the devices, transports, SIMD level and settings");
  info->add_flag("--markdown", markdown, "Show only the settings' reference, as a Markdown table");

  std::string path;
  CLI::App* const check = app.add_subcommand(
      "check", "Check a config file or rank table, and show its layout, without connecting");
  check->add_option("file", path, "YAML or JSON")->required();

  std::optional<int> pid;
  CLI::App* const status = app.add_subcommand(
      "status", "Show what each rank of the running jobs on this host is doing, and who is late");
  status->add_option("pid", pid, "Ask only this process");

  xfer::tools::StoreArguments store_arguments;
  std::optional<std::string> metrics;
  bool for_prometheus = false;
  CLI::App* const store = app.add_subcommand("store", "Run or ask an object store's directory");
  store->require_subcommand(1);
  CLI::App* const serve = store->add_subcommand("serve", "Run a directory until it is interrupted");
  serve->add_option("--listen", store_arguments.address,
                    "HOST:PORT, by default 127.0.0.1:50051; port 0 takes any");
  serve
      ->add_option("--metrics", metrics,
                   "Serve Prometheus's /metrics here; a port alone is on loopback")
      ->type_name("[HOST:]PORT");
  CLI::App* const stats = store->add_subcommand("stats", "Show a store's use and hit rate");
  stats->add_option("address", store_arguments.address,
                    "The directory's HOST:PORT, by default 127.0.0.1:50051");
  stats->add_flag("--prometheus", for_prometheus, "In Prometheus's text format");
  for (CLI::App* const each : {serve, stats}) {
    each->add_option("--config", store_arguments.config,
                     "A config file, for its settings. Mooncake's also gives the address");
  }

  xfer::tools::CompareRequest request;
  CLI::App* const compare = add_compare(app, request);

  xfer::tools::Destination destination;
  xfer::tools::JobRequest job;
  CLI::App* const analyze =
      app.add_subcommand("analyze", "Tell from a job's traces why its steps are slow");
  add_job_flags(*analyze, job);
  add_report_flags(*analyze, destination);

  std::vector<int> ranks;
  std::string merged = "merged.json.gz";
  CLI::App* const merge = add_merge(app, job, ranks, merged);
  app.require_subcommand(0, 1);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    fmt::print(stderr, "xfer: {}\n\n{}", error.what(), app.help());
    return kUsageError;
  }
  if (compare->parsed()) return xfer::tools::compare_profiles(request) ? 0 : kRegression;
  if (analyze->parsed()) {
    xfer::tools::analyze_job(job, destination);
  } else if (merge->parsed()) {
    xfer::tools::merge_job(job, ranks, merged);
  } else if (check->parsed()) {
    xfer::tools::check_file(path);
  } else if (status->parsed()) {
    xfer::tools::print_status(pid);
  } else if (serve->parsed()) {
    xfer::tools::serve_store(store_arguments, metrics);
  } else if (stats->parsed()) {
    xfer::tools::print_store_stats(store_arguments, for_prometheus);
  } else if (info->parsed()) {
    markdown ? xfer::tools::print_settings_as_markdown() : xfer::tools::print_info();
  } else {
    fmt::print(stderr, "{}", app.help());
    return kUsageError;
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "xfer: %s\n", error.what());
    return 1;
  }
}
