#pragma once

#include <optional>
#include <string>

namespace xfer::tools {

/// The arguments that the store's commands share.
struct StoreArguments {
  /// The directory's. The default is the config file's, or else the default port on loopback.
  std::optional<std::string> address;
  std::string config;  ///< A file's path, or empty.
};

/// Runs a store's directory (its metadata server) until SIGINT or SIGTERM. With `metrics`, which
/// is [HOST:]PORT, it also serves the statistics over HTTP.
void serve_store(const StoreArguments& arguments, const std::optional<std::string>& metrics);

void print_store_stats(const StoreArguments& arguments, bool for_prometheus);

}  // namespace xfer::tools
