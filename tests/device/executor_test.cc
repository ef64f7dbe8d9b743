#include <cstring>

#include "device/device.h"
#include "support/arrays.h"
#include "support/internal.h"

namespace xfer::test {
namespace {

using impl::Stores;

std::unique_ptr<impl::Memory> megabyte_on(int device) {
  auto memory = impl::find_device(device).reserve(kMiB);
  memory->commit(0, kMiB);
  return memory;
}

std::unique_ptr<impl::Executor> executor_of(int device) {
  return impl::find_device(device).make_executor(impl::Kernels());
}

/// What every executor must do.
class Executor : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(On, Executor, testing::Values(XFER_HOST, 3), [](const auto& each) {
  return each.param == XFER_HOST ? "host" : "emulated";
});

TEST_P(Executor, RunsCopiesAndKernelsInOrder) {
  constexpr uint64_t kCount = 1000;
  const auto inputs = random_quantized(2, kInt8, kCount, 1);
  const auto memory = megabyte_on(GetParam());
  const auto executor = executor_of(GetParam());
  std::byte* next = memory->base();
  const auto upload = [&](const Bytes& bytes) {
    executor->copy(next, bytes.data(), bytes.size(), Stores::kCached);
    return std::exchange(next, next + bytes.size());
  };
  std::vector<impl::Source> sources;
  sources.reserve(inputs.size());
  for (const Input& input : inputs)
    sources.push_back({upload(input.elements), upload(input.scales)});
  executor->reduce(
      {{impl::Encoding::quantized(kInt8), XFER_BF16, XFER_MAX}, sources, 0, kCount, next});
  sources.assign(2, {});  // The job is not needed any more.
  Bytes found(kCount * 2);
  executor->copy(found.data(), next, found.size(), Stores::kCached);

  const impl::Executor::Event event = executor->record();
  while (!executor->reached(event)) {
  }
  EXPECT_TRUE(same_bits(
      found, reference::quant_all_reduce(inputs, kCount, kInt8, XFER_BF16, XFER_MAX), XFER_BF16));
}

TEST_P(Executor, TakesThousandsOfOperationsBeforeItIsWaitedFor) {
  const Bytes sent = random_bytes(5000, 2);
  const auto memory = megabyte_on(GetParam());
  const auto executor = executor_of(GetParam());
  Bytes found(sent.size());
  for (size_t i = 0; i < sent.size(); ++i) {
    executor->copy(memory->base(), &sent[i], 1, Stores::kCached);
    executor->copy(&found[i], memory->base(), 1, Stores::kCached);
  }
  executor->synchronize();
  EXPECT_EQ(found, sent);
}

TEST_P(Executor, ReadsMemoryOpenedByHandleAtAnAlignedAddress) {
  const Bytes sent = random_bytes(4096, 3);
  const auto memory = megabyte_on(GetParam());
  const auto opened =
      impl::find_device(GetParam()).open(memory->handle(), memory->size(), impl::Access::kRead);
  const auto executor = executor_of(GetParam());
  Bytes found(sent.size());
  executor->copy(memory->base(), sent.data(), sent.size(), Stores::kCached);
  executor->copy(found.data(), opened->base(), sent.size(), Stores::kCached);
  executor->synchronize();
  EXPECT_EQ(found, sent);
  EXPECT_NE(opened->base(), memory->base());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(opened->base()) % (2 * kMiB), 0U);
}

TEST_P(Executor, RefusesAHandleToLessMemoryThanClaimed) {
  const auto memory = megabyte_on(GetParam());
  EXPECT_THAT(inner_error_of([&] {
                impl::find_device(GetParam()).open(memory->handle(), 4 * kMiB, impl::Access::kRead);
              }),
              is_error(XFER_PEER_FAILED, {"4 MiB"}));
}

TEST(EmulatedDevice, HasDoneNothingUntilItIsAsked) {
  const Bytes sent = random_bytes(64, 4);
  const auto memory = megabyte_on(0);
  const auto executor = executor_of(0);
  Bytes found(sent.size());
  executor->copy(memory->base(), sent.data(), sent.size(), Stores::kCached);
  executor->copy(found.data(), memory->base(), sent.size(), Stores::kCached);
  EXPECT_EQ(found, Bytes(sent.size()));
  executor->synchronize();
  EXPECT_EQ(found, sent);
}

TEST(EmulatedDevice, KernelsTakeNoHostMemory) {
  const auto memory = megabyte_on(0);
  const Bytes host(64);
  const impl::Source source{host.data()};
  EXPECT_THAT(inner_error_of([&] {
                executor_of(0)->reduce({{impl::Encoding::plain(XFER_FP32), XFER_FP32, XFER_SUM},
                                        {&source, 1},
                                        0,
                                        16,
                                        memory->base()});
              }),
              is_error(XFER_INTERNAL_ERROR, {"host memory"}));
}

TEST(EmulatedDevice, MemoryFaultsWhenTheHostReadsIt) {
  const auto memory = megabyte_on(0);
  const volatile auto* const word = reinterpret_cast<const volatile int*>(memory->base());
  EXPECT_DEATH(std::_Exit(*word & 0), "");
}

}  // namespace
}  // namespace xfer::test
