#include <boost/algorithm/hex.hpp>
#include <xfer/tensor.hpp>

#include "command/round_timer.h"
#include "reports/table.h"
#include "workloads/data_use.h"
#include "workloads/one_sided.h"

namespace xfer::bench {
namespace {

/// Equal pieces with the same offset on both sides, listed backward so that none can be merged.
std::vector<xfer_piece> cut(uint64_t bytes, uint64_t count) {
  std::vector<xfer_piece> pieces;
  const uint64_t length = bytes / count;
  for (uint64_t index = count; index-- > 0;)
    pieces.push_back({index * length, index * length, length});
  return pieces;
}

xfer_handle exchange(const xfer_handle& own, const OneSidedContext& context) {
  // Job::gather() takes text, so the handle is sent in hexadecimal.
  const std::string text = boost::algorithm::hex(std::string(own.bytes, sizeof own.bytes));
  xfer_handle next{};
  boost::algorithm::unhex(context.job.gather(text)[context.next_rank()], next.bytes);
  return next;
}

/// Checks and times put or get at one size.
class TransferBenchmark {
 public:
  TransferBenchmark(const OneSidedContext& context, Endpoint& endpoint, const Schema& schema,
                    uint64_t bytes)
      : context_(context),
        endpoint_(endpoint),
        is_put_(context.options.operation.pattern == Pattern::kPut),
        is_on_host_(!(is_put_ ? schema.input_on_device : schema.output_on_device)),
        pieces_(cut(bytes, std::clamp<uint64_t>(bytes, 1, context.options.pieces))),
        bytes_(pieces_.size() * pieces_.front().bytes),
        input_(bytes_, context.placement(schema.input_on_device)),
        output_(bytes_, context.placement(schema.output_on_device)),
        handle_(endpoint.expose(Tensor((is_put_ ? output_ : input_).span()), is_put_)),
        remote_(endpoint.attach(exchange(handle_, context))) {}

  /// With `alone`, which is a job of this rank only, rank 0 is the only one to be timed.
  TransferResult measure(Job* alone) {
    TransferResult result{.load = is_put_ ? "put" : "get",
                          .path = remote_.info().path,
                          .bytes = bytes_,
                          .pieces = pieces_.size(),
                          .wrong = check()};
    if (alone == nullptr) {
      time(context_.job, result);
    } else if (context_.job.rank() == 0) {
      time(*alone, result);
      run({.notification = "done"});
    }
    // The owner sleeps, since MPI's barrier would take the core from the thread that serves.
    if (alone != nullptr && context_.job.rank() == 1 % context_.job.size()) {
      for (bool is_done = false; !is_done;) is_done = endpoint_.notification(60).has_value();
    }
    context_.job.barrier();
    endpoint_.revoke(handle_);
    return result;
  }

 private:
  void time(Job& job, TransferResult& result) {
    const TimingOptions& timing = context_.options.timing;
    BenchBuffer from(bytes_, {});
    BenchBuffer to(bytes_, {});
    fill_bytes(from.span(), 0);
    // Only the initiator's own buffer is used between transfers.
    const auto with_use = [this](BenchBuffer& input, BenchBuffer& output, auto transfer) {
      const bool uses = context_.options.fresh_input && is_on_host_;
      return [transfer, written = input.span().first(uses && is_put_ ? bytes_ : 0),
              read = output.span().first(uses && !is_put_ ? bytes_ : 0)] {
        write_each_line(written);
        transfer();
        read_each_line(read);
      };
    };
    RoundTimer own(with_use(input_, output_, [this] { run({}); }), timing, job);
    RoundTimer copier(with_use(from, to, [&] { copy_plainly(to.span(), from.span()); }), timing,
                      job);
    TimingPair timings;
    std::vector<double> post_times;
    for (int64_t round = 0; round < timing.rounds; ++round) {
      const double time = own.round();
      timings.add(time, copier.round());
      post_times.push_back(job.max(time_post()));
    }
    timings.fill_in(result);
    result.post_time = median(post_times);
  }

  void run(const RequestOptions& options) {
    is_put_ ? remote_.write(input_.span(), pieces_, options)
            : remote_.read(output_.span(), pieces_, options);
  }

  double time_post() {
    Request request;
    const impl::Time start = impl::Clock::now();
    run({.request = &request});
    const double seconds = impl::to_seconds(impl::Clock::now() - start);
    request.wait();
    return seconds;
  }

  std::optional<uint64_t> check() {
    Job& job = context_.job;
    const int source = is_put_ ? (job.rank() + job.size() - 1) % job.size() : context_.next_rank();
    uint64_t wrong = 0;
    for (int64_t turn = 0; turn < std::max<int64_t>(context_.options.checks, 1); ++turn) {
      const uint64_t seed = (bytes_ + turn) * job.size();
      fill_bytes(input_.span(), seed + job.rank());
      output_.poison();
      job.barrier();
      run({});
      job.barrier();
      wrong += count_wrong_bytes(output_.span(), seed + source);
    }
    return context_.options.checks > 0 ? std::optional(job.sum(wrong)) : std::nullopt;
  }

  const OneSidedContext& context_;
  Endpoint& endpoint_;
  bool is_put_;
  bool is_on_host_;  ///< Of the initiator's own buffer.
  std::vector<xfer_piece> pieces_;
  uint64_t bytes_;
  BenchBuffer input_;
  BenchBuffer output_;
  xfer_handle handle_;
  Tensor remote_;
};

}  // namespace

void run_transfers(const OneSidedContext& context, CaseResults& report) {
  Endpoint endpoint(context.outside_address().empty() ? "" : "0.0.0.0", context.config());
  std::optional<XferJob> alone;
  if (context.options.one_way) {
    if (auto own = context.job.connect(context.config()).split(context.job.rank()))
      alone.emplace(std::move(*own));
  }
  for (const Schema& schema : context.options.schemas) {
    if (context.job.rank() == 0) print_transfers_heading(report, schema);
    for (const uint64_t bytes : context.options.sizes) {
      TransferResult& result = report.transfers.emplace_back(
          TransferBenchmark(context, endpoint, schema, bytes).measure(alone ? &*alone : nullptr));
      result.schema = schema.name;
      if (context.job.rank() == 0) print_transfer(report.options, result);
    }
  }
}

}  // namespace xfer::bench
