// The library leaves its host process as it found it.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "core/settings.h"
#include "support/arrays.h"
#include "support/fork.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace {

std::atomic<long> allocations{0};

}  // namespace

#ifndef __SANITIZE_ADDRESS__
// NOLINTBEGIN(cppcoreguidelines-no-malloc): these count what the library allocates.
[[gnu::visibility("default")]] void* operator new(size_t bytes) {
  ++allocations;
  void* const memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(cppcoreguidelines-no-malloc)
#endif

namespace xfer::test {
namespace {

void exercise(Communicator& comm) {
  Stream stream;
  Buffer<float> host(100000);
  Buffer<float> device(100000, comm.device());
  comm.all_reduce(host, device, XFER_SUM, stream);
  comm.all_reduce(device, host, XFER_SUM, stream);
  stream.synchronize();
}

std::vector<std::string> lines_of(const std::string& path, const std::string& with) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.find(with) != std::string::npos) lines.push_back(line);
  }
  return lines;
}

auto entries_in(const char* folder) {
  return std::ranges::distance(std::filesystem::directory_iterator(folder));
}

LABEL("HostProcess.InstallsNoSignalHandlerPrintsNothingAndOpensNoNamedThing", kAlsoOnFabric);
LABEL("HostProcess", kAlsoOnTcp | kWaits);

TEST(HostProcess, InstallsNoSignalHandlerPrintsNothingAndOpensNoNamedThing) {
  run_ranks(2, [](Rank& rank) {
    // The C library takes a signal for itself when the first thread starts.
    Stream().synchronize();
    const auto caught = lines_of("/proc/self/status", "SigCgt");
    testing::internal::CaptureStderr();
    testing::internal::CaptureStdout();
    Communicator comm = rank.connect();
    exercise(comm);
    EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    EXPECT_EQ(lines_of("/proc/self/status", "SigCgt"), caught);
    // All that it shares is anonymous, so kill -9 can leave nothing behind.
    EXPECT_THAT(lines_of("/proc/self/maps", "-s "),
                testing::Each(testing::AnyOf(testing::HasSubstr("/memfd:xfer"),
                                             testing::HasSubstr("/dev/zero"))));
  });
}

LABEL("HostProcess.DestroyReturnsEveryDescriptorMappingAndThread", kAlsoOnFabric);
TEST(HostProcess, DestroyReturnsEveryDescriptorMappingAndThread) {
  run_ranks(3, [](Rank& rank) {
    const auto use_once = [&] {
      {
        Communicator comm = rank.connect();
        exercise(comm);
      }
      // A joined thread lingers in /proc for a moment.
      for (int i = 0; i < 5000 && entries_in("/proc/self/task") > 1; ++i) sleep_for_ms(1);
      return std::tuple(entries_in("/proc/self/fd"), entries_in("/proc/self/task"),
                        lines_of("/proc/self/maps", "memfd:xfer").size());
    };
    const auto after_first = use_once();
    // What stays is the process's two segments.
    EXPECT_EQ(std::get<1>(after_first), 1);
    for (int i = 0; i < 5; ++i) EXPECT_EQ(use_once(), after_first);
  });
}

LABEL("HostProcess.SleepsWhileItWaitsAndWhileItIsIdle", kAlsoOnFabric);
TEST(HostProcess, SleepsWhileItWaitsAndWhileItIsIdle) {
  run_connected(2, [](Communicator& comm) {
    const auto usage = [] {
      rusage used{};
      ::getrusage(RUSAGE_SELF, &used);
      return used;
    };
    const Stream idle;
    comm.barrier();
    const rusage before = usage();
    // In a second of the wait's midst. At its ends, a network connects and is polled for a moment.
    auto wakes = std::async(std::launch::async, [&] {
      sleep_for_ms(400);
      const auto first = usage().ru_nvcsw;
      sleep_for_ms(1000);
      return usage().ru_nvcsw - first;
    });
    if (comm.rank() == 0) sleep_for_ms(1800);
    comm.barrier();
    const rusage after = usage();
    const auto seconds = [](const rusage& used) {
      return static_cast<double>(used.ru_utime.tv_sec + used.ru_stime.tv_sec) +
             (1e-6 * static_cast<double>(used.ru_utime.tv_usec + used.ru_stime.tv_usec));
    };
    EXPECT_LT(seconds(after) - seconds(before), 0.2) << "it spins";
    EXPECT_LT(wakes.get(), 20) << "it polls";
  });
}

