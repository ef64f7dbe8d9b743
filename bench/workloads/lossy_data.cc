#include "workloads/lossy_data.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace xfer::bench {
namespace {

constexpr int kSampleBits = 14;

/// The most that one quantization changes an element, relative to its group's largest magnitude.
double step_of(const impl::Compression& how) {
  const xfer_dtype element = how.format.element;
  double nearest = 1.0 / 16;
  if (element == XFER_INT8) nearest = 1.0 / 254;
  if (element == XFER_INT4) nearest = 1.0 / 14;
  if (element == XFER_E5M2) nearest = 1.0 / 8;
  if (element == XFER_E2M1) nearest = 1.0 / 4;
  return how.is_stochastic ? 2 * nearest : nearest;
}

double rounding_of(double value, xfer_dtype type) {
  return type == XFER_FP32 ? 0 : (std::abs(value) / 256) + 0x1p-25;
}

double combine(xfer_op op, double a, double b) {
  if (op == XFER_MAX) return std::max(a, b);
  return op == XFER_MIN ? std::min(a, b) : a + b;
}

}  // namespace

LossyData::LossyData(Tails tails, xfer_dtype type, uint64_t seed)
    : type_(type), key_(impl::random_key(seed, 0)) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the seed picks among the same samples.
  std::mt19937_64 random(1);
  std::normal_distribution<double> normal;
  std::student_t_distribution<double> heavy(3);
  for (int i = 0; i < 1 << kSampleBits; ++i) {
    const uint64_t code =
        reference::encode(type, tails == Tails::kNormal ? normal(random) : heavy(random));
    samples_.push_back({code, reference::decode(type, code)});
  }
}

const LossyData::Sample& LossyData::sample(int rank, uint64_t index) const {
  return samples_[impl::random_key(key_ + rank, index) >> (64 - kSampleBits)];
}

reference::Bytes LossyData::make(int rank, uint64_t first, uint64_t count) const {
  reference::Bytes bytes(reference::bytes(type_, count));
  for (uint64_t i = 0; i < count; ++i)
    reference::set_code(bytes, type_, i, sample(rank, first + i).code);
  return bytes;
}

reference::Bytes LossyData::sum(std::span<const Term> terms, uint64_t count) const {
  reference::Bytes bytes(reference::bytes(type_, count));
  for (uint64_t i = 0; i < count; ++i) {
    float total = -0.0F;
    for (const auto& [rank, first, weight] : terms)
      total += weight * static_cast<float>(sample(rank, first + i).value);
    reference::set_code(bytes, type_, i, reference::encode(type_, total));
  }
  return bytes;
}

void LossyData::judge(std::span<const std::byte> found, const CallLayout::Piece& piece,
                      uint64_t done, const Variant& variant, int ranks, Accuracy& accuracy) const {
  const uint64_t first = piece.source_first + done;
  if (piece.source != CallLayout::kAllRanks) {
    judge(found, std::array{Term{piece.source, first}}, variant.compression, accuracy);
    return;
  }
  std::vector<Term> terms;
  terms.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) terms.push_back({rank, first});
  const double step = step_of(variant.compression);
  judge(found, terms, variant.op, variant.compression, step * (2 + step), accuracy);
}

void LossyData::judge(std::span<const std::byte> found, std::span<const Term> terms,
                      const impl::Compression& how, Accuracy& accuracy) const {
  judge(found, terms, XFER_SUM, how, step_of(how), accuracy);
}

void LossyData::judge(std::span<const std::byte> found, std::span<const Term> terms, xfer_op op,
                      const impl::Compression& how, double allowed, Accuracy& accuracy) const {
  const double divisor = op == XFER_AVG ? static_cast<double>(terms.size()) : 1;
  const uint64_t count = found.size() / reference::bytes(type_, 1);
  std::vector<double> exact;
  for (uint64_t first = 0; first < count; first += how.format.group) {
    exact.resize(std::min<uint64_t>(how.format.group, count - first));
    double size = 0;  // The sum of the operands' largest magnitudes, or 1-norms if rotated.
    for (const Term& term : terms) {
      double own = 0;
      for (size_t i = 0; i < exact.size(); ++i) {
        const double value = term.weight * sample(term.rank, term.first + first + i).value;
        exact[i] = &term == terms.data() ? value : combine(op, exact[i], value);
        own = how.rotates ? own + std::abs(value) : std::max(own, std::abs(value));
      }
      size += own / divisor;
    }
    const double bound = 1.001 * size * allowed;
    for (size_t i = 0; i < exact.size(); ++i) {
      const double value = reference::decode(type_, reference::code_at(found, type_, first + i));
      const double error = std::abs(value - (exact[i] / divisor));
      accuracy.signal += exact[i] * exact[i] / (divisor * divisor);
      accuracy.noise += error * error;
      accuracy.wrong += error <= bound + rounding_of(value, type_) ? 0 : 1;
    }
  }
}

double decibels(double noise_over_signal) { return -10 * std::log10(noise_over_signal); }

}  // namespace xfer::bench
