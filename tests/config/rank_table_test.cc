#include "config/job_files.h"

namespace xfer::test {
namespace {

constexpr std::string_view kTable = R"({
  "status": "completed",
  "version": "1.2",
  "server_count": "2",
  "server_list": [
    {"server_id": "node_0", "host_ip": "10.77.0.9", "host_nic_ip": "reserve",
     "device": [{"device_id": "6", "device_ip": "", "super_device_id": "6", "rank_id": "2"}]},
    {"server_id": "10.77.0.1", "host_ip": "x.x.x.x",
     "device": [{"device_id": 0, "device_ip": "192.168.*.*", "rank_id": 0},
                {"device_id": 3, "rank_id": 1}]}
  ],
  "super_pod_list": [{"super_pod_id": "0", "server_list": [{"server_id": "node_0"}]}]
}
)";

constexpr std::string_view kByPod = R"({"status": "completed", "group_count": "2", "group_list": [
  {"group_name": "first", "device_count": "3", "instance_count": "2", "instance_list": [
    {"pod_name": "a", "server_id": "10.77.0.2", "devices": [{"device_id": "5"}, {"device_id": "1"}]},
    {"pod_name": "b", "server_id": "10.77.0.1", "devices": [{"device_id": "0"}]}]},
  {"group_name": "second", "device_count": "1", "instance_count": "1", "instance_list": [
    {"pod_name": "c", "server_id": "10.77.0.2", "devices": [{"device_id": "7"}]}]}]})";

constexpr std::string_view kByRank = R"({"deploy_mode": "lab", "group_count": "1", "group_list": [
  {"device_num": "3", "server_num": "2", "instance_count": "3", "instance_list": [
    {"rank_id": "2", "server_id": "10.77.0.2", "devices": [{"device_id": "3"}]},
    {"rank_id": "0", "server_id": "10.77.0.1", "devices": [{"device_id": "6"}]},
    {"rank_id": "1", "server_id": "10.77.0.2", "devices": [{"device_id": "2"}]}]}]})";

constexpr std::string_view kNodes = R"({"version": "1.1", "status": "completed", "node_list": [
  {"node_addr": "10.77.0.2", "ranks": [{"rank_id": "1", "device_id": "4"}, {"rank_id": "2"}]},
  {"node_addr": "10.77.0.1", "ranks": [{"rank_id": "0", "device_id": "-1"}]}]})";

struct Npu {
  int rank;
  std::string_view instance;
  int local;
  int device;
};

/// A table of version 2.0, with a line for each rank from line 2 on.
std::string table_of(const std::vector<Npu>& npus) {
  std::string text =
      fmt::format(R"({{"version": "2.0", "rank_count": {}, "rank_list": [)", npus.size());
  for (const auto& [rank, instance, local, device] : npus) {
    text += fmt::format(
        "\n"
        R"({{"rank_id": {}, "local_id": {}, "device_id": {}, "level_list": [)"
        R"({{"net_layer": 1, "net_instance_id": "hall", )"
        R"("rank_addr_list": [{{"addr_type": "IPV4", "addr": "192.0.2.1"}}]}}, )"
        R"({{"net_layer": 0, "net_instance_id": "{}"}}]}},)",
        rank, local, device, instance);
  }
  return text + "]}";
}

/// The form, the rendezvous host, and each host with its rank:device pairs in the file's order.
std::string layout_of(std::string_view text) {
  const impl::JobFile file = load(text);
  std::string layout = fmt::format("{} at '{}'", file.format.substr(sizeof "HCCL rank table"),
                                   file.rendezvous_host().value_or(impl::HostPort()).host);
  for (const impl::JobFile::Host& host : file.hosts) {
    layout += "; " + host.name;
    for (const impl::JobFile::Member& member : host.members)
      layout += fmt::format(" {}:{}", member.rank, member.device.value_or(-1));
  }
  return layout;
}

