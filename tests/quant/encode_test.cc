#include <gmock/gmock.h>

#include <bit>
#include <cfenv>
#include <cfloat>
#include <cmath>
#include <map>
#include <random>

#include "quant/kernels.h"
#include "support/quantizer.h"

namespace xfer::test {
namespace {

using impl::Encoding;
using impl::Kernels;

struct Options {
  xfer_dtype type = XFER_FP32;
  bool is_stochastic = false;
  bool follows_ocp = false;
  bool rotates = false;
  uint64_t key = 0;
  uint64_t first = 0;
};

/// Encodes on every level, which must all agree, and between guard bytes.
Input encode(const Bytes& input, xfer_quant format, const Options& options,
             Floats* residual = nullptr) {
  const Encoding encoding = Encoding::quantized(format);
  const size_t count = input.size() / reference::bytes(options.type, 1);
  const Placed source(input, Where::kHeap);
  const Bytes residual_before = residual == nullptr ? Bytes() : to_type(*residual, XFER_FP32);
  std::vector<std::array<Bytes, 3>> results;
  for (const impl::Simd level : Kernels::supported()) {
    const Placed elements(encoding.element_bytes(count), Where::kHeap);
    const Placed scales(encoding.scale_bytes(count), Where::kHeap);
    const Placed left(residual_before, Where::kHeap);
    Kernels(level).encode({{encoding, options.is_stochastic, options.follows_ocp, options.rotates},
                           options.type,
                           source.data(),
                           count,
                           elements.data(),
                           scales.data(),
                           options.type,
                           false,
                           options.key,
                           options.first,
                           residual == nullptr ? nullptr : left.data()});
    results.push_back({elements.read(), scales.read(), left.read()});
    EXPECT_TRUE(results.back() == results.front()) << name_of(level) << " differs";
  }
  if (residual != nullptr) *residual = from_type(results[0][2], XFER_FP32);
  return {results[0][0], results[0][1]};
}

Floats round_trip(const Floats& values, xfer_quant format, const Options& options = {},
                  Floats* residual = nullptr) {
  const Input codes = encode(to_type(values, options.type), format, options, residual);
  const impl::Source source{codes.elements.data(), codes.scales.data()};
  std::vector<Bytes> results;
  for (const impl::Simd level : Kernels::supported()) {
    Bytes& decoded = results.emplace_back(reference::bytes(options.type, values.size()));
    Kernels(level).reduce({{Encoding::quantized(format), options.type, XFER_SUM},
                           {&source, 1},
                           0,
                           values.size(),
                           decoded.data(),
                           impl::Stores::kCached,
                           std::nullopt,
                           options.rotates,
                           options.type});
    EXPECT_TRUE(decoded == results.front()) << name_of(level) << " differs";
  }
  return from_type(results[0], options.type);
}

void expect_as_oracle(const Floats& values, xfer_quant format, const Options& options = {}) {
  const Input found = encode(to_type(values, options.type), format, options);
  const Input expected = quantized(values, format, options.type, options.follows_ocp);
  EXPECT_TRUE(same_bits(found.scales, expected.scales, format.scale));
  EXPECT_TRUE(same_bits(found.elements, expected.elements, format.element));
}

constexpr size_t kSmallestGroup = 16;

/// Starts every group with `largest`, which thus sets all scales.
Floats led_by(float largest, const Floats& values) {
  Floats led;
  for (const float value : values) {
    if (led.size() % kSmallestGroup == 0) led.push_back(largest);
    if (std::abs(value) <= largest) led.push_back(value);
  }
  return led;
}

Floats every_value_of(xfer_dtype type) {
  Floats all;
  for (uint64_t code = 0; code < 1 << 16; ++code)
    all.push_back(static_cast<float>(reference::decode(type, code)));
  return all;
}

class Encoder : public testing::TestWithParam<const char*> {
 protected:
  xfer_quant format_ = quant(GetParam());
  Floats magnitudes_ = magnitudes_of(format_.element);
};

INSTANTIATE_TEST_SUITE_P(Of, Encoder, testing::ValuesIn(kFormatNames),
                         [](const auto& each) { return each.param; });

TEST_P(Encoder, AgreesWithTheOracleOnEvery16BitInput) {
  for (const xfer_dtype type : {XFER_BF16, XFER_FP16}) {
    Floats all = every_value_of(type);
    expect_as_oracle(all, format_, {type});
    expect_as_oracle(all, format_, {.type = type, .follows_ocp = true});
    expect_as_oracle(led_by(magnitudes_.back(), all), format_, {type});
    std::erase_if(all, [](float value) { return !std::isfinite(value); });
    std::ranges::shuffle(all, std::mt19937(1));
    expect_as_oracle(all, format_, {type});
  }
}

TEST_P(Encoder, AgreesWithTheOracleAtEveryRoundingBoundary) {
  for (const float scale : {1.0F, 0x1p-100F, 0x1p90F, 0.3F, 1.9999F}) {
    Floats near;
    for (size_t i = 1; i < magnitudes_.size(); ++i) {
      for (const float point : {(magnitudes_[i - 1] + magnitudes_[i]) / 2, magnitudes_[i]}) {
        for (int steps = -2; steps <= 2; ++steps) {
          const auto value = std::bit_cast<float>(std::bit_cast<int32_t>(point * scale) + steps);
          near.insert(near.end(), {value, -value});
        }
      }
    }
    expect_as_oracle(led_by(magnitudes_.back() * scale, near), format_);
  }
  // And at those of the scales.
  Floats groups;
  for (int exponent = -149; exponent < 128; ++exponent) {
    for (const float point :
         {1.0F, magnitudes_.back() / std::exp2(std::logb(magnitudes_.back()))}) {
      const float exact = std::ldexp(point, exponent);
      for (const float largest :
           {std::nextafter(exact, 0.0F), exact, std::nextafter(exact, INFINITY)}) {
        groups.resize(groups.size() + format_.group_size, largest / 3);
        groups.back() = -largest;
      }
    }
  }
  expect_as_oracle(groups, format_);
  expect_as_oracle(groups, format_, {.follows_ocp = true});
}

TEST(Encoders, TakeAnyFormatAndCountInAnyRoundingMode) {
  for (uint64_t seed = 0; const xfer_quant format : all_formats()) {
    for (const size_t count : {0, 1, 31, 33, 127, 129, 1025, 2500}) {
      const xfer_dtype type = kOutputs[++seed % 3];
      const Floats values = normal_values(count, seed, type);
      const Bytes input = to_type(values, type);
      std::fesetround(FE_UPWARD);
      const Input found = encode(input, format, {type});
      std::fesetround(FE_TONEAREST);
      const Input expected = quantized(values, format, type);
      ASSERT_TRUE(found.elements == expected.elements && found.scales == expected.scales)
          << describe(format, type, XFER_SUM, count);
    }
  }
}

TEST(Encoders, AgreeWithTheOracleAtEveryRoundingBoundaryOfNvfp4sScales) {
  const Floats scales = magnitudes_of(XFER_E4M3);
  for (const float tensor_scale : {1.0F, 0.3F, 0x1p-117F, 0x1.8p-125F, 0x1.8p116F}) {
    Floats groups(kSmallestGroup, 2688 * tensor_scale);
    for (size_t i = 1; i < scales.size(); ++i) {
      const float point = 3 * (scales[i - 1] + scales[i]) * tensor_scale;
      for (int steps = -2; steps <= 2; ++steps) {
        groups.resize(groups.size() + kSmallestGroup, point / 3);
        groups.back() = -std::bit_cast<float>(std::bit_cast<int32_t>(point) + steps);
      }
    }
    expect_as_oracle(groups, kNvfp4);
  }
}

double largest_of(std::span<const float> values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

/// The table of docs/quantization.md, for rounding to nearest.
double error_bound(std::string_view name, double value, double in_group, double in_tensor) {
  const std::map<std::string_view, std::array<double, 3>> bounds = {
      {"int8", {0, 1 / 254.0}},
      {"int4", {0, 1 / 14.0}},
      {"e4m3", {1 / 16.0, 2.2e-6}},
      {"mxfp8", {1 / 16.0, 4.4e-6}},
      {"e5m2", {1 / 8.0, 1.4e-10}},
      {"mxfp8_e5m2", {1 / 8.0, 2.7e-10}},
      {"hif8", {1 / 16.0, 1 / 1920.0}},
      {"mxfp4", {1 / 4.0, 1 / 12.0}},
      {"nvfp4", {1 / 4.0, 1 / 21.0, 2.2e-6}}};
  const auto [of_value, of_group, of_tensor] = bounds.at(name);
  return 1.0001 * std::max({of_value * std::abs(value), of_group * std::max(in_group, 0x1p-110),
                            of_tensor * std::max(in_tensor, 0x1p-105)});
}

TEST_P(Encoder, KeepsItsErrorBoundAtEveryMagnitude) {
  std::mt19937 random(2);
  // The groups of a tensor are spread over more than the range of NVFP4's scales.
  for (int top = -149; top < 124; top += 4) {
    Floats values;
    for (int exponent = top - 24; exponent <= top; ++exponent) {
      const unsigned spread = 1U << random() % 6;
      for (const float value : normal_values(format_.group_size, random()))
        values.push_back(std::ldexp(value, exponent - static_cast<int>(random() % spread)));
    }
    const double in_tensor = largest_of(values);
    for (const bool is_stochastic : {false, true}) {
      const Floats found = round_trip(values, format_, {.is_stochastic = is_stochastic});
      for (size_t first = 0; first < values.size(); first += format_.group_size) {
        const double in_group = largest_of(std::span(values).subspan(first, format_.group_size));
        for (size_t i = first; i < first + format_.group_size; ++i) {
          ASSERT_LE(
              std::abs(double{found[i]} - values[i]),
              (is_stochastic ? 2 : 1) * error_bound(GetParam(), values[i], in_group, in_tensor))
              << values[i] << " beside " << in_group << " and " << in_tensor;
        }
      }
    }
  }
}

TEST_P(Encoder, KeepsZerosZeroAndFiniteValuesFinite) {
  for (int variant = 0; variant < 24; ++variant) {
    const Options options{kOutputs[variant % 3], variant / 3 % 2 == 1, false, variant / 6 % 2 == 1};
    const float largest = std::array{FLT_MAX, 65504.0F, 0x1.fep127F}[variant % 3];
    Floats values(1024);
    for (size_t i = 128; i < values.size(); ++i) {
      const auto part = static_cast<float>(i < 512 ? 1 : 1 - (static_cast<double>(i % 97) / 400));
      values[i] = largest * (i % 3 == 0 && i >= 256 ? -part : part);
    }
    Floats residual(values.size());
    for (int step = 0; step < (variant < 12 ? 1 : 4); ++step) {
      const Floats found = round_trip(values, format_, options, variant < 12 ? nullptr : &residual);
      ASSERT_THAT(std::span(found).first(128), testing::Each(0)) << variant;
      ASSERT_TRUE(std::ranges::all_of(found, [](float value) { return std::isfinite(value); }))
          << variant;
      ASSERT_LT(relative_error(found, values), 0.5) << variant;
    }
  }
}

TEST_P(Encoder, SpoilsOnlyTheGroupOfANanOrAnInfinityAndZeroesItsResidual) {
  const size_t group = format_.group_size;
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const bool rotates : {false, true}) {
      Floats values = normal_values(3 * group, 3);
      values[0] = 50;  // It sets NVFP4's tensor scale.
      Floats expected_residual(values.size(), 0.01F);
      Floats residual = expected_residual;
      const Floats expected = round_trip(values, format_, {.rotates = rotates}, &expected_residual);
      values[group + 7] = bad;
      const Floats found = round_trip(values, format_, {.rotates = rotates}, &residual);
      for (size_t i = 0; i < values.size(); ++i) {
        const bool is_spoilt = i / group == 1;
        ASSERT_TRUE(is_spoilt ? std::isnan(found[i]) : found[i] == expected[i]) << i;
        ASSERT_EQ(residual[i], is_spoilt ? 0 : expected_residual[i]) << i;
      }
    }
  }
}

TEST_P(Encoder, RoundsStochasticallyToANeighbourWithoutBiasAndByPlaceAlone) {
  constexpr int kDraws = 4096;
  for (size_t i = 1; i < magnitudes_.size(); i += 1 + (i / 4)) {
    const float low = magnitudes_[i - 1];
    const float high = magnitudes_[i];
    const float sign = i % 2 == 0 ? 1 : -1;
    const Floats values =
        led_by(magnitudes_.back(), Floats(kDraws, sign * (low + (0.3F * (high - low)))));
    const Floats found =
        round_trip(values, format_, {.is_stochastic = true, .key = impl::random_key(i, 0)});
    int ups = 0;
    for (size_t at = 0; at < found.size(); ++at) {
      if (at % kSmallestGroup == 0) continue;
      ASSERT_THAT(sign * found[at], testing::AnyOf(low, high));
      ups += sign * found[at] == high ? 1 : 0;
    }
    EXPECT_NEAR(ups, 0.3 * kDraws, 135) << "between " << low << " and " << high;  // 4.6 sigma.
  }
  Floats values = normal_values(4000, 4);
  values.back() = 6;  // It sets NVFP4's tensor scale.
  const Floats whole = round_trip(values, format_, {.is_stochastic = true, .key = 9});
  EXPECT_NE(round_trip(values, format_, {.is_stochastic = true, .key = impl::random_key(9, 0)}),
            whole);
  EXPECT_EQ(round_trip({values.begin() + 384, values.end()}, format_,
                       {.is_stochastic = true, .key = 9, .first = 384}),
            Floats(whole.begin() + 384, whole.end()));
}

TEST_P(Encoder, RotatesByTheDocumentedMatrixButNotAShortGroup) {
  constexpr std::array<uint64_t, 2> kFlips = {0x243f6a8885a308d3, 0x13198a2e03707344};
  const size_t group = format_.group_size;
  // Whole numbers, so that no order of adding rounds.
  Floats values = normal_values((90 * group) + 13, 5);
  for (float& value : values) value = std::round(value * 1000);
  Floats rotated = values;
  for (size_t i = 0; i < 90 * group; ++i) {
    float sum = 0;
    for (size_t j = 0; j < group; ++j) {
      const auto flips = std::popcount(i % group & j) + (kFlips[j / 64] >> (63 - (j % 64)) & 1);
      sum += (flips % 2 == 0 ? 1.0F : -1.0F) * values[(i / group * group) + j];
    }
    rotated[i] = sum / static_cast<float>(group);
  }
  const Input found = encode(to_type(values, XFER_FP32), format_, {.rotates = true});
  EXPECT_EQ(dequantized(found, values.size(), format_),
            dequantized(quantized(rotated, format_), values.size(), format_));
  EXPECT_LT(relative_error(round_trip(values, format_, {.rotates = true}), values),
            1.2 * relative_error(round_trip(values, format_), values));
}

TEST(Rotation, HalvesTheErrorOfInt4OnDataWithOutliers) {
  Floats values = normal_values(1 << 14, 6);
  for (size_t i = 0; i < values.size(); i += 131) values[i] = 20;
  const xfer_quant format = quant("int4");
  EXPECT_LT(relative_error(round_trip(values, format, {.rotates = true}), values),
            0.5 * relative_error(round_trip(values, format), values));
}

TEST_P(Encoder, LeavesInTheResidualWhatItLost) {
  const Floats values = normal_values(1500, 7);
  const Floats before = normal_values(values.size(), 8);
  for (const bool rotates : {false, true}) {
    Floats residual = before;
    const Floats found = round_trip(values, format_, {.rotates = rotates}, &residual);
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_EQ(residual[i], (values[i] + before[i]) - found[i]) << i;
  }
}

}  // namespace
}  // namespace xfer::test
