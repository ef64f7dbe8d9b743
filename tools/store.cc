#include "store.h"

#include <fmt/core.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "config/job_file.h"
#include "metrics_server.h"
#include "store/store.h"

namespace xfer::tools {
namespace {

using namespace impl;
using store::proto::Stats;

struct Metric {
  std::string_view name;
  std::string_view help;
  uint64_t (Stats::*value)() const;
  bool may_fall = false;  ///< Set for a total that can decrease.
};

constexpr std::array<Metric, 12> kMetrics = {{
    {"members", "Members, pure clients among them.", &Stats::members},
    {"objects", "Objects that can be got.", &Stats::objects},
    {"capacity_bytes", "Memory that the members lend.", &Stats::capacity_bytes},
    {"used_bytes", "Memory that objects, their replicas and puts under way take.",
     &Stats::used_bytes},
    {"pinned_bytes", "Memory that pinned objects take.", &Stats::pinned_bytes},
    {"hits_total", "Gets that found their key.", &Stats::hits},
    {"misses_total", "Gets that did not.", &Stats::misses},
    {"puts_total", "Objects stored.", &Stats::puts},
    {"evictions_total", "Objects evicted to make room.", &Stats::evictions},
    {"losses_total", "Objects whose last holder has gone and not come back.", &Stats::losses, true},
    {"under_replicated_objects", "Objects that have fewer replicas than their put asked for.",
     &Stats::under_replicated},
    {"replications_total", "Replicas made in the place of lost ones.", &Stats::replications},
}};

std::pair<std::string, Settings> address_and_settings(const StoreArguments& arguments) {
  JobConfig config;
  std::string address = "127.0.0.1";
  if (!arguments.config.empty()) {
    config.file = std::make_shared<JobFile>(JobFile::load(arguments.config));
    if (const auto& member = config.file->store) address = member->directory;
  }
  const Config values = config.for_any_rank();
  values.apply_to_process();
  return {arguments.address.value_or(address), values.resolve()};
}

std::string in_prometheus_format(const Stats& stats) {
  std::string text;
  for (const auto& [name, help, value, may_fall] : kMetrics) {
    text += fmt::format(
        "# HELP xfer_store_{0} {1}\n# TYPE xfer_store_{0} {2}\nxfer_store_{0} {3}\n", name, help,
        name.ends_with("_total") && !may_fall ? "counter" : "gauge", (stats.*value)());
  }
  return text;
}

/// A port alone is on loopback.
HostPort parse_metrics_address(const std::string& text) try {
  const bool is_port = text.find_first_not_of("0123456789") == std::string::npos;
  return parse_listen_address(is_port ? "127.0.0.1:" + text : text, 0);
} catch (const Error& error) {
  throw error.within("--metrics");
}

std::string percent(uint64_t part, uint64_t whole) {
  if (whole == 0) return "-";
  return fmt::format("{:.1f}%", 100 * static_cast<double>(part) / static_cast<double>(whole));
}

}  // namespace

void serve_store(const StoreArguments& arguments, const std::optional<std::string>& metrics) {
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGTERM);
  ::pthread_sigmask(SIG_BLOCK, &stops, nullptr);

  const auto [address, settings] = address_and_settings(arguments);
  store::DirectoryServer directory(parse_listen_address(address, kDefaultStorePort), settings);
  std::optional<MetricsServer> server;
  if (metrics) {
    server.emplace(parse_metrics_address(*metrics),
                   [&directory] { return in_prometheus_format(directory.stats()); });
  }
  fmt::print("the store's directory is at {}\n", directory.host_port().text());
  if (server) fmt::print("its metrics are at http://{}/metrics\n", server->host_port().text());
  std::fflush(stdout);
  int received = 0;
  ::sigwait(&stops, &received);
}

void print_store_stats(const StoreArguments& arguments, bool for_prometheus) {
  const auto [address, settings] = address_and_settings(arguments);
  const Stats stats = store::fetch_stats(address, settings);
  if (for_prometheus) {
    fmt::print("{}", in_prometheus_format(stats));
    return;
  }
  fmt::print("members    {}\nobjects    {}\n", stats.members(), stats.objects());
  fmt::print("used       {} of {} ({}), {} pinned\n", format_size(stats.used_bytes()),
             format_size(stats.capacity_bytes()),
             percent(stats.used_bytes(), stats.capacity_bytes()),
             format_size(stats.pinned_bytes()));
  fmt::print("hit rate   {} ({} of {} gets)\n",
             percent(stats.hits(), stats.hits() + stats.misses()), stats.hits(),
             stats.hits() + stats.misses());
  fmt::print("puts       {}\nevictions  {}\nlosses     {}\n", stats.puts(), stats.evictions(),
             stats.losses());
  fmt::print("replicas   {} made anew, {} objects lack one\n", stats.replications(),
             stats.under_replicated());
}

}  // namespace xfer::tools
