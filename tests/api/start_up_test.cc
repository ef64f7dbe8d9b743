#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>

#include "support/arrays.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

TEST(StartUp, GivesEachRankItsDevice) {
  run_ranks(18, [](Rank& rank) {
    Config config{{"staging_size", "1M"}};
    if (rank.rank() == 2) config.set("device_id", "9");
    const Communicator comm = rank.connect(config);
    EXPECT_EQ(comm.rank(), rank.rank());
    EXPECT_EQ(comm.size(), 18);
    EXPECT_EQ(comm.device(), rank.rank() == 2 ? 9 : rank.rank() % 16);
    EXPECT_EQ(device_name(comm.device()), "emulated device " + std::to_string(comm.device()));
  });
}

TEST(StartUp, OneRanksWrongSettingFailsAllAndCanBeCorrected) {
  for (const auto& [variable, value, named] :
       {std::tuple{"XFER_DEVICE_ID", "16", "no device 16; choose 0 to 15"},
        {"XFER_ALGORITHM", "ring", "XFER_ALGORITHM: unknown value 'ring'; choose auto"},
        {"XFER_DEVICE_TYPE", "npu", "choose auto, emulated, opencl or cuda"}}) {
    run_ranks(3, [&](Rank& rank) {
      const bool guilty = rank.rank() == 1;
      if (guilty) ::setenv(variable, value, 1);
      EXPECT_THAT(error_of([&] { rank.connect(); }),
                  is_error(guilty ? XFER_INVALID_ARGUMENT : XFER_PEER_FAILED,
                           {named, guilty ? "" : "rank 1 could not start"}));
      ::unsetenv(variable);
      rank.connect().barrier();
    });
  }
}

TEST(StartUp, ASimdLevelThatTheProcessorLacksIsNotReplaced) {
  const std::string foreign = kForeignSimd;
  run_ranks(1, [&](Rank& rank) {
    EXPECT_THAT(error_of([&] { rank.connect({{"simd", foreign}}); }),
                is_error(XFER_UNSUPPORTED, {"lacks " + foreign, "portable"}));
  });
}

TEST(StartUp, RanksMustAgreeOnTheJobsSettingsButNotOnTheirSpelling) {
  run_ranks(3, [](Rank& rank) {
    const bool odd = rank.rank() == 2;
    EXPECT_THAT(error_of([&] { rank.connect({{"chunk_size", odd ? "8K" : "4K"}}); }),
                is_error(XFER_MISMATCH,
                         {"on rank 2 chunk_size is 8 KiB", "on rank 0 chunk_size is 4 KiB"}));
    rank.connect({{"chunk_size", odd ? "4096" : "4K"}}).barrier();
  });
}

TEST(StartUp, RunningOutOfDescriptorsAtAnyPointFailsAllRanksPromptly) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan needs descriptors of its own, and reports falsely without them";
#endif
  run_ranks(4, [](Rank& rank) {
    rlimit before{};
    ::getrlimit(RLIMIT_NOFILE, &before);
    const int lowest_free = ::dup(0);
    ::close(lowest_free);
    int failures = 0;
    for (rlim_t spare = 0;; ++spare) {
      const rlimit tight{lowest_free + spare, before.rlim_max};
      if (rank.rank() == 1) ::setrlimit(RLIMIT_NOFILE, &tight);
      const Error error = error_of([&] { rank.connect({{"staging_size", "1M"}}); });
      ::setrlimit(RLIMIT_NOFILE, &before);
      if (error.status() == XFER_OK) break;
      ++failures;
      ASSERT_THAT(error, is_error(rank.rank() == 1 ? XFER_SYSTEM_ERROR : XFER_PEER_FAILED));
    }
    EXPECT_GT(failures, 4);
  });
}

TEST(StartUp, ARankThatNeverComesIsATimeout) {
  run_ranks(2, [](Rank& rank) {
    if (rank.rank() == 1) return;
    EXPECT_THAT(error_of([&] { rank.connect({{"timeout", "0.1"}}); }),
                is_error(XFER_TIMED_OUT, {"not all 2 ranks arrived within 0.1 s"}));
  });
}

TEST(StartUp, ARankOfAnotherProtocolVersionIsNamed) {
  const xfer_all_gather_fn from_the_future = [](const void* send, void* recv, size_t bytes,
                                                double timeout, void* context) {
    const xfer_status status = Rank::all_gather(send, recv, bytes, timeout, context);
    // After the length of rank 1's report, and the tag of its first field.
    static_cast<char*>(recv)[bytes + 3] = 99;
    return status;
  };
  run_ranks(2, [&](Rank& rank) {
    EXPECT_THAT(error_of([&] { init_all_gather(rank.rank(), 2, from_the_future, &rank); }),
                is_error(XFER_MISMATCH, {"rank 1 speaks protocol version 99"}));
  });
}

TEST(StartUp, ChecksItsOwnArguments) {
  const auto start = [](int rank, int size) {
    return error_of([&] { init_all_gather(rank, size, nullptr, nullptr).barrier(); });
  };
  run_ranks(1, [&](Rank&) {
    EXPECT_THAT(start(0, 1), is_error(XFER_OK));
    EXPECT_THAT(start(1, 1), is_error(XFER_INVALID_ARGUMENT, {"rank is 1; choose 0 to 0"}));
    EXPECT_THAT(start(0, 0), is_error(XFER_INVALID_ARGUMENT, {"size is 0"}));
    EXPECT_THAT(start(0, 2), is_error(XFER_INVALID_ARGUMENT, {"all_gather is null"}));
  });
}

TEST(StartUp, AConfigChangesTheSettingsOfTheProcess) {
  run_ranks(1, [](Rank& rank) {
    void* memory = nullptr;
    ASSERT_EQ(xfer_alloc(&memory, 1, XFER_HOST), XFER_OK);
    rank.connect({{"memory_limit", "8M"}});
    EXPECT_THAT(error_of(xfer_alloc(&memory, 9 << 20, XFER_HOST)),
                is_error(XFER_OUT_OF_MEMORY, {"XFER_MEMORY_LIMIT is 8 MiB"}));
  });
}

}  // namespace
}  // namespace xfer::test
