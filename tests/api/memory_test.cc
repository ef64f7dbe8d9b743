// Each test has a process of its own, whose settings and segments start fresh.

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

void alone(const std::function<void()>& body) {
  run_ranks(1, [&](Rank&) { body(); });
}

struct Segments {
  std::vector<size_t> sizes;
  size_t taken = 0;
};

/// As Linux sees them.
Segments segments() {
  Segments found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat status{};
    if (!std::filesystem::read_symlink(entry).string().starts_with("/memfd:xfer")) continue;
    EXPECT_EQ(::stat(entry.path().c_str(), &status), 0);
    found.sizes.push_back(status.st_size);
    found.taken += status.st_blocks * 512;
  }
  return found;
}

TEST(Memory, BuffersAreAlignedTo2MiB) {
  alone([] {
    std::vector<Buffer<std::byte>> buffers;
    for (const int device : {XFER_HOST, 0, 15}) {
      for (const size_t bytes : {size_t{1}, size_t{4097}, 2 * kMiB, (2 * kMiB) + 1, size_t{3}}) {
        const auto* const data = buffers.emplace_back(bytes, device).data();
        EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % (2 * kMiB), 0U);
      }
    }
    EXPECT_EQ(Buffer<int>(0).data(), nullptr);
  });
}

TEST(Memory, PagesAreTakenAsAllocatedAndReturnedAsFreed) {
  alone([] {
    const Buffer<std::byte> small(100);
    EXPECT_THAT(segments().sizes, testing::ElementsAre(1024 * kMiB));
    const size_t page = ::getpagesize();
    EXPECT_EQ(segments().taken, page);
    {
      const Buffer<std::byte> large(10 * kMiB);
      EXPECT_EQ(segments().taken, (10 * kMiB) + page);
    }
    EXPECT_EQ(segments().taken, page);
  });
}

std::byte* alloc_aligned(size_t bytes, size_t alignment, int device = XFER_HOST) {
  void* data = nullptr;
  check(xfer_alloc_aligned(&data, bytes, alignment, device));
  return static_cast<std::byte*>(data);
}

TEST(Memory, SmallBuffersThatNeedLittleAlignmentLieSideBySide) {
  alone([] {
    const size_t page = ::getpagesize();
    std::vector<std::byte*> buffers;
    for (int i = 0; i < 1000; ++i)
      std::fill_n(buffers.emplace_back(alloc_aligned(100, 64)), 100, std::byte{7});
    EXPECT_EQ(buffers.back(), buffers.front() + (999 * page));
    EXPECT_EQ(segments().taken, 1000 * page);

    check(xfer_free(buffers[1]));
    EXPECT_EQ(segments().taken, 999 * page);
    EXPECT_EQ(buffers[2][0], std::byte{7});
    EXPECT_THAT(error_of([&] { check(xfer_free(buffers[1])); }),
                is_error(XFER_INVALID_ARGUMENT, {"freed already"}));
    EXPECT_THAT(error_of([&] { check(xfer_memcpy(buffers[2], buffers[3], 101, nullptr)); }),
                is_error(XFER_INVALID_ARGUMENT, {"ends after 100"}));
    EXPECT_EQ(alloc_aligned(1, 1), buffers[1]);

    for (const std::byte* const apart :
         {alloc_aligned(kMiB, 64), alloc_aligned(1, kMiB), alloc_aligned(1, 64, 0)})
      EXPECT_EQ(reinterpret_cast<uintptr_t>(apart) % (2 * kMiB), 0U);
    for (const size_t alignment : {size_t{0}, size_t{48}, 4 * kMiB}) {
      EXPECT_THAT(error_of([&] { alloc_aligned(1, alignment); }),
                  is_error(XFER_INVALID_ARGUMENT, {"a power of two"}));
    }
  });
}

