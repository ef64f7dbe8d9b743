#include <net/if.h>
#include <sys/ioctl.h>

#include <csignal>
#include <cstring>

#include "core/os/file_descriptor.h"
#include "support/labels.h"
#include "support/sockets.h"
#include "tensor/peers.h"

namespace xfer::test {
namespace {

using Departure = OnTransport;
INSTANTIATE_TEST_SUITE_P(On, Departure, testing::ValuesIn(kTransports), kNameOfTransport);

constexpr std::byte kOld{1};
constexpr std::byte kLate{2};
constexpr std::byte kReused{3};

bool is_all(std::span<const std::byte> bytes, std::byte value) {
  return bytes[0] == value && std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0;
}

void fill(std::span<std::byte> bytes, std::byte value) {
  std::memset(bytes.data(), static_cast<int>(value), bytes.size());
}

std::array<xfer_piece, 1> whole(std::span<const std::byte> bytes) {
  return {{{0, 0, bytes.size()}}};
}

LABEL("Departure.OfReadersWedgesNothingAndLeavesNothing", kWaits);
TEST_P(Departure, OfReadersWedgesNothingAndLeavesNothing) {
  run_ranks(4,
            [](Rank& rank) {
              const Bytes contents = random_bytes(24 * kMiB, 1);
              Endpoint endpoint("", config().set("heartbeat_timeout", "4"));
              const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(contents)));
              const size_t descriptors = count_descriptors();
              Bytes got(contents.size());
              if (rank.rank() == 0) {
                for (int reader = 1; reader < 4; ++reader) EXPECT_TRUE(endpoint.notification(100));
                wait_until([&] { return count_descriptors() == descriptors; });
                return;
              }
              if (rank.rank() > 1)
                wait_until([&] { return ::kill(rank.pid_of(rank.rank() - 1), 0) != 0; });
              const Tensor remote = endpoint.attach(handle);
              remote.clone(got, {.notification = "read"});
              ASSERT_TRUE(got == contents);
              if (rank.rank() == 3) return;
              Request request;
              remote.clone(got, {.request = &request});
              request.wait_for(0.002);
              ::raise(SIGKILL);
            },
            {1, 2});
}

TEST_P(Departure, OfTheOwnerFailsWhatIsUnderWayAndWhatFollows) {
  run_ranks(2,
            [](Rank& rank) {
              Endpoint endpoint("", config());
              Bytes served(16 * kMiB);
              Buffer<std::byte> mapped(served.size());
              const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(served), true));
              const xfer_handle other = broadcast(rank, endpoint.expose(Tensor(mapped), true));
              if (rank.rank() == 0) sleep_for_ms(100'000);
              const Tensor remote = endpoint.attach(handle);
              const Tensor direct = endpoint.attach(other);
              stop_process(rank.pid_of(0));
              Request request;
              remote.write(served, whole(served), {.request = &request});
              EXPECT_FALSE(request.wait_for(0.05));
              kill_process(rank.pid_of(0));
              EXPECT_THAT(error_of([&] { request.wait(); }), is_error(XFER_PEER_FAILED, {"died"}));
              EXPECT_THAT(error_of([&] { direct.clone(served); }), is_error(XFER_PEER_FAILED));
              EXPECT_THAT(error_of([&] { endpoint.attach(handle); }),
                          is_error(XFER_PEER_FAILED, {"gone"}));
            },
            {0});
}

