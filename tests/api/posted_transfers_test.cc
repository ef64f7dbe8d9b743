// Sends and receives that are posted as requests.

#include <atomic>
#include <csignal>
#include <deque>
#include <future>
#include <random>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

constexpr size_t kEager = 100;
constexpr size_t kOffered = 700'000;

/// Waits without making progress, so that only the library's thread can finish the request.
void poll_until_done(Request& request) {
  while (!request.test()) sleep_for_ms(1);
}

LABEL("PostedTransfers", kAnyTransport | kThreads | kWaits);

TEST(PostedTransfers, FinishWithoutAWait) {
  run_connected(2, [](Communicator& comm) {
    const int peer = 1 - comm.rank();
    for (const size_t bytes : {size_t{0}, kEager, kOffered}) {
      const Bytes sent = random_bytes(bytes, comm.rank());
      Bytes found(bytes);
      // The library's thread of rank 0 is asleep by the time that rank 1 comes.
      if (comm.rank() == 1) sleep_for_ms(20);
      Request receive = comm.irecv(found, peer);
      Request send = comm.isend(sent, peer);
      poll_until_done(send);
      poll_until_done(receive);
      EXPECT_TRUE(same_bits(found, random_bytes(bytes, peer), XFER_UINT8)) << bytes;
    }
  });
}

/// Rank 0 sends `buffer` and rank 1 receives it, in a way chosen at random. Returns false if that
/// was cancelled.
bool transfer_somehow(Communicator& comm, std::vector<int>& buffer, std::mt19937& random,
                      std::vector<Request>& pending) {
  enum Way : uint8_t { kBlocking, kPosted, kCancelled, kCancelledWildcard };
  const auto way = static_cast<Way>(random() % 4);
  int sender = -1;
  Request request;
  const StreamRef how = way == kBlocking ? StreamRef() : StreamRef(request);
  if (comm.rank() == 0) {
    comm.send(buffer, 1, 0, how);
  } else if (way == kCancelledWildcard) {
    check(
        xfer_recv_any(buffer.data(), buffer.size(), XFER_INT32, &sender, 0, comm.get(), how.get()));
  } else {
    comm.recv(buffer, 0, 0, how);
  }
  if (way < kCancelled) {
    pending.push_back(std::move(request));
    return true;
  }
  if (random() % 2 == 0) request.wait_for(1e-6 * static_cast<double>(random() % 300));
  request.cancel(20);
  return error_of([&] { request.wait(); }).status() != XFER_CANCELLED;
}

