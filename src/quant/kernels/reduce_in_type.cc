// Reductions that accumulate in the elements' own type: the integers and fp64.

#include "quant/kernels/targets.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/kernels/reduce_in_type.cc"
#include <hwy/foreach_target.h>

#include "quant/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {
namespace {

template <xfer_op kOp, class T>
HWY_NOINLINE void reduce_vectors(const BlockJob job) {
  // Two vectors at a time, which halves the cost of the loop over the sources.
  const hn::CappedTag<T, kBlock / 2> d;
  constexpr size_t kVectorBytes = hn::MaxLanes(d) * sizeof(T);
  constexpr size_t kBlockBytes = kBlock * sizeof(T);
  const auto term = [&](const std::byte* from) HWY_ATTR {
    if constexpr (kOp == XFER_AVG) return hn::Mul(load(d, from), hn::Set(d, job.average.factor));
    return load(d, from);
  };
  constexpr xfer_op kFold = kOp == XFER_AVG ? XFER_SUM : kOp;
  const bool continues = job.partial != nullptr;
  const std::byte* const first = continues ? job.partial : job.sources.front().elements;
  const std::span<const Source> rest = job.sources.subspan(continues ? 0 : 1);
  const auto first_term = [&](size_t at) HWY_ATTR {
    return continues ? load(d, first + at) : term(first + at);
  };
  std::byte* output = job.output;
  const size_t end = job.end * kBlockBytes;
  for (size_t at = job.first * kBlockBytes; at < end; at += 2 * kVectorBytes) {
    prefetch_ahead<2 * kVectorBytes>(first + at, end - at);
    auto low = first_term(at);
    auto high = first_term(at + kVectorBytes);
    for (const Source& source : rest) {
      prefetch_ahead<2 * kVectorBytes>(source.elements + at, end - at);
      low = combine<kFold>(low, term(source.elements + at));
      high = combine<kFold>(high, term(source.elements + at + kVectorBytes));
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (kOp == XFER_AVG && job.average.divisor != 1) {
        const auto divisor = hn::Set(d, job.average.divisor);
        low = hn::Div(low, divisor);
        high = hn::Div(high, divisor);
      }
      low = canonical_nan(low);
      high = canonical_nan(high);
    }
    store(low, output, job.stream);
    store(high, output + kVectorBytes, job.stream);
    output += 2 * kVectorBytes;
  }
}

/// No instruction set divides vectors of integers. The sums are wide enough not to wrap.
template <class T>
void average_integers(const BlockJob& job) {
  using Wide = std::conditional_t<sizeof(T) < 8, int64_t, __int128_t>;
  const auto terms = static_cast<Wide>(job.sources.size());
  std::array<T, kBlock> values;
  for (size_t block = job.first; block < job.end; ++block) {
    std::array<Wide, kBlock> sums{};
    for (const Source& source : job.sources) {
      std::memcpy(values.data(), source.elements + (block * sizeof values), sizeof values);
      for (size_t i = 0; i < kBlock; ++i) sums[i] += values[i];
    }
    for (size_t i = 0; i < kBlock; ++i) values[i] = static_cast<T>(sums[i] / terms);
    std::memcpy(job.output + ((block - job.first) * sizeof values), values.data(), sizeof values);
  }
}

template <class T>
void reduce_integers(const BlockJob& job) {
  // Wrapping arithmetic and bitwise ops do not depend on the sign.
  using Unsigned = std::make_unsigned_t<T>;
  switch (job.reduction.op) {
    case XFER_SUM: reduce_vectors<XFER_SUM, Unsigned>(job); break;
    case XFER_PROD: reduce_vectors<XFER_PROD, Unsigned>(job); break;
    case XFER_MAX: reduce_vectors<XFER_MAX, T>(job); break;
    case XFER_MIN: reduce_vectors<XFER_MIN, T>(job); break;
    case XFER_BAND: reduce_vectors<XFER_BAND, Unsigned>(job); break;
    case XFER_BOR: reduce_vectors<XFER_BOR, Unsigned>(job); break;
    case XFER_BXOR: reduce_vectors<XFER_BXOR, Unsigned>(job); break;
    case XFER_AVG: average_integers<T>(job); break;
  }
}

void reduce_doubles(const BlockJob& job) {
  switch (job.reduction.op) {
    case XFER_PROD: reduce_vectors<XFER_PROD, double>(job); break;
    case XFER_MAX: reduce_vectors<XFER_MAX, double>(job); break;
    case XFER_MIN: reduce_vectors<XFER_MIN, double>(job); break;
    case XFER_AVG: reduce_vectors<XFER_AVG, double>(job); break;
    default: reduce_vectors<XFER_SUM, double>(job); break;
  }
}

void reduce_in_type(const BlockJob& job) {
  switch (job.reduction.output) {
    case XFER_INT8: reduce_integers<int8_t>(job); break;
    case XFER_UINT8: reduce_integers<uint8_t>(job); break;
    case XFER_INT16: reduce_integers<int16_t>(job); break;
    case XFER_UINT16: reduce_integers<uint16_t>(job); break;
    case XFER_INT32: reduce_integers<int32_t>(job); break;
    case XFER_UINT32: reduce_integers<uint32_t>(job); break;
    case XFER_INT64: reduce_integers<int64_t>(job); break;
    case XFER_UINT64: reduce_integers<uint64_t>(job); break;
    default: reduce_doubles(job); break;
  }
}

}  // namespace
}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace xfer::impl {

BlockKernel reduce_in_type_for(Simd level) { return XFER_PICK(BlockKernel, level, reduce_in_type); }

}  // namespace xfer::impl
#endif
