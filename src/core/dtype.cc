#include "core/dtype.h"

#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

constexpr std::string_view kUnknown = "unknown";

template <size_t N>
std::string_view name_at(const std::array<std::string_view, N>& names, int value) {
  return static_cast<size_t>(value) < N ? names[value] : kUnknown;
}

template <class Enum>
[[noreturn]] void fail_with_choices(std::string_view what, Enum value,
                                    std::span<const Enum> valid) {
  std::vector<std::string_view> names;
  for (const Enum choice : valid) names.push_back(name_of(choice));
  if (name_of(value) == kUnknown) {
    fail(XFER_INVALID_ARGUMENT, "unknown {} {}; choose {}", what, static_cast<int>(value),
         list_choices(names));
  }
  fail(XFER_INVALID_ARGUMENT, "{} is not a valid {} here; choose {}", name_of(value), what,
       list_choices(names));
}

}  // namespace

std::string_view name_of(xfer_dtype type) {
  constexpr std::array<std::string_view, kAllTypes.size()> kNames = {
      "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "fp16",
      "bf16", "fp32",  "fp64",  "int4",   "e2m1",  "e4m3",   "e5m2",  "hif8",   "e8m0"};
  return name_at(kNames, type);
}

std::string_view name_of(xfer_op op) {
  constexpr std::array<std::string_view, kAllOps.size()> kNames = {"sum", "prod", "max", "min",
                                                                   "avg", "band", "bor", "bxor"};
  return name_at(kNames, op);
}

void fail_choice(std::string_view what, xfer_dtype type, std::span<const xfer_dtype> valid) {
  fail_with_choices(what, type, valid);
}

void fail_choice(std::string_view what, xfer_op op, std::span<const xfer_op> valid) {
  fail_with_choices(what, op, valid);
}

}  // namespace xfer::impl
