// The fused kernel: decode, scale and reduce N sources in fp32, then round once and store.

#include "quant/targets.h"

#include <array>
#include <bit>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/reduce_to_float.cc"
#include <hwy/foreach_target.h>

#include "quant/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {
namespace {

constexpr size_t kPairs = kBlock / kPairLanes;
using Block = std::array<Pair, kPairs>;

constexpr std::array<float, 256> kE8m0 = [] {
  std::array<float, 256> values{};
  for (uint32_t code = 1; code < 255; ++code) values[code] = std::bit_cast<float>(code << 23);
  values[0] = 0x1p-127F;
  values[255] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

/// Calls `step` with 0 to kPairs - 1, unrolled, which keeps a Block in registers.
template <class Step>
HWY_INLINE void for_each_pair(Step step) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kPairs; ++i) step(i);
}

template <class Decoder>
class BlockReader {
 public:
  BlockReader(Decoder decode, const Encoding& input)
      : decode_(decode),
        blocks_shift_(input.group == kLargeGroup ? 2 : 0),
        e8m0_(input.scale == XFER_E8M0) {}

  HWY_INLINE Block read(const Source& source, size_t block) const {
    const std::byte* const from = source.elements + (block * kBlockBytes);
    for (size_t line = 0; line < kBlockBytes; line += kCacheLine) {
      hwy::Prefetch(from + line + kPrefetchDistance);
    }
    Block terms;
    for_each_pair([&](size_t i) HWY_ATTR { terms[i] = decode_(from + (i * kBlockBytes / kPairs)); });
    if constexpr (Decoder::kBits <= 8) {
      const auto scale = hn::Set(Floats(), read_scale(source.scales, block >> blocks_shift_));
      for_each_pair([&](size_t i) HWY_ATTR {
        terms[i] = {hn::Mul(terms[i].low, scale), hn::Mul(terms[i].high, scale)};
      });
    }
    return terms;
  }

 private:
  static constexpr size_t kBlockBytes = kBlock * Decoder::kBits / 8;

  HWY_INLINE float read_scale(const std::byte* scales, size_t group) const {
    const void* const at = e8m0_ ? static_cast<const void*>(&kE8m0[uint8_t(scales[group])])
                                 : scales + (group * sizeof(float));
    float scale = 0;
    std::memcpy(&scale, at, sizeof scale);
    return scale;
  }

  Decoder decode_;
  uint32_t blocks_shift_;
  bool e8m0_;
};

HWY_INLINE void make_nans_canonical(Block& block) {
  // NaNs are rare, and one test of the block's sum costs less than a test of each vector.
  auto sum = hn::Add(block[0].low, block[0].high);
  for_each_pair([&](size_t i) HWY_ATTR {
    if (i > 0) sum = hn::Add(sum, hn::Add(block[i].low, block[i].high));
  });
  if (HWY_LIKELY(hn::AllTrue(Floats(), hn::Eq(sum, sum)))) return;
  for_each_pair([&](size_t i) HWY_ATTR {
    block[i] = {canonical_nan(block[i].low), canonical_nan(block[i].high)};
  });
}

/// Returns the end of what it wrote.
HWY_INLINE std::byte* write(const Block& block, xfer_dtype type, std::byte* to, bool stream) {
  constexpr size_t kVector = kLanes * sizeof(float);
  if (type == XFER_FP32) {
    for_each_pair([&](size_t i) HWY_ATTR {
      store(block[i].low, to + (2 * i * kVector), stream);
      store(block[i].high, to + (((2 * i) + 1) * kVector), stream);
    });
    return to + (kBlock * 4);
  }
  if (type == XFER_BF16) {
    for_each_pair([&](size_t i) HWY_ATTR { store(to_bf16(block[i]), to + (i * kVector), stream); });
  } else {
    for_each_pair([&](size_t i) HWY_ATTR { store(to_fp16(block[i]), to + (i * kVector), stream); });
  }
  return to + (kBlock * 2);
}

// The job is a copy so that the compiler knows that stores to the output leave it alone. Its
// types and flags are tested in the loop: those branches always go the same way and use none of
// the vector units, while a kernel for each combination would multiply the code by 24.
template <xfer_op kOp, class Decoder>
HWY_NOINLINE void reduce_blocks(const BlockJob job, Decoder decode) {
  const BlockReader reader(decode, job.reduction.input);
  const Source head = job.sources.front();
  const std::span<const Source> rest = job.sources.subspan(1);
  std::byte* output = job.output;
  for (size_t block = job.first; block < job.end; ++block) {
    Block result = reader.read(head, block);
    for (const Source& source : rest) {
      const Block terms = reader.read(source, block);
      for_each_pair([&](size_t i) HWY_ATTR {
        result[i] = {combine<kOp>(result[i].low, terms[i].low),
                     combine<kOp>(result[i].high, terms[i].high)};
      });
    }
    if (Decoder::kBits > 8 && kOp == XFER_SUM && job.reduction.op == XFER_AVG) {
      const auto ranks = hn::Set(Floats(), static_cast<float>(job.sources.size()));
      for_each_pair([&](size_t i) HWY_ATTR {
        result[i] = {hn::Div(result[i].low, ranks), hn::Div(result[i].high, ranks)};
      });
    }
    make_nans_canonical(result);
    output = write(result, job.reduction.output, output, job.stream);
  }
}

template <class Decoder>
void reduce_with(const BlockJob& job, Decoder decode) {
  switch (job.reduction.op) {
    case XFER_MAX: reduce_blocks<XFER_MAX>(job, decode); break;
    case XFER_MIN: reduce_blocks<XFER_MIN>(job, decode); break;
    case XFER_PROD:
      if constexpr (Decoder::kBits > 8) reduce_blocks<XFER_PROD>(job, decode);
      break;
    default: reduce_blocks<XFER_SUM>(job, decode); break;
  }
}

void reduce_to_float(const BlockJob& job) {
  switch (job.reduction.input.element) {
    case XFER_INT8: reduce_with(job, Int8()); break;
    case XFER_INT4: reduce_with(job, Nibbles{Nibbles::kInt4}); break;
    case XFER_E2M1: reduce_with(job, Nibbles{Nibbles::kE2m1}); break;
    case XFER_E4M3: reduce_with(job, E4m3()); break;
    case XFER_E5M2: reduce_with(job, E5m2()); break;
    case XFER_HIF8: reduce_with(job, Hif8()); break;
    case XFER_FP16: reduce_with(job, Fp16()); break;
    case XFER_BF16: reduce_with(job, Bf16()); break;
    default: reduce_with(job, Fp32()); break;
  }
  if (job.stream) hwy::FlushStream();
}

}  // namespace
}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace xfer::impl {

BlockKernel reduce_to_float_for(Simd level) {
  return XFER_PICK(BlockKernel, level, reduce_to_float);
}

}  // namespace xfer::impl
#endif
