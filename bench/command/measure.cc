#include "command/measure.h"

#include <cmath>
#include <memory>
#include <optional>

#include "command/round_timer.h"
#include "peers/mpi_baseline.h"
#include "peers/mpi_experts.h"
#include "workloads/data_use.h"

namespace xfer::bench {
namespace {

std::optional<uint64_t> check_results(Workload& workload, bool in_place, int64_t checks, Job& job) {
  if (checks == 0) {
    workload.fill(0, in_place);
    return std::nullopt;
  }
  uint64_t wrong = 0;
  for (int64_t i = 0; i < checks; ++i) {
    const uint64_t seed = workload.bytes() + i;
    workload.fill(seed, in_place);
    job.barrier();
    workload.run(in_place);
    wrong += workload.count_wrong(seed, in_place);
  }
  return job.sum(wrong);
}

/// `judged_run` makes one call on the data, and returns its accuracy.
template <class JudgedRun>
void check_accuracy(xfer_dtype type, uint64_t seed, int64_t checks, Job& job, Measurement& result,
                    JudgedRun judged_run) {
  std::array<Accuracy, kAllTails.size()> totals;
  for (int64_t i = 0; i < checks; ++i) {
    for (size_t kind = 0; kind < totals.size(); ++kind) {
      const Accuracy found = judged_run(LossyData(kAllTails[kind], type, seed + i));
      totals[kind] = {totals[kind].signal + found.signal, totals[kind].noise + found.noise,
                      totals[kind].wrong + found.wrong};
    }
  }
  const auto lowest_snr = [&](const Accuracy& each) {
    return decibels(job.max(each.signal > 0 ? each.noise / each.signal : 0));
  };
  result.wrong = job.sum(totals[0].wrong + totals[1].wrong);
  result.snr = {lowest_snr(totals[0]), lowest_snr(totals[1])};
}

/// Times the two sides in interleaved rounds. `peer_call` is left out without a peer.
template <class OwnCall, class PeerCall>
void time_rounds(OwnCall own_call, PeerCall peer_call, const Options& options, Job& job,
                 Measurement& result) {
  RoundTimer own(std::move(own_call), options.timing, job);
  std::optional<RoundTimer<PeerCall>> other;
  if (options.has_peer()) other.emplace(std::move(peer_call), options.timing, job);

  std::vector<double> times;
  std::vector<double> peer_times;
  std::vector<double> ratios;
  for (int64_t round = 0; round < options.timing.rounds; ++round) {
    times.push_back(own.round());
    if (!other) continue;
    peer_times.push_back(other->round());
    ratios.push_back(peer_times.back() / times.back());
  }
  result.time = median(times);
  if (other) {
    result.peer_time = median(peer_times);
    result.ratio = median(ratios);
  }
}

/// The bytes that this rank has sent so far: in total, and other than through shared memory.
std::array<uint64_t, 2> sent_bytes(const Communicator& comm) {
  std::array<uint64_t, 2> totals{};
  for (int rank = 0; rank < comm.size(); ++rank) {
    const xfer_peer peer = comm.peer(rank);
    totals[0] += peer.bytes_sent;
    if (peer.transport != std::string_view("shm")) totals[1] += peer.bytes_sent;
  }
  return totals;
}

template <class Call>
void count_sent_bytes(const Communicator& comm, Job& job, Row& row, Call call) {
  const std::array before = sent_bytes(comm);
  call();
  const std::array after = sent_bytes(comm);
  row.sent_bytes = job.sum(after[0] - before[0]);
  row.network_bytes = job.sum(after[1] - before[1]);
}

/// Makes the calls of one side, shape after shape.
template <class Side>
class TimedCalls {
 public:
  TimedCalls(bool in_place, const Options& options)
      : in_place_(in_place),
        fresh_input_(options.fresh_input),
        together_(options.timing.posted_together()) {}

  void add(Side& side, const Workload::Arrays& on_host) {
    shapes_.emplace_back(&side, fresh_input_ ? on_host : Workload::Arrays());
  }

  void operator()() {
    const auto& [side, arrays] = shapes_[next_];
    write_each_line(arrays.input);
    write_each_line(arrays.scales);
    together_ == 1 ? side->run(in_place_) : side->run_together(in_place_, together_);
    read_each_line(arrays.output);
    if (++next_ == shapes_.size()) next_ = 0;
  }

