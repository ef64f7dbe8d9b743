#pragma once

#include <optional>
#include <string>
#include <vector>

namespace xfer::bench {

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
