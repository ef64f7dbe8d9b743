#include "core/os/free_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string_view>

#include "core/os/cgroups.h"
#include "core/sizes.h"

namespace xfer::impl {
namespace {

constexpr uint64_t kUnlimited = std::numeric_limits<uint64_t>::max();

/// Reads the number after the word `key` in a file, or the first number if `key` is empty.
std::optional<uint64_t> read_number(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  uint64_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

/// The names that differ between cgroup v1 and v2.
struct GroupFiles {
  std::string_view controller, limit, usage, inactive_cache, active_cache;
};
constexpr GroupFiles kVersion2 = {"", "/memory.max", "/memory.current", "inactive_file",
                                  "active_file"};
constexpr GroupFiles kVersion1 = {"memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                  "total_inactive_file", "total_active_file"};

uint64_t room_in_group(const std::string& folder, const GroupFiles& files) {
  const auto limit = read_number(folder + std::string(files.limit));
  if (!limit) return kUnlimited;
  const uint64_t usage = read_number(folder + std::string(files.usage)).value_or(0);
  const uint64_t reclaimable =
      read_number(folder + "/memory.stat", files.inactive_cache).value_or(0) +
      read_number(folder + "/memory.stat", files.active_cache).value_or(0);
  return *limit - std::min(*limit, usage - std::min(usage, reclaimable));
}

uint64_t room_in_groups(const std::string& root, const GroupFiles& files) {
  uint64_t room = kUnlimited;
  for (const std::string& folder : cgroup_folders(files.controller, root)) {
    room = std::min(room, room_in_group(folder, files));
  }
  return room;
}

}  // namespace

uint64_t free_memory(const std::string& root) {
  const std::string meminfo = root + "/proc/meminfo";
  const auto available = read_number(meminfo, "MemAvailable:");
  const uint64_t machine =
      available ? (*available + read_number(meminfo, "SwapFree:").value_or(0)) * kKiB : kUnlimited;
  return std::min({machine, room_in_groups(root, kVersion2), room_in_groups(root, kVersion1)});
}

}  // namespace xfer::impl
