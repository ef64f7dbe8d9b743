#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

using testing::ElementsAre;

[[noreturn]] void all_reduce_forever(Communicator& comm, size_t count) {
  const Buffer<float> send(count);
  std::vector<float> recv(count);
  for (;;) comm.all_reduce(send, recv);
}

struct Disagreement {
  const char* name;
  xfer_status (*odd_call)(void* in, void* scales, void* out, xfer_comm* comm);
  const char* shown;
};

xfer_status usual_call(void* in, void* scales, void* out, xfer_comm* comm) {
  return xfer_quant_all_reduce(in, scales, out, 1000, kInt8, XFER_FP32, XFER_SUM, comm, nullptr);
}

template <uint64_t kCount, xfer_quant kFormat, xfer_dtype kOutput, xfer_op kOp>
xfer_status odd_call(void* in, void* scales, void* out, xfer_comm* comm) {
  return xfer_quant_all_reduce(in, scales, out, kCount, kFormat, kOutput, kOp, comm, nullptr);
}

constexpr std::array<Disagreement, 9> kDisagreements = {{
    {"count", odd_call<999, kInt8, XFER_FP32, XFER_SUM>, "999 int8"},
    {"empty", odd_call<0, kInt8, XFER_FP32, XFER_SUM>, "passed 0 int8"},
    {"algorithm", odd_call<200000, kInt8, XFER_FP32, XFER_SUM>, "200000 int8"},
    {"op", odd_call<1000, kInt8, XFER_FP32, XFER_MAX>, "op max"},
    {"output", odd_call<1000, kInt8, XFER_BF16, XFER_SUM>, "output bf16"},
    {"element", odd_call<1000, xfer_quant{XFER_E4M3, XFER_FP32, 128}, XFER_FP32, XFER_SUM>, "e4m3"},
    {"group", odd_call<1000, xfer_quant{XFER_INT8, XFER_FP32, 32}, XFER_FP32, XFER_SUM>,
     "groups of 32"},
    {"operation",
     [](void* in, void*, void* out, xfer_comm* comm) {
       return xfer_all_reduce(in, out, 1000, XFER_INT8, XFER_SUM, comm, nullptr);
     },
     "called all_reduce #2"},
    {"barrier", [](void*, void*, void*, xfer_comm* comm) { return xfer_barrier(comm, nullptr); },
     "called barrier #2"},
}};

class Mismatch : public testing::TestWithParam<Disagreement> {};

INSTANTIATE_TEST_SUITE_P(In, Mismatch, testing::ValuesIn(kDisagreements),
                         [](const auto& each) { return each.param.name; });

LABEL("Mismatch", kAnyTransport);

TEST_P(Mismatch, FailsEveryRankAndShowsBothSides) {
  run_connected(8, [](Communicator& comm) {
    Buffer<std::byte> in(kMiB);
    Bytes scales(kMiB);
    Bytes out(kMiB);
    comm.barrier();
    const auto call = comm.rank() == 5 ? GetParam().odd_call : usual_call;
    EXPECT_THAT(error_of(call(in.data(), scales.data(), out.data(), comm.get())),
                is_error(XFER_MISMATCH, {"#2", "rank 5", GetParam().shown}));
    EXPECT_THAT(error_of([&] { comm.barrier(); }), is_error(XFER_MISMATCH, {GetParam().shown}));
  });
}

LABEL("UnevenMismatch", kAnyTransport | kWaits);

TEST(UnevenMismatch, ThatOnlyRanksWhoHaveLeftTheCallCouldSeeStillEndsIt) {
  run_ranks(4, [](Rank& rank) {
    Communicator comm = rank.connect({{"algorithm", "one_shot"}});
    // Rank 2 waits for rank 0, which sends to rank 1. Only ranks 0 and 1 follow one that differs.
    std::array value = {1};
    const Error error = error_of([&] { comm.reduce(value, value, rank.rank() == 0 ? 1 : 2); });
    if (rank.rank() == 2) {
      EXPECT_THAT(error, is_error(XFER_MISMATCH, {"root 1", "root 2"}));
    }
    rank.meet();
    EXPECT_THAT(error_of([&] { comm.barrier(); }), is_error(XFER_MISMATCH));
  });
}

LABEL("Deadline", kAnyTransport | kWaits);

