#include <fmt/core.h>
#include <xfer/xfer.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "check.h"
#include "info.h"
#include "status.h"

namespace {

constexpr int kUsageError = 2;

int run(int argc, char** argv) {
  CLI::App app("Looks at xfer's set-up, and at running jobs.", "xfer");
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
