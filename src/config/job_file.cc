#include "config/job_file.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "config/config_file.h"
#include "config/mooncake_store_config.h"
#include "config/rank_table.h"
#include "core/crypto.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

/// Requires the hosts' ranks to run from 0 without gaps or duplicates.
void require_every_rank_once(const std::vector<JobFile::Host>& hosts) {
  std::map<int, int> lines;
  for (const JobFile::Host& host : hosts) {
    for (const JobFile::Member& member : host.members) {
      const auto [first, is_new] = lines.emplace(member.rank, member.line);
      if (is_new) continue;
      fail(XFER_INVALID_ARGUMENT, "line {}: rank {} is on line {} already", member.line,
           member.rank, first->second);
    }
  }
  int expected = 0;
  for (const auto& [rank, line] : lines) {
    if (rank != expected) {
      fail(XFER_INVALID_ARGUMENT, "line {}: there is a rank {}, but rank {} is missing", line, rank,
           expected);
    }
    ++expected;
  }
}

}  // namespace

JobFile JobFile::parse(std::string_view bytes) {
  const Node root = parse_document(bytes);
  if (is_mooncake_store_config(root)) return read_mooncake_store_config(root);
  JobFile file = is_rank_table(root) ? read_rank_table(root) : read_config_file(root);
  require_every_rank_once(file.hosts);
  return file;
}

JobFile JobFile::load(const std::string& path) {
  try {
    const std::string bytes = read_document(path);
    JobFile file = parse(bytes);
    file.path = path;
    for (const std::string& warning : file.warnings) log(LogLevel::kWarn, "{}: {}", path, warning);
    std::error_code ignored;  // A pipe has no real path.
    file.identity = hmac(std::filesystem::canonical(path, ignored).string(), bytes);
    return file;
  } catch (const Error& error) {
    throw error.within(path);
  }
}

std::optional<int> JobFile::world_size() const {
  size_t ranks = 0;
  for (const Host& host : hosts) ranks += host.members.size();
  if (ranks > 0) return static_cast<int>(ranks);
  return distributed && distributed->enabled ? distributed->world_size : std::nullopt;
}

const JobFile::Host* JobFile::host_of(int rank) const {
  for (const Host& host : hosts) {
    if (std::ranges::find(host.members, rank, &Member::rank) != host.members.end()) return &host;
  }
  return nullptr;
}

std::optional<HostPort> JobFile::rendezvous_host() const {
  if (distributed && distributed->enabled && distributed->master) return distributed->master;
  const Host* const first = host_of(0);
  if (first == nullptr || first->address.empty()) return std::nullopt;
  return HostPort{first->address, kDefaultPort};
}

Config JobFile::settings_for(int rank) const {
  Config all = settings;
  if (const Host* const host = host_of(rank)) {
    all.set("host_id", host->name);
    all.overlay(host->settings);
    const auto device = std::ranges::find(host->members, rank, &Member::rank)->device;
    if (device) all.set("device_id", std::to_string(*device));
  }
  return all;
}

Config JobConfig::for_any_rank() const {
  Config all = values;
  if (file) all.underlay(file->settings);
  return all;
}

Config JobConfig::for_rank(int rank, int size) const {
  if (!file) return values;
  if (!file->hosts.empty() && file->world_size() != size) {
    fail(XFER_INVALID_ARGUMENT, "{} lists {} ranks, and the job has {}", file->path,
         file->world_size().value_or(0), size);
  }
  Config all = values;
  all.underlay(file->settings_for(rank));
  return all;
}

}  // namespace xfer::impl
