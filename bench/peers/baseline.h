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
  /// What it reads and writes in host memory, where that is not the workload's arrays.
  virtual std::optional<Workload::Arrays> own_arrays() { return std::nullopt; }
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
  std::optional<Workload::Arrays> own_arrays() override { return {{from_.span(), {}, to_.span()}}; }

 private:
  BenchBuffer from_;
  BenchBuffer to_;
};

}  // namespace xfer::bench
