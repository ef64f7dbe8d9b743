#include "core/compute_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <latch>
#include <thread>

#include "quant/kernels.h"
#include "support/arrays.h"
#include "support/labels.h"

namespace xfer::test {
namespace {

using impl::parallel_for;

constexpr size_t kLargeJob = size_t{1} << 30;

/// Returns only if `threads` threads run a piece each at the same time.
void meet(int threads) {
  std::latch all_have_begun(threads);
  parallel_for(threads, threads, kLargeJob, [&](size_t) { all_have_begun.arrive_and_wait(); });
}

/// The scheduler's state of each compute thread: R while it runs or spins, and S while it sleeps.
std::string states_of_compute_threads() {
  std::string states;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string id;
    std::string name;
    char state = 0;
    std::ifstream(task.path() / "stat") >> id >> name >> state;
    if (name == "(xfer-compute)") states += state;
  }
  return states;
}

LABEL("ComputePool", kThreads);

TEST(ComputePool, RunsPiecesAtTheSameTimeAndThenSleeps) {
  for (int job = 0; job < 2; ++job) {
    meet(4);
    while (states_of_compute_threads() != "SSS") std::this_thread::yield();
  }
  EXPECT_EQ(states_of_compute_threads(), "SSS");
}

TEST(ComputePool, RunsEachPieceOnceWhileCallersCompete) {
  const auto call = [] {
    for (size_t pieces = 1; pieces < 500; ++pieces) {
      std::vector<int> runs(pieces % 17);
      parallel_for(3, runs.size(), kLargeJob, [&](size_t piece) { ++runs.at(piece); });
      ASSERT_EQ(runs, std::vector(runs.size(), 1));
    }
  };
  auto other = std::async(std::launch::async, call);
  call();
  other.get();
}

TEST(ComputePool, GivesAHelpersExceptionToTheCaller) {
  std::latch both_have_begun(2);
  const auto fail_in_helper = [&, caller = std::this_thread::get_id()](size_t) {
    both_have_begun.arrive_and_wait();
    if (std::this_thread::get_id() != caller) throw std::bad_alloc();
  };
  EXPECT_THROW(parallel_for(2, 2, kLargeJob, fail_in_helper), std::bad_alloc);
  meet(2);
}

#ifndef __SANITIZE_THREAD__  // It does not support threads in a forked child.
TEST(ComputePool, StartsAnewInAForkedChild) {
  meet(2);
  const pid_t child = ::fork();
  if (child == 0) {
    meet(2);
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}
#endif

TEST(ComputePool, GivesAReductionTheBitsOfOneThread) {
  constexpr uint64_t kCount = 600'001;
  const xfer_quant format = quant("mxfp4");
  const auto inputs = random_quantized(2, format, kCount + 7, 1);
  const Bytes partial = random_plain(1, XFER_FP32, kCount, 2)[0].elements;
  const std::array<impl::Source, 2> sources = {
      {{inputs[0].elements.data(), inputs[0].scales.data()},
       {inputs[1].elements.data(), inputs[1].scales.data()}}};
  const impl::Reduction reduction{impl::Encoding::quantized(format), XFER_BF16, XFER_SUM};
  for (impl::ReduceJob job : std::initializer_list<impl::ReduceJob>{
           {reduction, sources, 7, kCount},
           {.reduction = reduction, .sources = sources, .count = kCount, .is_rotated = true},
           {.reduction = reduction,
            .sources = sources,
            .count = kCount,
            .partial = partial.data()}}) {
    const auto on = [&](int threads) {
      Bytes output(2 * kCount);
      job.output = output.data();
      impl::Kernels(impl::Simd::kAuto, threads).reduce(job);
      return output;
    };
    EXPECT_TRUE(same_bits(on(3), on(1), XFER_BF16));
  }
}

TEST(ComputePool, GivesAnEncodingAndACopyTheBitsOfOneThread) {
  constexpr uint64_t kCount = 600'001;
  const Bytes input = random_plain(1, XFER_BF16, kCount, 1)[0].elements;
  const impl::Encoding format = impl::Encoding::quantized(quant("int4"));
  for (const bool rotates : {false, true}) {
    const auto on = [&](int threads) {
      std::array<Bytes, 4> outputs = {Bytes(format.element_bytes(kCount)),
                                      Bytes(format.scale_bytes(kCount)), Bytes(4 * kCount),
                                      Bytes(input.size())};
      const impl::Kernels kernels(impl::Simd::kAuto, threads);
      kernels.encode({{format, true, false, rotates},
                      XFER_BF16,
                      input.data(),
                      kCount,
                      outputs[0].data(),
                      outputs[1].data(),
                      XFER_BF16,
                      false,
                      5,
                      9,
                      outputs[2].data()});
      kernels.copy(outputs[3].data(), input.data(), input.size());
      return outputs;
    };
    EXPECT_TRUE(on(3) == on(1));
  }
}

}  // namespace
}  // namespace xfer::test
