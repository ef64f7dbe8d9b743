#pragma once

#include <algorithm>

#include "device/device.h"

namespace xfer::impl {

/// The host's executor. It runs work synchronously, on the calling thread.
class HostExecutor final : public Executor {
 public:
  explicit HostExecutor(const Kernels& kernels) : kernels_(kernels) {}

  const Kernels& kernels() const { return kernels_; }

  void copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) override {
    kernels_.copy(to, from, bytes, stores);
  }
  void reduce(const ReduceJob& job) override { kernels_.reduce(job); }
  void encode(const EncodeJob& job) override { kernels_.encode(job); }
  void copy_strided(const StridedJob& job) override { run_strided(kernels_, job); }
  void encode_rows(const RowEncodeJob& job) override { kernels_.encode_rows(job); }
  void sum_rows(const RowSumJob& job) override { kernels_.sum_rows(job); }
  void fill(std::byte* to, size_t bytes, std::byte value) override {
    std::fill_n(to, bytes, value);
  }
  Event record() override { return 0; }
  bool reached(Event /*event*/) override { return true; }
  void synchronize() override {}

 private:
  Kernels kernels_;
};

/// The host as a Device. Its memory is backed by files that other processes can map.
class HostDevice final : public Device {
 public:
  const std::string& name() const override { return name_; }
  uint64_t free_bytes() const override;
  std::unique_ptr<Memory> reserve(size_t bytes) const override;
  std::unique_ptr<Memory> open(int handle, size_t bytes, Access access) const override;
  std::unique_ptr<Executor> make_executor(const Kernels& kernels) const override;

 private:
  std::string name_ = "the host";
};

}  // namespace xfer::impl
