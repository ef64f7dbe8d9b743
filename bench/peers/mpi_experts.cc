#include "peers/mpi_experts.h"

#include <mpi.h>

#include <numeric>

namespace xfer::bench {
namespace {

using impl::RouteList;

/// The arrays of a RowSumJob.
enum Source : uint8_t { kArrived, kPacked, kInput };

impl::Topology flat_topology(const Communicator& comm) {
  std::vector<int> first_ranks(comm.size());
  std::iota(first_ranks.begin(), first_ranks.end(), 0);
  return {comm.rank(), first_ranks};
}

}  // namespace

size_t MpiExperts::Parts::assign(int ranks, const std::function<size_t(int)>& count_of) {
  counts.resize(ranks);
  starts.resize(ranks);
  int total = 0;
  for (int rank = 0; rank < ranks; total += counts[rank++]) {
    counts[rank] = static_cast<int>(count_of(rank));
    starts[rank] = total;
  }
  return total;
}

MpiExperts::MpiExperts(ExpertWorkload& workload, BufferLocation placement)
    : workload_(workload),
      kernels_(impl::process_settings()),
      streaming_size_(impl::process_settings().streaming_size),
      ranks_(flat_topology(workload.comm())),
      shape_{{workload.mixture().experts, nullptr, ranks_.size(), ranks_.rank()},
             workload.mixture().top_k,
             0,
             UINT32_MAX},
      compression_(workload.variant().compression.on_wire()),
      wire_(compression_.is_on() ? compression_.format : workload.variant().input),
      row_bytes_(workload.variant().input.bytes(workload.mixture().hidden)),
      packed_bytes_(wire_.bytes(workload.mixture().hidden)) {
  route();
  if (workload.is_input_on_device()) input_ = BenchBuffer(workload.input().size(), placement);
  if (workload.is_output_on_device()) output_ = BenchBuffer(workload.output().size(), placement);
  packed_ = BenchBuffer(selected_.size() * packed_bytes_, placement);
  arrived_ = BenchBuffer(received_rows_ * packed_bytes_, placement);
}

void MpiExperts::all_to_all(const void* send, const Parts& sent, void* recv, const Parts& received,
                            size_t unit_bytes) {
  MPI_Datatype unit{};
  MPI_Type_contiguous(static_cast<int>(unit_bytes), MPI_BYTE, &unit);
  MPI_Type_commit(&unit);
  MPI_Alltoallv(send, sent.counts.data(), sent.starts.data(), unit, recv, received.counts.data(),
                received.starts.data(), unit, MPI_COMM_WORLD);
  MPI_Type_free(&unit);
}

void MpiExperts::route() {
  const int own = ranks_.rank();
  const int size = ranks_.size();
  outgoing_.assign(workload_.ids(), shape_, ranks_);
  std::vector<RouteList::Header> headers;
  std::vector<RouteList::Pair> pairs;
  for (const int rank : ranks_.everyone()) {
    headers.push_back(outgoing_.list_for(rank).header);
    std::ranges::copy(outgoing_.list_for(rank).pairs, std::back_inserter(pairs));
  }
  sent_.assign(size, [&](int rank) { return headers[rank].pairs; });
  MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, headers.data(), sizeof(RouteList::Header), MPI_BYTE,
               MPI_COMM_WORLD);
  std::vector<RouteList::Pair> arrived(
      received_.assign(size, [&](int rank) { return headers[rank].pairs; }));
  all_to_all(pairs.data(), sent_, arrived.data(), received_, sizeof(RouteList::Pair));
  incoming_.reset(outgoing_.list_for(own), own, size);
  for (const int peer : ranks_.others()) {
    const auto list = std::span(arrived).subspan(received_.starts[peer], received_.counts[peer]);
    incoming_.add(peer, headers[peer], std::as_bytes(list), list.size(), shape_);
  }
  incoming_.number_rows(shape_);

  const bool dispatches = workload_.dispatches();
  const auto rows_for = [&](int rank) {
    if (!dispatches) return incoming_.rows_from(rank);
    return rank == own ? outgoing_.own_stream() : outgoing_.stream_to(rank);
  };
  own_start_ =
      sent_.assign(size, [&](int rank) { return rank == own ? 0 : rows_for(rank).size(); });
  received_rows_ = received_.assign(size, [&](int rank) -> size_t {
    if (rank == own) return 0;
    return dispatches ? headers[rank].streamed : outgoing_.list_for(rank).pairs.size();
  });
  selected_.clear();
  const auto select = [&](int rank) {
    for (const uint64_t row : rows_for(rank))
      selected_.push_back({row * row_bytes_, row * workload_.mixture().hidden});
  };
  for (const int rank : ranks_.everyone()) {
    if (rank != own) select(rank);
  }
  if (compression_.is_on()) select(own);
}

