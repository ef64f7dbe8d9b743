#include "command/sweep.h"

#include "command/measure.h"
#include "reports/table.h"

namespace xfer::bench {
namespace {

/// `size` is in bytes, or in tokens for dispatch and combine.
Row measure_row(const Options& options, const Series& series, uint64_t size, Job& job,
                Communicator& comm) {
  const BufferLocation input{series.schema.input_on_device ? comm.device() : XFER_HOST,
                             options.user_buffers,
                             series.variant.input.element_bytes(options.unalign)};
  const BufferLocation output{series.schema.output_on_device ? comm.device() : XFER_HOST,
                              options.user_buffers,
                              impl::bytes_of(series.variant.output, options.unalign)};
  if (options.operation.is_routed()) {
    ExpertWorkload workload(comm, options, series.variant, size, input, output);
    return measure(workload, options, job);
  }
  // An element for each rank changes the count of every operation.
  const uint64_t step = series.variant.input.element_bytes(job.size());
  std::vector<Workload> shapes;
  shapes.reserve(options.shapes);
  for (int64_t i = 0; i < options.shapes; ++i) {
    shapes.emplace_back(comm, options.operation, series.variant, size + (i * step), input, output);
  }
  return measure(shapes, options, job);
}

PairResult measure_pair(const Options& options, int first, int second, Job& job,
                        Communicator& comm) {
  PairResult pair{{first, second}, {comm.peer(first).host, comm.peer(second).host}};
  if (job.rank() == first || job.rank() == second) {
    XferJob both(comm.create_group({first, second}));
    Communicator link = both.connect({});
    const Series series{options.schemas.front(), options.variants.front()};
    const Row small = measure_row(options, series, options.sizes.front(), both, link);
    const Row large = measure_row(options, series, options.sizes.back(), both, link);
    pair.transport = link.peer(1 - link.rank()).transport;
    pair.latency = small.out_of_place.time;
    pair.bandwidth = large.bus_bandwidth(large.out_of_place);
    pair.wrong = job.rank() == first ? small.wrong() + large.wrong() : 0;
  }
  pair.transport = job.gather(pair.transport)[first];
  pair.latency = job.max(pair.latency);
  pair.bandwidth = job.max(pair.bandwidth);
  pair.wrong = job.sum(pair.wrong);
  return pair;
}

}  // namespace

std::vector<Series> sweep(const Options& options, Job& job, Communicator& comm) {
  const bool prints = job.rank() == 0;
  std::vector<Series> all;
  for (const Schema& schema : options.schemas) {
    for (const Variant& variant : options.variants) {
      Series& series = all.emplace_back(Series{schema, variant});
      if (prints) print_heading(options, series);
      for (const uint64_t size :
           options.operation.is_routed() ? options.mixture.tokens : options.sizes) {
        series.rows.push_back(measure_row(options, series, size, job, comm));
        if (prints) print_row(options, series, series.rows.back());
      }
      if (prints) print_summary(options, series);
    }
  }
  if (prints) print_closing(options, all);
  return all;
}

std::vector<PairResult> sweep_pairs(const Options& options, Job& job, Communicator& comm) {
  const bool prints = job.rank() == 0;
  if (prints) print_pairs_heading(options);
  std::vector<PairResult> pairs;
  for (int first = 0; first < job.size(); ++first) {
    for (int second = first + 1; second < job.size(); ++second) {
      pairs.push_back(measure_pair(options, first, second, job, comm));
      if (prints) print_pair(options, pairs.back());
    }
  }
  if (prints) print_slowest(options, pairs);
  return pairs;
}

}  // namespace xfer::bench
