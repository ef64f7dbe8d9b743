// Collectives and functions that are posted as requests.

#include <atomic>
#include <deque>
#include <future>
#include <random>

#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

using Function = std::function<void()>;

void call_and_delete(void* function) {
  (*std::unique_ptr<Function>(static_cast<Function*>(function)))();
}

Request submit(Communicator& comm, Function function) {
  Request request;
  check(xfer_comm_submit(comm.get(), call_and_delete, new Function(std::move(function)),
                         request.renew()));
  return request;
}

void on_done(const Request& request, Function callback) {
  check(xfer_request_on_done(request.get(), call_and_delete, new Function(std::move(callback))));
}

LABEL("PostedCollectives", kAnyTransport | kThreads | kWaits);

TEST(PostedCollectives, ReturnBeforeThePeerComesAndFinishWithoutAWait) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    std::vector<int> values(500'000, rank.rank() + 1);
    Request request;
    if (rank.rank() == 0) {
      comm.all_reduce(values, values, XFER_SUM, request);
      EXPECT_FALSE(request.wait_for(0.02));
      EXPECT_THAT(error_of([&] { request.cancel(0); }), is_error(XFER_TIMED_OUT, {"too late"}));
      EXPECT_THAT(error_of([&] { comm.barrier(request); }), is_error(XFER_INVALID_ARGUMENT));
    }
    rank.meet();
    if (rank.rank() == 1) comm.all_reduce(values, values, XFER_SUM, request);
    while (!request.test()) sleep_for_ms(1);
    EXPECT_EQ(values, std::vector(500'000, 3));
  });
}

TEST(PostedCollectives, KeepTheirOrderHoweverEachRankMakesThem) {
  run_connected(3, [](Communicator& comm) {
    std::mt19937 random(comm.rank());
    std::array<uint64_t, 1> value = {1};
    uint64_t expected = 1;
    Stream stream;
    std::deque<Request> requests;
    for (int step = 0; step < 300; ++step) {
      if (step % 50 == 7) {
        // A rejected call uses up a number, in its turn.
        EXPECT_EQ(xfer_comm_refuse(comm.get(), "for the test"), XFER_INVALID_ARGUMENT);
        continue;
      }
      const xfer_op op = step % 10 == 0 ? XFER_SUM : XFER_MAX;
      expected *= op == XFER_SUM ? 3 : 1;
      const auto reduce = [&comm, &value, op](StreamRef how) {
        comm.all_reduce(value, value, op, how);
      };
      switch (random() % 6) {
        case 0:
          reduce({});
          ASSERT_EQ(value[0], expected);
          break;
        case 1: reduce(stream); break;
        case 2: requests.push_back(submit(comm, [reduce] { reduce({}); })); break;
        default: reduce(requests.emplace_back());
      }
      if (!requests.empty() && random() % 4 == 0) {
        Request& some = requests[random() % requests.size()];
        random() % 2 == 0 ? some.wait() : void(some.wait_for(1e-4));
      }
    }
    comm.barrier();
    for (Request& request : requests) EXPECT_TRUE(request.test());
    EXPECT_EQ(value[0], expected);
  });
}

TEST(PostedCollectives, TimeOutWithoutAWaitAndFailThoseBehind) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    if (rank.rank() == 0) {
      comm.set_timeout(0.2);
      std::array<Request, 2> barriers;
      for (Request& barrier : barriers) comm.barrier(barrier);
      std::promise<void> has_run;
      const Request function = submit(comm, [&] { has_run.set_value(); });
      has_run.get_future().wait();
      for (Request& barrier : barriers) {
        EXPECT_THAT(error_of([&] { barrier.test(); }),
                    is_error(XFER_TIMED_OUT, {"barrier #1", "rank 1"}));
      }
      EXPECT_THAT(error_of([&] { comm.barrier(barriers[0]); }), is_error(XFER_TIMED_OUT));
      EXPECT_EQ(barriers[0].get(), nullptr);
    }
    rank.meet();
  });
}

TEST(PostedCollectives, AFunctionCannotWaitForThoseBehindItButMayDestroyItsCommunicator) {
  run_ranks(2, [](Rank& rank) {
    std::optional comm = rank.connect();
    std::promise<Request*> behind;
    Request function = submit(*comm, [&] {
      Request* const later = behind.get_future().get();
      EXPECT_THAT(error_of([&] { later->wait(); }), is_error(XFER_INVALID_ARGUMENT, {"behind it"}));
      comm.reset();
    });
    Request barrier;
    comm->barrier(barrier);
    behind.set_value(&barrier);
    function.wait();
    barrier.wait();
    while (!library_threads().empty()) sleep_for_ms(1);
  });
}

TEST(PostedCollectives, AFunctionMayDestroyItsOwnRequest) {
  run_connected(1, [](Communicator& comm) {
    std::promise<Request> own;
    std::future<Request> future = own.get_future();
    own.set_value(submit(comm, [&future] { future.get(); }));
    comm.barrier();
  });
}

TEST(PostedCollectives, CallbacksMayWaitForEachOther) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    std::array<Request, 3> barriers;
    std::array<std::promise<void>, 3> has_run;
    if (rank.rank() == 1) rank.meet();
    for (size_t i = 0; i < barriers.size(); ++i) {
      comm.barrier(barriers.at(i));
      if (rank.rank() == 1) continue;
      on_done(barriers.at(i), [&has_run, i] {
        if (i + 1 < has_run.size()) has_run.at(i + 1).get_future().wait();
        has_run.at(i).set_value();
      });
    }
    if (rank.rank() == 1) return;
    rank.meet();
    has_run[0].get_future().wait();
  });
}

TEST(PostedCollectives, AMissingRequestIsARejectedCall) {
  run_connected(2, [](Communicator& comm) {
    EXPECT_THAT(error_of(xfer_barrier(comm.get(), xfer_post(nullptr))),
                is_error(XFER_INVALID_ARGUMENT, {"xfer_post", "null"}));
    xfer_request* request = nullptr;
    EXPECT_THAT(error_of(xfer_stream_synchronize(xfer_post(&request))),
                is_error(XFER_INVALID_ARGUMENT, {"no stream"}));
    comm.barrier();
  });
}

}  // namespace
}  // namespace xfer::test
