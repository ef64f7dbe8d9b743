#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <array>
#include <csignal>
#include <string_view>

namespace xfer::impl {

/// The few functions that libfabric exports. The rest of its interface is inline.
struct FabricLibrary {
  /// Loads it on first use, for good. Throws XFER_UNSUPPORTED if that fails.
  static const FabricLibrary& get();

  /// Throws if `result`, of the call `what`, is an error.
  void check(ssize_t result, std::string_view what) const;

  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_fabric) fabric;
  decltype(&::fi_strerror) strerror;
};

/// Those for which libfabric, and some libraries that it loads, install handlers.
inline constexpr std::array kFabricSignals = {SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};

}  // namespace xfer::impl
