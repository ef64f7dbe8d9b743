#pragma once

#include <xfer/xfer.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flags.h"
#include "quant/kernels.h"

namespace xfer::bench {

enum class Operation : uint8_t {
  kQuantAllReduce,
  kQuantReduceScatter,
  kAllReduce,
  kSendRecv,
  kBarrier
};

std::string_view name_of(Operation operation);

struct Schema {
  std::string_view name;
  bool input_on_device = false;
  bool output_on_device = false;
};

struct Timing {
  std::optional<int64_t> iterations;
  int64_t warmup = 0;
  int64_t rounds = 0;
};

/// What to run, checked.
struct Options {
  Operation operation{};
  std::vector<Schema> schemas;
  std::vector<impl::Reduction> variants;  ///< Each combination of type, output and op.
  std::vector<uint64_t> sizes;
  bool user_buffers = false;
  std::vector<int> device_ids;  ///< By local rank. Empty for the library's own choice.
  bool versus_mpi = false;
  Timing timing;
  int64_t checks = 0;
  std::string json;

  bool is_quantized() const { return operation <= Operation::kQuantReduceScatter; }
  bool reduces() const { return operation <= Operation::kAllReduce; }
};

/// Throws an error that names the flag, the value and the choices.
Options check_flags(const Flags& flags, int ranks, int local_ranks);

}  // namespace xfer::bench