TEST(RankTable, TakesNumbersOrStringsMasksAndKeysOfItsOwn) {
  const std::string meaning = "10.77.0.1:29650; 10.77.0.1 0  600; 10.77.0.1 3  600; node_0 6  600";
  for (const std::string& text :
       {std::string(kTable), edited(kTable, "\"([\\d]|1\\.2)\"", "$1"),
        edited(kTable, "1\\.2", "1.0"), edited(kTable, ",\n", ", // as in the manual\r\n"),
        edited(kTable, "x.x.x.x", ""), "\xef\xbb\xbf" + edited(kTable, "\\s", "")}) {
    EXPECT_EQ(meaning_of(text), meaning) << text;
  }
}

TEST(RankTable, MeetsAtRankZerosHostIpOrElseItsServerId) {
  EXPECT_EQ(load(edited(kTable, "x.x.x.x", "fd77::1"))
                .rendezvous_host()
                .value_or(impl::HostPort())
                .text(),
            "[fd77::1]:29650");
  for (const char* no_address : {"10.xx.xx.1", "xx-xx-xx-xx", "0.0.0.0", "0", "my server"}) {
    EXPECT_FALSE(load(edited(kTable, "10.77.0.1", no_address)).rendezvous_host()) << no_address;
  }
}

TEST(RankTable, AMistakeIsNamedWithItsLine) {
  expect_refused(edited(kTable, "completed", "initializing"), {"line 2: status", "'initializing'"});
  expect_refused(edited(kTable, "1\\.2", "2.0"), {"line 3", "1.0 and 1.2"});
  expect_refused(edited(kTable, "count\": \"2", "count\": \"3"), {"line 4", "server_list has 2"});
  expect_refused(edited(kTable, "rank_id\": 1", "rank_id\": 2"), {"line 10: rank 2 is on line 7"});
  expect_refused(edited(kTable, "rank_id\": 1", "rank_id\": 3"), {"rank 1 is missing"});
  expect_refused(edited(kTable, "rank_id\": 1", "rankid\": 1"), {"line 10", "rank_id is missing"});
  expect_refused(edited(kTable, "\"6\"", "\"six\""), {"line 7: device_id: 'six'"});
}

TEST(RankTable, ByPodCountsRanksInTheFilesOrderThroughAllGroups) {
  EXPECT_EQ(layout_of(kByPod),
            "with group_list at '10.77.0.2'; 10.77.0.2 0:5 1:1 3:7; 10.77.0.1 2:0");
  EXPECT_THAT(load(kByPod).warnings, testing::IsEmpty());
}

TEST(RankTable, ByRankTakesEachInstancesOrDevicesRankId) {
  const std::string layout = "with group_list at '10.77.0.1'; 10.77.0.2 2:3 1:2; 10.77.0.1 0:6";
  EXPECT_EQ(layout_of(kByRank), layout);
  EXPECT_EQ(layout_of(edited(kByRank, R"(("rank_id": "\d", )(.*\[\{))", "$2$1")), layout);
  EXPECT_THAT(load(kByRank).warnings, testing::IsEmpty());
}

TEST(RankTable, APodsNameOrAMaskNamesAHostButIsNoAddress) {
  EXPECT_EQ(layout_of(edited(kByPod, R"(10\.77\.0\.\d)", "")),
            "with group_list at ''; a 0:5 1:1; b 2:0; c 3:7");
  EXPECT_EQ(layout_of(edited(kByPod, R"(77\.0)", "*.*")),
            "with group_list at ''; 10.*.*.2 0:5 1:1 3:7; 10.*.*.1 2:0");
}

TEST(RankTable, AGroupsWrongCountDrawsAWarningAndTheListIsUsed) {
  using testing::StartsWith;
  const std::string by_pod = edited(kByPod, R"(count": "[23])", R"(count": "8)");
  EXPECT_EQ(layout_of(by_pod), layout_of(kByPod));
  EXPECT_THAT(
      load(by_pod).warnings,
      testing::ElementsAre(StartsWith("line 1: group_count: it says 8, and group_list has 2"),
                           StartsWith("line 2: instance_count: it says 8, and instance_list has 2"),
                           StartsWith("line 2: device_count: it says 8, and the group has 3")));
  EXPECT_THAT(load(edited(kByRank, R"(num": "\d)", R"(num": "1)")).warnings,
              testing::ElementsAre(StartsWith("line 2: device_num: it says 1")));
}