impl::Stores MpiExperts::stores_for(size_t bytes) const {
  return bytes >= streaming_size_ ? impl::Stores::kStreaming : impl::Stores::kCached;
}

void MpiExperts::pack(const std::byte* input) {
  std::byte* const to = packed_.span().data();
  if (compression_.is_on()) {
    const xfer_dtype type = workload_.variant().output;
    const uint64_t hidden = workload_.mixture().hidden;
    kernels_.encode_rows(
        {{compression_, type, input, hidden, to, to + wire_.element_bytes(hidden), type},
         selected_});
    return;
  }
  copies_.clear();
  for (const auto& [offset, first] : selected_)
    copies_.push_back(
        {static_cast<int64_t>(copies_.size() * row_bytes_), static_cast<int64_t>(offset)});
  kernels_.copy_rows(to, input, copies_, row_bytes_, stores_for(packed_.span().size()));
}

impl::RowSumJob::Term MpiExperts::own_term(uint64_t index, uint64_t input_row) const {
  if (compression_.is_on()) return {(own_start_ + index) * packed_bytes_, kPacked};
  return {input_row * row_bytes_, kInput};
}

void MpiExperts::unpack(const std::byte* input, std::byte* output) {
  terms_.clear();
  sums_.clear();
  for (const int rank : ranks_.everyone()) {
    const bool is_own = rank == ranks_.rank();
    const std::span<const uint32_t> rows = incoming_.rows_from(rank);
    copies_.clear();
    for (size_t i = 0; const RouteList::Pair& pair : incoming_.list_from(rank).pairs) {
      const size_t to = rows[i++] * row_bytes_;
      const auto term =
          is_own ? own_term(pair.position, pair.token)
                 : impl::RowSumJob::Term{(received_.starts[rank] + pair.position) * packed_bytes_,
                                         kArrived};
      if (compression_.is_on()) {
        sums_.push_back({to, static_cast<uint32_t>(terms_.size()), 1});
        terms_.push_back(term);
      } else {
        copies_.push_back({static_cast<int64_t>(to), static_cast<int64_t>(term.offset)});
      }
    }
    kernels_.copy_rows(output, is_own ? input : arrived_.span().data(), copies_, row_bytes_,
                       stores_for(workload_.output().size()));
  }
  run_sums(input, output, nullptr);
}

void MpiExperts::sum(const std::byte* input, std::byte* output) {
  const int own = ranks_.rank();
  const auto top_k = static_cast<uint32_t>(shape_.top_k);
  std::vector<uint64_t> next(ranks_.size());
  terms_.clear();
  sums_.clear();
  for (uint32_t pair = 0; const int rank : outgoing_.ranks_of_pairs()) {
    if (pair % top_k == 0) sums_.push_back({pair / top_k * row_bytes_, pair, top_k});
    const uint64_t index = next[rank]++;
    terms_.push_back(rank == own ? own_term(index, incoming_.rows_from(own)[index])
                                 : impl::RowSumJob::Term{
                                       (received_.starts[rank] + index) * packed_bytes_, kArrived});
    terms_.back().weight = pair++;
  }
  run_sums(input, output, workload_.weights().data());
}

void MpiExperts::run_sums(const std::byte* input, std::byte* output, const float* weights) {
  const xfer_dtype type = workload_.variant().output;
  const std::array<const std::byte*, 3> sources = {arrived_.span().data(), packed_.span().data(),
                                                   input};
  kernels_.sum_rows({wire_, workload_.mixture().hidden, sources, terms_, sums_,
                     reinterpret_cast<const std::byte*>(weights), output, type,
                     stores_for(workload_.output().size()), compression_.rotates, type});
}

void MpiExperts::run() {
  if (workload_.dispatches()) route();
  if (workload_.is_input_on_device()) xfer::copy(input_.span(), workload_.input());
  const std::byte* const input =
      (workload_.is_input_on_device() ? input_.span() : workload_.input()).data();
  std::byte* const output =
      (workload_.is_output_on_device() ? output_.span() : workload_.output()).data();
  pack(input);
  all_to_all(packed_.span().data(), sent_, arrived_.span().data(), received_, packed_bytes_);
  workload_.dispatches() ? unpack(input, output) : sum(input, output);
  if (workload_.is_output_on_device()) xfer::copy(workload_.output(), output_.span());
}

}  // namespace xfer::bench
