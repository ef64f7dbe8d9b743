#include "quant/kernels.h"

#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <cmath>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "support/arrays.h"
#include "support/labels.h"

namespace xfer::test {
namespace {

using impl::Encoding;
using impl::Stores;

class Kernels : public testing::TestWithParam<impl::Simd> {
 protected:
  /// The arrays are exactly as long as needed, so that AddressSanitizer sees any overrun.
  Bytes reduce(const std::vector<Input>& inputs, const impl::Reduction& reduction, uint64_t count,
               uint32_t skip = 0, Stores stores = Stores::kCached) const {
    std::vector<impl::Source> sources;
    sources.reserve(inputs.size());
    for (const Input& input : inputs)
      sources.push_back({input.elements.data(), input.scales.data()});
    Bytes output(reference::bytes(reduction.output, count));
    kernels().reduce({reduction, sources, skip, count, output.data(), stores});
    return output;
  }

  void check_quantized(const std::vector<Input>& inputs, xfer_quant format, xfer_dtype output,
                       xfer_op op, uint64_t total, uint32_t skip = 0,
                       Stores stores = Stores::kCached) const {
    const Bytes expected = reference::quant_all_reduce(inputs, total, format, output, op);
    ASSERT_TRUE(same_bits(
        reduce(inputs, {Encoding::quantized(format), output, op}, total - skip, skip, stores),
        std::span(expected).subspan(reference::bytes(output, skip)), output))
        << describe(format, output, op, total) << ", skip " << skip << ", sources "
        << inputs.size();
  }

  const impl::Kernels& kernels() const { return kernels_; }

