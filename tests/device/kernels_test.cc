// The device's kernels against the host's, which quant/ holds to independent oracles.

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/error.h"
#include "device/device.h"
#include "support/labels.h"
#include "support/quantizer.h"

namespace xfer::test {
namespace {

using impl::Encoding;
using impl::Stores;

constexpr size_t kArenaBytes = 40 * kMiB;

/// Arrays that lie at the same offsets on the host and on the device, with gaps between them.
class SameBits : public testing::Test {
 protected:
  /// Gives the work an executor, and the address to which it adds the offsets.
  using Work = std::function<void(impl::Executor&, std::byte*)>;

  /// Returns the offset. In half of the jobs, some arrays are aligned to 4 bytes alone, or to none.
  size_t place(const Bytes& contents) {
    constexpr std::array<size_t, 7> kLeads = {0, 0, 4, 0, 0, 1, 0};
    const size_t lead = may_misalign_ ? kLeads[placed_++ % kLeads.size()] : 0;
    const size_t offset = impl::round_up(arena_.size() + 32, 256) + lead;
    arena_.resize(offset, std::byte{0xa5});
    arena_.insert(arena_.end(), contents.begin(), contents.end());
    return offset;
  }

  /// Whether `work` leaves every byte the same on both, those of the gaps too. Starts anew.
  testing::AssertionResult agree_on(const Work& work) {
    place({});
    Bytes expected = std::exchange(arena_, {});
    if (expected.size() > kArenaBytes) return testing::AssertionFailure() << "too much";
    if (!memory_) {
      memory_ = impl::find_device(0).reserve(kArenaBytes);
      memory_->commit(0, kArenaBytes);
    }
    const auto device = impl::find_device(0).make_executor(impl::Kernels());
    Bytes found(expected.size());
    device->copy(memory_->base(), expected.data(), found.size(), Stores::kCached);
    work(*device, memory_->base());
    device->copy(found.data(), memory_->base(), found.size(), Stores::kCached);
    device->synchronize();
    work(*impl::find_device(XFER_HOST).make_executor(impl::Kernels()), expected.data());
    may_misalign_ = random_() % 2 == 0;
    return same_bits(found, expected, XFER_UINT8);
  }

  testing::AssertionResult agree_on(impl::ReduceJob job, const std::vector<Input>& inputs,
                                    bool in_place = false, const Bytes& partial = {}) {
    const size_t partial_offset = partial.empty() ? 0 : place(partial);
    std::vector<std::pair<size_t, size_t>> offsets;
    offsets.reserve(inputs.size());
    for (const Input& input : inputs)
      offsets.emplace_back(place(input.elements), place(input.scales));
    const size_t output = in_place
                              ? offsets[inputs.size() / 2].first
                              : place(Bytes(reference::bytes(job.reduction.output, job.count)));
    return agree_on([&](impl::Executor& executor, std::byte* base) {
      std::vector<impl::Source> sources;
      sources.reserve(offsets.size());
      for (const auto& [elements, scales] : offsets)
        sources.push_back({base + elements, base + scales});
      job.sources = sources;
      job.output = base + output;
      if (!partial.empty()) job.partial = base + partial_offset;
      executor.reduce(job);
    });
  }

  testing::AssertionResult agree_on(impl::EncodeJob job, const Floats& values,
                                    const Floats& residual) {
    job.count = values.size();
    const size_t input = place(to_type(values, job.type));
    const size_t elements = place(Bytes(job.how.format.element_bytes(job.count), std::byte{1}));
    const size_t scales = place(Bytes(job.how.format.scale_bytes(job.count), std::byte{1}));
    const size_t errors = place(to_type(residual, XFER_FP32));
    return agree_on([&](impl::Executor& executor, std::byte* base) {
      job.input = base + input;
      job.elements = job.how.is_on() ? base + elements : nullptr;
      job.scales = job.how.is_on() ? base + scales : nullptr;
      job.residual = residual.empty() ? nullptr : base + errors;
      executor.encode(job);
    });
  }

