#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace xfer::bench {

/// A flag of nccl-tests or hccl_test that changes nothing here. Only the values that ask for
/// nothing are accepted, so that no run claims what it did not do.
struct InertFlag {
  const char* names;
  int lowest;
  int highest;
  const char* reason;
};

inline constexpr auto kInertFlags = std::to_array<InertFlag>({
    {"-G,--cudagraph", 0, 0, "xfer-bench makes its calls from the host, and captures no graph"},
    {"-C,--report_cputime", 0, 0, "each call is timed to its end, so there is no launch time"},
    {"-I,--per_iter_timing", 0, 0, "xfer-bench times rounds, and records no event for each call"},
    {"-K,--per_iter_skip", 0, 0, "it skips samples of -I, which xfer-bench does not take"},
    {"-x,--cta_policy", 0, 0, "xfer has no policy for thread blocks"},
    {"-D,--device_implementation", 0, 0, "xfer has no API for calls from a kernel"},
    {"-V,--device_cta_count", 16, 16, "it sizes the kernels of -D, which xfer does not have"},
    {"-H,--host_rma_implementation", 0, 0, "one-sided transfers are the operations put and get"},
    {"-M,--memory", 0, 0, "xfer-bench does not measure the use of device memory"},
    {"-U,--tuning", 0, 0, "it reports the choices of NCCL's tuner, which xfer does not use"},
    {"-y,--stream_null", 0, 1, "xfer-bench makes its calls without a stream, for 0 and for 1"},
    {"--parallel_init", 0, 1, "a process has one device to initialize, for 0 and for 1"},
    {"--onlydevicetime", 0, 0, "xfer-bench times calls on the host"},
    {"-s,--nslb", 0, 0, "xfer does not use Ascend's network load balancing"},
});

/// The command line as typed. An empty string is a flag that was not given.
struct Flags {
  std::string operation;
  std::string schema = "d2d";
  std::string buffers = "xfer";
  std::string input = "fresh";
  std::string shapes = "1";
  std::string device_id;
  std::string format;
  std::string output_dtype;
  std::string compress;
  std::string rounding = "nearest";
  std::string rotation = "none";
  std::string versus;
  std::string json;
  std::string rounds = "5";
  std::string min_bytes;
  std::string max_bytes;
  std::string step_bytes;
  std::string step_factor;
  std::string iterations;
  std::string warmup = "5";
  std::string op = "sum";
  std::string datatype;
  std::string root = "0";
  std::string checks = "1";
  std::string devices_per_rank = "1";
  std::string threads = "1";
  std::string devices_per_host = "0";
  std::string average = "3";
  std::string blocking = "0";
  std::string aggregated = "1";
  std::string cycles = "1";
  std::string timeout;
  std::string unalign = "0";
  std::string timestamps = "0";
  std::string local_register;
  std::string zero_copy;
  std::string symmetric_memory;
  std::array<std::string, kInertFlags.size()> inert;
  std::string rank;
  std::string world_size;
  std::string config;
  std::string pieces;
  std::string keys;
  std::string tokens;
  std::string hidden;
  std::string top_k;
  std::string experts;
  std::string skew;
  bool capacity = false;
  bool distributed = false;
  bool pairs = false;
  bool one_way = false;
};

/// Returns nothing if it printed the help or the version. Throws on an invalid command line.
std::optional<Flags> read_flags(std::vector<std::string> arguments);

}  // namespace xfer::bench
