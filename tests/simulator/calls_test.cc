// Random jobs on the simulator. Their times are virtual, and so exact.

#include <gmock/gmock.h>

#include "simulator/exercise.h"
#include "simulator/seeds.h"
#include "simulator/simulated_job.h"

namespace xfer::test {
namespace {

using namespace impl;
using namespace std::chrono_literals;
using testing::ElementsAre;

SimulatedJob::Layout draw_layout(Dice& dice) {
  static const Settings defaults = Config().resolve();
  SimulatedJob::Layout layout{{}, defaults};
  const int ranks = 2 + dice.below(dice.one_in(4) ? 9 : 4);
  std::vector<int> first_of_host(dice.one_in(3) ? 1 : 1 + dice.below(ranks), -1);
  for (int rank = 0; rank < ranks; ++rank) {
    int& first = first_of_host[dice.below(first_of_host.size())];
    if (first < 0) first = rank;
    layout.first_ranks.push_back(first);
  }
  if (dice.one_in(3)) {
    // Launchers number the ranks host by host.
    std::ranges::sort(layout.first_ranks);
    const std::vector<int> hosts = layout.first_ranks;
    for (int& first : layout.first_ranks)
      first = static_cast<int>(std::ranges::find(hosts, first) - hosts.begin());
  }
  layout.settings.staging_size = (16 * kKiB * ranks) << dice.below(3);
  layout.settings.chunk_size = kKiB << dice.below(4);
  layout.settings.algorithm = static_cast<Algorithm>(dice.below(7));
  layout.settings.reduction_order = static_cast<ReductionOrder>(dice.below(3));
  layout.settings.timeout = 30s;
  layout.settings.host_copy = HostCopy::kDirect;  // A choice by timing would not follow the seed.
  layout.count_from = dice.one_in(2) ? 0 : (uint64_t{1} << (31 + dice.below(2))) - dice.below(40);
  layout.latency = 20us * (1 << dice.below(8));
  return layout;
}

/// A job that makes a few calls and a barrier, of which each rank stops at its first failure.
class Trial {
 public:
  struct Outcome {
    std::optional<Error> error;
    Time ended;
    std::vector<Time> arrivals;  ///< At each call.
  };

  explicit Trial(uint64_t seed) : dice(seed), layout(draw_layout(dice)), outcomes(size()) {
    std::vector<Exercise> common;
    for (int i = dice.below(6); i >= 0; --i) common.push_back(Exercise::draw(dice, size()));
    common.emplace_back();
    scripts.assign(size(), common);
  }

  int size() const { return static_cast<int>(layout.first_ranks.size()); }

  /// `fault` comes some time after a random rank has begun a random call.
  void run(const std::function<void(SimulatedJob&)>& fault = {}) {
    const std::pair trigger{dice.below(size()), dice.below(scripts[0].size())};
    std::deque<Attempt> attempts;
    SimulatedJob job(dice, layout, [&](Communicator& comm, Scheduler::Actor& actor) {
      Outcome& outcome = outcomes[comm.rank()];
      for (int call = 0; call < std::ssize(scripts[0]) && !outcome.error; ++call) {
        actor.pause(dice.delay(longest_pause));
        outcome.arrivals.push_back(actor.now());
        if (fault && trigger == std::pair(comm.rank(), call)) {
          job.scheduler().at(actor.now() + dice.delay(8 * layout.latency), [&] { fault(job); });
        }
        try {
          attempts.emplace_back(scripts[comm.rank()][call], comm.ranks(), dice.one_in(2))
              .make(comm);
        } catch (const Error& error) {
          outcome.error = error;
        }
      }
      outcome.ended = actor.now();
    });
    if (has_heartbeats) job.start_heartbeats();
    job.run();
    standstills = job.scheduler().standstills();
    for (const Attempt& attempt : attempts) EXPECT_EQ(attempt.flaw(), "");
  }

  void expect_success() const {
    for (const Outcome& outcome : outcomes) {
      if (outcome.error) ADD_FAILURE() << outcome.error->what();
    }
  }

  /// The fault may have come too late to matter to a rank. Returns how many it has ended.
  int expect_named(int culprit, xfer_status status, Time deadline) const {
    int failed = 0;
    for (int rank = 0; rank < size(); ++rank) {
      const auto& error = outcomes[rank].error;
      if (rank == culprit || !error) continue;
      ++failed;
      SCOPED_TRACE(fmt::format("rank {}: {}", rank, error->what()));
      EXPECT_EQ(error->status(), status);
      EXPECT_THAT(error->ranks(), ElementsAre(culprit));
      EXPECT_LE(to_seconds(outcomes[rank].ended - deadline), 0);
    }
    return failed;
  }

