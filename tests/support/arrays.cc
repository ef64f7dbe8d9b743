#include "support/arrays.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <sstream>

namespace xfer::test {
namespace {

constexpr std::byte kPattern{0xa5};
constexpr size_t kGuard = 64;

uint64_t groups_in(uint64_t count, xfer_quant format) {
  return (count + format.group_size - 1) / format.group_size;
}

uint64_t nth_scale(xfer_dtype type, uint32_t index, uint32_t rank) {
  if (type != XFER_FP32) return index;
  // Zero, subnormals, every normal exponent, infinity and NaN, of both signs.
  const uint32_t mantissa = (index + rank) % 3 == 0 ? 0 : (index * 2654435761U) + (rank * 40503U);
  return ((index / 2) % 2 << 31) | (index << 23) | (mantissa & 0x7fffff);
}

void add_tensor_scale(Input& input, xfer_quant format, uint64_t count, double value) {
  if (reference::tensor_scale_bytes(format, count) == 0) return;
  input.scales.insert(input.scales.begin(), 4, std::byte{0});
  reference::set_code(input.scales, XFER_FP32, 0, reference::encode(XFER_FP32, value));
}

}  // namespace

std::vector<xfer_quant> all_formats() {
  std::vector<xfer_quant> formats;
  for (const xfer_dtype element : kElements) {
    for (const xfer_dtype scale : {XFER_FP32, XFER_E8M0}) {
      for (const uint32_t group : {128, 32}) formats.push_back({element, scale, group});
    }
  }
  formats.push_back(kNvfp4);
  return formats;
}

std::vector<std::pair<xfer_dtype, xfer_op>> all_plain_reductions() {
  std::vector<std::pair<xfer_dtype, xfer_op>> all;
  for (int type = XFER_INT8; type <= XFER_FP64; ++type) {
    for (int op = XFER_SUM; op <= (type <= XFER_UINT64 ? XFER_BXOR : XFER_AVG); ++op) {
      all.emplace_back(xfer_dtype{type}, xfer_op{op});
    }
  }
  return all;
}

std::string describe(xfer_quant format, xfer_dtype output, xfer_op op, uint64_t count) {
  std::ostringstream text;
  text << "element " << format.element << ", scale " << format.scale << ", group "
       << format.group_size << ", output " << output << ", op " << op << ", count " << count;
  return text.str();
}

Bytes random_bytes(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(count + sizeof(uint64_t));
  for (size_t at = 0; at < count; at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(count);
  bytes.shrink_to_fit();
  return bytes;
}

std::vector<Input> random_quantized(int ranks, xfer_quant format, uint64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> near_one(-2, 2);
  std::vector<Input> inputs(ranks);
  for (Input& input : inputs) {
    input.elements = random_bytes(reference::bytes(format.element, count), random());
    input.scales.resize(reference::bytes(format.scale, groups_in(count, format)));
    for (uint64_t group = 0; group < groups_in(count, format); ++group) {
      const uint64_t code = format.scale == XFER_FP32
                                ? reference::encode(XFER_FP32, near_one(random))
                                : (format.scale == XFER_E8M0 ? 124 : 0x35) + (random() % 6);
      reference::set_code(input.scales, format.scale, group, code);
    }
    add_tensor_scale(input, format, count, 0.7 + static_cast<double>(&input - inputs.data()));
  }
  return inputs;
}

std::vector<Input> random_plain(int ranks, xfer_dtype type, uint64_t count, uint64_t seed) {
  constexpr std::array<double, 7> kSpecial = {0.0, -0.0, INFINITY, -INFINITY, 6e-8, 1e-40, 65504};
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> near_one(-2, 2);
  std::vector<Input> inputs(ranks);
  for (Input& input : inputs) {
    input.elements = random_bytes(reference::bytes(type, count), random());
    for (uint64_t i = 0; type >= XFER_FP16 && i < count; ++i) {
      const uint64_t choice = random() % 64;
      if (choice == kSpecial.size()) continue;  // Any bits, NaNs of all kinds among them.
      const double value = choice < kSpecial.size() ? kSpecial[choice] : near_one(random);
      reference::set_code(input.elements, type, i, reference::encode(type, value));
    }
  }
  return inputs;
}

std::vector<Input> every_code(int ranks, xfer_quant format) {
  const uint64_t codes = uint64_t{1} << reference::bits(format.element);
  std::vector<Input> inputs(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Bytes run(reference::bytes(format.element, 512));
    for (uint64_t i = 0; i < 512; ++i) {
      // An odd stride visits every code, and pairs it with other ones on each rank.
      const uint64_t code = i * ((2 * rank) + 1) % codes;
      const bool keep = i >= 256 || std::isfinite(reference::decode(format.element, code));
      reference::set_code(run, format.element, i, keep ? code : 0);
    }
    Input& input = inputs[rank];
    while (input.elements.size() < reference::bytes(format.element, kEveryCodeCount)) {
      input.elements.insert(input.elements.end(), run.begin(), run.end());
    }
    input.scales.resize(reference::bytes(format.scale, groups_in(kEveryCodeCount, format)));
    for (uint32_t group = 0; group < groups_in(kEveryCodeCount, format); ++group) {
      reference::set_code(input.scales, format.scale, group,
                          nth_scale(format.scale, group * format.group_size / 512, rank));
    }
    // Its products with the groups' scales round, underflow and overflow.
    add_tensor_scale(input, format, kEveryCodeCount, std::array{0.3, 3e-38, -1e37}[rank % 3]);
  }
  return inputs;
}

testing::AssertionResult same_bits(std::span<const std::byte> found,
                                   std::span<const std::byte> expected, xfer_dtype type) {
  if (found.size() != expected.size()) {
    return testing::AssertionFailure() << found.size() << " bytes, not " << expected.size();
  }
  if (found.empty() || std::memcmp(found.data(), expected.data(), found.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const auto byte = std::ranges::mismatch(found, expected).in1 - found.begin();
  const uint64_t index = byte * 8 / reference::bits(type);
  std::ostringstream text;
  text << "element " << index << " is 0x" << std::hex << reference::code_at(found, type, index)
       << ", not 0x" << reference::code_at(expected, type, index);
  return testing::AssertionFailure() << text.str();
}

Placed::Placed(size_t bytes, Where where, int device)
    : lead_(where == Where::kHeap ? kGuard + 3 : kGuard), size_(bytes) {
  Bytes pattern(lead_ + bytes + kGuard, kPattern);
  if (where == Where::kHeap) {
    heap_ = std::move(pattern);
    whole_ = heap_;
  } else {
    allocated_ = Buffer<std::byte>(pattern.size(),
                                   where == Where::kDevice ? device % device_count() : XFER_HOST);
    whole_ = allocated_;
    copy(whole_, pattern);
  }
}

Placed::Placed(const Bytes& contents, Where where, int device)
    : Placed(contents.size(), where, device) {
  write(contents);
}

void Placed::write(const Bytes& contents) const { copy(span(), contents); }

Bytes Placed::read() const {
  Bytes guards(lead_ + kGuard);
  copy(std::span(guards).first(lead_), whole_.first(lead_));
  copy(std::span(guards).last(kGuard), whole_.last(kGuard));
  EXPECT_EQ(guards, Bytes(guards.size(), kPattern)) << "bytes outside the array were written";
  Bytes contents(size_);
  copy(contents, span());
  return contents;
}

}  // namespace xfer::test