LABEL("Memory.APeerReadsSmallBuffersAsTheyComeAndGo", kAnyTransport);
TEST(Memory, APeerReadsSmallBuffersAsTheyComeAndGo) {
  run_connected(2, [](Communicator& comm) {
    std::byte* previous = nullptr;
    for (size_t turn = 1; turn < 20; ++turn) {
      const std::span data(reinterpret_cast<uint8_t*>(alloc_aligned(turn * 50'001, 1)),
                           turn * 50'001);
      check(xfer_free(std::exchange(previous, reinterpret_cast<std::byte*>(data.data()))));
      std::ranges::fill(data, turn);
      comm.all_reduce(data);
      ASSERT_EQ(std::ranges::count(data, 2 * turn), std::ssize(data));
    }
  });
}

TEST(Memory, FreedNeighboursJoinAndMoreSegmentsComeOnDemand) {
  alone([] {
    ::setenv("XFER_ALLOC_SEGMENT_SIZE", "8M", 1);
    std::vector<Buffer<std::byte>> quarters;
    quarters.reserve(4);
    for (int i = 0; i < 4; ++i) quarters.emplace_back(2 * kMiB);
    const std::byte* const base = quarters[0].data();
    for (const int i : {1, 3, 0, 2}) quarters[i] = {};
    const Buffer<std::byte> whole(8 * kMiB);
    EXPECT_EQ(whole.data(), base);
    EXPECT_EQ(segments().sizes.size(), 1U);

    const Buffer<std::byte> more(1);
    const Buffer<std::byte> oversized(9 * kMiB);
    EXPECT_THAT(segments().sizes, testing::UnorderedElementsAre(8 * kMiB, 8 * kMiB, 16 * kMiB));
  });
}

TEST(Memory, BuffersTakeNoMappingsOfTheirOwn) {
  alone([] {
    std::vector<Buffer<int>> buffers(200);
    for (Buffer<int>& buffer : buffers) buffer = Buffer<int>(1);
    std::ifstream maps("/proc/self/maps");
    int mappings = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.find("memfd:xfer") != std::string::npos) ++mappings;
    }
    EXPECT_EQ(mappings, 1);
  });
}

bool linux_collapses_shared_memory() {
  const int file = ::memfd_create("probe", 0);
  EXPECT_EQ(::ftruncate(file, 2 * kMiB), 0);
  auto* const room =
      static_cast<char*>(::mmap(nullptr, 4 * kMiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* const block = room + (2 * kMiB) - (reinterpret_cast<uintptr_t>(room) % (2 * kMiB));
  EXPECT_EQ(::mmap(block, 2 * kMiB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0),
            block);
  *block = 1;
  const bool collapsed = ::madvise(block, 2 * kMiB, 25) == 0;
  ::munmap(room, 4 * kMiB);
  ::close(file);
  return collapsed;
}

TEST(Memory, IsOnHugePagesInItsOwnerAndInItsReaders) {
  if (!linux_collapses_shared_memory()) GTEST_SKIP() << "this Linux has no huge pages for it";
  run_connected(2, [](Communicator& comm) {
    const auto huge = [] { return proc_bytes("smaps_rollup", "ShmemPmdMapped"); };
    const size_t before = huge();
    if (comm.rank() == 0) {
      Buffer<std::byte> lent(16 * kMiB);
      std::ranges::fill(lent, std::byte{1});
      EXPECT_GE(huge(), before + (16 * kMiB));
      comm.send(lent, 1);
      comm.barrier();
    } else {
      Bytes copy(16 * kMiB);
      comm.recv(copy, 0);
      // This also shows that the sender's own pages were read, and not a staged copy.
      EXPECT_GE(huge(), before + (16 * kMiB));
      comm.barrier();
    }
  });
}

TEST(Memory, ExhaustionIsAnErrorThatCostsNothing) {
  alone([] {
    ::setenv("XFER_MEMORY_LIMIT", "8M", 1);
    for (const size_t bytes : {size_t{1} << 45, SIZE_MAX}) {
      EXPECT_THAT(error_of([&] { const Buffer<std::byte> buffer(bytes, 2); }),
                  is_error(XFER_OUT_OF_MEMORY, {"were asked for", "device 2 has room for"}));
    }
    EXPECT_TRUE(segments().sizes.empty());

    Buffer<std::byte> held(6 * kMiB);
    EXPECT_THAT(error_of([] { const Buffer<std::byte> buffer(3 * kMiB); }),
                is_error(XFER_OUT_OF_MEMORY, {"3 MiB", "6 MiB", "XFER_MEMORY_LIMIT is 8 MiB"}));
    held = {};
    EXPECT_EQ(Buffer<std::byte>(8 * kMiB).size(), 8 * kMiB);
  });
}

TEST(Memory, AFileSizeLimitIsAnErrorAndNotASignal) {
  alone([] {
    const rlimit limit{512 * kMiB, 512 * kMiB};
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_THAT(error_of([] { const Buffer<int> buffer(1); }),
                is_error(XFER_OUT_OF_MEMORY, {"ulimit -f"}));
  });
}

TEST(Memory, WrongFreesAreErrorsThatFreeNothing) {
  alone([] {
    for (const int device : {XFER_HOST, 1}) {
      void* data = nullptr;
      check(xfer_alloc(&data, 5 * kMiB, device));
      int local = 0;
      EXPECT_THAT(error_of(xfer_free(&local)),
                  is_error(XFER_INVALID_ARGUMENT, {"did not come from"}));
      for (const size_t offset : {size_t{1}, 2 * kMiB}) {
        EXPECT_THAT(error_of(xfer_free(static_cast<char*>(data) + offset)),
                    is_error(XFER_INVALID_ARGUMENT, {"inside a buffer"}));
      }
      EXPECT_EQ(xfer_free(data), XFER_OK);
      EXPECT_THAT(error_of(xfer_free(data)), is_error(XFER_INVALID_ARGUMENT, {"freed already"}));
      EXPECT_THAT(error_of(xfer_memcpy(&local, data, 4, nullptr)),
                  is_error(XFER_INVALID_ARGUMENT, {"src", "was it freed"}));
    }
  });
}

LABEL("Memory.ThreadsNeverGetOverlappingBuffers", kThreads);
TEST(Memory, ThreadsNeverGetOverlappingBuffers) {
  alone([] {
    ::setenv("XFER_ALLOC_SEGMENT_SIZE", "16M", 1);
    const auto churn = [](int id) {
      std::mt19937 random(id);
      std::array<Buffer<int>, 4> held;
      for (int step = 0; step < 150; ++step) {
        Buffer<int>& buffer = held[random() % held.size()];
        for (size_t i = 0; i < buffer.size(); i += 1024) ASSERT_EQ(buffer[i], id);
        buffer = Buffer<int>(1 + (random() % kMiB));
        for (size_t i = 0; i < buffer.size(); i += 1024) buffer[i] = id;
      }
    };
    std::vector<std::jthread> threads;
    for (int id = 1; id <= 4; ++id) threads.emplace_back(churn, id);
  });
}

LABEL("Memcpy", kAnyDevice);

TEST(Memcpy, CopiesBetweenAllKindsOfMemoryAndRefusesOverlap) {
  alone([] {
    const Bytes bytes = random_bytes(100001, 1);
    for (const Where from : kEverywhere) {
      const Placed source(bytes, from, 1);
      for (const Where to : kEverywhere) {
        const Placed target(bytes.size(), to, 2);
        copy(target.span(), source.span());
        EXPECT_EQ(target.read(), bytes);
      }
      EXPECT_THAT(error_of(xfer_memcpy(source.data() + 9, source.data(), 10, nullptr)),
                  is_error(XFER_INVALID_ARGUMENT, {"overlaps"}));
    }
  });
}

TEST(Memcpy, FollowsTheSimdSetting) {
  alone([] {
    ::setenv("XFER_SIMD", kForeignSimd, 1);
    const int from = 1;
    int to = 0;
    EXPECT_THAT(error_of(xfer_memcpy(&to, &from, sizeof to, nullptr)),
                is_error(XFER_UNSUPPORTED, {"XFER_SIMD"}));
  });
}

}  // namespace
}  // namespace xfer::test