TEST(Deadline, NamesTheRankThatDidNotArriveAndTellsItToo) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm = rank.connect({{"timeout", rank.rank() == 0 ? "2" : "100"}});
    comm.barrier();
    if (rank.rank() == 2) rank.meet();
    const Error error = error_of([&] { comm.barrier(); });
    if (rank.rank() != 2) rank.meet();
    EXPECT_THAT(error, is_error(XFER_TIMED_OUT, {"barrier #2", "2 s", "rank 2 did not arrive",
                                                 "last made barrier #1"}));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
  });
}

TEST(Deadline, NamesARankThatWasStoppedInTheCall) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect({{"timeout", rank.rank() == 0 ? "2" : "100"}});
    const auto stop = std::jthread([&] {
      sleep_for_ms(50);
      if (rank.rank() == 0) ::kill(rank.pid_of(1), SIGSTOP);
    });
    const Error error = error_of([&] { all_reduce_forever(comm, 1 << 20); });
    if (rank.rank() == 0) ::kill(rank.pid_of(1), SIGCONT);
    EXPECT_THAT(error, is_error(XFER_TIMED_OUT, {"rank 1"}));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
  });
}

TEST(Deadline, CoversSendAndReceive) {
  for (const bool sends : {false, true}) {
    run_ranks(2, [&](Rank& rank) {
      Communicator comm = rank.connect({{"timeout", "2"}});
      Bytes buffer(kMiB);
      if (rank.rank() == 0) {
        EXPECT_THAT(error_of([&] { sends ? comm.send(buffer, 1, 4) : comm.recv(buffer, 1, 4); }),
                    is_error(XFER_TIMED_OUT,
                             {sends ? "rank 1 did not receive" : "rank 1 did not send", "tag 4"}));
      }
      rank.meet();
    });
  }
}

// Rank 0 has done its part of the call, so its abort spares that.
TEST(Deadline, OfACallThatAFailureHasSparedComesSoonAfter) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm = rank.connect({{"heartbeat_timeout", "2"}, {"algorithm", "one_shot"}});
    comm.set_timeout(1000);  // Past the meeting's own limit.
    std::array value = {1};
    comm.barrier();
    if (rank.rank() == 0) {
      comm.reduce(value, value, 1);
      sleep_for_ms(300);
      comm.abort();
    } else if (rank.rank() == 1) {
      EXPECT_THAT(error_of([&] { comm.reduce(value, value, 1); }), is_error(XFER_ABORTED));
    }
    rank.meet();
  });
}

LABEL("Abort", kAnyTransport | kThreads);

TEST(Abort, FromAnotherThreadEndsTheCallsOfAllRanks) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm = rank.connect();
    EXPECT_FALSE(comm.error());
    rank.meet();
    const auto watchdog = std::jthread([&] {
      sleep_for_ms(50);
      if (rank.rank() == 1) comm.abort();
    });
    // Nobody sends to rank 0, and so it never joins the barrier.
    Bytes buffer(8);
    const Error error = error_of([&] { rank.rank() == 0 ? comm.recv(buffer, 2) : comm.barrier(); });
    EXPECT_THAT(error, is_error(XFER_ABORTED, {"rank 1 aborted"}));
    EXPECT_THAT(comm.error().value_or(Error(XFER_OK, "")).ranks(), ElementsAre(1));
  });
}

TEST(Abort, ReachesARankWhoseNoticesHaveOverflowed) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect({{"timeout", "20"}});
    rank.meet();
    if (rank.rank() == 0) {
      ::kill(rank.pid_of(1), SIGSTOP);
      sleep_for_ms(100);
      for (int i = 0; i < 3000; ++i) xfer_comm_refuse(comm.get(), "to fill the socket");
      comm.abort();
      ::kill(rank.pid_of(1), SIGCONT);
    } else {
      const Error error = error_of([&] { comm.recv(Bytes(8), 0); });
      EXPECT_THAT(error.status(), testing::AnyOf(XFER_PEER_FAILED, XFER_ABORTED));
      EXPECT_THAT(error.ranks(), ElementsAre(0));
    }
    rank.meet();
  });
}

TEST(Abort, EndsCallsThatAreMovingData) {
  run_connected(2, [](Communicator& comm) {
    const auto watchdog = std::jthread([&] {
      sleep_for_ms(100);
      if (comm.rank() == 0) comm.abort();
    });
    EXPECT_THAT(error_of([&] { all_reduce_forever(comm, 1 << 22); }), is_error(XFER_ABORTED));
  });
}

TEST(Abort, AfterItsLastCallDoesNotUndoThatCallOnASlowerRank) {
  run_ranks(4, [](Rank& rank) {
    for (int round = 0; round < 25; ++round) {
      Communicator comm = rank.connect({{"staging_size", "1M"}});
      std::vector<int> values(50000, 1);
      comm.all_reduce(values);
      comm.abort();
      EXPECT_EQ(values.back(), 4);
    }
  });
}

