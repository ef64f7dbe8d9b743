#include "transport/fabric/library.h"

#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "core/os/signal_handler_guard.h"

namespace xfer::impl {
namespace {

template <class Function>
void bind(Function& function, void* library, const char* name, const char* version) {
  // The version fixes the layout of the structures, whichever release is installed.
  function = reinterpret_cast<Function>(::dlvsym(library, name, version));
  if (function == nullptr) {
    fail(XFER_UNSUPPORTED, "libfabric lacks {}@{}; xfer needs release 1.10 or later", name,
         version);
  }
}

/// libfabric has no other way to take these. The user's own values stand.
void set_default_variables() {
  // Otherwise ofi_rxm keeps receive buffers for each peer, and crashes (seen in 1.17 on verbs) if
  // it closes a connection that has an unread message.
  ::setenv("FI_OFI_RXM_USE_SRX", "1", 0);
  // Before Linux 5.13, EFA ends a process that forks, unless it was told to expect that.
  utsname system{};
  ::uname(&system);
  if (::access("/sys/module/efa", F_OK) == 0 && ::strverscmp(system.release, "5.13") < 0) {
    ::setenv("FI_EFA_FORK_SAFE", "1", 0);
  }
}

FabricLibrary load() {
  if (has_rdma_device()) set_default_variables();
  const SignalHandlerGuard restored(kFabricSignals);
  void* const library = ::dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(XFER_UNSUPPORTED, "libfabric cannot be loaded: {}", ::dlerror());
  FabricLibrary functions{};
  bind(functions.getinfo, library, "fi_getinfo", "FABRIC_1.3");
  bind(functions.dupinfo, library, "fi_dupinfo", "FABRIC_1.3");
  bind(functions.freeinfo, library, "fi_freeinfo", "FABRIC_1.3");
  bind(functions.fabric, library, "fi_fabric", "FABRIC_1.1");
  bind(functions.strerror, library, "fi_strerror", "FABRIC_1.0");
  return functions;
}

}  // namespace

bool has_rdma_device() {
  return std::ranges::any_of(std::array{"/sys/class/infiniband", "/sys/class/cxi"},
                             [](const char* folder) {
                               std::error_code missing;
                               return !std::filesystem::is_empty(folder, missing) && !missing;
                             });
}

const FabricLibrary& FabricLibrary::get() {
  static const FabricLibrary library = load();
  return library;
}

void FabricLibrary::check(ssize_t result, std::string_view what) const {
  if (result < 0) fail(XFER_SYSTEM_ERROR, "{}: {}", what, strerror(static_cast<int>(-result)));
}

}  // namespace xfer::impl
