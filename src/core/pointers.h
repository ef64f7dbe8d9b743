#pragma once

// Checks on the pointers that callers pass.

#include <string_view>

#include "core/error.h"

namespace xfer::impl {

template <class T>
T* require(std::string_view name, T* pointer) {
  if (pointer == nullptr) fail(XFER_INVALID_ARGUMENT, "{} is null", name);
  return pointer;
}

/// For a struct that carries its size.
template <class Struct>
void require_sized(std::string_view name, const Struct* value, std::string_view initializer) {
  if (require(name, value)->size < sizeof(Struct)) {
    fail(XFER_INVALID_ARGUMENT, "{}->size is {}; start from {}, which sets {}", name, value->size,
         initializer, sizeof(Struct));
  }
}

}  // namespace xfer::impl
