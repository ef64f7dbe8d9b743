// The launches of jobs that have a table of rows, which goes to the workspace's scratch first.

#include <algorithm>
#include <utility>
#include <vector>

#include "device/gpu/launches.h"
#include "quant/limits.h"

namespace xfer::impl {
namespace {

using kernel::Id;
using Row = StridedJob::Row;

constexpr size_t kEntryBytes = 16;
constexpr size_t kMaxEntries = kGpuScratchBytes / kEntryBytes;

static_assert(kernel::kMaxAxes == StridedJob::kMaxAxes);
static_assert(RowSumJob::kMaxSourcesOnDevice == +kernel::kOperands - kernel::kRowSources);

/// Returns the table's address.
template <class Entry>
std::byte* upload(GpuWorkspace& space, std::span<const Entry> entries, const Kernels& kernels,
                  size_t first = 0) {
  static_assert(sizeof(Entry) == kEntryBytes);
  space.upload(space.scratch() + (first * kEntryBytes), std::as_bytes(entries).data(),
               entries.size_bytes(), kernels);
  return space.scratch();
}

uint64_t blocks_for(uint64_t width) {
  return divide_up(width, uint64_t{kernel::kBlockItems} * kernel::kRun);
}

/// Returns the rows with offsets relative to the first row, stably sorted by destination.
std::vector<Row> sorted_from_origin(std::span<const Row> rows) {
  std::vector<std::pair<int64_t, size_t>> order;
  order.reserve(rows.size());
  for (const Row& row : rows) order.emplace_back(row.to, order.size());
  if (!std::ranges::is_sorted(order)) std::ranges::sort(order);
  std::vector<Row> table;
  table.reserve(rows.size());
  for (const auto& [to, index] : order) {
    table.push_back({to - rows.front().to, rows[index].from - rows.front().from});
  }
  return table;
}

}  // namespace

void launch(GpuWorkspace& space, const StridedJob& job, const Kernels& kernels) {
  kernel::Striding parameters{};
  parameters.run = job.run;
  parameters.row_words = divide_up(job.run, kernel::kWordBytes);
  parameters.type = job.added_as.value_or(XFER_UINT8);
  for (size_t i = job.axes.size(); i-- > 0; ++parameters.axes) {
    parameters.counts[parameters.axes] = job.axes[i].count;
    parameters.to_strides[parameters.axes] = job.axes[i].to_stride;
    parameters.from_strides[parameters.axes] = job.axes[i].from_stride;
    parameters.row_words *= job.axes[i].count;
  }
  if (parameters.row_words == 0) return;

  for (size_t done = 0; done < job.rows.size(); done += kMaxEntries) {
    const auto rows = job.rows.subspan(done, std::min(kMaxEntries, job.rows.size() - done));
    // The job's base addresses may lie outside its memory. A row's addresses never do.
    const Row origin = rows.front();
    kernel::Operands operands{job.to + origin.to, job.from + origin.from};
    if (rows.size() > 1)
      operands[kernel::kRows] = upload<Row>(space, sorted_from_origin(rows), kernels);
    parameters.rows = rows.size();
    launch(space.queue(), job.added_as ? Id::add_rows : Id::copy_rows,
           rows.size() * parameters.row_words, parameters, operands);
  }
}

void launch(GpuWorkspace& space, const RowEncodeJob& job, const Kernels& kernels) {
  const EncodeJob& origin = job.origin;
  const kernel::QuantizingRows parameters{parameters_of(origin), blocks_for(origin.count),
                                          job.output_stride(),
                                          origin.how.format.element_bytes(origin.count)};
  for (size_t done = 0; done < job.rows.size(); done += kMaxEntries) {
    const auto rows = job.rows.subspan(done, std::min(kMaxEntries, job.rows.size() - done));
    kernel::Operands operands{origin.elements + (done * job.output_stride())};
    operands[kernel::kRowTable] = upload(space, rows, kernels);
    operands[kernel::kRowSources] = origin.input;
    launch(space.queue(), origin.how.rotates ? Id::encode_rotated_rows : Id::encode_rows,
           rows.size() * parameters.row_blocks * kernel::kBlockItems, parameters, operands);
  }
}

void launch(GpuWorkspace& space, const RowSumJob& job, const Kernels& kernels) {
  kernel::SummingRows parameters{};
  parameters.width = job.width;
  parameters.row_blocks = blocks_for(job.width);
  parameters.scales_offset = job.input.element_bytes(job.width);
  parameters.element = job.input.element;
  parameters.scale = job.input.scale;
  parameters.group_shift = group_shift_of(job.input);
  parameters.has_spans = job.input.has_spans ? 1 : 0;
  parameters.has_weights = job.weights != nullptr ? 1 : 0;
  parameters.output = job.output_type;
  parameters.limit = largest_of(job.clipped_to);
  kernel::Operands operands{job.output, job.weights};
  std::ranges::copy(job.sources, operands.begin() + kernel::kRowSources);
  for (std::span<const RowSumJob::Sum> rest = job.sums; !rest.empty();) {
    size_t sums = 0;
    size_t terms = 0;
    for (; sums < rest.size() && sums + terms + rest[sums].terms < kMaxEntries; ++sums)
      terms += rest[sums].terms;
    parameters.sums = sums;
    parameters.first_term = rest.front().first_term;
    operands[kernel::kRowTable] = upload(space, rest.first(sums), kernels);
    upload(space, job.terms.subspan(parameters.first_term, terms), kernels, sums);
    launch(space.queue(), job.is_rotated ? Id::sum_rotated_rows : Id::sum_rows,
           sums * parameters.row_blocks * kernel::kBlockItems, parameters, operands);
    rest = rest.subspan(sums);
  }
}

}  // namespace xfer::impl
