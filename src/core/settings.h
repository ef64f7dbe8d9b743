#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/clock.h"
#include "core/log.h"
#include "core/text.h"

namespace xfer::impl {

enum class Algorithm : uint8_t {
  kAuto,
  kOneShot,
  kTwoShot,
  kTree,
  kChain,
  kHalving,
  kHierarchical,
};
enum class ReductionOrder : uint8_t { kAuto, kRank, kAny };
enum class TransportKind : uint8_t { kAuto, kShm, kTcp, kFabric };
enum class Simd : uint8_t { kAuto, kAvx512, kAvx2, kSse4, kNeon, kPortable };
enum class DeviceType : uint8_t { kAuto, kEmulated, kOpencl, kCuda };

std::string_view name_of(Algorithm algorithm);
std::string_view name_of(TransportKind kind);
std::string_view name_of(Simd simd);
std::string_view name_of(DeviceType type);

inline constexpr int kMaxRanks = 1 << 16;
inline constexpr int kMaxTcpConnections = 16;

/// Both are 0 for any port.
struct PortRange {
  uint16_t first = 0;
  uint16_t last = 0;
};

/// The value of every setting. settings_table() has their defaults and meanings.
struct Settings {
  Duration timeout{};
  Duration heartbeat_timeout{};
  std::optional<int> device_id;
  bool device_ipc{};
  bool host_ipc{};
  Simd simd{};
  uint64_t streaming_size{};
  uint64_t staging_size{};
  uint64_t chunk_size{};
  Algorithm algorithm{};
  ReductionOrder reduction_order{};
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<HostPort> rendezvous;
  std::string token;
  bool require_token{};
  TransportKind transport{};
  std::string host_id;
  std::string interface;
  PortRange port_range;
  std::optional<int> tcp_connections;
  std::string fabric_provider;
  std::string trace;
  uint64_t trace_size{};
  LogLevel log{};
  DeviceType device_type{};
  uint64_t alloc_segment_size{};
  uint64_t memory_limit{};
  bool huge_pages{};
};

inline bool may_share_memory(const Settings& settings) {
  return settings.transport == TransportKind::kAuto || settings.transport == TransportKind::kShm;
}

enum class Scope : uint8_t {
  kRank,     ///< One rank of one communicator.
  kJob,      ///< One communicator, whose ranks must agree on it.
  kProcess,  ///< The whole process.
};

std::string_view name_of(Scope scope);

struct Setting {
  std::string_view key;
  Scope scope;
  std::string type;
  std::string_view default_value;
  std::string_view help;
  void (*parse)(Settings& into, std::string_view text);
  /// The value in one spelling, so that "1M" and "1024K" compare equal.
  std::string (*print)(const Settings& from);

  /// "XFER_" and the key in capitals.
  std::string variable() const;
  /// The value for people to see, which is not the token's.
  std::string show(const Settings& from) const;
};

std::span<const Setting> settings_table();

/// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment(const std::string& variable);

/// Values given by the program, which beat the environment, and by a file, which the environment
/// beats.
class Config {
 public:
  /// Throws on an unknown key or a malformed value.
  void set(std::string_view key, std::string_view value);

  /// Sets the values that were set in `other`.
  void overlay(const Config& other);

  /// Takes the values that were set in `file` as a file's, in place of earlier ones of their keys.
  void underlay(const Config& file);

  /// The values that were set, in the table's order.
  const std::map<const Setting*, std::string>& given() const { return values_; }

  /// Reads the environment for the rest, and throws if a variable is malformed.
  Settings resolve() const;

  /// A copy in which what is not set here, and not the process's, has its value in `settings`.
  Config filled_from(const Settings& settings) const;

  /// Makes the process-scoped values that were set here the process's own, from now on.
  void apply_to_process() const;

 private:
  std::map<const Setting*, std::string> values_;
  std::map<const Setting*, std::string> file_values_;
};

/// The settings of whatever has no communicator. The first use reads the environment, sets up
/// logging, and warns of XFER_* variables that mean nothing.
Settings process_settings();

}  // namespace xfer::impl
