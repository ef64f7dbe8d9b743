// Cuts large jobs into pieces for the compute threads. A piece begins a group and a span, which are
// independent, so the bits do not depend on the cut.

#include <algorithm>
#include <cstring>
#include <mutex>

#include "core/os/per_thread.h"
#include "quant/float_mode.h"
#include "quant/kernels.h"
#include "quant/limits.h"

namespace xfer::impl {
namespace {

/// Several pieces for each thread even out threads that start late or run slowly.
constexpr size_t kLargestPiece = kMiB;

struct PieceSources : std::vector<Source> {};

}  // namespace

ReduceJob ReduceJob::part(uint64_t start, uint64_t length, std::vector<Source>& storage) const {
  if (reduction.input.is_nvfp4()) {
    // The sources stay at the tensor scale.
    ReduceJob job = *this;
    job.skip = std::max(start, skip);
    job.count = start + length - job.skip;
    job.output += bytes_of(reduction.output, job.skip - skip);
    return job;
  }
  storage.clear();
  for (const auto& [elements, scales] : sources) {
    storage.push_back({elements + reduction.input.element_bytes(start),
                       scales + reduction.input.scale_bytes(start)});
  }
  ReduceJob job = *this;
  job.sources = storage;
  job.skip = start == 0 ? skip : 0;
  job.count = length - job.skip;
  job.output += bytes_of(reduction.output, start + job.skip - skip);
  if (partial != nullptr) job.partial += bytes_of(partial_type_of(reduction), start);
  return job;
}

EncodeJob EncodeJob::part(uint64_t start, uint64_t most) const {
  EncodeJob job = *this;
  job.input += bytes_of(type, start);
  job.count = std::min(count - start, most);
  job.first += start;
  if (residual != nullptr) job.residual += start * sizeof(float);
  if (how.is_on()) {
    job.elements += how.format.element_bytes(start);
    job.scales += how.format.scale_offset(start);
  }
  return job;
}

/// Calls `run` with the start and the length of each piece of `count` elements.
template <class Run>
void Kernels::split(uint64_t count, size_t bytes, Run run) const {
  const int used = static_cast<int>(std::min<size_t>(threads(), bytes / kSmallestPiece));
  if (used <= 1) return run(0, count);
  const uint64_t length =
      round_up(divide_up(count, std::max<size_t>(used, bytes / kLargestPiece)), kTensorSpan);
  const auto run_piece = [&](size_t piece) {
    run(piece * length, std::min(length, count - (piece * length)));
  };
  parallel_for(used, divide_up(count, length), bytes, std::cref(run_piece));
}

void Kernels::split_reduce(const ReduceJob& job) const {
  const size_t bytes = (job.sources.size() * job.reduction.input.bytes(job.count)) +
                       bytes_of(job.reduction.output, job.count);
  split(job.skip + job.count, bytes, [&](uint64_t start, uint64_t count) {
    reduce_here(job.part(start, count, per_thread<PieceSources>()));
  });
}

void Kernels::split_encode(const EncodeJob& job) const {
  const size_t residual = job.residual == nullptr ? 0 : job.count * sizeof(float);
  split(job.count, bytes_of(job.type, job.count) + residual + job.count,
        [&](uint64_t start, uint64_t count) { encode_here(job.part(start, count)); });
}

void Kernels::encode_in_two_passes(EncodeJob job) const {
  if (job.count == 0) return;
  const DefaultFloatMode mode;
  std::mutex mutex;
  float largest = 0;
  split(job.count, bytes_of(job.type, job.count), [&](uint64_t start, uint64_t count) {
    const float found = largest_magnitude(job.part(start, count));
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, found);
  });
  job.tensor_scale = tensor_scale_for(largest);
  std::memcpy(job.scales, &job.tensor_scale, kTensorScaleBytes);
  encode_in_one_pass(job);
}

void Kernels::split_copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) const {
  split(bytes, 2 * bytes,
        [&](uint64_t start, uint64_t count) { copy_(to + start, from + start, count, stores); });
}

}  // namespace xfer::impl
