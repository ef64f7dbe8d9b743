#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "config/document.h"
#include "core/settings.h"

namespace xfer::impl {

inline constexpr uint16_t kDefaultStorePort = 50051;

/// A job's description, read from a config file or a rank table and validated.
struct JobFile {
  /// Errors start with the path and the line.
  static JobFile load(const std::string& path);
  static JobFile parse(std::string_view bytes);

  struct Member {
    int rank = 0;
    std::optional<int> device;
    int line = 0;
  };

  struct Host {
    std::string name;
    std::string address;  ///< Empty if the file gives no usable address.
    std::vector<Member> members;
    Config settings;
  };

  /// The sections of Mooncake's samples for Ascend.
  struct Distributed {
    bool enabled = true;
    std::optional<int> world_size;
    std::optional<HostPort> master;
  };
  struct Mooncake {
    std::string store_ip;
    std::optional<uint16_t> port_start;
    std::string metadata_url;
    std::string grpc_url;
  };

  /// From the config of Mooncake's store: how to join a store.
  struct StoreMember {
    std::string directory;
    std::string listen;  ///< Empty to let the store choose.
    std::optional<uint64_t> segment_size;
    std::optional<uint64_t> local_buffer;
  };

  std::string path;
  std::string identity;  ///< A digest of its real path and its bytes.
  std::string format;    ///< Such as "HCCL rank table 1.2".
  Config settings;
  std::vector<Host> hosts;
  std::optional<Distributed> distributed;
  std::optional<Mooncake> mooncake;
  std::optional<StoreMember> store;
  std::vector<Node> cases;            ///< Maps from xfer-bench's flags to their values.
  std::vector<std::string> warnings;  ///< Flaws that leave the file usable. load() logs them.

  std::optional<int> world_size() const;
  const Host* host_of(int rank) const;
  /// The rendezvous server's address, unless the `rendezvous` setting overrides it.
  std::optional<HostPort> rendezvous_host() const;
  /// The file's settings, overlaid with those of the rank's host and its own device.
  Config settings_for(int rank) const;
};

/// A program's configuration: the values that it has set and the file that it has loaded.
struct JobConfig {
  Config values;
  std::shared_ptr<const JobFile> file;

  /// Returns `values` on top of the file's job-wide settings.
  Config for_any_rank() const;
  /// Returns `values` on top of the file's settings for `rank`. Throws if the file lists a
  /// different number of ranks.
  Config for_rank(int rank, int size) const;
};

}  // namespace xfer::impl
