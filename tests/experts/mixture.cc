#include "experts/mixture.h"

#include <algorithm>
#include <numeric>

namespace xfer::test {
namespace {

constexpr std::byte kUnused{0x7b};

void append(Bytes& array, const Floats& row, xfer_dtype type) {
  std::ranges::copy(to_type(row, type), std::back_inserter(array));
}

Bytes padded(Bytes array, size_t bytes) {
  EXPECT_LE(array.size(), bytes);
  array.resize(bytes, kUnused);
  return array;
}

}  // namespace

void run_on_hosts(Hosts hosts, const char* chunk_size,
                  const std::function<void(Communicator&)>& body) {
  run_ranks(static_cast<int>(hosts.size()), [&](Rank& rank) {
    Communicator comm = rank.connect(
        {{"host_id", {hosts[rank.rank()]}}, {"chunk_size", chunk_size}, {"staging_size", "1M"}});
    body(comm);
  });
}

Mixture::Mixture(int ranks, int expert_count, int ids_for_each, size_t most_tokens, uint64_t seed)
    : experts(expert_count), top_k(ids_for_each), ids(ranks) {
  std::mt19937_64 random(seed);
  std::vector<int64_t> all(std::max(experts, top_k), -1);
  std::iota(all.begin(), all.begin() + experts, 0);
  for (std::vector<int64_t>& own : ids) {
    for (size_t tokens = most_tokens - (random() % (1 + (most_tokens / 2))); tokens > 0; --tokens) {
      std::ranges::shuffle(all, random);
      for (int slot = 0; slot < top_k; ++slot) own.push_back(random() % 10 == 0 ? -1 : all[slot]);
    }
  }
}

int Mixture::rank_of(int64_t id) const {
  if (id < 0) return -1;
  if (!options.placement.empty()) return options.placement[id];
  const int ranks = static_cast<int>(ids.size());
  int rank = 0;
  for (int end = 0; (end += (experts + ranks - 1 - rank) / ranks) <= id;) ++rank;
  return rank;
}

std::vector<xfer_row_source> Mixture::sources_on(int rank) const {
  std::vector<xfer_row_source> sources;
  for (int expert = 0; expert < experts; ++expert) {
    for (int source = 0; rank_of(expert) == rank && source < std::ssize(ids); ++source) {
      for (int pair = 0; pair < std::ssize(ids[source]); ++pair) {
        if (ids[source][pair] == expert) sources.push_back({source, pair / top_k, pair % top_k});
      }
    }
  }
  return sources;
}

Routing Mixture::route(Communicator& comm, StreamRef stream) const {
  return comm.route(ids[comm.rank()], top_k, experts, options, stream);
}

Floats Layer::received(const Floats& row) const {
  return how ? compressed(row, how->format, type) : row;
}

Floats Layer::token(int rank, size_t index) const {
  return normal_values(hidden, (((seed * 64) + rank) << 32) + index, type);
}

Floats Layer::expert_output(const xfer_row_source& source) const {
  return token(source.rank, source.token + ((source.slot + size_t{1}) << 20));
}

Floats Layer::weights_on(const Mixture& mixture, int rank) const {
  const size_t count = mixture.ids[rank].size();
  return has_weights ? normal_values(count, seed + rank) : Floats(count, 1);
}

Bytes Layer::tokens_on(const Mixture& mixture, int rank) const {
  Bytes array;
  for (size_t index = 0; index < mixture.tokens_on(rank); ++index)
    append(array, token(rank, index), type);
  return array;
}

Bytes Layer::dispatched_to(const Mixture& mixture, int rank) const {
  Bytes array;
  for (const xfer_row_source& source : mixture.sources_on(rank))
    append(array, received(token(source.rank, source.token)), type);
  return array;
}

Bytes Layer::outputs_on(const Mixture& mixture, int rank) const {
  Bytes array;
  for (const xfer_row_source& source : mixture.sources_on(rank))
    append(array, expert_output(source), type);
  return array;
}

Bytes Layer::combined_on(const Mixture& mixture, int rank) const {
  const Floats weights = weights_on(mixture, rank);
  Bytes array;
  for (int index = 0; std::cmp_less(index, mixture.tokens_on(rank)); ++index) {
    Floats sum(hidden);
    bool is_first = true;
    for (int slot = 0, pair = index * mixture.top_k; slot < mixture.top_k; ++slot, ++pair) {
      if (mixture.rank_of(mixture.ids[rank][pair]) < 0) continue;
      const Floats row = received(expert_output({rank, index, slot}));
      for (size_t i = 0; i < hidden; ++i) {
        const float term = weights[pair] * row[i];
        sum[i] = is_first ? term : sum[i] + term;
      }
      is_first = false;
    }
    append(array, sum, output);
  }
  return array;
}

LayerArrays::LayerArrays(Communicator& comm, const Mixture& mixture, const Layer& layer,
                         uint64_t rows, Where input, Where output)
    : comm_(comm),
      layer_(layer),
      tokens_(layer.tokens_on(mixture, comm.rank()), input, comm.device()),
      rows_(reference::bytes(layer.type, rows * layer.hidden), output, comm.device()),
      outputs_(rows_.span().size(), input, comm.device()),
      weights_(to_type(layer.weights_on(mixture, comm.rank()), XFER_FP32), output, comm.device()),
      sums_(reference::bytes(layer.output, mixture.tokens_on(comm.rank()) * layer.hidden), output,
            comm.device()) {
  fill(mixture);
}

void LayerArrays::fill(const Mixture& mixture) {
  const size_t bytes = rows_.span().size();
  rows_.write(padded({}, bytes));
  outputs_.write(padded(layer_.outputs_on(mixture, comm_.rank()), bytes));
  expected_rows_ = padded(layer_.dispatched_to(mixture, comm_.rank()), bytes);
  expected_sums_ = layer_.combined_on(mixture, comm_.rank());
}

void LayerArrays::dispatch(xfer_routing* routing, xfer_stream* stream) const {
  check(xfer_dispatch(tokens_.data(), rows_.data(), layer_.hidden, layer_.type,
                      layer_.how ? &*layer_.how : nullptr, routing, comm_.get(), stream));
}

void LayerArrays::combine(xfer_routing* routing, xfer_stream* stream) const {
  const auto* const weights = reinterpret_cast<const float*>(weights_.data());
  check(xfer_combine(outputs_.data(), layer_.has_weights ? weights : nullptr, sums_.data(),
                     layer_.hidden, layer_.type, layer_.output, layer_.how ? &*layer_.how : nullptr,
                     routing, comm_.get(), stream));
}

void LayerArrays::expect_as_in_one_process() const {
  EXPECT_TRUE(same_bits(rows(), expected_rows_, layer_.type)) << "in dispatch";
  EXPECT_TRUE(same_bits(sums(), expected_sums_, layer_.output)) << "in combine";
}

void expect_as_in_one_process(Communicator& comm, const Mixture& mixture, const Routing& routing,
                              const Layer& layer, Where input, Where output) {
  const LayerArrays arrays(comm, mixture, layer, routing.rows(), input, output);
  arrays.dispatch(routing.get());
  arrays.combine(routing.get());
  arrays.expect_as_in_one_process();

  std::vector<xfer_row_source> sources = mixture.sources_on(comm.rank());
  std::vector<int> experts;
  std::vector<int64_t> counts;
  for (int expert = 0; expert < mixture.experts; ++expert) {
    if (mixture.rank_of(expert) != comm.rank()) continue;
    experts.push_back(expert);
    counts.push_back(0);
    for (const auto& ids : mixture.ids) counts.back() += std::ranges::count(ids, expert);
  }
  EXPECT_THAT(routing.experts(), testing::ElementsAreArray(experts));
  EXPECT_THAT(routing.counts(), testing::ElementsAreArray(counts));
  if (const uint64_t capacity = mixture.options.capacity; capacity > 0) {
    sources.resize(comm.size() * capacity * std::min<size_t>(mixture.top_k, experts.size()),
                   {-1, -1, -1});
  }
  const std::vector<xfer_row_source> found = routing.sources();
  EXPECT_TRUE(
      same_bits(std::as_bytes(std::span(found)), std::as_bytes(std::span(sources)), XFER_INT32));
  const auto is_missing = [&](int64_t id) { return id >= 0 && mixture.rank_of(id) < 0; };
  EXPECT_EQ(routing.missing(), std::ranges::count_if(mixture.ids[comm.rank()], is_missing));
}

}  // namespace xfer::test
