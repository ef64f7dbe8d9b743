#pragma once

// Shared by the entry points of tensors, endpoints and the store.

#include <xfer/tensor.h>

#include "api/entry.h"
#include "tensor/operations.h"

namespace xfer::impl {

/// A C handle that only the process that created it may use. Its value may hold an attachment, and
/// therefore a thread and sockets.
template <class Value>
struct OwnedByProcess {
  Value value;
  ForkGuard fork_guard;
};

template <class Object>
auto& open_own(const char* name, Object* object) {
  require(name, object)->fork_guard.require_own(name);
  return object->value;
}

/// Deletes `object`, unless this process is a forked child that inherited it.
template <class Object>
void destroy_own(Object* object) {
  if (object != nullptr && !object->fork_guard.inherited()) delete object;
}

/// Resolves the settings of an object that has no rank, and applies the process-wide ones.
inline Settings settings_of(const xfer_config* config) {
  const Config values = config_or_default(config).for_any_rank();
  const Settings settings = values.resolve();
  values.apply_to_process();
  return settings;
}

}  // namespace xfer::impl

// NOLINTBEGIN(readability-identifier-naming): the C interface names these.
struct xfer_tensor : xfer::impl::OwnedByProcess<xfer::impl::tensor::Tensor> {};
struct xfer_batch : xfer::impl::OwnedByProcess<xfer::impl::tensor::Batch> {};
// NOLINTEND(readability-identifier-naming)
