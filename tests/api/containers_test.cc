// Jobs in the surroundings that containers give them.

#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/ranks.h"
#include "support/seccomp.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

class Container : public testing::Test {
 protected:
  void SetUp() override {
    const pid_t probe = ::fork();
    if (probe == 0) ::_exit(::unshare(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET));
    int status = 0;
    ::waitpid(probe, &status, 0);
    if (status != 0) GTEST_SKIP() << "making namespaces needs root";
  }
};

void mount_small_and_empty(const std::vector<const char*>& folders) {
  ASSERT_EQ(::unshare(CLONE_NEWNS), 0);
  ASSERT_EQ(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
  for (const char* const folder : folders) {
    ASSERT_EQ(::mount("tmpfs", folder, "tmpfs", 0, "size=1m"), 0);
  }
}

void expect_large_sums(Communicator& comm) {
  Buffer<int> lent(4 << 20);
  std::ranges::fill(lent, 1);
  std::vector<int> staged(lent.size());
  comm.all_reduce(lent, staged);
  comm.all_reduce(staged);
  EXPECT_EQ(std::ranges::count(staged, comm.size() * comm.size()), staged.size());
}

TEST_F(Container, WithOneMegabyteOfDevShmWorks) {
  run_ranks(3, [](Rank& rank) {
    mount_small_and_empty({"/dev/shm"});
    Communicator comm = rank.connect();
    expect_large_sums(comm);
    EXPECT_STREQ(comm.peer((rank.rank() + 1) % 3).transport, "shm");
  });
}

TEST_F(Container, WithItsOwnPidsAndNoRightToReadOthersStillSharesMemoryAndSeesADeath) {
  run_ranks(2, [](Rank& rank) {
    ASSERT_EQ(::unshare(CLONE_NEWPID), 0);
    const pid_t inside = ::fork();
    if (inside != 0) {
      int status = -1;
      ::waitpid(inside, &status, 0);
      // The leak checker needs a process of its own, which the emptied namespace refuses.
      ::_exit(status == 0 ? 0 : 1);
    }
    EXPECT_EQ(::getpid(), 1);
    filter_process_vm_readv(SECCOMP_RET_ERRNO | EPERM);
    Communicator comm = rank.connect();
    expect_large_sums(comm);
    EXPECT_STREQ(comm.peer(1 - rank.rank()).transport, "shm");
    if (rank.rank() == 0) {
      EXPECT_THAT(error_of([&] { comm.barrier(); }),
                  is_error(XFER_PEER_FAILED, {"rank 1 has ended"}));
    }
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() ? 1 : 0);
  });
}

/// Dies after its all-gather number `fatal`.
struct Doomed {
  static xfer_status all_gather(const void* send, void* recv, size_t bytes, double timeout,
                                void* context) {
    Doomed& self = *static_cast<Doomed*>(context);
    const xfer_status status = Rank::all_gather(send, recv, bytes, timeout, &self.rank);
    if (self.fatal-- == 0) ::kill(::getpid(), SIGKILL);
    return status;
  }

  Rank& rank;
  int fatal;
};

TEST_F(Container, IsLeftEmptyWhenAllRanksAreKilledAtAnyStageOfStartUp) {
  run_ranks(1, [](Rank&) {
    ASSERT_EQ(::unshare(CLONE_NEWIPC), 0);
    ASSERT_TRUE(enter_own_network());
    const std::vector folders = {"/dev/shm", "/var/tmp", "/run"};
    mount_small_and_empty(folders);
    std::filesystem::current_path("/var/tmp");
    ::setenv("TMPDIR", "/var/tmp", 1);
    // Until the ranks get past start-up, and die with data in their memory.
    const std::filesystem::path mark = "/run/came to the end";
    for (int stage = 0, is_last = 0; is_last == 0; ++stage) {
      run_ranks(3,
                [&](Rank& rank) {
                  Doomed doomed{rank, stage};
                  Communicator comm =
                      init_all_gather(rank.rank(), 3, Doomed::all_gather, &doomed,
                                      {{"host_id", std::to_string(rank.rank() / 2)}});
                  expect_large_sums(comm);
                  std::ofstream(mark).close();
                  rank.meet();
                  ::kill(::getpid(), SIGKILL);
                },
                {0, 1, 2});
      is_last = static_cast<int>(std::filesystem::remove(mark));
      for (const char* const folder : folders)
        EXPECT_TRUE(std::filesystem::is_empty(folder)) << folder;
      for (const char* const table : {"/proc/self/net/unix", "/proc/sysvipc/shm"}) {
        std::stringstream text;
        text << std::ifstream(table).rdbuf();
        EXPECT_EQ(std::ranges::count(text.str(), '\n'), 1) << text.str();
      }
    }
  });
}

}  // namespace
}  // namespace xfer::test