LABEL("HostProcess.AForkedChildCanCleanUpAndExitWithoutDisturbingItsParent", kAlsoOnFabric);
TEST(HostProcess, AForkedChildCanCleanUpAndExitWithoutDisturbingItsParent) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    Stream stream;
    Buffer<int> values(100000);
    std::ranges::fill(values, 1);
    std::fflush(nullptr);
    const pid_t child = fork_among_threads();
    if (child == 0) {
      EXPECT_THAT(error_of([&] { comm.barrier(); }),
                  is_error(XFER_INVALID_ARGUMENT, {"parent process"}));
      EXPECT_THAT(error_of([&] { stream.synchronize(); }), is_error(XFER_INVALID_ARGUMENT));
      comm = Communicator(nullptr);
      values = {};
      Buffer<int> own(100000);
      std::ranges::fill(own, 5);
      {
        const Stream dropped = std::move(stream);
      }
      ::_exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    comm.all_reduce(values, XFER_SUM, stream);
    stream.synchronize();
    EXPECT_EQ(std::ranges::count(values, 2), 100000);
  });
}

LABEL("HostProcess.RanksForkedFromOneParentCanSendItsHostBuffers", kAlsoOnFabric);
TEST(HostProcess, RanksForkedFromOneParentCanSendItsHostBuffers) {
  run_ranks(1, [](Rank&) {
    Buffer<int> inherited(100000);
    const Buffer<int> on_device(inherited.size(), 0);
    std::ranges::fill(inherited, 1);
    run_ranks(2, [&](Rank& rank) {
      Buffer<int> sum(inherited.size());
      Communicator comm = rank.connect();
      comm.all_reduce(inherited, sum);
      EXPECT_EQ(std::ranges::count(sum, 2), 100000);
      EXPECT_THAT(error_of([&] { comm.all_reduce(on_device, sum); }),
                  is_error(XFER_INVALID_ARGUMENT, {"parent process"}));
    });
  });
}

LABEL("HostProcess.WorksFromAnExitHandler", kAlsoOnFabric);
TEST(HostProcess, WorksFromAnExitHandler) {
  run_ranks(2, [](Rank& rank) {
    static xfer_comm* comm = nullptr;
    check(xfer_comm_init_all_gather(&comm, rank.rank(), 2, Rank::all_gather, &rank, nullptr));
    static constexpr auto kUse = [] {
      int me = 0;
      int other = 0;
      check(xfer_comm_rank(comm, &me));
      const std::array<xfer_transfer, 2> swap = {{{XFER_SEND, &me, 1, XFER_INT32, 1 - me, 0},
                                                  {XFER_RECV, &other, 1, XFER_INT32, 1 - me, 0}}};
      check(xfer_send_recv_batch(swap.data(), swap.size(), comm, nullptr));
      check(xfer_all_reduce(&other, &other, 1, XFER_INT32, XFER_SUM, comm, nullptr));
      if (other != 1 || xfer_free(&other) == XFER_OK) ::_exit(1);
    };
    kUse();
    // By then the thread's thread_local objects have been destroyed.
    std::atexit([] {
      kUse();
      xfer_comm_destroy(comm);
    });
  });
}

LABEL("HostProcess.KeepsItsSettingsForAnExitHandlerThatIsOlderThanThey", kAlsoOnFabric);
TEST(HostProcess, KeepsItsSettingsForAnExitHandlerThatIsOlderThanThey) {
  run_ranks(1, [](Rank&) {
    static constexpr const char* kHostId = "a name that is too long to be held in place";
    std::atexit([] {
      if (impl::process_settings().host_id != kHostId) ::_exit(1);
    });
    ::setenv("XFER_HOST_ID", kHostId, 1);
    EXPECT_EQ(impl::process_settings().host_id, kHostId);
    ::unsetenv("XFER_HOST_ID");
  });
}

#ifndef __SANITIZE_ADDRESS__
TEST(HostProcess, WarmCallsAllocateNothing) {
  run_ranks(3, [](Rank& rank) {
    const long at_first = allocations;
    // The count is of all threads, and a heartbeat over the network allocates.
    Communicator comm = rank.connect({{"heartbeat_timeout", "10000"}});
    ASSERT_GT(allocations, at_first + 10) << "the library's allocations are not being counted";
    const Input input = random_quantized(1, kInt8, 1000, 1)[0];
    std::vector<float> values(1000);
    const auto calls = [&] {
      comm.quant_all_reduce(input.elements, input.scales, values, kInt8);
      comm.all_reduce(values);
      comm.barrier();
    };
    // The event loop allocates the first time that it wakes a call.
    const auto calls_that_sleep = [&](int milliseconds) {
      for (int late = 0; late < comm.size(); ++late) {
        if (late == comm.rank())
          std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
        calls();
      }
    };
    calls_that_sleep(300);
    const long before = allocations;
    calls_that_sleep(20);
    for (int i = 0; i < 100; ++i) calls();
    EXPECT_EQ(allocations, before);
    rank.meet();
  });
}
#endif

}  // namespace
}  // namespace xfer::test
