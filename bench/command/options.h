#pragma once

#include <xfer/xfer.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "command/flags.h"
#include "config/job_file.h"
#include "quant/kernels.h"
#include "workloads/operations.h"

namespace xfer::bench {

/// One combination of the flags that take lists, except the schema.
struct Variant : impl::Reduction {
  int root = -1;
  bool in_any_order = false;  ///< The ranks' operands may be reduced in any order.
  impl::Compression compression;
};

/// Where the input and the output live: h2h, h2d, d2h or d2d.
struct Schema {
  std::string_view name;
  bool input_on_device = false;
  bool output_on_device = false;
};

/// How the ranks' times become one. The values are those of -a.
enum class Average : uint8_t { kRankZero, kMean, kShortest, kLongest };

constexpr std::string_view name_of(Average average) {
  constexpr std::array kNames = {"rank0", "avg", "min", "max"};
  return kNames[static_cast<size_t>(average)];
}

/// What separates the timed calls. The values are those of -z.
enum class Blocking : uint8_t { kNone, kWaitAndBarrier, kWait, kUntimedBarrier };

struct TimingOptions {
  /// How many of an iteration's calls are posted before the first is waited for.
  int64_t posted_together() const {
    return blocking == Blocking::kWaitAndBarrier || blocking == Blocking::kWait ? 1 : aggregated;
  }
  bool has_barriers() const {
    return blocking == Blocking::kWaitAndBarrier || blocking == Blocking::kUntimedBarrier;
  }

  std::optional<int64_t> iterations;
  int64_t warmup = 0;
  int64_t rounds = 0;
  int64_t aggregated = 1;  ///< The calls in an iteration.
  Average average = Average::kLongest;
  Blocking blocking = Blocking::kNone;
};

/// The mixture of experts that dispatch and combine serve.
struct ExpertOptions {
  std::vector<uint64_t> tokens = {128, 512, 2048};  ///< On each rank.
  uint64_t hidden = 7168;
  int top_k = 8;
  int experts = 64;
  double skew = 0;
  bool has_capacity = false;
};

enum class BaselineKind : uint8_t { kMpi, kMemcpy, kUserBuffers, kNone };

/// The validated options of one case.
struct Options {
  bool has_peer() const { return versus != BaselineKind::kNone; }

  std::string name;  ///< The case's name in the config file.
  Operation operation;
  std::vector<Schema> schemas;
  std::vector<Variant> variants;
  std::vector<uint64_t> sizes;
  bool user_buffers = false;
  bool fresh_input = true;
  int64_t shapes = 1;
  std::vector<int> device_ids;  ///< By local rank. Empty for the library's own choice.
  BaselineKind versus = BaselineKind::kNone;
  TimingOptions timing;
  int64_t checks = 0;
  int64_t cycles = 1;    ///< 0 for no end.
  uint64_t unalign = 0;  ///< In elements.
  bool timestamps = false;
  bool pairs = false;
  uint64_t pieces = 1;
  bool one_way = false;
  uint64_t keys = 0;
  ExpertOptions mixture;
};

/// Throws an error that names the flag, the value and the choices.
Options check_flags(const Flags& flags, int ranks, int local_ranks);

std::vector<std::string> flags_of_case(const impl::Node& each);

/// Like check_flags(), for a case of a config file. The command line's `arguments` override it.
Options check_case(const impl::JobFile& file, const impl::Node& each,
                   const std::vector<std::string>& arguments, int ranks, int local_ranks);

}  // namespace xfer::bench