  Dice dice;
  SimulatedJob::Layout layout;
  std::vector<std::vector<Exercise>> scripts;
  std::vector<Outcome> outcomes;
  Duration longest_pause = 5ms;  ///< Before each call.
  bool has_heartbeats = false;
  int standstills = 0;
};

TEST(Simulated, CallsAreExactAndNoWakeUpIsLost) {
  for_seeds(1500, [](uint64_t seed) {
    Trial trial(seed);
    trial.run();
    trial.expect_success();
    EXPECT_EQ(trial.standstills, 0);
  });
}

TEST(Simulated, RunsDependOnTheirSeedAlone) {
  const auto arrivals = [](uint64_t seed) {
    Trial trial(seed);
    trial.run();
    return trial.outcomes.back().arrivals;
  };
  for_seeds(30, [&](uint64_t seed) {
    EXPECT_EQ(arrivals(seed), arrivals(seed));
    EXPECT_NE(arrivals(seed), arrivals(seed + 1));
  });
}

TEST(Simulated, ADeathIsNamedWithin200MillisecondsOnAHostAndASecondAcrossHosts) {
  int failed = 0;
  for_seeds(1000, [&](uint64_t seed) {
    Trial trial(seed);
    const int victim = trial.dice.below(trial.size());
    Time time;
    trial.run([&](SimulatedJob& job) {
      time = job.scheduler().now();
      job.kill(victim);
    });
    const bool is_one_host = std::ranges::max(trial.layout.first_ranks) == 0;
    failed += trial.expect_named(victim, XFER_PEER_FAILED, time + (is_one_host ? 200ms : 1s));
  });
  EXPECT_GT(failed, 0);
}

TEST(Simulated, AStopIsOutwaitedOrElseNamedAtTheHeartbeatTimeout) {
  int failed = 0;
  for_seeds(600, [&](uint64_t seed) {
    Trial trial(seed);
    trial.layout.settings.heartbeat_timeout = 500ms;
    const int victim = trial.dice.below(trial.size());
    const bool is_long = !trial.dice.one_in(3);
    Time time;
    trial.run([&](SimulatedJob& job) {
      time = job.scheduler().now();
      job.stop(victim, is_long ? 600ms : 400ms);
    });
    if (!is_long) trial.expect_success();
    failed += trial.expect_named(victim, XFER_PEER_FAILED, time + 550ms);
  });
  EXPECT_GT(failed, 0);
}

TEST(Simulated, DamagedConnectionsHealAndLoseNoByte) {
  for_seeds(800, [](uint64_t seed) {
    Trial trial(seed);
    trial.layout.settings.heartbeat_timeout = 1s;
    trial.has_heartbeats = true;
    trial.run([&](SimulatedJob& job) {
      for (int fault = 0; fault < 6; ++fault) {
        job.scheduler().at(job.scheduler().now() + trial.dice.delay(fault < 3 ? 1ms : 400ms), [&] {
          job.damage_data(trial.dice.below(trial.size()), trial.dice.below(trial.size()),
                          static_cast<SimulatedJob::Damage>(trial.dice.below(4)));
        });
      }
    });
    trial.expect_success();
  });
}

TEST(Simulated, ALinkThatStaysBrokenEndsEveryCallInTimeAndCallsNoRankDead) {
  int failed = 0;
  for_seeds(1000, [&](uint64_t seed) {
    Trial trial(seed);
    const std::vector<int>& hosts = trial.layout.first_ranks;
    const int a = trial.dice.below(trial.size());
    const auto other = std::ranges::find_if(hosts, [&](int host) { return host != hosts[a]; });
    if (other == hosts.end()) return;
    const auto b = static_cast<int>(other - hosts.begin());
    trial.layout.settings.heartbeat_timeout = 1s;
    trial.has_heartbeats = true;
    Time time;
    trial.run([&](SimulatedJob& job) {
      time = job.scheduler().now();
      const int kind = trial.dice.below(5);
      if (kind < 4) job.damage_data(a, b, static_cast<SimulatedJob::Damage>(kind));
      job.reset_control(a, b);
    });
    for (const Trial::Outcome& outcome : trial.outcomes) {
      if (!outcome.error) continue;
      ++failed;
      SCOPED_TRACE(outcome.error->what());
      EXPECT_EQ(outcome.error->status(), XFER_PEER_FAILED);
      EXPECT_THAT(outcome.error->what(), testing::Not(testing::HasSubstr("has ended")));
      // A call that has yet to meet the damage may take a little longer to get there.
      EXPECT_LE(to_seconds(outcome.ended - time), 2);
    }
  });
  EXPECT_GT(failed, 0);
}

TEST(Simulated, RanksThatAreLateByManyHeartbeatTimeoutsAreNoStall) {
  for_seeds(200, [](uint64_t seed) {
    Trial trial(seed);
    trial.layout.settings.heartbeat_timeout = 1s;
    trial.has_heartbeats = true;
    trial.longest_pause = 4s;
    trial.run();
    trial.expect_success();
  });
}

TEST(Simulated, AnAbortEndsAllRanks) {
  int failed = 0;
  for_seeds(600, [&](uint64_t seed) {
    Trial trial(seed);
    const int culprit = trial.dice.below(trial.size());
    Time time;
    trial.run([&](SimulatedJob& job) {
      time = job.scheduler().now();
      job.abort(culprit);
    });
    failed += trial.expect_named(culprit, XFER_ABORTED, time + 200ms);
  });
  EXPECT_GT(failed, 0);
}

TEST(Simulated, AMismatchShowsOnAllRanksWithinTwoSecondsOfTheLastArrival) {
  for_seeds(1500, [](uint64_t seed) {
    Trial trial(seed);
    const size_t call = trial.dice.below(trial.scripts[0].size());
    if (trial.scripts[0][call].is_shift) return;
    const Exercise odd = trial.scripts[0][call].altered(trial.dice, trial.size());
    for (auto& script : trial.scripts) script.emplace_back();
    for (int i = trial.dice.below(trial.size() - 1); i >= 0; --i) {
      trial.scripts[trial.dice.below(trial.size())][call] = odd;
    }
    trial.run();
    Time last_arrival;
    for (const Trial::Outcome& outcome : trial.outcomes) {
      last_arrival =
          std::max(last_arrival, outcome.arrivals[std::min(call, outcome.arrivals.size() - 1)]);
    }
    for (const Trial::Outcome& outcome : trial.outcomes) {
      const Error error = outcome.error.value_or(Error(XFER_OK, "no error"));
      EXPECT_EQ(error.status(), XFER_MISMATCH) << error.what();
      EXPECT_LE(to_seconds(outcome.ended - last_arrival), 2) << error.what();
    }
  });
}

}  // namespace
}  // namespace xfer::test
