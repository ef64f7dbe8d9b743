#include "command/flags.h"

#include <xfer/xfer.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <stdexcept>

#include "workloads/operations.h"

namespace xfer::bench {

std::optional<Flags> read_flags(std::vector<std::string> arguments) {
  Flags flags;
  CLI::App app("Times and checks xfer's operations. Start one process for each rank.",
               "xfer-bench");
  app.set_version_flag("--version", xfer_version());
  app.get_formatter()->column_width(34);

  const auto add = [&](const char* names, std::string& value, const char* type, const char* help) {
    CLI::Option* const option = app.add_option(names, value, help)->type_name(type)->take_last();
    option->check([](const std::string& text) { return text.empty() ? "the value is empty" : ""; });
    if (!value.empty()) option->default_str(value);
  };
  std::string operations = "One of:";
  for (const Operation& operation : kOperations) operations.append(" ").append(operation.name);
  add("operation", flags.operation, "", operations.c_str());
  add("--schema", flags.schema, "LIST", "Where input and output live: h2h, h2d, d2h, d2d or all");
  add("--buffers", flags.buffers, "KIND",
      "xfer: read in place by peers. user: malloc, or device memory that is staged");
  add("--device_id", flags.device_id, "LIST",
      "A device, or one for each local rank [local rank modulo the devices]");
  add("--format", flags.format, "LIST",
      "int8, int4, e4m3, e5m2, hif8, mxfp8, mxfp8_e5m2, mxfp4, nvfp4 or all [int8]");
  add("--output_dtype", flags.output_dtype, "LIST", "fp32, fp16, bf16 or all [fp32]");
  add("--compress", flags.compress, "LIST",
      "Formats in which floats travel; also shows bytes sent and SNR");
  add("--rounding", flags.rounding, "KIND", "With --compress: nearest or stochastic");
  add("--rotation", flags.rotation, "KIND", "With --compress: none or hadamard");
  add("--vs", flags.versus, "PEER",
      "Also time a peer, in interleaved rounds: mpi, memcpy, or user for xfer on user buffers");
  add("--input", flags.input, "KIND",
      "fresh: write the input before each timed call, and read the output after it. Or unchanged");
  add("--shapes", flags.shapes, "N", "Alternate among so many counts, from each size up");
  add("--rounds", flags.rounds, "N", "Timed rounds, whose median is reported");
  add("-J,--json,--output_file", flags.json, "FILE", "Also write the results there");
  app.add_flag("--pairs", flags.pairs, "For sendrecv: time each pair, and name the slowest link");
  add("--pieces", flags.pieces, "N",
      "For put and get: scatter each transfer in so many pieces [1]");
  app.add_flag("--one-way", flags.one_way,
               "For put and get: time rank 0 alone, with an idle owner");
  add("--keys", flags.keys, "N",
      "For store: also time look-ups among 1,000 keys and among so many");

  app.option_defaults()->group("For dispatch and combine");
  add("--tokens", flags.tokens, "LIST", "The tokens on each rank [128,512,2048]");
  add("--hidden", flags.hidden, "N", "The elements of a token [7168]");
  add("--top_k", flags.top_k, "N", "The experts of a token [8]");
  add("--experts", flags.experts, "N", "The experts on all ranks [64]");
  add("--skew", flags.skew, "X", "Expert i is chosen in proportion to 1 / (i + 1)^X [0]");
  app.add_flag("--capacity", flags.capacity, "Route with a fixed capacity, as for decoding");

  app.option_defaults()->group("The job");
  add("--config", flags.config, "FILE",
      "A config file or rank table. With no operation, its cases are run");
  add("--rank", flags.rank, "N", "This rank [the launcher's, or else half of --device_id]");
  add("--world_size", flags.world_size, "N",
      "The number of ranks [the launcher's, the file's, or 1]");
  app.add_flag("--distributed", flags.distributed,
               "Meet without MPI, and heed the file's distributed section even if not enabled");

  app.option_defaults()->group("As in nccl-tests and hccl_test");
  add("-b,--minbytes", flags.min_bytes, "SIZE", "The first size [1K; 8 for sendrecv]");
  add("-e,--maxbytes", flags.max_bytes, "SIZE", "The last size [64M; 4M with --pairs]");
  add("-i,--stepbytes", flags.step_bytes, "SIZE", "Add this between sizes; 0 for the first alone");
  add("-f,--stepfactor", flags.step_factor, "X", "Multiply by this between sizes; beats -i [2]");
  add("-n,--iters", flags.iterations, "N",
      "Calls in a round [as many as take 5 ms]; the store's rounds and objects [32]");
  add("-w,--warmup_iters", flags.warmup, "N", "Calls before the first round");
  add("-o,--op", flags.op, "LIST", "sum, prod, max, min, avg, band, bor, bxor or all");
  add("-d,--datatype", flags.datatype, "LIST",
      "The type, or all [fp32; bf16 for tokens]. In a quantized operation, a format or an output "
      "type");
  add("-r,--root", flags.root, "RANK", "The root, or all");
  add("-c,--check", flags.checks, "N", "Calls checked at each size, each on new data");
  add("-g,--ngpus", flags.devices_per_rank, "1", "Devices for each rank");
  add("-t,--nthreads", flags.threads, "1", "Threads for each rank");
  add("-p,--npus", flags.devices_per_host, "N", "Devices to use on a host; 0 for all");
  add("-a,--average", flags.average, "0-3",
      "Whose time counts. 0: rank 0's, 1: the mean, 2: the shortest, 3: the longest");
  add("-m,--agg_iters", flags.aggregated, "N", "Post so many calls in each iteration, then wait");
  add("-z,--blocking", flags.blocking, "0-3",
      "1: a wait and a barrier after each call. 2: a wait. 3: an untimed barrier after each "
      "iteration");
  add("-N,--run_cycles", flags.cycles, "N", "Run everything so many times; 0 for no end");
  add("-T,--timeout", flags.timeout, "SECONDS", "The setting timeout; 0 leaves it as it is");
  add("-u,--unalign", flags.unalign, "N", "Start the input and the output so many elements late");
  add("-S,--report_timestamps", flags.timestamps, "0-1", "End each row with the time of day");
  add("-R,--local_register", flags.local_register, "0-2",
      "0: user buffers. 1 or 2: xfer's. Beats --buffers");
  add("--zero_copy", flags.zero_copy, "0-1", "As -R");
  add("--symmetric_memory", flags.symmetric_memory, "0-1", "As -R");

  app.option_defaults()->group("Accepted from nccl-tests and hccl_test, without effect");
  for (size_t i = 0; i < kInertFlags.size(); ++i) {
    const auto& [names, lowest, highest, reason] = kInertFlags[i];
    const std::string values =
        std::to_string(lowest) + (highest > lowest ? "-" + std::to_string(highest) : "");
    add(names, flags.inert[i], values.c_str(), reason);
  }

  try {
    std::ranges::reverse(arguments);  // As CLI11 takes them.
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::string(error.what()) + "; see --help");
  }
  return flags;
}

}  // namespace xfer::bench