 private:
  bool in_place_;
  bool fresh_input_;
  int64_t together_;
  std::vector<std::pair<Side*, Workload::Arrays>> shapes_;
  size_t next_ = 0;
};

/// `peers` has one for each of `shapes`, or is empty.
Measurement measure_one_way(std::span<Workload> shapes,
                            std::span<const std::unique_ptr<Baseline>> peers, bool in_place,
                            const Options& options, Job& job) {
  Measurement result;
  TimedCalls<Workload> own_calls(in_place, options);
  TimedCalls<Baseline> peer_calls(in_place, options);
  for (size_t i = 0; i < shapes.size(); ++i) {
    Workload& workload = shapes[i];
    const uint64_t wrong_before = result.wrong.value_or(0);
    if (workload.variant().compression.is_on() && options.checks > 0) {
      check_accuracy(workload.variant().output, workload.bytes(), options.checks, job, result,
                     [&](const LossyData& data) {
                       workload.fill(data, in_place);
                       job.barrier();
                       workload.run(in_place);
                       return workload.judge(data, in_place);
                     });
    } else {
      result.wrong = check_results(workload, in_place, options.checks, job);
    }
    if (result.wrong) *result.wrong += wrong_before;
    if (workload.variant().compression.is_on() && in_place) workload.zero_input(in_place);

    own_calls.add(workload, workload.host_arrays(in_place));
    if (peers.empty()) continue;
    peers[i]->choose_method(job);
    peer_calls.add(*peers[i],
                   peers[i]->prepare_own_arrays(in_place).value_or(workload.host_arrays(in_place)));
  }
  time_rounds(std::move(own_calls), std::move(peer_calls), options, job, result);
  return result;
}

}  // namespace

Row measure(std::span<Workload> shapes, const Options& options, Job& job) {
  const BufferLocation placement{XFER_HOST, options.user_buffers};
  std::vector<std::unique_ptr<Baseline>> peers;
  for (const Workload& each : shapes) {
    if (options.versus == BaselineKind::kMpi)
      peers.push_back(std::make_unique<MpiBaseline>(each, placement));
    if (options.versus == BaselineKind::kMemcpy)
      peers.push_back(std::make_unique<MemcpyBaseline>(each, placement));
    if (options.versus == BaselineKind::kUserBuffers)
      peers.push_back(std::make_unique<UserBuffersBaseline>(each));
  }
  Workload& workload = shapes.front();
  Row row{workload.bytes(), workload.layout().count, workload.layout().bus_factor,
          measure_one_way(shapes, peers, false, options, job)};
  if (workload.can_run_in_place()) {
    row.in_place = measure_one_way(shapes, peers, true, options, job);
  }
  count_sent_bytes(workload.comm(), job, row, [&] { workload.run(false); });
  return row;
}

Row measure(ExpertWorkload& workload, const Options& options, Job& job) {
  const xfer_dtype type = workload.variant().output;
  const uint64_t pairs = workload.ids().size();
  Row row{impl::bytes_of(type, pairs * options.mixture.hidden), pairs / options.mixture.top_k,
          (job.size() - 1.0) / job.size()};
  row.load = job.max(static_cast<double>(workload.rows())) / static_cast<double>(pairs);
  std::optional<MpiExperts> peer;
  if (options.has_peer()) peer.emplace(workload, BufferLocation{XFER_HOST, options.user_buffers});

  const auto judged = [&](auto& side, const LossyData& data) {
    workload.fill(data);
    job.barrier();
    side.run();
    return workload.judge(data);
  };
  Measurement& result = row.out_of_place;
  const auto normal = [&](int64_t check) {
    return LossyData(Tails::kNormal, type, row.bytes + check);
  };
  if (options.checks == 0) {
    workload.fill(normal(0));
  } else if (workload.variant().compression.is_on()) {
    check_accuracy(type, row.bytes, options.checks, job, result,
                   [&](const LossyData& data) { return judged(workload, data); });
  } else {
    uint64_t wrong = 0;
    for (int64_t i = 0; i < options.checks; ++i) wrong += judged(workload, normal(i)).wrong;
    result.wrong = job.sum(wrong);
  }
  // The peer is more than one call of MPI, so it is checked too.
  if (peer && result.wrong) *result.wrong += job.sum(judged(*peer, normal(0)).wrong);

  const auto with_data_use = [&](auto& side) {
    if (options.fresh_input && !workload.is_input_on_device()) write_each_line(workload.input());
    side.run();
    if (options.fresh_input && !workload.is_output_on_device()) read_each_line(workload.output());
  };
  time_rounds([&] { with_data_use(workload); }, [&] { with_data_use(*peer); }, options, job,
              result);
  count_sent_bytes(workload.comm(), job, row, [&] { workload.run(); });
  return row;
}

}  // namespace xfer::bench
