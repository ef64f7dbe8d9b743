#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <array>
#include <csignal>
#include <memory>
#include <string_view>

namespace xfer::impl {

/// Whether this host has a device for verbs, EFA or cxi. It does not load libfabric.
bool has_rdma_device();

/// The dynamically loaded libfabric: its few exported functions. The rest of its API is inline.
struct FabricLibrary {
  /// Loads the library on first use, and never unloads it. Throws XFER_UNSUPPORTED on failure.
  static const FabricLibrary& get();

  /// Throws if `result`, returned by the call named `what`, is an error.
  void check(ssize_t result, std::string_view what) const;

  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_fabric) fabric;
  decltype(&::fi_strerror) strerror;
};

struct CloseFabricObject {
  template <class Object>
  void operator()(Object* object) const {
    ::fi_close(&object->fid);
  }
};
template <class Object>
using FabricObject = std::unique_ptr<Object, CloseFabricObject>;

/// Fills `owner` by `open`, a call named `what` that takes the address of the pointer to set.
template <class Object>
void open_object(FabricObject<Object>& owner, std::string_view what, const auto& open) {
  Object* object = nullptr;
  FabricLibrary::get().check(open(&object), what);
  owner.reset(object);
}

/// The signals for which libfabric, and some libraries that it loads, install handlers.
inline constexpr std::array kFabricSignals = {SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};

}  // namespace xfer::impl
