#pragma once

// Checks on the pointers that callers pass.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

#include "core/error.h"

namespace xfer::impl {

template <class T>
T* require(std::string_view name, T* pointer) {
  if (pointer == nullptr) fail(XFER_INVALID_ARGUMENT, "{} is null", name);
  return pointer;
}

// A struct that begins with its size may be that of another release, and so shorter or longer than
// the library's. Entry points work on a whole copy, and never on the caller's struct itself.

/// No release's struct is larger, so a larger size was never set, and must not be read up to.
inline constexpr size_t kLargestStruct = 65536;

/// How many bytes the caller's struct and the library's have in common. A shorter struct has at
/// least `least`, and ends on its alignment as every struct does.
template <class Struct>
size_t common_size(std::string_view name, const Struct* value, std::string_view initializer,
                   size_t least = sizeof(size_t) + 1) {
  const size_t size = require(name, value)->size;
  if (size < least || size > kLargestStruct ||
      (size < sizeof(Struct) && size % alignof(Struct) != 0)) {
    fail(XFER_INVALID_ARGUMENT, "{}->size is {}; start from {}, which sets {}", name, size,
         initializer, sizeof(Struct));
  }
  return std::min(size, sizeof(Struct));
}

/// An input, with zeros for the fields that it lacks. A later release's must ask for nothing.
template <class Struct>
Struct read_sized(std::string_view name, const Struct* given, std::string_view initializer) {
  const size_t common = common_size(name, given, initializer);
  const std::span bytes(reinterpret_cast<const std::byte*>(given), given->size);
  if (std::ranges::any_of(bytes.subspan(common),
                          [](std::byte each) { return each != std::byte{0}; })) {
    fail(XFER_UNSUPPORTED,
         "{} sets a field past the {} bytes that this xfer knows; leave it 0, or use a later xfer",
         name, sizeof(Struct));
  }
  Struct whole{};
  std::memcpy(&whole, given, common);
  whole.size = sizeof whole;
  return whole;
}

/// An output, which is checked before the call has any effect.
template <class Struct>
class SizedOutput {
 public:
  /// The arguments are those of common_size().
  template <class... Arguments>
  SizedOutput(std::string_view name, Struct* given, Arguments... arguments)
      : given_(given), common_(common_size(name, given, arguments...)) {}

  /// Writes the fields that the caller's struct has, and sets its size to their end.
  void fill(Struct whole) const {
    whole.size = common_;
    std::memcpy(given_, &whole, common_);
  }

 private:
  Struct* given_;
  size_t common_;
};

}  // namespace xfer::impl
