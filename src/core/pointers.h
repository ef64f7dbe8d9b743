#pragma once

// Checks on the pointers that callers pass.

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "core/error.h"

namespace xfer::impl {

template <class T>
T* require(std::string_view name, T* pointer) {
  if (pointer == nullptr) fail(XFER_INVALID_ARGUMENT, "{} is null", name);
  return pointer;
}

/// No release's struct is larger, so a larger size was never set, and must not be read up to.
inline constexpr size_t kLargestStruct = 65536;

/// For a struct that carries its size. Whoever fills it in sets that to sizeof(Struct).
template <class Struct>
void require_sized(std::string_view name, const Struct* value, std::string_view initializer) {
  if (require(name, value)->size < sizeof(Struct) || value->size > kLargestStruct) {
    fail(XFER_INVALID_ARGUMENT, "{}->size is {}; start from {}, which sets {}", name, value->size,
         initializer, sizeof(Struct));
  }
}

/// The same for one that is read. A later release's fields must ask for nothing.
template <class Struct>
void require_sized_input(std::string_view name, const Struct* value, std::string_view initializer) {
  require_sized(name, value, initializer);
  const std::span bytes(reinterpret_cast<const std::byte*>(value), value->size);
  if (std::ranges::any_of(bytes.subspan(sizeof(Struct)),
                          [](std::byte each) { return each != std::byte{0}; })) {
    fail(XFER_UNSUPPORTED,
         "{} sets a field past the {} bytes that this xfer knows; leave it 0, or use a later xfer",
         name, sizeof(Struct));
  }
}

}  // namespace xfer::impl
