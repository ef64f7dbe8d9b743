#include "check.h"

#include <fmt/core.h>

#include <algorithm>

#include "command/options.h"
#include "config/job_file.h"

namespace xfer::tools {
namespace {

using namespace impl;

/// Prints the values that are set, as they were parsed.
void print_settings(const Config& config, std::string_view indent) {
  for (const auto& [setting, value] : config.given()) {
    Settings parsed;
    setting->parse(parsed, value);
    fmt::print("{}{} = {}\n", indent, setting->key, setting->show(parsed));
  }
}

void print_host(const JobFile::Host& host) {
  fmt::print("\nhost {}", host.name);
  if (!host.address.empty() && host.address != host.name) fmt::print(" at {}", host.address);
  fmt::print("\n");
  print_settings(host.settings, "  ");
  std::vector<JobFile::Member> members = host.members;
  std::ranges::sort(members, {}, &JobFile::Member::rank);
  for (const JobFile::Member& member : members) {
    fmt::print("  rank {}{}\n", member.rank,
               member.device ? fmt::format(" on device {}", *member.device) : "");
  }
}

std::string describe_rendezvous(const JobFile& file) {
  const Config first = file.settings_for(0);
  for (const auto& [setting, value] : first.given()) {
    if (setting->key == "rendezvous" && !value.empty()) return parse_host_port(value).text();
  }
  if (file.hosts.size() == 1) return "within the host";
  if (const auto address = file.rendezvous_host()) return address->text();
  return file.hosts.empty() ? "as the launcher says" : "not known; set XFER_RENDEZVOUS";
}

void print_mooncake_sections(const JobFile& file) {
  if (file.distributed && !file.distributed->enabled) {
    fmt::print("\ndistributed is not enabled; with --distributed: {} ranks, meeting at {}\n",
               file.distributed->world_size.value_or(1),
               file.distributed->master ? file.distributed->master->text() : "no given place");
  }
  if (const auto& store = file.mooncake) {
    fmt::print("\nmooncake (for xfer-bench store)\n");
    fmt::print("  store_ip = {}\n  port_start = {}\n  metadata_url = {}\n  grpc_url = {}\n",
               store->store_ip, store->port_start ? std::to_string(*store->port_start) : "",
               store->metadata_url, store->grpc_url);
  }
}

void print_store_member(const JobFile::StoreMember& member) {
  fmt::print("\nstore\n  directory = {}\n  listen = {}\n", member.directory,
             member.listen.empty() ? "automatic" : member.listen);
  if (member.segment_size) fmt::print("  segment_size = {}\n", format_size(*member.segment_size));
  if (member.local_buffer) fmt::print("  local_buffer = {}\n", format_size(*member.local_buffer));
}

}  // namespace

void check_file(const std::string& path) {
  const JobFile file = JobFile::load(path);
  for (const Node& each : file.cases) {
    // A file that does not give the number of ranks can be run with any.
    bench::check_case(file, each, {}, file.world_size().value_or(kMaxRanks), 1);
  }

  fmt::print("format      {}\n", file.format);
  if (const auto size = file.world_size()) fmt::print("ranks       {}\n", *size);
  if (!file.hosts.empty()) fmt::print("hosts       {}\n", file.hosts.size());
  if (!file.store) fmt::print("rendezvous  {}\n", describe_rendezvous(file));
  if (!file.settings.given().empty()) fmt::print("\nsettings\n");
  print_settings(file.settings, "  ");
  for (const JobFile::Host& host : file.hosts) print_host(host);
  print_mooncake_sections(file);
  if (file.store) print_store_member(*file.store);
  if (!file.cases.empty()) fmt::print("\ncases\n");
  for (const Node& each : file.cases) {
    fmt::print("  {}", each.at("operation").text());
    for (const std::string& flag : bench::flags_of_case(each)) fmt::print(" {}", flag);
    fmt::print("\n");
  }
}

}  // namespace xfer::tools
