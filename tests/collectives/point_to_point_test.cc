#include <csignal>
#include <random>
#include <thread>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

int next(const Communicator& comm) { return (comm.rank() + 1) % comm.size(); }
int previous(const Communicator& comm) { return (comm.rank() + comm.size() - 1) % comm.size(); }

void expect_message(Communicator& comm, size_t bytes, uint64_t seed, int peer, int tag) {
  Bytes found(bytes);
  comm.recv(found, peer, tag);
  EXPECT_TRUE(same_bits(found, random_bytes(bytes, seed), XFER_UINT8)) << "seed " << seed;
}

LABEL("SendRecv", kAnyTransport | kSanitizedOnFabric | kThreads | kWaits);

TEST(SendRecv, FromAnyRankTakesEachMessageOnceAndInItsSendersOrder) {
  run_connected(4, [](Communicator& comm) {
    for (const size_t bytes : {8, 300'000}) {
      std::vector<int> received(4);
      for (int i = 0; i < (comm.rank() == 0 ? 15 : 5); ++i) {
        if (comm.rank() > 0) {
          if (i == 2) sleep_for_ms(5 * comm.rank());
          comm.send(random_bytes(bytes, (10 * comm.rank()) + i), 0, static_cast<int>(bytes));
          continue;
        }
        Bytes found(bytes);
        const int from = comm.recv_any(found, static_cast<int>(bytes));
        const Bytes sent = random_bytes(bytes, (10 * from) + received.at(from)++);
        EXPECT_TRUE(same_bits(found, sent, XFER_UINT8));
      }
    }
    comm.barrier();
  });
}

TEST(SendRecv, FromAnyRankEndsAtADeathOrAtTheDeadline) {
  run_ranks(3,
            [](Rank& rank) {
              Communicator late = rank.connect();
              Communicator comm = rank.connect();
              Bytes found(1);
              if (rank.rank() == 0) {
                late.set_timeout(0.25);
                EXPECT_EQ(late.timeout(), 0.25);
                EXPECT_THAT(error_of([&] { late.recv_any(found, 7); }),
                            is_error(XFER_TIMED_OUT, {"0.25 s", "no rank sent", "tag 7"}));
              }
              rank.meet();
              if (rank.rank() == 1) ::kill(::getpid(), SIGKILL);
              EXPECT_THAT(error_of([&] { comm.recv_any(found); }),
                          is_error(XFER_PEER_FAILED, {"rank 1"}));
            },
            {1});
}

TEST(SendRecv, FromAnyRankEndsOnceAllSendersHaveLeft) {
  run_connected(3, [](Communicator& comm) {
    Bytes message(1);
    if (comm.rank() != 0) {
      comm.send(message, 0);
      return;
    }
    EXPECT_EQ(comm.recv_any(message) + comm.recv_any(message), 1 + 2);
    EXPECT_THAT(error_of([&] { comm.recv_any(message); }), is_error(XFER_PEER_FAILED));
  });
}

LABEL("SendRecv.MovesAnySizeBetweenAnyKindsOfMemory", kAnyDevice);
TEST(SendRecv, MovesAnySizeBetweenAnyKindsOfMemory) {
  for (const char* device_ipc : {"true", "false"}) {
    run_ranks(2, [&](Rank& rank) {
      Communicator comm = rank.connect({{"device_ipc", device_ipc}, {"staging_size", "1M"}});
      for (const size_t bytes : {0, 1, 336, 337, 16384, 16385, 3'000'001}) {
        const Bytes message = random_bytes(bytes, bytes);
        for (size_t schema = 0; schema < 9; ++schema) {
          if (rank.rank() == 0) {
            const Placed buffer(message, kEverywhere[schema / 3]);
            comm.send(buffer.span(), 1);
            buffer.write(Bytes(bytes));
          } else {
            const Placed buffer(bytes, kEverywhere[schema % 3], 1);
            comm.recv(buffer.span(), 0);
            EXPECT_TRUE(same_bits(buffer.read(), message, XFER_UINT8)) << bytes << " " << schema;
          }
        }
      }
    });
  }
}

TEST(SendRecv, MatchesByTagAndKeepsOrderWithinOne) {
  run_connected(2, [](Communicator& comm) {
    if (comm.rank() == 0) {
      for (uint64_t i = 0; i < 6; ++i) comm.send(random_bytes(300, i), 1, static_cast<int>(i % 3));
    } else {
      for (const uint64_t i : {2, 5, 1, 0, 3, 4})
        expect_message(comm, 300, i, 0, static_cast<int>(i % 3));
    }
  });
}

TEST(SendRecv, SmallSendsPassACollectiveBeforeTheyAreReceived) {
  run_connected(3, [](Communicator& comm) {
    comm.send(random_bytes(1000, comm.rank()), next(comm));
    comm.barrier();
    expect_message(comm, 1000, previous(comm), previous(comm), 0);
  });
}

TEST(SendRecv, ARingOfManySmallSendsBeforeAnyReceiveDoesNotStall) {
  run_connected(3, [](Communicator& comm) {
    for (uint64_t i = 0; i < 300; ++i) comm.send(random_bytes(8, i), next(comm));
    for (uint64_t i = 0; i < 300; ++i) expect_message(comm, 8, i, previous(comm), 0);
  });
}

TEST(SendRecv, ASendBeyondTheCreditWaitsForItsReceive) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    const Bytes message = random_bytes(8000, 1);
    if (rank.rank() == 0) {
      Stream stream;
      for (int i = 0; i < 2000; ++i) comm.send(message, 1, 0, stream);
      rank.meet();
      sleep_for_ms(200);
      EXPECT_FALSE(stream.query());
      comm.send(Bytes(), 1, 7);
      stream.synchronize();
    } else {
      rank.meet();
      // Waiting for another tag puts aside all that comes, so the sender must hold back.
      expect_message(comm, 0, 0, 0, 7);
      for (int i = 0; i < 2000; ++i) expect_message(comm, 8000, 1, 0, 0);
    }
  });
}