TEST(PostedTransfers, AreMatchedInOrderWithBlockingOnesWhateverIsCancelled) {
  run_connected(2, [](Communicator& comm) {
    constexpr int kMessages = 150;
    const auto message = [](int number) {
      return std::vector(number % 3 == 0 ? 40'000 : 4, number);
    };
    std::mt19937 random(comm.rank());
    std::deque<std::vector<int>> buffers;
    std::vector<Request> pending;
    while (buffers.size() < kMessages) {
      std::vector<int>& buffer = buffers.emplace_back(message(std::ssize(buffers)));
      if (comm.rank() == 1) std::ranges::fill(buffer, -1);
      // A cancelled buffer is never touched again.
      if (!transfer_somehow(comm, buffer, random, pending)) buffers.pop_back();
      if (random() % 3 != 0 && buffers.size() < kMessages) continue;
      for (Request& each : std::exchange(pending, {})) each.wait();
    }
    for (int number = 0; number < kMessages; ++number) ASSERT_EQ(buffers[number], message(number));
    comm.barrier();
  });
}

TEST(PostedTransfers, AReceiveThatHadAcceptedACancelledSendGetsTheNextMessage) {
  for (const bool is_wildcard : {false, true}) {
    run_ranks(2, [&](Rank& rank) {
      Communicator comm = rank.connect();
      Bytes first(kOffered);
      Bytes second(kOffered);
      if (rank.rank() == 0) {
        comm.send(Bytes(1), 1, 9);
        comm.recv(Bytes(1), 1, 9);
        // Stopped, rank 1 reads the offer, the retraction and the later offers in one go.
        ::kill(rank.pid_of(1), SIGSTOP);
        sleep_for_ms(20);
        Request cancelled = comm.isend(first, 1);
        cancelled.cancel(0);
        first = random_bytes(kOffered, 1);
        EXPECT_THAT(error_of([&] { cancelled.wait(); }), is_error(XFER_CANCELLED));
        second = random_bytes(kOffered, 2);
        std::array sends = {comm.isend(first, 1), comm.isend(second, 1)};
        ::kill(rank.pid_of(1), SIGCONT);
        for (Request& send : sends) send.wait();
        return;
      }
      std::array<int, 2> senders = {-1, -1};
      std::array<Request, 2> receives;
      comm.recv(Bytes(1), 0, 9);
      for (size_t i = 0; Bytes* const buffer : {&first, &second}) {
        xfer_stream* const post = xfer_post(receives.at(i).renew());
        check(is_wildcard
                  ? xfer_recv_any(buffer->data(), kOffered, XFER_UINT8, &senders.at(i), 0,
                                  comm.get(), post)
                  : xfer_recv(buffer->data(), kOffered, XFER_UINT8, 0, 0, comm.get(), post));
        ++i;
      }
      comm.send(Bytes(1), 0, 9);
      for (Request& receive : receives) receive.wait();
      EXPECT_TRUE(same_bits(first, random_bytes(kOffered, 1), XFER_UINT8));
      EXPECT_TRUE(same_bits(second, random_bytes(kOffered, 2), XFER_UINT8));
      EXPECT_THAT(senders, testing::Each(is_wildcard ? 0 : -1));
    });
  }
}

TEST(PostedTransfers, ACancelledSendIsNoMismatchAndOneThatStandsIs) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    Bytes large(kOffered);
    std::array<int, 1> small = {rank.rank() == 0 ? 7 : 0};
    if (rank.rank() == 0) {
      comm.isend(large, 1).cancel(0);
      rank.meet();
      comm.send(small, 1);
      const Request stands = comm.isend(large, 1);
      while (!comm.error()) sleep_for_ms(1);
      return;
    }
    rank.meet();
    comm.recv(small, 0);
    EXPECT_EQ(small[0], 7);
    EXPECT_THAT(error_of([&] { comm.recv(small, 0); }),
                is_error(XFER_MISMATCH, {"sent 700000 uint8", "expected 1 int32"}));
  });
}

TEST(PostedTransfers, BothSidesMayCancelAtOnce) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    Bytes large(kOffered);
    for (int i = 0; i < 200; ++i) {
      comm.barrier();
      Request request = rank.rank() == 0 ? comm.isend(large, 1, i) : comm.irecv(large, 0, i);
      if (rank.rank() == 1) request.wait_for(1e-6 * (i % 40));
      request.cancel(20);
      std::array<int, 1> cancelled = {
          error_of([&] { request.wait(); }).status() == XFER_CANCELLED ? 1 : 0};
      comm.all_reduce(cancelled, cancelled);
      ASSERT_NE(cancelled[0], 1) << "only one side was cancelled";
    }
  });
}

TEST(PostedTransfers, AReceiveFromAnyRankKeepsItsPlaceAmongTheOthers) {
  run_connected(2, [](Communicator& comm) {
    std::array<std::array<int, 1>, 4> found{};
    std::array<int, 4> senders{};
    std::array<Request, 4> receives;
    for (size_t i = 0; comm.rank() == 0 && i < found.size(); ++i) {
      xfer_stream* const post = xfer_post(receives.at(i).renew());
      check(i % 2 == 0
                ? xfer_recv_any(&found.at(i), 1, XFER_INT32, &senders.at(i), 0, comm.get(), post)
                : xfer_recv(&found.at(i), 1, XFER_INT32, 1, 0, comm.get(), post));
    }
    comm.barrier();
    for (int i = 0; comm.rank() == 1 && i < 4; ++i) comm.send(std::array{i}, 0);
    // Polling like this makes no progress itself, and must not keep the library's thread out.
    for (int done = 0; done == 0;) check(xfer_comm_drain(comm.get(), XFER_RECEIVES, 0, &done));
    for (int i = 0; comm.rank() == 0 && i < 4; ++i) {
      EXPECT_EQ(found.at(i)[0], i);
      receives.at(i).wait();
    }
  });
}

TEST(PostedTransfers, TimeOutOnlyOnceTheyAreWaitedFor) {
  for (const bool is_polled : {false, true}) {
    run_ranks(2, [&](Rank& rank) {
      Communicator comm = rank.connect();
      if (rank.rank() == 0) {
        comm.set_timeout(0.1);
        Bytes found(1);
        Request receive = comm.irecv(found, 1, 5);
        EXPECT_FALSE(receive.wait_for(0.3));
        if (is_polled) check(xfer_request_start_timeout(receive.get()));
        EXPECT_THAT(error_of([&] { is_polled ? poll_until_done(receive) : receive.wait(); }),
                    is_error(XFER_TIMED_OUT, {"recv: timed out after 0.1 s", "rank 1", "tag 5"}));
      }
      rank.meet();
    });
  }
}