LABEL("Departure.IsInDoubtWhileTheOwnerIsStopped", kWaits);
TEST_P(Departure, IsInDoubtWhileTheOwnerIsStopped) {
  run_ranks(2, [](Rank& rank) {
    Endpoint endpoint("", config().set("heartbeat_timeout", "3"));
    Bytes memory(16 * kMiB, rank.rank() == 0 ? kOld : kLate);
    const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory), true));
    if (rank.rank() == 0) {
      EXPECT_EQ(endpoint.notification(100), "cancelled");
      EXPECT_EQ(std::memchr(memory.data(), static_cast<int>(kReused), memory.size()), nullptr);
      fill(memory, kOld);
      rank.meet();
      rank.meet();
      EXPECT_TRUE(is_all(memory, kOld));
      EXPECT_EQ(endpoint.notification(0), std::nullopt);
      return;
    }
    const Tensor remote = endpoint.attach(handle);
    stop_process(rank.pid_of(0));
    Bytes got(memory.size(), kReused);
    EXPECT_THAT(error_of([&] { remote.clone(got, {.timeout = 0.05, .notification = "read"}); }),
                is_error(XFER_TIMED_OUT, {"0.05 s"}));
    EXPECT_THAT(error_of([&] { remote.clone(got); }), is_error(XFER_TIMED_OUT, {"silent for 3 s"}));

    Request write;
    remote.write(memory, whole(memory), {.request = &write, .notification = "written"});
    EXPECT_FALSE(write.wait_for(0.1));
    EXPECT_THAT(error_of([&] { write.cancel(0.05); }), is_error(XFER_IN_DOUBT));
    fill(memory, kReused);
    ::kill(rank.pid_of(0), SIGCONT);
    write.cancel(60);
    EXPECT_THAT(error_of([&] { write.wait(); }), is_error(XFER_CANCELLED));
    remote.read(memory, {}, {.notification = "cancelled"});
    rank.meet();
    remote.clone(memory);
    EXPECT_TRUE(is_all(memory, kOld));
    EXPECT_TRUE(is_all(got, kReused));
    rank.meet();
  });
}

TEST_P(Departure, TouchesNoMemoryThatItsOwnerHasFreedAfterTheLastRead) {
  run_ranks(2, [](Rank& rank) {
    Endpoint endpoint("", config());
    for (const Where where : kEverywhere) {
      // So large that free() unmaps it.
      const Placed memory(Bytes(33 * kMiB, rank.rank() == 0 ? kOld : kLate), where);
      const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory.span())));
      if (rank.rank() == 1) endpoint.attach(handle).clone(memory.span());
      EXPECT_TRUE(is_all(memory.read(), kOld));
      rank.meet();
    }
  });
}

TEST_P(Departure, ByRevocationStopsWritesThatAreUnderWay) {
  run_ranks(2, [](Rank& rank) {
    Endpoint endpoint("", config());
    for (const Where where : kEverywhere) {
      const Placed memory(Bytes(6 * kMiB, kLate), where);
      const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory.span()), true));
      if (rank.rank() == 0) {
        ASSERT_TRUE(endpoint.notification(60));
        endpoint.revoke(handle, 60);
        memory.write(Bytes(6 * kMiB, kReused));
      } else {
        const Tensor remote = endpoint.attach(handle);
        remote.write(memory.span(), {}, {.notification = ""});
        EXPECT_THAT(error_of([&] {
                      for (;;) remote.write(memory.span(), whole(memory.span()));
                    }),
                    is_error(XFER_REVOKED));
      }
      rank.meet();
      EXPECT_TRUE(rank.rank() == 1 || is_all(memory.read(), kReused));
    }
  });
}

/// The owner's memory, and a guest whose bytes can be delayed on their way there.
struct DelayedWrite {
  /// Holds up the relay's connections from `first` on.
  explicit DelayedWrite(size_t first, const char* heartbeat = "10")
      : remote(Endpoint("", {{"transport", "tcp"}, {"heartbeat_timeout", heartbeat}})
                   .attach(relay.handle())) {
    relay.hold_from(first);
    remote.write(source, whole(source), {.request = &request});
    EXPECT_FALSE(request.wait_for(0.05));
  }

  /// Says whether the target is intact once the delayed bytes have come.
  bool reuse_and_release() {
    fill(target, kReused);
    relay.release();
    // Whatever its fate, a later request follows them.
    error_of([&] { remote.read(source, {}, {.notification = ""}); });
    return is_all(target, kReused);
  }

  Bytes target = Bytes(200 * kKiB, kOld);
  Bytes source = Bytes(target.size(), kLate);
  Endpoint owner;
  xfer_handle handle = owner.expose(Tensor(target), true);
  Relay relay{handle};
  Tensor remote;
  Request request;
};

LABEL("LateWrite", kWaits);

TEST(LateWrite, LandsUnlessItIsStopped) {
  run_ranks(1, [](Rank&) {
    DelayedWrite scene(1);
    EXPECT_FALSE(scene.reuse_and_release());
  });
}

