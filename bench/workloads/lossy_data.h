#pragma once

// Input for the compressed collectives, and the check of their output's accuracy.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "command/options.h"
#include "reference/reference.h"
#include "workloads/layout.h"

namespace xfer::bench {

enum class Tails : uint8_t { kNormal, kHeavy };
inline constexpr std::array kAllTails = {Tails::kNormal, Tails::kHeavy};

struct Accuracy {
  double signal = 0;  ///< Sums of squares.
  double noise = 0;
  uint64_t wrong = 0;  ///< Elements beyond what the format's error bound allows.
};

/// Test data from the standard normal distribution, or from Student's t with 3 degrees of freedom.
/// Any rank can generate any element of any rank's input.
class LossyData {
 public:
  LossyData(Tails tails, xfer_dtype type, uint64_t seed);

  reference::Bytes make(int rank, uint64_t first, uint64_t count) const;

  /// Compares `found` with the exact result, starting at element `done` of `piece`, which begins a
  /// group.
  void judge(std::span<const std::byte> found, const CallLayout::Piece& piece, uint64_t done,
             const Variant& variant, int ranks, Accuracy& accuracy) const;

  /// A run of one rank's elements, times a weight.
  struct Term {
    int rank;
    uint64_t first;
    float weight = 1;
  };

  /// The sum of `terms` as combine defines it.
  reference::Bytes sum(std::span<const Term> terms, uint64_t count) const;
  /// Compares `found` with the exact sum of `terms`, each of which was quantized once.
  void judge(std::span<const std::byte> found, std::span<const Term> terms,
             const impl::Compression& how, Accuracy& accuracy) const;

 private:
  struct Sample {
    uint64_t code;
    double value;
  };

  const Sample& sample(int rank, uint64_t index) const;
  /// `allowed` is the error, relative to the sum of the terms' sizes.
  void judge(std::span<const std::byte> found, std::span<const Term> terms, xfer_op op,
             const impl::Compression& how, double allowed, Accuracy& accuracy) const;

  xfer_dtype type_;
  uint64_t key_;
  std::vector<Sample> samples_;
};

double decibels(double noise_over_signal);

}  // namespace xfer::bench
