#include "reports/json_report.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/error.h"

namespace xfer::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;
constexpr double kMicroseconds = 1e6;

Json to_json(const Row& row, const Measurement& measured) {
  Json json = {{"time_us", measured.time * kMicroseconds},
               {"algbw", row.algorithm_bandwidth(measured)},
               {"busbw", row.bus_bandwidth(measured)},
               {"wrong", measured.wrong ? Json(*measured.wrong) : Json()}};
  if (measured.peer_time && measured.ratio) {
    json["peer_time_us"] = *measured.peer_time * kMicroseconds;
    json["ratio"] = *measured.ratio;
  }
  if (measured.snr)
    json["snr_db"] = {{"normal", (*measured.snr)[0]}, {"heavy", (*measured.snr)[1]}};
  return json;
}

Json to_json(const Options& options, const Series& series) {
  Json json = {
      {"schema", series.schema.name},
      {"format", impl::describe(series.variant.input)},
      {"output_dtype", impl::name_of(series.variant.output)},
      {"op", options.operation.reduces() ? Json(impl::name_of(series.variant.op)) : Json()},
      {"root", options.operation.has_root() ? Json(series.variant.root) : Json()}};
  if (const impl::Compression& how = series.variant.compression; how.is_on()) {
    json["compression"] = {{"format", impl::describe(how.format)},
                           {"rounding", how.is_stochastic ? "stochastic" : "nearest"},
                           {"rotation", how.rotates ? "hadamard" : "none"}};
  }
  for (const bool in_place : {false, true}) {
    if (const auto ratios = summarize_ratios(series, in_place)) {
      json[in_place ? "in_place_ratio" : "ratio"] = {{"geometric_mean", ratios->geometric_mean},
                                                     {"lowest", ratios->lowest}};
    }
  }
  for (const Row& row : series.rows) {
    json["rows"].push_back({{"bytes", row.bytes},
                            {"count", row.count},
                            {"sent_bytes", row.sent_bytes},
                            {"network_bytes", row.network_bytes},
                            {"out_of_place", to_json(row, row.out_of_place)},
                            {"in_place", row.in_place ? to_json(row, *row.in_place) : Json()}});
    if (row.load) json["rows"].back()["load"] = *row.load;
  }
  return json;
}

Json to_json(const TransferResult& transfer) {
  return {{"schema", transfer.schema},
          {"load", transfer.load},
          {"path", transfer.path},
          {"bytes", transfer.bytes},
          {"pieces", transfer.pieces},
          {"time_us", transfer.time * kMicroseconds},
          {"memcpy_time_us", transfer.memcpy_time * kMicroseconds},
          {"ratio", transfer.ratio},
          {"post_time_us", transfer.post_time ? Json(*transfer.post_time * kMicroseconds) : Json()},
          {"wrong", transfer.wrong ? Json(*transfer.wrong) : Json()}};
}

Json to_json(const CaseResults& report) {
  const auto& [options, run_info, series, pairs, transfers, look_ups] = report;
  Json json = {{"name", options.name.empty() ? Json() : Json(options.name)},
               {"operation", options.operation.name},
               {"ranks", run_info.ranks.size()},
               {"buffers", options.user_buffers ? "user" : "xfer"},
               {"input", options.fresh_input ? "fresh" : "unchanged"},
               {"shapes", options.shapes},
               {"device", run_info.device},
               {"simd", run_info.simd},
               {"peer", options.has_peer() ? Json(run_info.peer) : Json()},
               {"rounds", options.timing.rounds},
               {"average", name_of(options.timing.average)},
               {"agg_iters", options.timing.aggregated},
               {"blocking", static_cast<int>(options.timing.blocking)},
               {"unalign", options.unalign},
               {"cycle", run_info.cycle}};
  if (const ExpertOptions& mixture = options.mixture; options.operation.is_routed()) {
    json["mixture"] = {{"hidden", mixture.hidden},
                       {"top_k", mixture.top_k},
                       {"experts", mixture.experts},
                       {"skew", mixture.skew},
                       {"capacity", mixture.has_capacity}};
  }
  for (const Series& each : series) json["series"].push_back(to_json(options, each));
  for (const PairResult& pair : pairs) {
    json["pairs"].push_back({{"ranks", pair.ranks},
                             {"hosts", Json::array({pair.hosts[0], pair.hosts[1]})},
                             {"transport", pair.transport},
                             {"latency_us", pair.latency * kMicroseconds},
                             {"bandwidth", pair.bandwidth},
                             {"wrong", pair.wrong}});
  }
  for (const TransferResult& transfer : transfers) json["transfers"].push_back(to_json(transfer));
  for (const LookUpResult& look_up : look_ups) {
    json["look_ups"].push_back({{"keys", look_up.keys},
                                {"alone_us", look_up.alone * kMicroseconds},
                                {"in_batch_us", look_up.in_batch * kMicroseconds},
                                {"wrong", look_up.wrong}});
  }
  return json;
}

}  // namespace

std::string probe_output_file(const std::string& path) {
  std::error_code ignored;
  const bool existed = std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  if (!std::ofstream(path, std::ios::app)) return std::generic_category().message(errno);
  if (!existed) std::filesystem::remove(path, ignored);
  return {};
}

void write_json(const std::string& path, std::span<const CaseResults> reports, bool several) {
  Json json = {{"version", kVersion}, {"xfer_version", xfer_version()}};
  for (const CaseResults& report : reports) {
    if (several) json["cases"].push_back(to_json(report));
    if (!several) json.update(to_json(report));
  }
  std::ofstream file(path);
  file << json.dump(2, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
  if (!file) impl::fail_errno("--json: writing " + path);
}

}  // namespace xfer::bench