LABEL("FailedCall", kWaits);

// The reader is stopped with the lender's message waiting for it. The lender gives up and reuses
// its buffer. The reader then wakes, finds all that it needs, and must not trust it.
TEST(FailedCall, ASleeperThatReadsReusedMemoryGetsAnErrorAndNotAResult) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect({{"timeout", rank.rank() == 0 ? "2" : "100"},
                                      {"algorithm", "one_shot"},
                                      {"host_copy", "direct"}});
    Buffer<int> is_zero_copy(4096);
    std::vector<int> own(4096, 1);
    std::vector<int> sum(4096);
    std::ranges::fill(is_zero_copy, 1);
    comm.all_reduce(is_zero_copy, sum);
    if (rank.rank() == 1) {
      EXPECT_THAT(error_of([&] { comm.all_reduce(own, sum); }), is_error(XFER_TIMED_OUT));
      return;
    }
    sleep_for_ms(300);
    ::kill(rank.pid_of(1), SIGSTOP);
    sleep_for_ms(100);
    EXPECT_THAT(error_of([&] { comm.all_reduce(is_zero_copy, sum); }),
                is_error(XFER_TIMED_OUT, {"rank 1"}));
    std::ranges::fill(is_zero_copy, 99);
    std::ranges::fill(sum, 7);
    ::kill(rank.pid_of(1), SIGCONT);
    sleep_for_ms(200);
    EXPECT_THAT(sum, testing::Each(7)) << "written after the call had failed";
  });
}

LABEL("Death", kAnyTransport | kThreads);

TEST(Death, MidCallIsNamedByAllSurvivors) {
  for (const size_t count : {16, 1 << 20}) {
    run_ranks(3,
              [&](Rank& rank) {
                Communicator comm = rank.connect();
                rank.meet();
                const auto killer = std::jthread([&] {
                  sleep_for_ms(30);
                  if (rank.rank() == 1) ::kill(::getpid(), SIGKILL);
                });
                const Error error = error_of([&] { all_reduce_forever(comm, count); });
                EXPECT_THAT(error, is_error(XFER_PEER_FAILED, {"process of rank 1 has ended"}));
                EXPECT_THAT(error.ranks(), ElementsAre(1));
              },
              {1});
  }
}

TEST(Death, ShowsOnAnIdleCommunicatorAndFailsASmallSend) {
  run_ranks(2,
            [](Rank& rank) {
              Communicator comm = rank.connect();
              std::array value = {7};
              if (rank.rank() == 1) {
                comm.send(value, 0);
                ::kill(::getpid(), SIGKILL);
              }
              while (!comm.error()) sleep_for_ms(1);
              const auto names_it = is_error(XFER_PEER_FAILED, {"process of rank 1 has ended"});
              EXPECT_THAT(comm.error(), testing::Optional(names_it));
              EXPECT_THAT(error_of([&] { comm.recv(value, 1); }), is_error(XFER_OK))
                  << "its last message";
              EXPECT_THAT(error_of([&] { comm.send(value, 1); }), names_it);
            },
            {1});
}

TEST(Death, IsNotHiddenByAForkedChild) {
  run_ranks(2,
            [](Rank& rank) {
              std::array<int, 2> never_sent{};
              Communicator comm = rank.connect({{"timeout", "10"}});
              if (rank.rank() == 1) {
                const pid_t survivor = rank.pid_of(0);
                if (::fork() == 0) {
                  // It outlives the survivor's deadline, unless the survivor is done sooner.
                  for (int i = 0; i < 1500 && ::kill(survivor, 0) == 0; ++i) sleep_for_ms(10);
                  ::_exit(0);
                }
                rank.meet();
                ::kill(::getpid(), SIGKILL);
              }
              rank.meet();
              EXPECT_THAT(error_of([&] { comm.recv(never_sent, 1); }),
                          is_error(XFER_PEER_FAILED, {"process of rank 1 has ended"}));
            },
            {1});
}

TEST(Death, ARankThatLeavesEarlyIsToldApart) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm = rank.connect();
    if (rank.rank() == 2) return;
    EXPECT_THAT(error_of([&] { comm.barrier(); }),
                is_error(XFER_PEER_FAILED, {"rank 2 has destroyed its communicator"}));
  });
}

}  // namespace
}  // namespace xfer::test
