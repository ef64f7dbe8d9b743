// Any bytes as a config file or a rank table. Anything but a clear error is a finding.

#include <algorithm>
#include <filesystem>

#include "config/job_file.h"
#include "fuzz/target.h"

using namespace xfer::impl;

std::vector<std::string> xfer::test::fuzz_seeds() {
  std::vector<std::string> seeds;
  for (const auto& file : std::filesystem::directory_iterator(XFER_SOURCE_DIR "/configs")) {
    seeds.push_back(read_document(file.path()));
  }
  std::ranges::sort(seeds);
  // The forms of rank table that configs/ lacks.
  seeds.emplace_back(R"({"group_count": 1, "group_list": [{"device_count": 2, "instance_list": [
      {"pod_name": "a", "devices": [{"device_id": 0}, {"device_id": 1}]}]}]})");
  seeds.emplace_back(R"({"group_list": [{"device_num": 1, "instance_count": 1, "instance_list": [
      {"rank_id": 0, "server_id": "10.77.0.1", "devices": [{"device_id": 3}]}]}]})");
  seeds.emplace_back(R"({"version": "1.1", "node_list": [
      {"node_addr": "10.77.0.1", "ranks": [{"rank_id": 0, "device_id": -1}]}]})");
  seeds.emplace_back(R"({"version": "2.0", "rank_count": 1, "rank_list": [{"rank_id": 0,
      "local_id": 9, "device_id": 1, "level_list": [{"net_layer": 0, "net_instance_id": "a"}]}]})");
  return seeds;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const JobConfig config{
        {}, std::make_shared<JobFile>(JobFile::parse({reinterpret_cast<const char*>(data), size}))};
    config.file->rendezvous_host();
    const int ranks = config.file->world_size().value_or(1);
    config.for_rank(ranks - 1, ranks).resolve();
  } catch (const Error& error) {
    if (error.status() != XFER_INVALID_ARGUMENT) throw;
  }
  return 0;
}