TEST(RankTable, AMistakeInAGroupIsNamedWithItsLine) {
  expect_refused(edited(kByRank, R"("rank_id": "0",)", ""),
                 {"line 4: rank_id is missing, and line 3 has one"});
  expect_refused(edited(kByPod, R"("b",)", R"("b", "rank_id": 2,)"),
                 {"line 3: rank_id is missing, and line 4 has one"});
  expect_refused(edited(kByPod, R"("a",)", R"("a", "rank_id": 0,)"),
                 {"line 3: rank_id", "this instance has 2"});
  expect_refused(edited(kByRank, R"(rank_id": "1)", R"(rank_id": "2)"),
                 {"line 5: rank 2 is on line 3"});
  expect_refused(edited(kByRank, "10.77.0.1", ""), {"line 4", "server_id is missing", "pod_name"});
  expect_refused(edited(kByRank, R"(\{"device_id": "6"\})", ""), {"line 4: devices", "at least"});
}

TEST(RankTable, OfNodesMayHaveRanksWithoutADevice) {
  EXPECT_EQ(layout_of(kNodes), "1.1 at '10.77.0.1'; 10.77.0.2 1:4 2:-1; 10.77.0.1 0:-1");
  expect_refused(edited(kNodes, "0\\.2", "0.1"), {"line 3: node_addr", "on line 2 already"});
}

TEST(RankTable, OfRanksTakesItsHostsFromLayerZeroAndHasNoAddress) {
  const std::string table = table_of({{1, "left", 0, 4}, {2, "right", 0, 0}, {0, "left", 1, 6}});
  EXPECT_EQ(layout_of(table), "2.0 at ''; left 1:4 0:6; right 2:0");
  EXPECT_EQ(layout_of(edited(table, R"("rank_id": \d,)", "")),
            "2.0 at ''; left 0:4 2:6; right 1:0");
  EXPECT_EQ(layout_of(edited(table, R"("rank_count")", R"("server_list": [], "rank_count")")),
            layout_of(table));
}

TEST(RankTable, OfRanksTellsTheHostsOfARackApart) {
  EXPECT_EQ(layout_of(table_of(
                {{0, "rack", 0, 0}, {1, "rack", 7, 7}, {2, "rack", 8, 0}, {3, "rack", 19, 3}})),
            "2.0 at ''; rack 0:0 1:7; rack+8 2:0; rack+16 3:3");
  EXPECT_EQ(layout_of(table_of({{0, "large", 0, 0}, {1, "large", 8, 8}, {2, "large", 3, 1}})),
            "2.0 at ''; large 0:0 1:8 2:1");
}

TEST(RankTable, AMistakeInAListOfRanksIsNamedWithItsLine) {
  const std::string table = table_of({{0, "left", 0, 0}, {1, "left", 1, 1}});
  expect_refused(edited(table, "count\": 2", "count\": 4"), {"line 1", "rank_list has 2"});
  expect_refused(edited(table, "layer\": 0", "layer\": 2"), {"line 2: level_list", "net_layer 0"});
  expect_refused(edited(table, "left", ""), {"line 2", "net_instance_id is missing"});
  expect_refused(edited(table, "\"2\\.0", "\"3.0"), {"line 1: version", "version 2.0", "is 3.0"});
}

TEST(RankTable, WithoutAListOfOneJobSaysWhatItNeeds) {
  expect_refused(R"({"status": "completed"})", {"server_list", "group_list", "rank_list"});
  expect_refused(R"({"version": "1.0", "server_group_list": [{"server_list": []}]})",
                 {"line 1: server_group_list", "several jobs"});
}

}  // namespace
}  // namespace xfer::test
