#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/text.h"

namespace xfer::tools {

/// Answers GET /metrics over HTTP, on a thread of its own.
class MetricsServer {
 public:
  /// The port may be 0. `metrics` returns the body, in Prometheus's text format.
  MetricsServer(const impl::HostPort& host_port, std::function<std::string()> metrics);
  ~MetricsServer();

  /// With the port that was bound.
  const impl::HostPort& host_port() const { return host_port_; }

 private:
  struct State;

  impl::HostPort host_port_;
  std::unique_ptr<State> state_;
};

}  // namespace xfer::tools
