#pragma once

#include <string>

namespace xfer::tools {

/// Runs a directory until SIGINT or SIGTERM. `config` is a file, or empty.
void serve_store(const std::string& listen, const std::string& config);

void print_store_stats(const std::string& address, const std::string& config, bool for_prometheus);

}  // namespace xfer::tools
