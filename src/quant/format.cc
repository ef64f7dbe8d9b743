#include "quant/format.h"

#include "core/error.h"
#include "core/text.h"

namespace xfer::impl {

Encoding Encoding::quantized(xfer_quant format) {
  if (format.scale == XFER_E4M3 || format.group_size == kNvfp4Group) {
    if (format.element != XFER_E2M1 || format.scale != XFER_E4M3 ||
        format.group_size != kNvfp4Group) {
      fail(XFER_INVALID_ARGUMENT,
           "the format has {} elements, {} scales and groups of {}; e4m3 scales and groups of 16 "
           "are only for nvfp4, which has both, and e2m1 elements",
           name_of(format.element), name_of(format.scale), format.group_size);
    }
    return {format.element, format.scale, format.group_size};
  }
  require_one_of("element type", format.element, kQuantElements);
  require_one_of("scale type", format.scale, kQuantScales);
  if (format.group_size != kLargeGroup && format.group_size != kSmallGroup) {
    fail(XFER_INVALID_ARGUMENT, "{} is not a valid group size; choose {} or {}", format.group_size,
         kLargeGroup, kSmallGroup);
  }
  return {format.element, format.scale, format.group_size};
}

std::string describe(const Encoding& encoding) {
  if (!encoding.is_quantized()) return std::string(name_of(encoding.element));
  for (const auto& [name, format] : kNamedFormats) {
    if (encoding.on_wire() == Encoding::quantized(format).on_wire()) return std::string(name);
  }
  return fmt::format("{} ({} scales, groups of {})", name_of(encoding.element),
                     name_of(encoding.scale), encoding.group);
}

const NamedFormat& parse_format(std::string_view name) {
  std::array<std::string_view, kNamedFormats.size()> names;
  std::ranges::transform(kNamedFormats, names.begin(), &NamedFormat::name);
  return kNamedFormats[parse_choice("format", name, names)];
}

}  // namespace xfer::impl
