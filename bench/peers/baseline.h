#pragma once

#include <cstring>
#include <optional>

#include "command/job.h"
#include "workloads/bench_buffer.h"
#include "workloads/workload.h"

namespace xfer::bench {

/// The baseline that a workload is timed against (--vs).
class Baseline {
 public:
  Baseline() = default;
  Baseline(const Baseline&) = delete;
  Baseline& operator=(const Baseline&) = delete;
  virtual ~Baseline() = default;

  /// Times each of its methods, if it has several, and keeps the fastest. All ranks call it.
  virtual void choose_method(Job& /*job*/) {}
  virtual void run(bool in_place) = 0;
  /// The counterpart of Workload::run_together().
  virtual void run_together(bool in_place, int64_t calls) {
    for (int64_t i = 0; i < calls; ++i) run(in_place);
  }
  /// Readies and returns what it reads and writes in host memory, where that is not the workload's
  /// arrays.
  virtual std::optional<Workload::Arrays> prepare_own_arrays(bool /*in_place*/) {
    return std::nullopt;
  }
};

/// A baseline that copies as many bytes as the rank's output has, within host memory.
class MemcpyBaseline final : public Baseline {
 public:
  MemcpyBaseline(const Workload& workload, BufferLocation placement)
      : from_(workload.arrays(false).output.size(), placement),
        to_(from_.span().size(), placement) {
    from_.poison();
  }

  void run(bool /*in_place*/) override {
    if (!to_.span().empty()) std::memcpy(to_.span().data(), from_.span().data(), to_.span().size());
  }
  std::optional<Workload::Arrays> prepare_own_arrays(bool /*in_place*/) override {
    return {{from_.span(), {}, to_.span()}};
  }

 private:
  BenchBuffer from_;
  BenchBuffer to_;
};

/// A baseline that makes the workload's own call, on user buffers.
class UserBuffersBaseline final : public Baseline {
 public:
  explicit UserBuffersBaseline(const Workload& workload) : workload_(workload.on_user_buffers()) {}

  void run(bool in_place) override { workload_.run(in_place); }
  void run_together(bool in_place, int64_t calls) override {
    workload_.run_together(in_place, calls);
  }
  std::optional<Workload::Arrays> prepare_own_arrays(bool in_place) override {
    workload_.fill(0, in_place);
    if (workload_.variant().compression.is_on() && in_place) workload_.zero_input(in_place);
    return workload_.host_arrays(in_place);
  }

 private:
  Workload workload_;
};

}  // namespace xfer::bench