 private:
  impl::Kernels kernels_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(On, Kernels, testing::ValuesIn(impl::Kernels::supported()),
                         [](const auto& each) { return std::string(name_of(each.param)); });

LABEL("Kernels.GiveTheReferencesBitsForEveryCodeUnderEveryScale/portable", kLong);
TEST_P(Kernels, GiveTheReferencesBitsForEveryCodeUnderEveryScale) {
  for (const xfer_quant format : all_formats()) {
    for (const int sources : {1, 2, 3}) {
      const auto inputs = every_code(sources, format);
      for (const xfer_dtype output : kOutputs) {
        check_quantized(inputs, format, output, XFER_SUM, kEveryCodeCount);
      }
      check_quantized(inputs, format, XFER_FP32, sources == 2 ? XFER_MAX : XFER_MIN,
                      kEveryCodeCount);
    }
  }
}

TEST_P(Kernels, CombineEveryPairOfCodes) {
  for (const xfer_dtype element : kElements) {
    const xfer_quant format{element, XFER_FP32, 128};
    const uint64_t codes = uint64_t{1} << reference::bits(element);
    auto inputs = random_quantized(2, format, codes * codes, 1);
    inputs[1].scales = inputs[0].scales;
    for (uint64_t i = 0; i < codes * codes; ++i) {
      reference::set_code(inputs[0].elements, element, i, i % codes);
      reference::set_code(inputs[1].elements, element, i, i / codes);
    }
    for (const xfer_op op : kQuantOps)
      check_quantized(inputs, format, XFER_FP32, op, codes * codes);
  }
}

TEST_P(Kernels, FindALoneSpecialCodeOrScaleAnywhere) {
  for (const char* name : {"int8", "e4m3", "e5m2", "mxfp8", "mxfp8_e5m2", "mxfp4"}) {
    const xfer_quant format = quant(name);
    auto ordinary = random_quantized(2, format, 384, 2);
    for (Input& input : ordinary) {
      for (std::byte& code : input.elements) code &= std::byte{0xb7};
    }
    for (uint64_t i = 0; i < 384; ++i) {
      auto inputs = ordinary;
      reference::set_code(inputs[i / 3 % 2].elements, format.element, i, i % 2 == 0 ? 0xff : 0x7d);
      check_quantized(inputs, format, XFER_FP32, XFER_SUM, 384);
      if (i >= 384 / format.group_size * 2) continue;
      inputs = ordinary;
      reference::set_code(inputs[i % 2].scales, format.scale, i / 2, 0xffffffff);
      check_quantized(inputs, format, XFER_BF16, XFER_SUM, 384);
    }
  }
}

TEST_P(Kernels, StartAndEndAnywhereInAGroup) {
  uint64_t seed = 0;
  for (const xfer_quant format : all_formats()) {
    for (const uint32_t skip : {0, 1, 30, 31, 32, 33, 64, 127}) {
      for (const uint64_t count : {0, 1, 2, 31, 32, 33, 127, 128, 129, 515}) {
        if (skip >= format.group_size) continue;
        ++seed;
        const auto inputs =
            random_quantized(1 + static_cast<int>(seed % 4), format, skip + count, seed);
        check_quantized(inputs, format, kOutputs[seed % 3],
                        seed % 7 < 3 ? kQuantOps[seed % 7] : XFER_SUM, skip + count, skip,
                        seed % 5 < 2 ? Stores::kStreaming : Stores::kCached);
      }
    }
  }
}

TEST_P(Kernels, AverageEveryCodeUnderEveryScale) {
  for (const xfer_quant format : all_formats()) {
    for (const int sources : {2, 3}) {
      const auto inputs = every_code(sources, format);
      // The factor goes into the scales, and so the products round as those of a sum do.
      auto scaled = inputs;
      const xfer_quant wide{format.element, XFER_FP32, format.group_size};
      const uint64_t groups = kEveryCodeCount / format.group_size;
      for (Input& input : scaled) {
        Bytes scales(reference::bytes(XFER_FP32, groups));
        for (uint64_t i = 0;
             const double scale : reference::group_scales(input.scales, kEveryCodeCount, format)) {
          reference::set_code(scales, XFER_FP32, i++,
                              reference::encode(XFER_FP32, scale / (sources == 2 ? 2 : 4)));
        }
        input.scales = scales;
      }
      Bytes expected =
          reference::quant_all_reduce(scaled, kEveryCodeCount, wide, XFER_FP32, XFER_SUM);
      for (uint64_t i = 0; sources == 3 && i < kEveryCodeCount; ++i) {
        const double sum = reference::decode(XFER_FP32, reference::code_at(expected, XFER_FP32, i));
        reference::set_code(expected, XFER_FP32, i, reference::encode(XFER_FP32, sum / 0.75));
      }
      ASSERT_TRUE(same_bits(
          reduce(inputs, {Encoding::quantized(format), XFER_FP32, XFER_AVG}, kEveryCodeCount),
          expected, XFER_FP32))
          << describe(format, XFER_FP32, XFER_AVG, kEveryCodeCount) << ", sources " << sources;
    }
  }
}

TEST_P(Kernels, ContinueAPartialResultAsIfItsSourcesCameFirst) {
  constexpr uint64_t kCount = 4200;
  const auto in_two_steps = [&](const std::vector<Input>& inputs, const impl::Reduction& whole) {
    std::vector<impl::Source> sources;
    sources.reserve(inputs.size());
    for (const Input& input : inputs)
      sources.push_back({input.elements.data(), input.scales.data()});
    const impl::Average average = impl::Average::of(sources.size(), whole.output);
    Bytes partial(reference::bytes(partial_type_of(whole), kCount));
    Bytes output(reference::bytes(whole.output, kCount));
    kernels().reduce({.reduction = {whole.input, partial_type_of(whole), whole.op},
                      .sources = std::span(sources).first(3),
                      .count = kCount,
                      .output = partial.data(),
                      .average = impl::Average{average.factor, 1}});
    kernels().reduce({.reduction = whole,
                      .sources = std::span(sources).subspan(3),
                      .count = kCount,
                      .output = output.data(),
                      .average = average,
                      .partial = partial.data()});
    return output;
  };
  for (uint64_t seed = 0; const xfer_quant format : all_formats()) {
    const auto inputs = random_quantized(5, format, kCount, ++seed);
    const xfer_dtype output = kOutputs[seed % 3];
    for (const xfer_op op : kQuantOps) {
      ASSERT_TRUE(same_bits(in_two_steps(inputs, {Encoding::quantized(format), output, op}),
                            reference::quant_all_reduce(inputs, kCount, format, output, op),
                            output))
          << describe(format, output, op, kCount);
    }
  }
  for (const auto& [type, op] : all_plain_reductions()) {
    const impl::Reduction reduction{Encoding::plain(type), type, op};
    if (is_integer_average(reduction)) continue;
    const auto inputs = random_plain(5, type, kCount, 1);
    ASSERT_TRUE(same_bits(in_two_steps(inputs, reduction),
                          reference::all_reduce(inputs, kCount, type, op), type))
        << "type " << type << ", op " << op;
  }
}

TEST_P(Kernels, TakeHundredsOfSources) {
  check_quantized(random_quantized(300, kInt8, 200, 3), kInt8, XFER_FP32, XFER_SUM, 200);
}

TEST_P(Kernels, RoundToHalvesCorrectlyAroundEveryBoundary) {
  for (const xfer_dtype type : {XFER_FP16, XFER_BF16}) {
    std::vector<uint32_t> values;
    for (uint64_t code = 0; code < 0x10000; ++code) {
      const auto exact = std::bit_cast<uint32_t>(static_cast<float>(reference::decode(type, code)));
      const auto tie = std::bit_cast<uint32_t>(static_cast<float>(
          (reference::decode(type, code) + reference::decode(type, (code + 1) % 0x10000)) / 2));
      values.insert(values.end(), {exact, exact + 1, exact + 0xfff, exact + 0x1000, exact + 0x7fff,
                                   exact + 0x8000, tie - 1, tie, tie + 1});
    }
    const auto bytes = std::as_bytes(std::span(values));
    Bytes expected(reference::bytes(type, values.size()));
    for (size_t i = 0; i < values.size(); ++i) {
      reference::set_code(expected, type, i,
                          reference::encode(type, reference::decode(XFER_FP32, values[i])));
    }
    EXPECT_TRUE(same_bits(reduce({{Bytes(bytes.begin(), bytes.end())}},
                                 {Encoding::plain(XFER_FP32), type, XFER_SUM}, values.size()),
                          expected, type));
  }
}

TEST_P(Kernels, WidenEveryHalf) {
  Input halves{Bytes(0x20000)};
  for (uint64_t code = 0; code < 0x10000; ++code) {
    reference::set_code(halves.elements, XFER_FP16, code, code);
  }
  for (const xfer_dtype type : {XFER_FP16, XFER_BF16}) {
    const Bytes found = reduce({halves}, {Encoding::plain(type), XFER_FP32, XFER_SUM}, 0x10000);
    for (uint64_t code = 0; code < 0x10000; ++code) {
      ASSERT_EQ(reference::code_at(found, XFER_FP32, code),
                reference::encode(XFER_FP32, reference::decode(type, code)));
    }
  }
}

TEST_P(Kernels, ReduceEveryPlainTypeWithEveryOp) {
  for (const auto& [type, op] : all_plain_reductions()) {
    for (const int sources : {1, 2, 5}) {
      for (const uint64_t count : {1, 7, 32, 33, 4000}) {
        const auto inputs = random_plain(sources, type, count, count + sources);
        ASSERT_TRUE(same_bits(reduce(inputs, {Encoding::plain(type), type, op}, count, 0,
                                     sources == 2 ? Stores::kStreaming : Stores::kCached),
                              reference::all_reduce(inputs, count, type, op), type))
            << "type " << type << ", op " << op << ", sources " << sources << ", count " << count;
      }
    }
  }
}

TEST_P(Kernels, ReduceLongArraysInPlaceAtAnyAlignment) {
  constexpr uint64_t kCount = 4200;
  for (size_t turn = 0; const auto& [type, op] : all_plain_reductions()) {
    const auto inputs = random_plain(2, type, kCount, ++turn);
    const Bytes expected = reference::all_reduce(inputs, kCount, type, op);
    for (const size_t offset : {turn % 64, turn % 8 * 8}) {
      Bytes room(offset + expected.size());
      const std::span output = std::span(room).subspan(offset);
      std::ranges::copy(inputs[0].elements, output.begin());
      const std::array<impl::Source, 2> sources = {{{output.data()}, {inputs[1].elements.data()}}};
      kernels().reduce({{Encoding::plain(type), type, op},
                        sources,
                        0,
                        kCount,
                        output.data(),
                        turn % 2 == 0 ? Stores::kStreaming : Stores::kCached});
      ASSERT_TRUE(same_bits(output, expected, type))
          << "type " << type << ", op " << op << ", offset " << offset;
    }
  }
}

TEST_P(Kernels, IgnoreAndKeepTheCallersFloatingPointMode) {
  const xfer_quant format{XFER_E5M2, XFER_FP32, 128};
  const auto inputs = every_code(2, format);
  const Bytes expected =
      reference::quant_all_reduce(inputs, kEveryCodeCount, format, XFER_FP32, XFER_SUM);

  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Flush to zero, and denormals are zero.
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1U << 24);
#endif
  const Bytes found =
      reduce(inputs, {Encoding::quantized(format), XFER_FP32, XFER_SUM}, kEveryCodeCount);
  volatile float tiny = 0x1p-126F;
  volatile float one = 1;
  tiny = tiny / 2;
  one = one + 0x1p-30F;
  std::fesetenv(FE_DFL_ENV);

  EXPECT_TRUE(same_bits(found, expected, XFER_FP32));
  EXPECT_EQ(float{tiny}, 0.0F);
  EXPECT_GT(float{one}, 1.0F);
}

TEST_P(Kernels, CopyAnyLengthAtAnyAlignment) {
  const Bytes source = random_bytes(1200, 4);
  for (const Stores stores : {Stores::kCached, Stores::kStreaming}) {
    for (size_t offset = 0; offset < 70; ++offset) {
      for (const size_t length : {0, 1, 63, 64, 65, 127, 128, 129, 1000}) {
        Bytes found(1100);
        Bytes expected(1100);
        std::copy_n(&source[source.size() - length - 1] + 1, length, &expected[offset]);
        kernels().copy(&found[offset], &source[source.size() - length - 1] + 1, length, stores);
        ASSERT_EQ(found, expected) << length << " bytes at " << offset;
      }
    }
  }
}

}  // namespace
}  // namespace xfer::test
