// A forked child shares the host buffers that lived when it was forked, and nothing else.

#include <sys/wait.h>
#include <unistd.h>

#include <xfer/store.h>
#include <csignal>
#include <fstream>

#include "support/fork.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

constexpr size_t kBlock = size_t{2} << 20;

/// Forked at once. It runs `body` when finish() is called.
class Child {
 public:
  explicit Child(const std::function<void()>& body) {
    std::fflush(nullptr);
    pid_ = fork_among_threads();
    if (pid_ == 0) {
      // As a daemon does.
      ::closefrom(3);
      ::raise(SIGSTOP);
      body();
      std::fflush(nullptr);
      ::_exit(testing::Test::HasFailure() ? 1 : 0);
    }
    ::waitpid(pid_, nullptr, WUNTRACED);
  }

  void finish() const {
    int status = -1;
    ::kill(pid_, SIGCONT);
    ::waitpid(pid_, &status, 0);
    EXPECT_EQ(status, 0);
  }

 private:
  pid_t pid_;
};

/// How much of the library's shared memory this process can reach.
size_t mapped_bytes() {
  size_t bytes = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:xfer ") == std::string::npos) continue;
    bytes +=
        std::stoul(line.substr(line.find('-') + 1), nullptr, 16) - std::stoul(line, nullptr, 16);
  }
  return bytes;
}

TEST(Fork, AChildKeepsABufferThatItsParentFreesAndCannotTouchTheNext) {
  run_ranks(1, [](Rank&) {
    Buffer<int> shared(1000);
    const int* const address = shared.data();
    const auto keep_and_overwrite = [&] {
      EXPECT_EQ(std::ranges::count(shared, 1), 1000);
      std::ranges::fill(shared, -1);
    };
    const Child child(keep_and_overwrite);
    const Child younger([&] { EXPECT_EQ(std::ranges::count(shared, -1), 1000); });
    std::ranges::fill(shared, 1);
    shared = {};
    for (const Child* const each : {&child, &younger}) {
      Buffer<int> later(1000);
      std::ranges::fill(later, 2);
      each->finish();
      EXPECT_EQ(std::ranges::count(later, 2), 1000);
    }
    // Once they have gone, it is taken back.
    const Buffer<int> again(1000);
    EXPECT_EQ(again.data(), address);
    EXPECT_EQ(std::ranges::count(again, 0), 1000);
  });
}

TEST(Fork, AChildMapsNothingButTheHostBuffersOfItsTime) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    Buffer<int> freed(100000);
    Buffer<int> kept(100000);
    Buffer<int> on_device(100000, comm.device());
    // Each maps the other's segments.
    comm.all_reduce(kept, on_device);
    comm.all_reduce(on_device, freed);
    freed = {};
    xfer_store_options options = XFER_STORE_OPTIONS_INIT;
    options.segment_size = options.local_buffer = kBlock;
    options.serve = 1;
    xfer_store* store = nullptr;
    check(xfer_store_open(&store, "127.0.0.1:0", &options, nullptr));
    ASSERT_GT(mapped_bytes(), 10 * kBlock);
    Child([] { EXPECT_EQ(mapped_bytes(), kBlock); }).finish();
    xfer_store_close(store);
    comm.barrier();
  });
}

TEST(Fork, ChildrenThatHaveGoneCostNeitherDescriptorsNorMemory) {
  run_ranks(1, [](Rank&) {
    ::setenv("XFER_MEMORY_LIMIT", "4M", 1);
    const auto lowest_free = [] {
      const int descriptor = ::dup(0);
      ::close(descriptor);
      return descriptor;
    };
    const Buffer<char> lasting(kBlock);
    const int before = lowest_free();
    for (int i = 0; i < 5; ++i) Child([] {}).finish();
    EXPECT_LE(lowest_free(), before + 1);
    for (int i = 0; i < 5; ++i) {
      Buffer<char> passing(kBlock);
      const Child child([] {});
      passing = {};
      child.finish();
    }
  });
}

}  // namespace
}  // namespace xfer::test
