#include "tensor/layout.h"

#include <fmt/format.h>
#include <xfer/tensor.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"

namespace xfer::impl::tensor {
namespace {

void require_axes(std::string_view name, std::span<const uint64_t> values, size_t axes) {
  if (values.size() == axes) return;
  fail(XFER_INVALID_ARGUMENT, "{} is {}, and the tensor has {} axes", name, describe(values), axes);
}

bool has_no_elements(const Shape& shape) { return std::ranges::count(shape, 0) > 0; }

}  // namespace

std::string describe(std::span<const uint64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

uint64_t count_elements(std::span<const uint64_t> shape) {
  if (shape.size() > XFER_MAX_AXES) {
    fail(XFER_INVALID_ARGUMENT, "a tensor has at most {} axes, not {}", XFER_MAX_AXES,
         shape.size());
  }
  // Empty axes count as 1, so that no stride overflows either.
  uint64_t count = 1;
  for (const uint64_t length : shape) {
    if (__builtin_mul_overflow(count, std::max<uint64_t>(length, 1), &count) || count > kMaxCount) {
      fail(XFER_INVALID_ARGUMENT, "the shape {} has over 2^56 elements", describe(shape));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

Shape broadcast(const Shape& one, const Shape& other) {
  Shape both(std::max(one.size(), other.size()), 1);
  for (const Shape* const shape : {&one, &other}) {
    auto into = both.end() - std::ssize(*shape);
    for (const uint64_t length : *shape) {
      if (*into == 1) *into = length;
      if (*into++ != length && length != 1) {
        fail(XFER_INVALID_ARGUMENT, "the shapes {} and {} do not broadcast together", describe(one),
             describe(other));
      }
    }
  }
  return both;
}

Layout Layout::of(xfer_dtype type, std::span<const uint64_t> shape,
                  std::span<const int64_t> strides) {
  require_one_of("type", type, kAllTypes);
  if (bits_of(type) < 8) {
    fail(XFER_INVALID_ARGUMENT, "a tensor's elements have 8 bits or more; pass {} as uint8",
         name_of(type));
  }
  count_elements(shape);
  Layout layout;
  layout.type = type;
  layout.shape = layout.valid = Shape(shape.begin(), shape.end());
  layout.strides.resize(shape.size());
  int64_t dense = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const auto length = static_cast<int64_t>(std::max<uint64_t>(shape[axis], 1));
    const int64_t stride = strides.empty() || length == 1 ? dense : strides[axis];
    const int64_t most = static_cast<int64_t>(kMaxCount) / length;
    if (stride > most || stride < -most) {
      fail(XFER_INVALID_ARGUMENT, "axis {} has the stride {}, and so spans over 2^56 elements",
           axis, stride);
    }
    layout.strides[axis] = stride * layout.element_bytes();
    dense *= length;
  }
  return layout;
}

Layout::Extent Layout::extent() const {
  if (has_no_elements(valid)) return {offset, 0};
  Extent extent{offset, static_cast<uint64_t>(element_bytes())};
  for (size_t axis = 0; axis < axes(); ++axis) {
    const int64_t reach = strides[axis] * static_cast<int64_t>(valid[axis] - 1);
    extent.first += std::min<int64_t>(reach, 0);
    extent.bytes += std::abs(reach);
  }
  return extent;
}

bool Layout::is_contiguous() const {
  if (overhangs()) return false;
  int64_t dense = element_bytes();
  for (size_t axis = axes(); axis-- > 0;) {
    if (shape[axis] > 1 && strides[axis] != dense) return has_no_elements(shape);
    dense *= static_cast<int64_t>(shape[axis]);
  }
  return true;
}

bool Layout::may_overlap_itself() const {
  if (has_no_elements(valid)) return false;
  std::vector<std::pair<uint64_t, uint64_t>> by_stride;
  for (size_t axis = 0; axis < axes(); ++axis) {
    if (valid[axis] > 1) by_stride.emplace_back(std::abs(strides[axis]), valid[axis]);
  }
  std::ranges::sort(by_stride);
  uint64_t inner = element_bytes();
  for (const auto& [stride, length] : by_stride) {
    if (stride < inner) return true;
    inner += stride * (length - 1);
  }
  return false;
}

Layout Layout::view(std::span<const uint64_t> tile, std::span<const uint64_t> offsets,
                    std::optional<std::span<const uint64_t>> valid_part) const {
  require_axes("the shape", tile, axes());
  require_axes("offsets", offsets, axes());
  if (valid_part) require_axes("valid_shape", *valid_part, axes());
  count_elements(tile);
  Layout part = *this;
  part.shape.assign(tile.begin(), tile.end());
  for (size_t axis = 0; axis < axes(); ++axis) {
    if (offsets[axis] > shape[axis]) {
      fail(XFER_OUT_OF_RANGE, "the offsets {} lie outside a tensor of shape {}", describe(offsets),
           describe(shape));
    }
    const uint64_t start = std::min(offsets[axis], valid[axis]);
    part.valid[axis] = std::min(tile[axis], valid[axis] - start);
    part.offset += strides[axis] * static_cast<int64_t>(start);
  }
  if (!valid_part) return part;
  if (!std::ranges::equal(*valid_part, part.valid, std::less_equal())) {
    fail(XFER_OUT_OF_RANGE, "valid_shape is {}, and only {} of the tile lies within the tensor",
         describe(*valid_part), describe(part.valid));
  }
  part.valid.assign(valid_part->begin(), valid_part->end());
  return part;
}

std::optional<Layout> Layout::reshaped(const Shape& wanted) const {
  if (wanted == shape) return *this;
  if (overhangs()) return std::nullopt;
  Layout result = of(type, wanted);
  result.offset = offset;
  if (has_no_elements(shape)) return result;

  // From the inside out, each new axis is cut from a run of evenly spaced elements.
  size_t next = axes();
  uint64_t run = 1;
  int64_t stride = element_bytes();
  for (size_t axis = wanted.size(); axis-- > 0;) {
    while (run % wanted[axis] != 0) {
      if (shape[--next] == 1) continue;
      if (run == 1) stride = strides[next];
      if (strides[next] != stride * static_cast<int64_t>(run)) return std::nullopt;
      run *= shape[next];
    }
    result.strides[axis] = stride;
    stride *= static_cast<int64_t>(wanted[axis]);
    run /= wanted[axis];
  }
  return result;
}

Layout Layout::stretched(const Shape& wanted) const {
  Layout result{type, wanted, wanted, std::vector<int64_t>(wanted.size()), offset};
  for (size_t back = 1; back <= axes(); ++back) {
    const uint64_t length = shape[axes() - back];
    if (length == 1) continue;
    if (back > wanted.size() || wanted[wanted.size() - back] != length) {
      fail(XFER_INVALID_ARGUMENT, "the shape {} does not broadcast to {}", describe(shape),
           describe(wanted));
    }
    result.strides[wanted.size() - back] = strides[axes() - back];
  }
  return result;
}

}  // namespace xfer::impl::tensor