TEST(LateWrite, KeepsItsRequestFromASecondCallUntilItHasEnded) {
  run_ranks(1, [](Rank&) {
    DelayedWrite scene(1);
    Bytes got(scene.target.size());
    const auto read = [&] { scene.remote.clone(got, {.request = &scene.request}); };
    EXPECT_THAT(error_of(read), is_error(XFER_INVALID_ARGUMENT, {"has not ended"}));
    scene.relay.release();
    scene.request.wait();
    read();
    scene.request.wait();
    EXPECT_TRUE(is_all(got, kLate));
  });
}

LABEL("LateWrite.IsDroppedAfterACancellation", kThreads);
TEST(LateWrite, IsDroppedAfterACancellation) {
  run_ranks(1, [](Rank&) {
    DelayedWrite scene(1);
    scene.request.cancel(60);
    EXPECT_TRUE(scene.reuse_and_release());
  });
}

LABEL("LateWrite.InDoubtIsDroppedAfterARevocation", kThreads);
TEST(LateWrite, InDoubtIsDroppedAfterARevocation) {
  run_ranks(1, [](Rank&) {
    DelayedWrite scene(0);
    EXPECT_THAT(error_of([&] { scene.request.cancel(0.05); }), is_error(XFER_IN_DOUBT));
    EXPECT_THAT(error_of([&] { scene.request.wait(); }), is_error(XFER_IN_DOUBT, {"cancelled"}));
    scene.owner.revoke(scene.handle, 0);
    EXPECT_TRUE(scene.reuse_and_release());
  });
}

TEST(LateWrite, IsInDoubtWhenItsConnectionIsClosedOnTheWay) {
  run_ranks(1, [](Rank&) {
    DelayedWrite scene(1, "2");
    scene.relay.close_control();
    EXPECT_THAT(error_of([&] { scene.request.wait(); }), is_error(XFER_IN_DOUBT));
    scene.owner.revoke(scene.handle, 0);
    EXPECT_TRUE(scene.reuse_and_release());
  });
}

LABEL("DataConnection", kWaits);

TEST(DataConnection, ThatStopsMovingIsReplacedWithinItsRequest) {
  run_ranks(1, [](Rank&) {
    Bytes memory(kKiB, kOld);
    Endpoint owner("", {{"heartbeat_timeout", "3"}});
    Relay relay(owner.expose(Tensor(memory)));
    Endpoint guest("", {{"transport", "tcp"}, {"heartbeat_timeout", "3"}});
    const Tensor remote = guest.attach(relay.handle());
    relay.hold_only(1);
    Bytes got(memory.size());
    remote.clone(got);
    EXPECT_EQ(got, memory);
  });
}

TEST(DataConnection, ThatCannotBeReplacedFailsItsRequestAndAttachingAgainStartsAnew) {
  run_ranks(1, [](Rank&) {
    Bytes memory(kKiB, kOld);
    Endpoint owner("", {{"heartbeat_timeout", "2"}});
    Relay relay(owner.expose(Tensor(memory)));
    Endpoint guest("", {{"transport", "tcp"}, {"heartbeat_timeout", "2"}});
    const Tensor stuck = guest.attach(relay.handle());
    relay.hold_from(1);
    Bytes got(memory.size());
    EXPECT_THAT(error_of([&] { stuck.clone(got); }), is_error(XFER_TIMED_OUT, {"silent for 2 s"}));
    EXPECT_THAT(error_of([&] { stuck.clone(got); }),
                is_error(XFER_PEER_FAILED, {"stopped moving"}));
    relay.release();
    guest.attach(relay.handle()).clone(got);
    EXPECT_EQ(got, memory);
  });
}

LABEL("LateWrite.OfAnInterruptedCallIsDroppedOrInDoubt", kThreads);
TEST(LateWrite, OfAnInterruptedCallIsDroppedOrInDoubt) {
  run_ranks(1, [](Rank&) {
    for (const size_t first : {1, 0}) {
      DelayedWrite scene(first);
      scene.request = {};
      xfer_set_interrupt([](void*) { return 1; }, nullptr);
      EXPECT_THAT(error_of([&] { scene.remote.write(scene.source, whole(scene.source)); }),
                  is_error(first == 0 ? XFER_IN_DOUBT : XFER_ABORTED));
      xfer_set_interrupt(nullptr, nullptr);
      EXPECT_TRUE(first == 0 || scene.reuse_and_release());
    }
  });
}

