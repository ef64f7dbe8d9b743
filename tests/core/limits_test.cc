#include "core/os/free_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "core/os/cores.h"

namespace xfer::test {
namespace {

class FreeMemory : public testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    4000 kB\nSwapFree: 96 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }
  uint64_t found() const { return impl::free_memory(root_); }
  int cores() const { return impl::usable_cores(root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "xfer-root-" + std::to_string(::getpid());
};

TEST_F(FreeMemory, IsWhatTheMachineHasWithoutLimits) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(found(), 4096U * 1024);
}

TEST_F(FreeMemory, ObeysAnAncestorsLimitAndCountsItsCacheAsFree) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.max", "900000\n");
  write("sys/fs/cgroup/pod/memory.max", "10000\n");
  write("sys/fs/cgroup/pod/memory.current", "7000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 6000\ninactive_file 300\nactive_file 200\n");
  EXPECT_EQ(found(), 3500U);
}

TEST_F(FreeMemory, ObeysAContainersLimitInTheFirstVersion) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  EXPECT_EQ(found(), 0U);
}

using UsableCores = FreeMemory;

TEST_F(UsableCores, AreThoseAllowedWithinTheQuotaOfEitherVersion) {
  const cpu_set_t allowed = impl::allowed_cores();
  write("proc/self/cgroup", "5:cpu,cpuacct:/a\n4:cpuset:/b\n0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cores(), CPU_COUNT(&allowed));
  write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  EXPECT_EQ(cores(), 1);
  write("sys/fs/cgroup/pod/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "20000\n");
  EXPECT_EQ(cores(), 1);
}

}  // namespace
}  // namespace xfer::test
