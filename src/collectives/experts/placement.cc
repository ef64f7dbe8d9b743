#include "collectives/experts/placement.h"

#include "core/error.h"
#include "quant/compression.h"

namespace xfer::impl {

ExpertPlacement::ExpertPlacement(int experts, const int* given, int ranks, int own_rank)
    : experts_on_(ranks) {
  if (experts < 1 || experts > kMaxExperts) {
    fail(XFER_INVALID_ARGUMENT, "the number of experts is {}; choose 1 to {}", experts,
         kMaxExperts);
  }
  if (given != nullptr) rank_of_.assign(given, given + experts);
  for (int rank = 0; given == nullptr && rank < ranks; ++rank)
    rank_of_.insert(rank_of_.end(), (experts / ranks) + (rank < experts % ranks ? 1 : 0), rank);

  local_index_of_.resize(experts);
  for (int expert = 0; expert < experts; ++expert) {
    const int rank = rank_of_[expert];
    if (rank < kNowhere || rank >= ranks) {
      fail(XFER_INVALID_ARGUMENT,
           "the placement puts expert {} on rank {}; choose 0 to {}, or -1 to leave it out", expert,
           rank, ranks - 1);
    }
    if (rank != kNowhere) local_index_of_[expert] = experts_on_[rank]++;
    if (rank == own_rank) own_experts_.push_back(expert);
    digest_ = random_key(digest_, rank + 1);
  }
}

}  // namespace xfer::impl