TEST(SendRecv, AMessageOutlivesItsSender) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    if (rank.rank() == 0) {
      comm.send(random_bytes(5000, 1), 1);
      comm = Communicator(nullptr);
    }
    rank.meet();
    if (rank.rank() == 1) expect_message(comm, 5000, 1, 0, 0);
  });
}

LABEL("SendRecv.BatchesInAnyOrderCompleteAmongAllRanks", kAnyDevice);
TEST(SendRecv, BatchesInAnyOrderCompleteAmongAllRanks) {
  for (const int size : {1, 2, 5}) {
    run_ranks(size, [](Rank& rank) {
      Communicator comm = rank.connect({{"staging_size", "1M"}});
      std::mt19937 own(rank.rank());
      for (int round = 0; round < 6; ++round) {
        const auto message = [&](int from, int to, int tag) {
          const uint64_t seed = (((round * 8 + from) * 8) + to) * 8 + tag;
          return random_bytes(std::mt19937(seed)() % (tag == 0 ? 300000 : 9000), seed);
        };
        std::vector<Placed> buffers;
        std::vector<xfer_transfer> batch;
        for (int i = 0; i < 3 * rank.size(); ++i) {
          const int peer = i / 3;
          const int tag = i % 3;
          buffers.emplace_back(message(rank.rank(), peer, tag), kEverywhere[own() % 3]);
          batch.push_back(send_to(peer, buffers.back().span(), tag));
          buffers.emplace_back(message(peer, rank.rank(), tag).size(), kEverywhere[own() % 3]);
          batch.push_back(recv_from(peer, buffers.back().span(), tag));
        }
        std::ranges::shuffle(batch, own);
        comm.send_recv_batch(batch);
        for (int i = 0; i < 3 * rank.size(); ++i) {
          EXPECT_TRUE(same_bits(buffers[(2 * i) + 1].read(), message(i / 3, rank.rank(), i % 3),
                                XFER_UINT8));
        }
      }
    });
  }
}

TEST(SendRecv, ABatchLongerThanAChannelKeepsOrder) {
  run_connected(2, [](Communicator& comm) {
    std::vector<Bytes> out;
    std::vector<Bytes> in;
    std::vector<xfer_transfer> batch;
    for (uint64_t i = 0; i < 400; ++i) {
      const size_t bytes = i % 5 == 0 ? 20000 : 900;
      batch.push_back(send_to(next(comm), out.emplace_back(random_bytes(bytes, i))));
      batch.push_back(recv_from(next(comm), in.emplace_back(bytes)));
    }
    comm.send_recv_batch(batch);
    EXPECT_TRUE(in == out);
  });
}

TEST(SendRecv, ThreadsTransferSideBySideAndBesideCollectives) {
  run_connected(2, [](Communicator& comm) {
    const std::jthread sender([&] {
      for (uint64_t i = 0; i < 100; ++i) comm.send(random_bytes(i * 1000, i), next(comm));
    });
    const std::jthread receiver([&] {
      for (uint64_t i = 0; i < 100; ++i) expect_message(comm, i * 1000, i, next(comm), 0);
    });
    for (int i = 0; i < 500; ++i) {
      std::array value = {i};
      comm.all_reduce(value);
      EXPECT_EQ(value[0], 2 * i);
    }
  });
}

TEST(SendRecv, AReceiveOfAnotherSizeOrTypeIsAMismatchAndWritesNothing) {
  for (const uint64_t count : {10, 100000}) {
    for (const bool other_type : {false, true}) {
      run_connected(2, [&](Communicator& comm) {
        const Placed buffer(count * 4, Where::kHeap);
        const Bytes before = buffer.read();
        const Error error = error_of([&] {
          if (comm.rank() == 0) {
            comm.send(std::vector<float>(count), 1);
            comm.barrier();
          } else {
            check(xfer_recv(buffer.data(), other_type ? count : count - 1,
                            other_type ? XFER_INT32 : XFER_FP32, 0, 0, comm.get(), nullptr));
          }
        });
        EXPECT_THAT(
            error, is_error(XFER_MISMATCH,
                            {"rank 0 sent " + std::to_string(count) + " fp32", "rank 1 expected"}));
        EXPECT_EQ(buffer.read(), before);
      });
    }
  }
}

}  // namespace
}  // namespace xfer::test