// Whichever thread moves a transfer, that counts as its progress.
TEST(PostedTransfers, DoNotTimeOutWhileTheirBatchOrTheirRouteMoves) {
  run_connected(2, [](Communicator& comm) {
    constexpr int kMessages = 12;
    std::array<std::array<int, 1>, kMessages> batched{};
    std::array<std::array<int, 1>, kMessages> posted{};
    comm.barrier();
    if (comm.rank() == 1) {
      for (int i = 0; i < kMessages; ++i) {
        sleep_for_ms(120);
        for (const int tag : {0, 1}) comm.send(std::array{i}, 0, tag);
      }
      return;
    }
    comm.set_timeout(1);
    std::vector<xfer_transfer> batch;
    std::vector<Request> requests;
    for (int i = 0; i < kMessages; ++i) {
      batch.push_back(recv_from(1, batched.at(i), 0));
      check(
          xfer_request_start_timeout(requests.emplace_back(comm.irecv(posted.at(i), 1, 1)).get()));
    }
    auto other = std::async(std::launch::async, [&] { requests.back().wait(); });
    comm.send_recv_batch(batch);
    other.get();
    EXPECT_EQ(batched, posted);
    EXPECT_EQ(posted.back()[0], kMessages - 1);
  });
}

TEST(PostedTransfers, AllFailAtADeathAndRunTheirCallbacks) {
  run_ranks(2,
            [](Rank& rank) {
              Communicator comm = rank.connect();
              std::atomic<int> called = 0;
              Bytes found(1);
              const Bytes sent(kOffered);
              std::array requests = {comm.irecv(found, 1, 1), comm.isend(sent, 1, 2)};
              for (const Request& request : requests) {
                check(xfer_request_on_done(
                    request.get(), [](void* count) { ++*static_cast<std::atomic<int>*>(count); },
                    &called));
              }
              rank.meet();
              if (rank.rank() == 1) ::kill(::getpid(), SIGKILL);
              while (called < 2) sleep_for_ms(1);
              for (Request& request : requests) {
                EXPECT_THAT(error_of([&] { request.test(); }),
                            is_error(XFER_PEER_FAILED, {"rank 1"}));
              }
            },
            {1});
}

TEST(PostedTransfers, DestroyingTheCommunicatorFinishesSendsAndCancelsReceives) {
  run_ranks(2, [](Rank& rank) {
    Bytes message = random_bytes(kOffered, rank.rank());
    std::optional comm = rank.connect();
    if (rank.rank() == 1) {
      sleep_for_ms(50);
      comm->recv(message, 0);
      EXPECT_TRUE(same_bits(message, random_bytes(kOffered, 0), XFER_UINT8));
      rank.meet();
      return;
    }
    Bytes found(1);
    Request send = comm->isend(message, 1);
    Request receive = comm->irecv(found, 1);
    int done = 1;
    check(xfer_comm_drain(comm->get(), XFER_SENDS | XFER_RECEIVES, 0, &done));
    EXPECT_EQ(done, 0);
    comm.reset();
    EXPECT_TRUE(send.test());
    EXPECT_THAT(error_of([&] { receive.wait(); }), is_error(XFER_CANCELLED));
    rank.meet();
  });
}

LABEL("PostedTransfers.CarryDeviceMemory", kAnyDevice);
TEST(PostedTransfers, CarryDeviceMemory) {
  run_connected(2, [](Communicator& comm) {
    const int peer = 1 - comm.rank();
    Buffer<uint8_t> sent(kOffered, comm.device());
    Buffer<uint8_t> received(kOffered, comm.device());
    std::vector<uint8_t> values(kOffered, comm.rank() + 1);
    Request request;
    copy(sent, values, request);
    request.wait();
    std::array requests = {comm.irecv(received, peer), comm.isend(sent, peer)};
    for (Request& each : requests) poll_until_done(each);
    copy(values, received);
    EXPECT_EQ(values, std::vector<uint8_t>(kOffered, peer + 1));
  });
}

}  // namespace
}  // namespace xfer::test
