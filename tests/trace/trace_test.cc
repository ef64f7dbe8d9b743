#include <fcntl.h>
#include <sched.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/os/file_descriptor.h"
#include "support/fork.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

using nlohmann::json;
using testing::ElementsAre;

class Tracing : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  json trace_in(const std::string& file) const {
    return json::parse(std::ifstream(folder + "/" + file));
  }

  std::vector<json> calls_of(int rank) const {
    const json trace = trace_in("rank" + std::to_string(rank) + ".json");
    std::vector<json> calls;
    for (json event : trace["traceEvents"]) {
      if (event.value("cat", "") != "xfer") continue;
      event["time_of_day"] =
          trace["baseTimeNanoseconds"].get<double>() / 1000 + event["ts"].get<double>();
      calls.push_back(event);
    }
    return calls;
  }

  Config traced() const { return {{"trace", folder}}; }

  const std::string folder = testing::TempDir() + "xfer trace " + std::to_string(::getpid());
};

TEST_F(Tracing, DescribesEachCallAndSplitsItsTime) {
  run_ranks(2, [&](Rank& rank) {
    Communicator comm = rank.connect(traced());
    std::vector<float> values(100'000, 1);
    if (rank.rank() == 1) sleep_for_ms(300);
    comm.all_reduce(values, XFER_MAX);
    comm.broadcast(values, 1);
    rank.rank() == 0 ? comm.send(values, 1, 7) : comm.recv(values, 0, 7);
  });
  const std::vector<json> calls = calls_of(0);
  ASSERT_EQ(calls.size(), 3);
  const json& first = calls[0]["args"];
  EXPECT_EQ(calls[0]["name"], "all_reduce");
  EXPECT_EQ(first["group"], calls_of(1)[0]["args"]["group"]);
  EXPECT_EQ(first["seq"], 1);
  EXPECT_EQ(first["bytes"], 400'000);
  EXPECT_EQ(first["format"], "fp32");
  EXPECT_EQ(first["op"], "max");
  EXPECT_EQ(first["transport"], "shm");
  EXPECT_NE(first["algorithm"], "");
  EXPECT_GT(first["wait_us"], 100'000);
  EXPECT_GT(first["kernel_us"], 0);
  EXPECT_NEAR(first["wait_us"].get<double>() + first["transfer_us"].get<double>() +
                  first["kernel_us"].get<double>(),
              calls[0]["dur"].get<double>(), 0.002);
  EXPECT_EQ(calls[1]["args"]["root"], 1);
  EXPECT_EQ(calls[1]["args"]["seq"], 2);
  EXPECT_EQ(calls[2]["name"], "send");
  EXPECT_EQ(calls[2]["args"]["peer"], 1);
  EXPECT_EQ(calls[2]["args"]["tag"], 7);
  EXPECT_EQ(first["sent"], 400'000);
  EXPECT_FALSE(first.contains("sent_remote"));
}

TEST_F(Tracing, GivesTheFormatAndTheOutputTypeOfQuantizedData) {
  run_ranks(2, [&](Rank& rank) {
    Communicator comm = rank.connect(traced());
    std::vector<float> values(128, 1);
    const Compression how("mxfp8");
    check(xfer_compressed_all_reduce(values.data(), values.data(), values.size(), XFER_FP32,
                                     XFER_SUM, &how, comm.get(), nullptr));
  });
  const json arguments = calls_of(0).at(0)["args"];
  EXPECT_EQ(arguments.value("format", ""), "mxfp8");
  EXPECT_EQ(arguments.value("output_dtype", ""), "fp32");
}

TEST_F(Tracing, CountsTheBytesThatWereReallySentAndSamplesTheLinks) {
  constexpr int kCount = 1 << 16;
  run_ranks(3, [&](Rank& rank) {
    Communicator comm = rank.connect(
        traced().set("host_id", std::to_string(rank.rank())).set("algorithm", "one_shot"));
    std::vector<float> values(kCount, 1);
    const Compression how("mxfp8");
    check(xfer_compressed_all_reduce(values.data(), values.data(), values.size(), XFER_FP32,
                                     XFER_SUM, &how, comm.get(), nullptr));
    if (rank.rank() == 0) comm.send(values, 1);
    if (rank.rank() == 1) comm.recv(values, 0);
  });
  const std::vector<json> calls = calls_of(0);
  ASSERT_EQ(calls.size(), 2);
  // To each of two peers, a byte for each element and one for each 32.
  constexpr int kEncoded = kCount + (kCount / 32);
  EXPECT_EQ(calls[0]["args"]["bytes"], 4 * kCount);
  EXPECT_EQ(calls[0]["args"]["sent"], 2 * kEncoded);
  EXPECT_EQ(calls[0]["args"]["sent_remote"], 2 * kEncoded);
  EXPECT_EQ(calls[1]["args"]["sent"], 4 * kCount);
  EXPECT_EQ(calls_of(1)[1]["args"]["sent"], 0);

  std::map<int, int> received;
  const json trace = trace_in("rank2.json");
  for (const json& event : trace["traceEvents"]) {
    if (event.value("cat", "") != "xfer_link") continue;
    received[event["args"]["peer"]] += event["args"]["bytes"].get<int>();
  }
  EXPECT_THAT(received, ElementsAre(testing::Pair(0, kEncoded), testing::Pair(1, kEncoded)));
}

LABEL("Tracing.TakesTheCallsOfSeveralGroupsAndThreads", kThreads);
TEST_F(Tracing, TakesTheCallsOfSeveralGroupsAndThreads) {
  run_ranks(2, [&](Rank& rank) {
    Communicator comm = rank.connect(traced());
    Communicator reversed = comm.create_group({1, 0});
    const std::jthread other([&] {
      for (int call = 0; call < 3000; ++call) reversed.barrier();
    });
    for (int call = 0; call < 3000; ++call) comm.barrier();
  });
  std::map<std::string, int> counts;
  for (const json& call : calls_of(1)) {
    ASSERT_EQ(call["args"]["seq"], ++counts[call["args"]["group"]]);
  }
  EXPECT_THAT(counts,
              ElementsAre(testing::Pair(testing::_, 3000), testing::Pair(testing::_, 3000)));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 2);
}

/// Puts this process's steady clock ahead. It must have one thread.
bool skew_clock(int seconds) {
  if (::unshare(CLONE_NEWTIME) != 0) return false;
  std::ofstream("/proc/self/timens_offsets") << "monotonic " << seconds << " 0\n";
  const impl::FileDescriptor space(::open("/proc/self/ns/time_for_children", O_RDONLY), "opening");
  return ::setns(space.get(), CLONE_NEWTIME) == 0;
}

TEST_F(Tracing, AlignsClocksThatDiffer) {
  const pid_t probe = ::fork();
  if (probe == 0) ::_exit(skew_clock(1) ? 0 : 1);
  int status = 0;
  ::waitpid(probe, &status, 0);
  if (status != 0) GTEST_SKIP() << "a time namespace needs root";

  run_ranks(4, [&](Rank& rank) {
    ASSERT_TRUE(skew_clock(1000 * rank.rank()));
    Communicator comm = rank.connect(traced().set("host_id", std::to_string(rank.rank() / 2)));
    comm.barrier();
  });
  for (int rank = 1; rank < 4; ++rank) {
    EXPECT_NEAR(calls_of(rank)[0]["time_of_day"].get<double>(),
                calls_of(0)[0]["time_of_day"].get<double>(), 20e6);
  }
}

TEST_F(Tracing, WorksOnSomeRanksAloneAndOverwritesNothing) {
  for (int run = 0; run < 2; ++run) {
    run_ranks(3,
              [&](Rank& rank) { rank.connect(rank.rank() == 2 ? traced() : Config()).barrier(); });
  }
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 2);
  EXPECT_NE(trace_in("rank2.json")["xfer"]["pid"], trace_in("rank2.1.json")["xfer"]["pid"]);
}

TEST_F(Tracing, EndsAtItsLimitAndCountsWhatIsLeftOut) {
  constexpr int kCalls = 20'000;
  run_ranks(1, [&](Rank& rank) {
    Communicator comm = rank.connect(traced().set("trace_size", "1M"));
    for (int call = 0; call < kCalls; ++call) comm.barrier();
  });
  EXPECT_LT(std::filesystem::file_size(folder + "/rank0.json"), (1 << 20) + 100);
  EXPECT_GT(calls_of(0).size(), 1000);
  EXPECT_EQ(calls_of(0).size() + trace_in("rank0.json")["droppedCalls"].get<size_t>(), kCalls);
}

LABEL("Tracing.KeepsABurstWholeAndInOrder", kThreads);
TEST_F(Tracing, KeepsABurstWholeAndInOrder) {
  constexpr int kCalls = 30'000;
  run_ranks(1, [&](Rank& rank) {
    Communicator comm = rank.connect(traced());
    for (int call = 0; call < kCalls; ++call) {
      comm.barrier();
      if (call % 2500 == 0) sleep_for_ms(10);
    }
  });
  std::ifstream file(folder + "/rank0.json");
  int found = 0;
  for (std::string line; std::getline(file, line);) {
    const size_t at = line.find("\"seq\":");
    if (at == std::string::npos) continue;
    ASSERT_EQ(std::stoi(line.substr(at + 6)), ++found);
  }
  EXPECT_EQ(found, kCalls);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
}

TEST_F(Tracing, LeavesAWholeFileWhenARankIsKilled) {
  run_ranks(2,
            [&](Rank& rank) {
              Communicator comm = rank.connect(traced());
              comm.barrier();
              if (rank.rank() == 1) {
                for (std::string text; text.find("barrier") == std::string::npos;
                     sleep_for_ms(10)) {
                  std::getline(std::ifstream(folder + "/rank1.json"), text, '\0');
                }
                rank.meet();
                std::raise(SIGKILL);
              }
              rank.meet();
              EXPECT_NE(error_of([&] { comm.barrier(); }).status(), XFER_OK);
            },
            {1});
  EXPECT_EQ(calls_of(1).size(), 1);
  EXPECT_EQ(trace_in("rank1.json")["finished"], false);
  EXPECT_EQ(trace_in("rank0.json")["finished"], true);
  ASSERT_EQ(calls_of(0).size(), 2);
  EXPECT_EQ(calls_of(0)[1]["args"]["failed"], true);
}

TEST_F(Tracing, IsNotWrittenByAForkedChild) {
  run_ranks(1, [&](Rank& rank) {
    Communicator comm = rank.connect(traced());
    comm.barrier();
    const pid_t child = fork_among_threads();
    if (child == 0) std::exit(0);
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_TRUE(WIFEXITED(status));
    comm.barrier();
  });
  EXPECT_EQ(calls_of(0).size(), 2);
}

TEST_F(Tracing, NamesAFolderThatCannotBeWritten) {
  run_ranks(1, [](Rank& rank) {
    EXPECT_THAT(error_of([&] { rank.connect({{"trace", "/dev/null/traces"}}); }),
                is_error(XFER_INVALID_ARGUMENT, {"XFER_TRACE", "/dev/null/traces"}));
  });
}

}  // namespace
}  // namespace xfer::test
