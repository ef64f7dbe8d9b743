// Ordinary memory, which a rank of the same host reads with process_vm_readv.

#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"
#include "support/seccomp.h"

namespace {

bool is_old_gvisor = false;

}  // namespace

extern "C" [[gnu::visibility("default")]] int getsockopt(int fd, int level, int optname,
                                                         void* optval, socklen_t* optlen) noexcept {
  const auto result =
      static_cast<int>(::syscall(SYS_getsockopt, fd, level, optname, optval, optlen));
  if (is_old_gvisor && result == 0 && level == SOL_SOCKET && optname == SO_PEERCRED) {
    static_cast<ucred*>(optval)->pid = ::getpid();
  }
  return result;
}

namespace xfer::test {
namespace {

constexpr size_t kBytes = (3 * kMiB) + 4;

/// Connects, and uses both kinds of channel, which is when a rank tries to read its peer.
Communicator connect(Rank& rank, const char* host_ipc = "true") {
  Communicator comm = rank.connect({{"host_copy", "direct"}, {"host_ipc", host_ipc}});
  const int peer = 1 - comm.rank();
  std::array<int, 1> in{};
  comm.send_recv_batch({send_to(peer, std::array{0}), recv_from(peer, in)});
  comm.barrier();
  return comm;
}

bool may_read_peer(Rank& rank) {
  static int word = 0;  // At the same address in both.
  const iovec place{&word, sizeof word};
  return ::process_vm_readv(rank.pid_of(1 - rank.rank()), &place, 1, &place, 1, 0) > 0;
}

void exchange(Communicator& comm, Where output, uint64_t seed) {
  const int peer = 1 - comm.rank();
  const Placed in(kBytes, output, comm.device());
  const Bytes out = random_bytes(kBytes, seed + comm.rank());
  comm.send_recv_batch({send_to(peer, out), recv_from(peer, in.span())});
  EXPECT_TRUE(in.read() == random_bytes(kBytes, seed + peer));
}

void reduce(Communicator& comm, Where output, uint64_t seed) {
  constexpr uint64_t kCount = kMiB;
  const auto inputs = random_quantized(2, kInt8, kCount, seed);
  const Input& own = inputs[comm.rank()];
  const Placed sum(kCount * sizeof(float), output, comm.device());
  check(xfer_quant_all_reduce(own.elements.data(), own.scales.data(), sum.data(), kCount, kInt8,
                              XFER_FP32, XFER_SUM, comm.get(), nullptr));
  EXPECT_TRUE(same_bits(sum.read(),
                        reference::quant_all_reduce(inputs, kCount, kInt8, XFER_FP32, XFER_SUM),
                        XFER_FP32));
}

LABEL("Cma", kWaits);

TEST(Cma, MemoryIsReadByTheKernelUnlessEitherRankSaysNo) {
  for (const int refuser : {-1, 0, 1}) {
    run_ranks(2, [&](Rank& rank) {
      Communicator comm = connect(rank, rank.rank() == refuser ? "false" : "true");
      const bool is_expected = refuser < 0 && may_read_peer(rank);
      static volatile sig_atomic_t calls = 0;
      // A trapped call is not made. What it seems to return differs by processor, and is no length.
      ::signal(SIGSYS, [](int) { calls = 1; });
      filter_process_vm_readv(SECCOMP_RET_TRAP);
      exchange(comm, Where::kHeap, 1);
      EXPECT_EQ(calls != 0, is_expected) << "with rank " << refuser << " refusing";
    });
  }
}

TEST(Cma, AForkedRankThatIsGivenItsOwnIdForItsPeersDoesNotReadItself) {
  run_ranks(2, [](Rank& rank) {
    is_old_gvisor = true;
    Communicator comm = connect(rank);
    exchange(comm, Where::kHeap, 10);
    reduce(comm, Where::kHeap, 10);
  });
}

TEST(Cma, MessagesThatCannotBeReadAfterAllAreCopiedByTheirSender) {
  for (const Where output : {Where::kHeap, Where::kDevice}) {
    for (const int denied : {1, 2}) {
      run_ranks(2, [&](Rank& rank) {
        Communicator comm = connect(rank);
        if (rank.rank() < denied) filter_process_vm_readv(SECCOMP_RET_ERRNO | EFAULT);
        for (const uint64_t seed : {10, 20}) {
          // The first time, the peer sleeps when it is asked.
          if (rank.rank() == 0) sleep_for_ms(20);
          exchange(comm, output, seed);
          if (rank.rank() == 0) sleep_for_ms(20);
          reduce(comm, output, seed);
        }
      });
    }
  }
}

TEST(Cma, MemoryOfAFailedCallIsNotTakenForItsMessage) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = connect(rank);
    std::vector<int> data(16 * kKiB, 1);
    if (rank.rank() == 1) {
      rank.meet();
      const Error error = error_of([&] { comm.broadcast(data, 0); });
      // Where it had to be staged, the root's call was done before the abort.
      EXPECT_TRUE(error.status() == XFER_ABORTED || (error.status() == XFER_OK && data[0] == 7))
          << error.what();
    } else {
      std::ranges::fill(data, 7);
      std::jthread aborter([&] {
        sleep_for_ms(100);
        comm.abort();
      });
      error_of([&] { comm.broadcast(data, 0); });
      std::ranges::fill(data, -1);
      aborter.join();
      rank.meet();
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace xfer::test
