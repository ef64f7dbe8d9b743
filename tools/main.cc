#include <fmt/core.h>
#include <xfer/xfer.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "check.h"
#include "info.h"
#include "status.h"
#include "store.h"

namespace {

constexpr int kUsageError = 2;

int run(int argc, char** argv) {
  CLI::App app("Looks at xfer's set-up and at running jobs, and serves a store.", "xfer");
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

  std::string address = "127.0.0.1:50051";
  bool for_prometheus = false;
  CLI::App* const store = app.add_subcommand("store", "Run or ask an object store's directory");
  store->require_subcommand(1);
  CLI::App* const serve = store->add_subcommand("serve", "Run a directory until it is interrupted");
  serve->add_option("--listen", address, "HOST:PORT; port 0 takes any")->capture_default_str();
  CLI::App* const stats = store->add_subcommand("stats", "Show a store's use and hit rate");
  stats->add_option("address", address, "The directory's HOST:PORT")->capture_default_str();
  stats->add_flag("--prometheus", for_prometheus, "In Prometheus's text format");
  for (CLI::App* const each : {serve, stats}) {
    each->add_option("--config", path, "A config file, for its settings");
  }
  app.require_subcommand(0, 1);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    fmt::print(stderr, "xfer: {}\n\n{}", error.what(), app.help());
    return kUsageError;
  }
  if (check->parsed()) {
    xfer::tools::check_file(path);
    return 0;
  }
  if (status->parsed()) {
    xfer::tools::print_status(pid);
    return 0;
  }
  if (store->parsed()) {
    serve->parsed() ? xfer::tools::serve_store(address, path)
                    : xfer::tools::print_store_stats(address, path, for_prometheus);
    return 0;
  }
  if (!info->parsed()) {
    fmt::print(stderr, "{}", app.help());
    return kUsageError;
  }
  markdown ? xfer::tools::print_settings_as_markdown() : xfer::tools::print_info();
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
