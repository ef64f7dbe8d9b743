#include "workloads/expert_workload.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "workloads/conversions.h"
#include "workloads/random_data.h"

namespace xfer::bench {
namespace {

/// Draws each token's experts without replacement: those whose exponential clocks ring first.
std::vector<int64_t> draw_ids(const ExpertOptions& mixture, uint64_t tokens, int rank) {
  std::mt19937_64 random(impl::random_key(tokens, rank));
  std::vector<std::exponential_distribution<double>> clocks;
  clocks.reserve(mixture.experts);
  for (int expert = 0; expert < mixture.experts; ++expert)
    clocks.emplace_back(std::pow(expert + 1, -mixture.skew));
  std::vector<std::pair<double, int>> times(mixture.experts);
  std::vector<int64_t> ids;
  for (uint64_t token = 0; token < tokens; ++token) {
    for (int expert = 0; expert < mixture.experts; ++expert)
      times[expert] = {clocks[expert](random), expert};
    std::ranges::partial_sort(times, times.begin() + mixture.top_k);
    for (int slot = 0; slot < mixture.top_k; ++slot) ids.push_back(times[slot].second);
  }
  return ids;
}

std::vector<xfer_row_source> sources_for(int own_rank, int ranks, const ExpertOptions& mixture,
                                         uint64_t tokens) {
  const auto first_of = [&](int rank) {
    return (rank * (mixture.experts / ranks)) + std::min(rank, mixture.experts % ranks);
  };
  std::vector<std::vector<xfer_row_source>> by_expert(mixture.experts);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int32_t pair = 0; const int64_t id : draw_ids(mixture, tokens, rank)) {
      if (id >= first_of(own_rank) && id < first_of(own_rank + 1))
        by_expert[id].push_back({rank, pair / mixture.top_k, pair % mixture.top_k});
      ++pair;
    }
  }
  std::vector<xfer_row_source> all;
  for (const auto& each : by_expert) all.insert(all.end(), each.begin(), each.end());
  return all;
}

}  // namespace

ExpertWorkload::ExpertWorkload(Communicator& comm, const Options& options, const Variant& variant,
                               uint64_t tokens, BufferLocation input, BufferLocation output)
    : comm_(comm),
      mixture_(options.mixture),
      variant_(variant),
      dispatches_(options.operation.pattern == Pattern::kDispatch),
      is_input_on_device_(input.on_device()),
      is_output_on_device_(output.on_device()),
      tokens_(tokens),
      ids_(draw_ids(mixture_, tokens, comm.rank())),
      sources_(sources_for(comm.rank(), comm.size(), mixture_, tokens)),
      placed_weights_(ids_.size() * sizeof(float), output) {
  for (size_t pair = 0; pair < ids_.size(); ++pair)
    weights_.push_back(1 / static_cast<float>(2 + (pair % 11)));
  xfer::copy(placed_weights_.span(), weights_);

  xfer_routing_options chosen = XFER_ROUTING_OPTIONS_INIT;
  chosen.num_experts = mixture_.experts;
  chosen.top_k = mixture_.top_k;
  chosen.capacity = mixture_.has_capacity ? tokens : 0;
  routing_.reset(detail::made_by(xfer_routing_create, &chosen, comm.get()));
  route();
  xfer_load load = XFER_LOAD_INIT;
  check(xfer_routing_load(routing_.get(), &load));
  // A library that counts the rows wrongly then shows as wrong results.
  const uint64_t rows = std::max<uint64_t>(load.rows, sources_.size());
  input_ = BenchBuffer((dispatches_ ? tokens : rows) * row_bytes(), input);
  output_ = BenchBuffer((dispatches_ ? rows : tokens) * row_bytes(), output);
  // With a capacity, only a dispatch completes the routing.
  if (!dispatches_) dispatch(output_.span().data(), input_.span().data(), 1, nullptr);
}

void ExpertWorkload::route() {
  check(xfer_route(ids_.data(), tokens_, XFER_INT64, routing_.get(), comm_.get(), nullptr));
}

void ExpertWorkload::dispatch(const void* send, void* recv, uint64_t hidden,
                              const xfer_compression* how) {
  check(xfer_dispatch(send, recv, hidden, variant_.output, how, routing_.get(), comm_.get(),
                      nullptr));
}

void ExpertWorkload::run() {
  const Compression options = options_of(variant_.compression);
  const xfer_compression* const how = variant_.compression.is_on() ? &options : nullptr;
  if (dispatches_) {
    route();
    dispatch(input_.span().data(), output_.span().data(), mixture_.hidden, how);
    return;
  }
  check(xfer_combine(input_.span().data(), reinterpret_cast<float*>(placed_weights_.span().data()),
                     output_.span().data(), mixture_.hidden, variant_.output, variant_.output, how,
                     routing_.get(), comm_.get(), nullptr));
}

LossyData::Term ExpertWorkload::term_of(const xfer_row_source& source) const {
  const auto token = static_cast<uint64_t>(source.token);
  const uint64_t row = dispatches_ ? token : (token * mixture_.top_k) + source.slot;
  return {source.rank, row * mixture_.hidden};
}

void ExpertWorkload::fill(const LossyData& data) {
  output_.poison();
  for (size_t row = 0; row < input().size() / row_bytes(); ++row) {
    const LossyData::Term term = term_of(
        dispatches_ ? xfer_row_source{comm_.rank(), static_cast<int32_t>(row), 0} : sources_[row]);
    xfer::copy(input().subspan(row * row_bytes(), row_bytes()),
               data.make(term.rank, term.first, mixture_.hidden));
  }
}

Accuracy ExpertWorkload::judge(const LossyData& data) {
  Accuracy accuracy;
  std::vector<std::byte> found(row_bytes());
  std::vector<LossyData::Term> terms;
  for (size_t row = 0; row < output().size() / row_bytes(); ++row) {
    xfer::copy(found, output().subspan(row * row_bytes(), row_bytes()));
    terms.clear();
    if (dispatches_) terms.push_back(term_of(sources_[row]));
    for (int slot = 0; !dispatches_ && slot < mixture_.top_k; ++slot) {
      terms.push_back(term_of({comm_.rank(), static_cast<int32_t>(row), slot}));
      terms.back().weight = weights_[(row * mixture_.top_k) + slot];
    }
    if (variant_.compression.is_on()) {
      data.judge(found, terms, variant_.compression, accuracy);
    } else {
      const auto expected = dispatches_ ? data.make(terms[0].rank, terms[0].first, mixture_.hidden)
                                        : data.sum(terms, mixture_.hidden);
      accuracy.wrong += count_differences(found, expected, variant_.output, mixture_.hidden);
    }
  }
  return accuracy;
}

}  // namespace xfer::bench
