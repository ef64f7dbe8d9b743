#include "device/strided.h"

#include <array>
#include <cstring>
#include <utility>

namespace xfer::impl {
namespace {

using Axis = StridedJob::Axis;

template <class Move>
void walk(std::byte* to, const std::byte* from, std::span<const Axis> axes, const Move& move) {
  const Axis& axis = axes.front();
  for (int64_t step = 0; std::cmp_less(step, axis.count); ++step) {
    if (axes.size() == 1) {
      move(to + step * axis.to_stride, from + step * axis.from_stride);
    } else {
      walk(to + step * axis.to_stride, from + step * axis.from_stride, axes.subspan(1), move);
    }
  }
}

template <class Move>
void for_each_run(const StridedJob& job, const Move& move) {
  for (const StridedJob::Row& row : job.rows) {
    if (job.axes.empty()) {
      move(job.to + row.to, job.from + row.from);
    } else {
      walk(job.to + row.to, job.from + row.from, job.axes, move);
    }
  }
}

template <size_t kBytes>
void copy_elements(const StridedJob& job) {
  for_each_run(job, [](std::byte* to, const std::byte* from) { std::memcpy(to, from, kBytes); });
}

void add_runs(const Kernels& kernels, const StridedJob& job, xfer_dtype type) {
  std::array<Source, 2> terms;
  ReduceJob sum;
  sum.reduction = {Encoding::plain(type), type, XFER_SUM};
  sum.sources = terms;
  sum.count = job.run / bytes_of(type, 1);
  for_each_run(job, [&](std::byte* to, const std::byte* from) {
    terms = {Source{to}, Source{from}};
    sum.output = to;
    kernels.reduce(sum);
  });
}

}  // namespace

void run_strided(const Kernels& kernels, const StridedJob& job) {
  if (job.run == 0) return;
  if (job.added_as) {
    add_runs(kernels, job, *job.added_as);
    return;
  }
  switch (job.run) {
    case 1: copy_elements<1>(job); break;
    case 2: copy_elements<2>(job); break;
    case 4: copy_elements<4>(job); break;
    case 8: copy_elements<8>(job); break;
    default:
      if (job.is_row_copy) {
        kernels.copy_rows(job.to, job.from, job.rows, job.run, job.stores);
        break;
      }
      for_each_run(job, [&](std::byte* to, const std::byte* from) {
        kernels.copy(to, from, job.run, job.stores);
      });
  }
}

}  // namespace xfer::impl