TEST(Notifications, AreKeptFromAStructWithoutItsSize) {
  run_ranks(1, [](Rank&) {
    Endpoint endpoint;
    Bytes memory(1);
    endpoint.attach(endpoint.expose(Tensor(memory))).read(memory, {}, {.notification = "read"});
    std::array<xfer_notification, 2> taken{};
    int found = 0;
    const auto take = [&] {
      return xfer_endpoint_notification(endpoint.get(), 60, taken.data(), &found);
    };
    EXPECT_THAT(error_of(take()), is_error(XFER_INVALID_ARGUMENT, {"XFER_NOTIFICATION_INIT"}));
    taken[0].size = sizeof taken;
    check(take());
    EXPECT_EQ(taken[0].size, sizeof(xfer_notification));
    EXPECT_EQ(std::string_view(std::data(taken[0].data), taken[0].bytes), "read");
  });
}

LABEL("Initiators", kWaits);

TEST(Initiators, WhoseHostHasVanishedAreLetGo) {
  if (::geteuid() != 0) GTEST_SKIP() << "network namespaces need root";
  run_ranks(1, [](Rank&) {
    ASSERT_TRUE(enter_own_network());
    Endpoint owner("", {{"heartbeat_timeout", "1"}});
    Endpoint guest("", {{"transport", "tcp"}});
    Bytes memory(1);
    const Tensor remote = guest.attach(owner.expose(Tensor(memory)));
    const size_t descriptors = count_descriptors();
    const impl::FileDescriptor socket(::socket(AF_INET, SOCK_DGRAM, 0), "socket");
    ifreq down{};
    std::memcpy(std::data(down.ifr_name), "lo", 2);
    ASSERT_EQ(::ioctl(socket.get(), SIOCSIFFLAGS, &down), 0);
    wait_until([&] { return count_descriptors() < descriptors; });
  });
}

void revoke_from_stopped_writer(int signal) {
  run_ranks(
      2,
      [&](Rank& rank) {
        constexpr size_t kBytes = 12 * kMiB;
        Endpoint endpoint;
        Buffer<std::byte> memory(kBytes);
        const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory), true));
        if (rank.rank() == 1) {
          const Tripwire source(kBytes, kLate, [] { ::raise(SIGSTOP); });
          EXPECT_THAT(
              error_of([&] { endpoint.attach(handle).write(source.span(), whole(memory)); }),
              is_error(XFER_REVOKED));
          return;
        }
        wait_until_stopped(rank.pid_of(1));
        EXPECT_THAT(error_of([&] { endpoint.revoke(handle, 0.05); }), is_error(XFER_IN_DOUBT));
        const std::byte* const address = memory.data();
        memory = {};
        Buffer<std::byte> next(kBytes);
        fill(next, kReused);
        EXPECT_NE(next.data(), address);
        ::kill(rank.pid_of(1), signal);
        endpoint.revoke(handle, 60);
        wait_until([&] { return ::kill(rank.pid_of(1), 0) != 0; });
        EXPECT_TRUE(is_all(next, kReused));
        EXPECT_EQ(Buffer<std::byte>(kBytes).data(), address);
      },
      signal == SIGKILL ? std::set{1} : std::set<int>());
}

TEST(LateWrite, ByAStoppedWriterQuarantinesMemoryUntilThatGoesOn) {
  revoke_from_stopped_writer(SIGCONT);
}
TEST(LateWrite, ByAStoppedWriterQuarantinesMemoryUntilThatDies) {
  revoke_from_stopped_writer(SIGKILL);
}

TEST(LateRead, DelaysNoRevocationAndFails) {
  run_ranks(2, [](Rank& rank) {
    Endpoint endpoint;
    Buffer<std::byte> memory(kMiB);
    const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory)));
    if (rank.rank() == 1) {
      const Tripwire got(kMiB, kOld, [] { ::raise(SIGSTOP); });
      EXPECT_THAT(error_of([&] { endpoint.attach(handle).clone(got.span()); }),
                  is_error(XFER_REVOKED));
    } else {
      wait_until_stopped(rank.pid_of(1));
      endpoint.revoke(handle, 0);
      ::kill(rank.pid_of(1), SIGCONT);
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace xfer::test
