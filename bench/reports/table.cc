#include "reports/table.h"

#include <fmt/chrono.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <xfer/resources.hpp>

#include "core/text.h"

namespace xfer::bench {
namespace {

constexpr double kMicroseconds = 1e6;

std::string columns(const Row& row, const std::optional<Measurement>& measured) {
  if (!measured) return fmt::format("  {0:>9}  {0:>7}  {0:>7} {0:>6}", "N/A");
  return fmt::format("  {:9.2f}  {:7.2f}  {:7.2f} {:>6}", measured->time * kMicroseconds,
                     row.algorithm_bandwidth(*measured), row.bus_bandwidth(*measured),
                     measured->wrong ? std::to_string(*measured->wrong) : "N/A");
}

std::string name_of_peer(const Options& options) {
  if (options.versus == BaselineKind::kUserBuffers) return "user";
  return options.versus == BaselineKind::kMpi ? "MPI" : "memcpy";
}

std::string peer_columns(const std::optional<Measurement>& measured) {
  if (!measured) return fmt::format("  {0:>10} {0:>6}", "N/A");
  return fmt::format("  {:10.2f} {:6.2f}", measured->peer_time.value_or(0) * kMicroseconds,
                     measured->ratio.value_or(0));
}

/// `own` stands over each of xfer's two groups of columns, and `peer` over the peer's.
void print_titles(const Options& options, const std::string& lead, const std::string& own,
                  const std::string& peer, const std::string& lossy) {
  fmt::print("#{}{}{}{}{}{}\n", lead, own, own, options.has_peer() ? peer : "",
             options.has_peer() && options.operation.has_in_place_form() ? peer : "",
             options.variants.front().compression.is_on() ? lossy : "");
}

void end_row(const Options& options) {
  if (options.timestamps) {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    ::localtime_r(&now, &local);
    fmt::print("  {:%Y-%m-%d %H:%M:%S}", local);
  }
  fmt::print("\n");
  std::fflush(stdout);
}

std::string device_note(const Schema& schema) {
  if (!schema.input_on_device && !schema.output_on_device) return "";
  return device_name(0).starts_with("emulated") ? ", on emulated devices"
                                                : ", on " + device_name(0);
}

}  // namespace

void print_preamble(const Options& options, const RunInfo& run_info) {
  const TimingOptions& timing = options.timing;
  if (options.cycles != 1) fmt::print("# cycle {}\n", run_info.cycle);
  if (!options.name.empty()) fmt::print("# case {}\n", options.name);
  fmt::print("# xfer-bench {}: {} on {} rank{}, {} kernels\n", xfer_version(),
             options.operation.name, run_info.ranks.size(), run_info.ranks.size() == 1 ? "" : "s",
             run_info.simd);
  fmt::print("# warmup iters: {} iters: {} rounds: {} validation: {}\n", timing.warmup,
             timing.iterations ? std::to_string(*timing.iterations) : "auto", timing.rounds,
             options.checks);
  fmt::print("# agg iters: {} blocking: {} unalign: {} time over ranks: {}\n", timing.aggregated,
             static_cast<int>(timing.blocking), options.unalign, name_of(timing.average));
  fmt::print("# input: {}{}\n",
             options.fresh_input ? "fresh; the times include writing it and reading the output"
                                 : "unchanged",
             options.shapes > 1 ? fmt::format("; {} shapes in turn", options.shapes) : "");
  if (options.has_peer()) fmt::print("# peer: {}\n", run_info.peer);
  fmt::print("#\n# Using devices\n");
  for (const std::string& line : run_info.ranks) fmt::print("#  {}\n", line);
}

void print_heading(const Options& options, const Series& series) {
  const Schema& schema = series.schema;
  std::string title = fmt::format("{} {}, {} buffers", options.operation.name, schema.name,
                                  options.user_buffers ? "user" : "xfer");
  if (options.operation.is_quantized()) {
    title += fmt::format(", {} in, {} out", impl::describe(series.variant.input),
                         impl::name_of(series.variant.output));
  }
  if (const ExpertOptions& mixture = options.mixture; options.operation.is_routed()) {
    title +=
        fmt::format(", hidden {}, top {} of {}, skew {:g}{}", mixture.hidden, mixture.top_k,
                    mixture.experts, mixture.skew, mixture.has_capacity ? ", fixed capacity" : "");
  }
  const impl::Compression& compression = series.variant.compression;
  if (compression.is_on()) title += ", compressed to " + describe(compression);
  title += device_note(schema);
  fmt::print("#\n# {}\n#{:51}{:^36}{:^36}", title, "", "out-of-place", "in-place");
  if (options.has_peer()) fmt::print("{:>19}", name_of_peer(options));
  if (options.has_peer() && options.operation.has_in_place_form())
    fmt::print("{:>19}", name_of_peer(options) + " in-place");
  if (compression.is_on()) fmt::print("{:>32}", "signal to noise");
  fmt::print("\n");

  constexpr std::string_view kLead = "{:>11}  {:>12}  {:>10}  {:>6}  {:>4}";
  constexpr std::string_view kOwn = "  {:>9}  {:>7}  {:>7} {:>6}";
  constexpr std::string_view kPeer = "  {:>10} {:>6}";
  constexpr std::string_view kLossy = "  {:>12}  {:>7}  {:>7}";
  print_titles(options, fmt::format(kLead, "size", "count", "type", "redop", "root"),
               fmt::format(kOwn, "time", "algbw", "busbw", "#wrong"),
               fmt::format(kPeer, "time", "ratio"), fmt::format(kLossy, "sent", "normal", "heavy"));
  print_titles(options,
               fmt::format(kLead, "(B)", options.operation.is_routed() ? "(tokens)" : "(elements)",
                           "", "", ""),
               fmt::format(kOwn, "(us)", "(GB/s)", "(GB/s)", ""), fmt::format(kPeer, "(us)", "(x)"),
               fmt::format(kLossy, "(B)", "(dB)", "(dB)"));
}

void print_row(const Options& options, const Series& series, const Row& row) {
  fmt::print("{:12}  {:12}  {:>10}  {:>6}  {:4}{}{}", row.bytes, row.count,
             impl::describe(series.variant.input),
             options.operation.reduces() ? impl::name_of(series.variant.op) : "none",
             series.variant.root, columns(row, row.out_of_place), columns(row, row.in_place));
  if (options.has_peer()) fmt::print("{}", peer_columns(row.out_of_place));
  if (options.has_peer() && options.operation.has_in_place_form())
    fmt::print("{}", peer_columns(row.in_place));
  if (series.variant.compression.is_on()) {
    const auto& snr = row.out_of_place.snr;
    fmt::print("  {:12}{}", row.sent_bytes,
               snr ? fmt::format("  {:7.1f}  {:7.1f}", (*snr)[0], (*snr)[1])
                   : fmt::format("  {0:>7}  {0:>7}", "N/A"));
  }
  end_row(options);
}

void print_summary(const Options& options, const Series& series) {
  if (options.operation.pattern == Pattern::kRing) {
    const Row& first = series.rows.front();
    const auto bandwidth = [](const Row& row) { return row.bus_bandwidth(row.out_of_place); };
    const Row& best = *std::ranges::max_element(series.rows, {}, bandwidth);
    fmt::print("# Latency {:.2f} us at {}; bandwidth {:.2f} GB/s each way at {}\n",
               first.out_of_place.time * kMicroseconds, impl::format_size(first.bytes),
               bandwidth(best), impl::format_size(best.bytes));
  }
  if (const Row& last = series.rows.back(); last.load) {
    fmt::print("# With {} tokens, the busiest rank's experts have {:.2f} times the mean of rows\n",
               last.count, *last.load);
  }
  if (const Row& last = series.rows.back(); last.network_bytes > 0) {
    fmt::print("# Sent over the network, by all ranks in one call of {}: {}\n",
               impl::format_size(last.bytes), impl::format_size(last.network_bytes));
  }
  for (const bool in_place : {false, true}) {
    if (const auto ratios = summarize_ratios(series, in_place)) {
      fmt::print("# {}'s time over xfer's{}: geometric mean {:.2f}, lowest {:.2f}\n",
                 name_of_peer(options), in_place ? ", in place" : "", ratios->geometric_mean,
                 ratios->lowest);
    }
  }
}

void print_closing(const Options& options, std::span<const Series> all) {
  uint64_t wrong = 0;
  double bandwidth = 0;
  double measurements = 0;
  for (const Series& series : all) {
    for (const Row& row : series.rows) {
      wrong += row.wrong();
      bandwidth += row.bus_bandwidth(row.out_of_place);
      if (row.in_place) bandwidth += row.bus_bandwidth(*row.in_place);
      measurements += row.in_place ? 2 : 1;
    }
  }
  print_verdict(options, wrong);
  fmt::print("# Avg bus bandwidth    : {:.4g}\n", bandwidth / measurements);
  std::fflush(stdout);
}

void print_pairs_heading(const Options& options) {
  fmt::print("#\n# Each pair by itself, {}: latency at {}, bandwidth each way at {}\n",
             options.schemas.front().name, impl::format_size(options.sizes.front()),
             impl::format_size(options.sizes.back()));
  fmt::print("#{:>5} {:>5}  {:>9}  {:>9}  {:>7} {:>6}  hosts\n", "rank", "rank", "transport",
             "(us)", "(GB/s)", "#wrong");
}

void print_pair(const Options& options, const PairResult& pair) {
  fmt::print("{:6} {:5}  {:>9}  {:9.2f}  {:7.3f} {:6}  {} {}", pair.ranks[0], pair.ranks[1],
             pair.transport, pair.latency * kMicroseconds, pair.bandwidth, pair.wrong,
             pair.hosts[0], pair.hosts[1]);
  end_row(options);
}

void print_slowest(const Options& options, std::span<const PairResult> pairs) {
  uint64_t wrong = 0;
  for (const PairResult& pair : pairs) wrong += pair.wrong;
  print_verdict(options, wrong);
  const PairResult& slowest = *std::ranges::min_element(pairs, {}, &PairResult::bandwidth);
  fmt::print("# Slowest link         : ranks {} and {} ({} and {}), {:.3f} GB/s by {}\n",
             slowest.ranks[0], slowest.ranks[1], slowest.hosts[0], slowest.hosts[1],
             slowest.bandwidth, slowest.transport);
  std::fflush(stdout);
}

void print_verdict(const Options& options, uint64_t wrong) {
  const std::string verdict = fmt::format("{} {}", wrong, wrong == 0 ? "OK" : "FAILED");
  fmt::print("#\n# Out of bounds values : {}\n", options.checks == 0 ? "not checked" : verdict);
}

void print_transfers_heading(const CaseResults& report, const Schema& schema) {
  const Options& options = report.options;
  fmt::print("#\n# {} {}, {} buffers{}\n", options.operation.name, schema.name,
             options.user_buffers ? "user" : "xfer", device_note(schema));
  constexpr std::string_view kTitles =
      "#{:>11}  {:>7}  {:>10}  {:>6}  {:>10}  {:>7}  {:>7}  {:>6}  {:>8}  {:>6}\n";
  fmt::print(kTitles, "size", "pieces", "load", "path", "time", "algbw", "memcpy", "ratio", "post",
             "#wrong");
  fmt::print(kTitles, "(B)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(B)");
}

void print_transfer(const Options& options, const TransferResult& result) {
  const double gigabytes = static_cast<double>(result.bytes) / 1e9;
  fmt::print("{:12}  {:7}  {:>10}  {:>6}  {:10.2f}  {:7.2f}  {:7.2f}  {:6.2f}  {:>8}  {:>6}",
             result.bytes, result.pieces, result.load, result.path, result.time * kMicroseconds,
             gigabytes / result.time, gigabytes / result.memcpy_time, result.ratio,
             result.post_time ? fmt::format("{:.1f}", *result.post_time * kMicroseconds) : "N/A",
             result.wrong ? std::to_string(*result.wrong) : "N/A");
  end_row(options);
}

void print_look_ups(std::span<const LookUpResult> results) {
  fmt::print("#\n# look-ups, in us for each key\n#{:>11}  {:>10}  {:>10}  {:>6}\n", "keys", "alone",
             "in a batch", "#wrong");
  for (const LookUpResult& result : results) {
    fmt::print("{:12}  {:10.2f}  {:10.3f}  {:6}\n", result.keys, result.alone * kMicroseconds,
               result.in_batch * kMicroseconds, result.wrong);
  }
}

}  // namespace xfer::bench