 private:
  Bytes arena_;
  std::mt19937 random_{0};
  size_t placed_ = 0;
  bool may_misalign_ = false;
  std::unique_ptr<impl::Memory> memory_;
};

/// Groups of 128 that each try the encoder in another way.
Floats hard_values(xfer_dtype type, size_t tail, uint64_t seed) {
  const float most = type == XFER_FP16 ? 65504
                                       : std::ldexp(type == XFER_BF16 ? 255 : 0xffffff,
                                                    type == XFER_BF16 ? 120 : 104);
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> unit(-1, 1);
  Floats values;
  const auto add = [&](const std::function<float(int)>& value) {
    for (int i = 0; i < 128; ++i) values.push_back(value(i));
  };
  for (int exponent = -150; exponent < 128; exponent += 23) {
    add([&](int) { return std::ldexp(unit(random), exponent); });
  }
  // Every binade of every element type, and the ties between its values.
  add([&](int i) { return i % 32 == 0 ? 1 : std::ldexp(unit(random), -(i % 32) - (i / 32 * 3)); });
  for (const float top : {127.F, 7.F, 6.F, 448.F, 57344.F, 15.F}) {
    add([&](int i) {
      return i % 32 == 0
                 ? top
                 : std::ldexp(std::round(unit(random) * 31), std::ilogb(top) - 5 - (i % 32));
    });
  }
  add([&](int i) { return i % 2 == 0 ? 0.F : -0.F; });
  add([&](int i) { return i % 3 == 0 ? std::copysign(most, unit(random)) : most * unit(random); });
  add([&](int) { return most; });
  add([&](int) { return 65504 * unit(random); });
  for (const float special : {NAN, INFINITY, -INFINITY}) {
    add([&](int i) { return i == 40 ? special : unit(random); });
  }
  for (size_t i = 0; i < tail; ++i) values.push_back(i % 7 == 0 ? most : unit(random));
  return values;
}

LABEL("SameBits", kAnyDevice);

TEST_F(SameBits, ForEveryCodeUnderEveryScale) {
  for (size_t turn = 0; const xfer_quant format : all_formats()) {
    const auto inputs = every_code(3, format);
    for (size_t i = 0; i < 3; ++i) {
      const xfer_dtype output = kOutputs[(i + turn) % 3];
      EXPECT_TRUE(agree_on(
          {{Encoding::quantized(format), output, kQuantOps[i]}, {}, 0, kEveryCodeCount}, inputs))
          << describe(format, output, kQuantOps[i], kEveryCodeCount);
    }
    EXPECT_TRUE(agree_on(
        {{Encoding::quantized(format), kOutputs[turn++ % 3], XFER_SUM}, {}, 0, kEveryCodeCount},
        {inputs.front()}))
        << describe(format, XFER_FP32, XFER_SUM, kEveryCodeCount) << ", one source";
  }
}

TEST_F(SameBits, ForAnyCountSkipAndNumberOfSources) {
  std::mt19937 random(1);
  for (const xfer_quant format : all_formats()) {
    for (const uint64_t count : {1, 15, 16, 17, 127, 144, 513, 2064, 4096, 5003, 70001}) {
      const uint32_t skip = random() % 2 == 0 ? 0 : random() % format.group_size;
      const int sources = std::array{1, 2, 4, 5, 8, 9, 17}[random() % 7];
      const impl::Reduction reduction{Encoding::quantized(format), kOutputs[random() % 3],
                                      kQuantOps[random() % 3]};
      EXPECT_TRUE(agree_on({reduction, {}, skip, count},
                           random_quantized(sources, format, skip + count, random())))
          << describe(format, reduction.output, reduction.op, count) << ", skip " << skip << ", "
          << sources << " sources";
    }
  }
}

TEST_F(SameBits, WhenWhatIsCarriedOutgrowsTheScratch) {
  constexpr uint64_t kCount = (2 * kMiB) + 77;
  const xfer_quant format = {XFER_INT4, XFER_E8M0, 32};
  EXPECT_TRUE(agree_on({{Encoding::quantized(format), XFER_BF16, XFER_SUM}, {}, 5, kCount},
                       random_quantized(9, format, kCount + 5, 2)));
  EXPECT_TRUE(agree_on({{Encoding::plain(XFER_INT8), XFER_INT8, XFER_AVG}, {}, 0, kCount},
                       random_plain(9, XFER_INT8, kCount, 3), true));
}

TEST_F(SameBits, ForEveryPlainTypeAndOpAlsoInPlace) {
  std::mt19937 random(4);
  for (const auto& [type, op] : all_plain_reductions()) {
    for (const int sources : {1, 2, 3, 5, 11}) {
      const bool is_narrow = type >= XFER_FP16 && type <= XFER_FP32;
      const xfer_dtype output = is_narrow && sources > 2 ? kOutputs[random() % 3] : type;
      impl::ReduceJob job{{Encoding::plain(type), output, op}, {}, 0, 1 + (random() % 3000)};
      if (sources == 3) job.average = impl::Average::of(7, type);
      EXPECT_TRUE(agree_on(job, random_plain(sources, type, job.count, random()),
                           output == type && random() % 2 == 0))
          << "type " << type << " to " << output << ", op " << op << ", " << sources << " sources";
    }
  }
}

TEST_F(SameBits, WhenContinuingAPartialResult) {
  constexpr uint64_t kCount = 3001;
  const Bytes floats = random_plain(1, XFER_FP32, kCount, 1)[0].elements;
  for (const int sources : {1, 9}) {
    for (const xfer_op op : kQuantOps) {
      EXPECT_TRUE(agree_on({{Encoding::quantized(kInt8), XFER_BF16, op}, {}, 0, kCount},
                           random_quantized(sources, kInt8, kCount, 2), false, floats));
    }
    for (const xfer_dtype type : {XFER_BF16, XFER_FP32, XFER_FP64}) {
      EXPECT_TRUE(
          agree_on({{Encoding::plain(type), type, XFER_AVG}, {}, 0, kCount},
                   random_plain(sources, type, kCount, 3), false,
                   type == XFER_FP64 ? random_plain(1, type, kCount, 4)[0].elements : floats));
    }
  }
}

TEST_F(SameBits, WhenRoundingEverySixteenBitValueAndItsNeighbours) {
  Bytes floats(size_t{4} * 3 * 65536);
  for (const xfer_dtype type : {XFER_FP16, XFER_BF16}) {
    Bytes codes(size_t{2} * 65536);
    for (uint32_t code = 0; code < 65536; ++code) {
      reference::set_code(codes, type, code, code);
      const double between =
          (reference::decode(type, code) + reference::decode(type, (code + 1) & 0xffff)) / 2;
      for (uint32_t i = 0; i < 3; ++i) {
        reference::set_code(floats, XFER_FP32, (3 * code) + i,
                            reference::encode(XFER_FP32, between) + i - 1);
      }
    }
    EXPECT_TRUE(agree_on({{Encoding::plain(type), XFER_FP32, XFER_SUM}, {}, 0, 65536}, {{codes}}));
    EXPECT_TRUE(agree_on({{Encoding::plain(XFER_FP32), type, XFER_SUM}, {}, 0, floats.size() / 4},
                         {{floats}}));
  }
}

TEST_F(SameBits, ForRotatedAndAveragedSources) {
  std::mt19937 random(5);
  for (const xfer_quant format : all_formats()) {
    for (int variant = 1; variant < 8; ++variant) {
      const xfer_dtype output = kOutputs[random() % 3];
      const Floats values = hard_values(output, random() % 2 * (random() % 128), random());
      impl::ReduceJob job{
          {Encoding::quantized(format), output, (variant & 1) != 0 ? XFER_AVG : XFER_SUM},
          {},
          0,
          values.size()};
      job.is_rotated = (variant & 2) != 0;
      if ((variant & 4) != 0) job.clipped_to = output;
      auto inputs = random_quantized(variant == 3 ? 9 : 2, format, job.count, random());
      inputs[0] = quantized(from_type(to_type(values, output), output), format, output);
      EXPECT_TRUE(agree_on(job, inputs))
          << describe(format, output, job.reduction.op, job.count) << ", variant " << variant;
    }
  }
}

/// Draws how `job` feeds its error back, and returns a residual that suits `values`.
Floats feed_back(impl::EncodeJob& job, const Floats& values, std::mt19937_64& random) {
  job.is_result = random() % 2 == 0;
  job.counts_rounding = random() % 2 == 0;
  job.factor = job.is_result || !job.how.is_stochastic ? 1 : 0.25F;
  job.weight = job.is_result ? 1.F / 3 : 1 / job.factor;
  Floats residual = normal_values(values.size(), random());
  for (size_t i = 0; i < residual.size(); ++i) {
    if (std::isfinite(values[i])) residual[i] *= values[i] / 16;
  }
  return residual;
}

TEST_F(SameBits, WhenEncodingInEveryFormatUnderEveryOption) {
  std::mt19937_64 random(6);
  for (const xfer_quant format : all_formats()) {
    for (int options = 0; options < 16; ++options) {
      impl::EncodeJob job{
          {Encoding::quantized(format), (options & 1) != 0, (options & 2) != 0, (options & 4) != 0},
          kOutputs[random() % 3]};
      job.decoded_type = job.type == XFER_FP32 ? kOutputs[random() % 3] : job.type;
      job.key = random();
      job.first = random() % 2 == 0 ? random() : UINT32_MAX - 1000;
      const Floats values = hard_values(job.type, random() % 128, random());
      const Floats residual = (options & 8) != 0 ? feed_back(job, values, random) : Floats();
      EXPECT_TRUE(agree_on(job, values, residual))
          << describe(format, job.type, XFER_SUM, values.size()) << ", options " << options;
    }
  }
}

TEST_F(SameBits, ForNvfp4InSpansAndInATensorOfManySpans) {
  std::mt19937_64 random(8);
  const Encoding whole = Encoding::quantized(kNvfp4);
  for (int options = 0; options < 8; ++options) {
    impl::EncodeJob job{{whole.on_wire(), (options & 1) != 0, false, (options & 2) != 0},
                        kOutputs[options % 3]};
    job.decoded_type = job.type;
    const Floats values = hard_values(job.type, random() % 128, random());
    EXPECT_TRUE(
        agree_on(job, values, (options & 4) != 0 ? feed_back(job, values, random) : Floats()))
        << "options " << options;
  }
  for (const uint64_t count : {5003, 70001}) {
    const std::vector<Input> inputs(2, {random_bytes(whole.element_bytes(count), 1),
                                        random_bytes(whole.on_wire().scale_bytes(count), 2)});
    EXPECT_TRUE(agree_on({{whole.on_wire(), XFER_FP32, XFER_SUM}, {}, 0, count}, inputs));
  }
  // The search for the largest value has two levels from 512 spans on.
  Floats values = normal_values((513 * 512) + 1, 9);
  for (const size_t index : {size_t{0}, size_t{512} * 511, size_t{512} * 512, values.size() - 1}) {
    values[index] = 10 + static_cast<float>(index);
    EXPECT_TRUE(agree_on({{whole}, XFER_FP32}, values, {})) << index;
  }
}

TEST_F(SameBits, WhenOnlyTheRoundingIsFedBack) {
  for (const xfer_dtype type : kOutputs) {
    impl::EncodeJob job;
    job.decoded_type = type;
    job.is_result = job.counts_rounding = true;
    job.weight = 2;
    const Floats values = hard_values(XFER_FP32, 5, type);
    EXPECT_TRUE(agree_on(job, values, normal_values(values.size(), 7))) << type;
  }
}

}  // namespace
}  // namespace xfer::test
