#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace xfer::impl {

/// Which rank holds each expert.
class ExpertPlacement {
 public:
  static constexpr int kNowhere = -1;
  static constexpr int kMaxExperts = 1 << 16;

  /// `given` has a rank or kNowhere for each expert. If it is null, the ranks have runs of experts
  /// in order, and the first ranks have one more if the runs cannot be equal. Throws if the
  /// arguments are invalid.
  ExpertPlacement(int experts, const int* given, int ranks, int own_rank);

  int experts() const { return static_cast<int>(rank_of_.size()); }
  int rank_of(int64_t expert) const { return rank_of_[expert]; }
  /// The expert's index among those of its rank.
  uint16_t local_index_of(int64_t expert) const { return local_index_of_[expert]; }
  int experts_on(int rank) const { return experts_on_[rank]; }
  /// In ascending order.
  std::span<const int> own_experts() const { return own_experts_; }
  /// The ranks compare it.
  uint64_t digest() const { return digest_; }

 private:
  std::vector<int> rank_of_;
  std::vector<uint16_t> local_index_of_;
  std::vector<int> experts_on_;
  std::vector<int> own_experts_;
  uint64_t digest_ = 0;
};

}  // namespace xfer::impl
