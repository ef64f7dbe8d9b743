// The simulated cluster, and the library's choices on it.

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "scaling/simulation.h"
#include "support/labels.h"

namespace xfer::test {
namespace {

using namespace impl;
using bench::Cluster;
using enum Algorithm;

constexpr Reduction kFp32{Encoding::plain(XFER_FP32), XFER_FP32, XFER_SUM};
constexpr Reduction kBf16{Encoding::plain(XFER_BF16), XFER_BF16, XFER_SUM};
constexpr Reduction kInt8ToFp32{{XFER_INT8, XFER_FP32, 128}, XFER_FP32, XFER_SUM};

CollectiveDesc all_reduce(uint64_t bytes) { return {Operation::kAllReduce, kFp32, bytes / 4}; }

bench::SimulationResult run(const Cluster& cluster, const CollectiveDesc& desc,
                            const AlgorithmChoice& choice) {
  return simulate(cluster, desc, choice, Config().resolve()).value_or(bench::SimulationResult());
}

AlgorithmChoice choice(const Cluster& cluster, const CollectiveDesc& desc,
                       const Config& config = {}) {
  const Settings settings = config.resolve();
  return choose_algorithm(desc, Topology(0, cluster.first_ranks()), settings,
                          StagingLayout(settings, cluster.size()));
}

/// Only the network's latency and its wires cost anything.
Cluster ideal(int hosts, double latency, double wire) {
  return {.hosts = hosts, .network = {latency, 0, 0, wire}, .operand_byte = 0};
}

TEST(Simulation, ATreeTakesALatencyForEachDoubling) {
  EXPECT_DOUBLE_EQ(run(ideal(64, 1000, 0), all_reduce(8), {kTree}).nanoseconds, 6000);
}

TEST(Simulation, TwoShotsKeepEachLinkBusyWithTwiceTheOthersShare) {
  constexpr double kBytes = 64 << 20;
  const double time = run(ideal(8, 0, 1), all_reduce(64 << 20), {kTwoShot}).nanoseconds;
  EXPECT_GE(time, 2 * kBytes * 7 / 8);
  EXPECT_LT(time, 2 * kBytes * 7 / 8 * 1.1);
}

TEST(Simulation, OversubscriptionSlowsWhatLeavesItsRack) {
  constexpr uint64_t kPart = 1 << 20;
  Cluster cluster = ideal(16, 0, 1);
  cluster.hosts_per_rack = 4;
  cluster.oversubscription = 4;
  // A rack's 4 hosts send to 12 others, over a link as fast as one host's.
  const double time = run(cluster, {Operation::kAllToAll, kFp32, kPart / 4}, {}).nanoseconds;
  EXPECT_GE(time, 48 * kPart);
  EXPECT_LT(time, 48 * kPart * 1.15);
}

void expect_near_the_best(const Cluster& cluster, const CollectiveDesc& desc) {
  const Settings settings = Config().resolve();
  const Topology ranks(0, cluster.first_ranks());
  const StagingLayout layout(settings, cluster.size());
  const AlgorithmChoice chosen = choice(cluster, desc);
  const double time = run(cluster, desc, chosen).nanoseconds;
  ASSERT_GT(time, 0);
  for_each_algorithm(
      desc, ranks, settings.reduction_order, layout, [&](const AlgorithmChoice& rival) {
        // Simulating those would take minutes.
        if (cost_of(rival, desc, ranks, layout) > 4 * time || rival == chosen) return;
        EXPECT_LE(time, 1.25 * run(cluster, desc, rival).nanoseconds) << fmt::format(
            "{} of {} elements on {} ranks: {} (by host: {}) beats {} ({})",
            name_of(desc.operation), desc.count, cluster.size(), name_of(rival.algorithm),
            rival.by_host, name_of(chosen.algorithm), chosen.by_host);
      });
}

LABEL("CostModel.ChoosesWithinAQuarterOfTheSimulatedBest", kLong);
TEST(CostModel, ChoosesWithinAQuarterOfTheSimulatedBest) {
  for (const int hosts : {8, 64}) {
    const Cluster cluster{.hosts = hosts, .ranks_per_host = 8};
    for (const uint64_t bytes : {64, 16 << 10, 256 << 10, 4 << 20}) {
      expect_near_the_best(cluster, all_reduce(bytes));
      expect_near_the_best(cluster, {Operation::kBroadcast, kFp32, bytes / 4, 0});
    }
    expect_near_the_best(cluster, {Operation::kAllGather, kFp32, 2});
  }
}

LABEL("CostModel.GivesARankOf4096FewConnectionsForAnAllReduce", kLong);
TEST(CostModel, GivesARankOf4096FewConnectionsForAnAllReduce) {
  const Cluster cluster{.hosts = 512, .ranks_per_host = 8};
  const auto peers = [&](const CollectiveDesc& desc) {
    return run(cluster, desc, choice(cluster, desc)).network_peers;
  };
  // One for each doubling of the hosts, and a neighbour in rank order, for announcing calls.
  EXPECT_EQ(peers(all_reduce(8)), 10);
  EXPECT_EQ(peers(all_reduce(1 << 20)), 10);
  // A large call has too many messages to simulate, so a shorter one runs its algorithm.
  const AlgorithmChoice large = choice(cluster, {Operation::kQuantAllReduce, kInt8ToFp32, 1 << 22});
  EXPECT_EQ(run(cluster, {Operation::kQuantAllReduce, kInt8ToFp32, 1 << 16}, large).network_peers,
            3);
}

TEST(CostModel, RankOrderSendsAtMostAQuarterMoreThanAnyOrderInALargeCall) {
  Config any_order;
  any_order.set("reduction_order", "any");
  for (const int hosts : {2, 3, 4, 8}) {
    for (const int ranks_per_host : {2, 3, 4, 6, 8}) {
      const Cluster cluster{.hosts = hosts, .ranks_per_host = ranks_per_host};
      for (const Reduction& reduction : {kBf16, kInt8ToFp32}) {
        const CollectiveDesc desc{Operation::kAllReduce, reduction, 1 << 23};
        EXPECT_LE(run(cluster, desc, choice(cluster, desc)).network_bytes,
                  1.25 * run(cluster, desc, choice(cluster, desc, any_order)).network_bytes)
            << describe(reduction.input) << " on " << hosts << " hosts of " << ranks_per_host;
      }
    }
  }
}

}  // namespace
}  // namespace xfer::test
