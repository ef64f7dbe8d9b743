#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>

#include "net/acceptor.h"
#include "net/sockets.h"
#include "support/labels.h"
#include "support/ranks.h"
#include "support/sockets.h"

// The sanitizers' check of an object's type opens a pipe, and reports a bad object if it cannot.
#ifndef __SANITIZE_ADDRESS__
namespace xfer::test {
namespace {

using testing::ElementsAre;

/// Lets this process open `spare` more descriptors.
void limit_descriptors(int spare) {
  int highest = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    highest = std::max(highest, std::stoi(entry.path().filename()));
  }
  int lowest_free = 0;
  while ((lowest_free = ::open("/dev/null", O_RDONLY | O_CLOEXEC)) <= highest) {
  }
  ::close(lowest_free);
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = lowest_free + spare;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Whichever socket or file is the first that it cannot open, in start-up or at a first use.
TEST(FewDescriptors, FailTheJobWithoutATimeoutAndNameTheRankAndTheLimit) {
  for (const int poor : {0, 2}) {
    for (int spare = 0; spare < 26 && !HasFailure(); ++spare) {
      SCOPED_TRACE(spare);
      run_ranks(4, [&](Rank& rank) {
        rlimit before{};
        ::getrlimit(RLIMIT_NOFILE, &before);
        if (rank.rank() == poor) limit_descriptors(spare);
        const Error error = error_of([&] {
          Communicator comm =
              rank.connect({{"transport", "tcp"}, {"timeout", "20"}, {"staging_size", "1M"}});
          std::vector<int> with_everyone(4);
          comm.all_to_all(with_everyone, with_everyone);
          comm.barrier();
        });
        ::setrlimit(RLIMIT_NOFILE, &before);
        if (spare == 25 || (spare > 8 && error.status() == XFER_OK)) {
          EXPECT_THAT(error, is_error(XFER_OK));
          return;
        }
        EXPECT_THAT(error.status(), testing::AnyOf(XFER_SYSTEM_ERROR, XFER_PEER_FAILED));
        EXPECT_THAT(error.what(), testing::HasSubstr("ulimit -n"));
        if (rank.rank() != poor) {
          EXPECT_THAT(error.ranks(), ElementsAre(poor)) << error.what();
        }
      });
    }
  }
}

/// A listener with a spare descriptor and one connection in its queue, in a process that has no
/// other descriptor.
struct FullAcceptor {
  FullAcceptor() {
    impl::FileDescriptor listener = impl::bind_socket(address);
    client = impl::open_socket(address);
    const impl::Address bound = impl::Address::of_socket(listener.get());
    acceptor.keep_spare();
    acceptor.listen(std::move(listener));
    EXPECT_TRUE(::connect(client.get(), bound.get(), bound.size()) == 0 || errno == EINPROGRESS);
    limit_descriptors(0);
  }

  /// Runs the loop until the connection is accepted or known to be stuck.
  void run() {
    loop.start();
    for (bool is_over = false; !is_over; sleep_for_ms(1)) {
      loop.call([&] { is_over = acceptor.waiting() > 0 || acceptor.blockage(); });
    }
    loop.stop();
  }

  impl::Address address = impl::Address::numeric({"127.0.0.1", 0}).value_or(impl::Address());
  impl::EventLoop loop;
  impl::Acceptor acceptor{loop, {"secret"}, nullptr};
  impl::FileDescriptor client;
};

TEST(FewDescriptors, LeaveTheSpareToTheAcceptorAndNotToADialOnItsLoop) {
  run_ranks(1, [](Rank&) {
    FullAcceptor full;
    full.acceptor.on_shortage([&] { full.loop.post([] { ::open("/dev/null", O_CLOEXEC); }); });
    full.run();
    EXPECT_EQ(full.acceptor.waiting(), 1U);
  });
}

TEST(FewDescriptors, AreReportedByAnAcceptorWhoseSpareIsLost) {
  run_ranks(1, [](Rank&) {
    FullAcceptor full;
    // Closing the spare then frees nothing, as if another thread had been quicker.
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = 0;
    ::setrlimit(RLIMIT_NOFILE, &limit);
    full.run();
    EXPECT_THAT(full.acceptor.blockage().value_or(impl::Error(XFER_OK, "")).what(),
                testing::HasSubstr("ulimit -n"));
  });
}

LABEL("FewDescriptors.AtTheRendezvousAreNeverBlamedOnAnotherRank", kWaits);
// Peers that it cannot reach can only wait for it, so their timeout is short.
TEST(FewDescriptors, AtTheRendezvousAreNeverBlamedOnAnotherRank) {
  for (const int spare : {4, 5, 6}) {
    SCOPED_TRACE(spare);
    const std::string place = "127.0.0.1:" + std::to_string(free_port());
    run_ranks(2, [&](Rank& rank) {
      const bool is_poor = rank.rank() == 1;
      const Config config{{"rank", std::to_string(rank.rank())},
                          {"world_size", "2"},
                          {"rendezvous", place},
                          {"timeout", is_poor ? "20" : "3"}};
      rlimit before{};
      ::getrlimit(RLIMIT_NOFILE, &before);
      rank.meet();
      if (is_poor) limit_descriptors(spare);
      const Error error = error_of([&] { init(config); });
      ::setrlimit(RLIMIT_NOFILE, &before);
      if (is_poor) {
        EXPECT_THAT(error, is_error(XFER_SYSTEM_ERROR, {"ulimit -n"}));
      } else {
        EXPECT_THAT(error.ranks(), ElementsAre(1)) << error.what();
      }
    });
  }
}

}  // namespace
}  // namespace xfer::test
#endif
