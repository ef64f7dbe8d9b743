// The fused kernel: decode, scale and reduce N sources in fp32, then round once and store.

#include "quant/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/kernels/reduce_to_float.cc"
#include <hwy/foreach_target.h>

#include "quant/kernels/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {
namespace {

template <class Decoder>
constexpr bool kIsQuantized = Decoder::kBits <= 8;

struct Nvfp4 : Nibbles {};

template <xfer_op kOp, class Decoder>
HWY_INLINE Block read_terms(const Decoder& decode, const BlockJob& job, const Source& source,
                            size_t block) {
  const Encoding& input = job.reduction.input;
  constexpr size_t kBlockBytes = kBlock * Decoder::kBits / 8;
  const std::byte* const from = source.elements + (block * kBlockBytes);
  prefetch_ahead<kBlockBytes>(from, (job.end - block) * kBlockBytes);
  Block terms = decode_block(decode, from);
  if constexpr (std::is_same_v<Decoder, Nvfp4>) {
    const auto addresses = nvfp4_scales_at(source.scales, input, block);
    const float tensor_scale = read_scale(addresses.first, 0, false);
    const auto scale_of = [&](size_t group) XFER_STEP {
      const float scale = tensor_scale * kE4m3[std::to_integer<uint8_t>(addresses.second[group])];
      return hn::Set(Floats(), kOp == XFER_AVG ? scale * job.average.factor : scale);
    };
    scale_block(terms, scale_of(0), scale_of(1));
  } else if constexpr (kIsQuantized<Decoder>) {
    const size_t group = block >> (input.group == kLargeGroup ? 2 : 0);
    const float scale = read_scale(source.scales, group, input.scale == XFER_E8M0);
    scale_block(terms, hn::Set(Floats(), kOp == XFER_AVG ? scale * job.average.factor : scale));
  } else if constexpr (kOp == XFER_AVG) {
    scale_block(terms, hn::Set(Floats(), job.average.factor));
  }
  return terms;
}

XFER_BLOCK_INLINE void make_nans_canonical(Block& block) {
  // NaNs are rare, and one test of the block's sum costs less than a test of each vector.
  auto sum = hn::Add(block[0].low, block[0].high);
  for_each_pair([&](size_t i) XFER_STEP {
    if (i > 0) sum = hn::Add(sum, hn::Add(block[i].low, block[i].high));
  });
  if (HWY_LIKELY(hn::AllTrue(Floats(), hn::Eq(sum, sum)))) return;
  for_each_pair([&](size_t i) XFER_STEP {
    block[i] = {canonical_nan(block[i].low), canonical_nan(block[i].high)};
  });
}

// The job is passed by value, so that the compiler knows that stores to the output do not alias it.
template <xfer_op kOp, bool kTwoSources = false, class Decoder>
HWY_NOINLINE void reduce_blocks(const BlockJob job, Decoder decode) {
  constexpr xfer_op kFold = kOp == XFER_AVG ? XFER_SUM : kOp;
  const Source first = job.sources.front();
  const Source last = job.sources.back();
  const bool continues = !kTwoSources && job.partial != nullptr;
  const std::span<const Source> rest = job.sources.subspan(continues ? 0 : 1);
  BlockWriter output(job);
  for (size_t block = job.first; block < job.end; ++block) {
    Block total = continues ? decode_block(Fp32(), job.partial + (block * kBlock * sizeof(float)))
                            : read_terms<kOp>(decode, job, first, block);
    if constexpr (kTwoSources) {
      fold_block<kFold>(total, read_terms<kOp>(decode, job, last, block));
    } else {
      for (const Source& source : rest) {
        fold_block<kFold>(total, read_terms<kOp>(decode, job, source, block));
      }
      if (!kIsQuantized<Decoder> && kOp == XFER_AVG && job.average.divisor != 1) {
        const auto divisor = hn::Set(Floats(), job.average.divisor);
        for_each_pair([&](size_t i) XFER_STEP {
          total[i] = {hn::Div(total[i].low, divisor), hn::Div(total[i].high, divisor)};
        });
      }
    }
    make_nans_canonical(total);
    output.prefetch<1>(job.end - block);
    output.write(total);
  }
}

template <class Decoder>
HWY_NOINLINE void sum_weighted_blocks(const BlockJob job, Decoder decode) {
  BlockWriter output(job);
  for (size_t block = job.first; block < job.end; ++block) {
    const auto terms_of = [&](size_t source) XFER_STEP {
      Block terms = read_terms<XFER_SUM>(decode, job, job.sources[source], block);
      scale_block(terms, hn::Set(Floats(), job.weights[source]));
      return terms;
    };
    Block total = terms_of(0);
    for (size_t source = 1; source < job.sources.size(); ++source)
      fold_block<XFER_SUM>(total, terms_of(source));
    make_nans_canonical(total);
    output.write(total);
  }
}

template <class Decoder>
void reduce_with(const BlockJob& job, Decoder decode) {
  if (job.weights != nullptr) return sum_weighted_blocks(job, decode);
  const xfer_op op = job.reduction.op;
  if constexpr (!kIsQuantized<Decoder>) {
    if (op == XFER_PROD) return reduce_blocks<XFER_PROD>(job, decode);
    if constexpr (!kIsFallback) {
      if (op == XFER_SUM && job.sources.size() == 2 && job.partial == nullptr)
        return reduce_blocks<XFER_SUM, true>(job, decode);
    }
  }
  if (op == XFER_AVG) return reduce_blocks<XFER_AVG>(job, decode);
  if (op == XFER_MAX) return reduce_blocks<XFER_MAX>(job, decode);
  if (op == XFER_MIN) return reduce_blocks<XFER_MIN>(job, decode);
  return reduce_blocks<XFER_SUM>(job, decode);
}

void reduce_to_float(const BlockJob& job) {
  switch (job.reduction.input.element) {
    case XFER_INT8: reduce_with(job, Int8()); break;
    case XFER_INT4: reduce_with(job, Nibbles{Nibbles::kInt4}); break;
    case XFER_E2M1:
      job.reduction.input.is_nvfp4() ? reduce_with(job, Nvfp4{{Nibbles::kE2m1}})
                                     : reduce_with(job, Nibbles{Nibbles::kE2m1});
      break;
    case XFER_E4M3: reduce_with(job, E4m3()); break;
    case XFER_E5M2: reduce_with(job, E5m2()); break;
    case XFER_HIF8: reduce_with(job, Hif8()); break;
    case XFER_FP16: reduce_with(job, Fp16()); break;
    case XFER_BF16: reduce_with(job, Bf16()); break;
    default: reduce_with(job, Fp32()); break;
  }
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
