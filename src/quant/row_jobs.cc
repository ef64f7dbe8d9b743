#include "quant/row_jobs.h"

#include <algorithm>
#include <cstring>

#include "core/os/per_thread.h"
#include "quant/float_mode.h"

namespace xfer::impl {
namespace {

struct Operands {
  std::vector<Source> sources;
  std::vector<float> weights;
  std::vector<std::byte> rotated_back;
};

}  // namespace

template <class Row, class Run>
void Kernels::split_rows(std::span<const Row> rows, size_t bytes, Run run) const {
  const size_t used = std::min(
      {static_cast<size_t>(may_split(bytes) ? threads() : 1), bytes / kSmallestPiece, rows.size()});
  const auto run_piece = [&](size_t piece, size_t pieces) {
    const DefaultFloatMode mode;
    for (size_t i = rows.size() * piece / pieces; i < rows.size() * (piece + 1) / pieces; ++i)
      run(rows[i], i);
  };
  if (used <= 1) return run_piece(0, 1);
  const auto run_own = [&](size_t piece) { run_piece(piece, used); };
  parallel_for(static_cast<int>(used), used, bytes, std::cref(run_own));
}

void Kernels::copy_rows(std::byte* to, const std::byte* from, std::span<const RowOffsets> rows,
                        size_t bytes, Stores stores) const {
  split_rows(rows, 2 * rows.size() * bytes, [&](const RowOffsets& row, size_t /*index*/) {
    copy_(to + row.to, from + row.from, bytes, stores);
  });
}

void Kernels::encode_rows(const RowEncodeJob& job) const {
  const size_t stride = job.output_stride();
  const size_t bytes = job.rows.size() * (bytes_of(job.origin.type, job.origin.count) + stride);
  split_rows(job.rows, bytes, [&](const RowEncodeJob::Row& row, size_t index) {
    EncodeJob own = job.origin;
    own.input += row.offset;
    own.elements += index * stride;
    own.scales += index * stride;
    own.first = row.first;
    encode_here(own);
  });
}

void Kernels::sum_rows(const RowSumJob& job) const {
  const size_t bytes = (job.terms.size() * job.input.bytes(job.width)) +
                       (job.sums.size() * bytes_of(job.output_type, job.width));
  split_rows(job.sums, bytes, [&](const RowSumJob::Sum& sum, size_t /*index*/) {
    sum_row(job, sum.offset, sum.first_term, sum.terms);
  });
}

void Kernels::sum_row(const RowSumJob& job, size_t offset, size_t first_term, size_t terms) const {
  std::byte* const output = job.output + offset;
  if (terms == 0) {
    std::memset(output, 0, bytes_of(job.output_type, job.width));
    return;
  }
  auto& [sources, weights, rotated_back] = per_thread<Operands>();
  sources.clear();
  weights.clear();
  for (const RowSumJob::Term& term : job.terms.subspan(first_term, terms)) {
    const std::byte* const row = job.sources[term.source] + term.offset;
    sources.push_back({row, row + job.input.element_bytes(job.width)});
    if (job.weights != nullptr) {
      std::memcpy(&weights.emplace_back(), job.weights + (term.weight * sizeof(float)),
                  sizeof(float));
    }
  }
  Encoding input = job.input;
  if (job.is_rotated) {
    const size_t stride = job.width * sizeof(float);
    rotated_back.resize(terms * stride);
    for (std::byte* to = rotated_back.data(); Source& source : sources) {
      reduce_by_slabs({{input, XFER_FP32, XFER_SUM},
                       {&source, 1},
                       0,
                       job.width,
                       to,
                       Stores::kCached,
                       std::nullopt,
                       true,
                       job.clipped_to});
      source = {std::exchange(to, to + stride)};
    }
    input = Encoding::plain(XFER_FP32);
  }
  reduce_at_once({{input, job.output_type, XFER_SUM}, sources, 0, job.width, output, job.stores},
                 job.weights != nullptr ? weights.data() : nullptr);
}

}  // namespace xfer::impl
