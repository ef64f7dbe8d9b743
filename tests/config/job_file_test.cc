#include "config/job_file.h"

#include "config/job_files.h"

namespace xfer::test {
namespace {

using impl::JobFile;

constexpr std::string_view kConfig = R"(version: 1
settings:
  timeout: 30
  interface: [eth0, "ib*"]
hosts:
  - name: left
    address: 10.77.0.1
    ranks: [0, 2]
    devices: [4, 5]
  - name: right
    interface: eth1
    ranks: 1
    settings: {timeout: 45}
cases:
  - operation: all_reduce
    schema: [h2h, d2d]
)";

std::string as_utf16(std::string_view text) {
  std::string wide = "\xff\xfe";
  for (const char letter : text) wide += {letter, '\0'};
  return wide;
}

TEST(ConfigFile, GivesEachRankItsHostsSettingsOverTheFiles) {
  EXPECT_EQ(meaning_of(kConfig),
            "10.77.0.1:29650; left 4 eth0,ib* 30; right -1 eth1 45; left 5 eth0,ib* 30; h2h,d2d");
}

TEST(ConfigFile, AsPeopleSaveItReadsAsACleanOne) {
  const std::string json = R"(// a job
    {"settings": {"timeout": "30", "interface": "eth0,ib*"}, /* two hosts */
	"hosts": [{"name":"left","address":"10.77.0.1","ranks":["0","2"],"devices":"4-5",}, # and
	  {"name": "right", "interface": "eth1", "ranks": [1], "settings": {"timeout": 45.0}}],
     "cases": [{"operation": "all_reduce", "schema": "h2h,d2d", "root": null}]})";
  for (const std::string& text :
       {"\xef\xbb\xbf" + std::string(kConfig), edited(kConfig, "\n", "\r\n"),
        edited(kConfig, "\n", "\r"), edited(kConfig, "\n", "  # it's {\"so\"\n\n"),
        edited(kConfig, " (\\d+)([,\\]\n])", " \"$1\"$2"),
        edited(kConfig, "ranks: 1", "ranks: ' 1 '"), edited(kConfig, ": ", ":\xc2\xa0"),
        "---\n" + std::string(kConfig) + "...\n", as_utf16(edited(kConfig, "\n", "\r\n")), json,
        edited(kConfig, "\\{timeout: 45\\}", "{<<: &slow {timeout: 45}}")}) {
    EXPECT_EQ(meaning_of(text), meaning_of(kConfig)) << text;
  }
}

TEST(ConfigFile, InUtf16ReadsInEitherByteOrderWithOrWithoutAMark) {
  std::string big_endian = as_utf16(kConfig);
  for (size_t at = 0; at < big_endian.size(); at += 2)
    std::swap(big_endian[at], big_endian[at + 1]);
  for (const std::string& text : {big_endian, big_endian.substr(2), as_utf16(kConfig).substr(2)}) {
    EXPECT_EQ(meaning_of(text), meaning_of(kConfig));
  }
  const std::string chinese_comment("#\0\x2d\x4e\n\0", 6);
  EXPECT_EQ(meaning_of(chinese_comment + as_utf16(kConfig).substr(2)), meaning_of(kConfig));
  expect_refused(as_utf16(kConfig) + "a", {"not text"});
  expect_refused(as_utf16("a: ") + "\x01\xdc" + as_utf16("\n").substr(2), {"not text"});
}

TEST(ConfigFile, KeepsWhatOnlyLooksLikeACommentInJson) {
  const JobFile file = load(
      "/* caf\xe9\n*/ {mooncake: {metadata_url: http://a/b#c, // \"\n"
      R"("grpc_url": "\" // /* # */"}} /* open)");
  EXPECT_EQ(file.mooncake.value_or(JobFile::Mooncake()).metadata_url, "http://a/b#c");
  EXPECT_EQ(file.mooncake.value_or(JobFile::Mooncake()).grpc_url, "\" // /* # */");
  expect_refused("/*\n*/ {\n\"hots\": []}", {"line 3: hots"});
}

TEST(ConfigFile, AnInvisibleCharacterIsNamedWithItsLine) {
  expect_refused(std::string(kConfig) + "\x1a", {"line 17", "Ctrl-Z"});
  expect_refused(edited(kConfig, "hosts", "\xef\xbb\xbfhosts"), {"line 5", "byte order mark"});
}

TEST(ConfigFile, AsProgramsWriteJsonReadsToo) {
  const JobFile file =
      load(R"({"hosts": [{"name": "\ud83d\ude80\\ud83d", "ranks": [0.0], "address": ""}]})");
  EXPECT_EQ(file.hosts.at(0).name, "\U0001f680\\ud83d");
  EXPECT_EQ(file.world_size(), 1);
}

TEST(ConfigFile, AMistakeIsNamedWithItsLine) {
  expect_refused(edited(kConfig, "  timeout: 30", "\ttimeout: 30"), {"line 3", "not with tabs"});
  expect_refused("```yaml\n" + std::string(kConfig), {"line 1", "Markdown"});
  expect_refused(edited(kConfig, "ranks: 1", "ranks: 1.5"), {"line 12", "'1.5'"});
  expect_refused(edited(kConfig, "ranks: 1", "ranks: 3"),
                 {"xfer-job-", "line 8", "rank 1 is missing"});
  expect_refused(edited(kConfig, "ranks: 1", "ranks: [1, 2]"), {"line 12: rank 2 is on line 8"});
  expect_refused(edited(kConfig, "devices", "devcies"),
                 {"line 9: devcies", "did you mean devices?"});
  expect_refused(edited(kConfig, "timeout: 30", "timout: 30"), {"line 3", "did you mean timeout?"});
  expect_refused(edited(kConfig, "timeout: 45", "timeout: soon"), {"line 13: timeout: 'soon'"});
  expect_refused(edited(kConfig, "hosts", "machines"), {"line 5: machines", "choose version"});
  expect_refused(edited(kConfig, "schema", "shema"), {"line 16", "did you mean schema?"});
  expect_refused(edited(kConfig, "name: right", "name: left"), {"line 10", "'left' is on line 6"});
  expect_refused(edited(kConfig, "\\[4, 5\\]", "[4]"), {"line 9", "there are 1 for 2 ranks"});
  expect_refused(edited(kConfig, "    ranks: 1\n", ""), {"line 10", "ranks is missing"});
  expect_refused(edited(kConfig, "ranks: 1", "ranks: -1"), {"line 12", "'-1'"});
  expect_refused(edited(kConfig, "ranks: 1", "ranks: {a: 1}"), {"line 12", "expected a list"});
  expect_refused(edited(kConfig, "0\\.1", "0.1:80"), {"line 7", "has a port"});
  expect_refused(edited(kConfig, "version: 1", "version: 2"), {"line 1", "reads version 1"});
  expect_refused(std::string(kConfig) + "hosts: []\n", {"line 17: hosts", "on line 5 already"});
  expect_refused(edited(kConfig, "\\[0, 2\\]", "[0, 2"), {"line 9, column"});
  expect_refused(std::string(kConfig) + "---\nversion: 1\n", {"line 18", "a second document"});
  expect_refused("# nothing\n", {"the file is empty"});
  expect_refused("just words\n", {"line 1", "expected keys with values"});
  expect_refused(std::string("\x7f"
                             "ELF\2\1\1\0\0\0",
                             10),
                 {"not text"});
  EXPECT_THAT(inner_error_of([] { JobFile::load("/no/such.yaml"); }),
              is_error(XFER_INVALID_ARGUMENT, {"/no/such.yaml", "No such file"}));
  EXPECT_THAT(inner_error_of([] { JobFile::load("/"); }),
              is_error(XFER_INVALID_ARGUMENT, {"directory"}));
}

TEST(ConfigFile, PastALimitIsRefusedWithoutBeingReadWhole) {
  EXPECT_THAT(inner_error_of([] { JobFile::load("/dev/zero"); }),
              is_error(XFER_INVALID_ARGUMENT, {"over the limit of 4 MiB"}));
  const std::vector<std::string> too_deep = {"nested more than 16 deep"};
  expect_refused("a: " + std::string(17, '[') + std::string(17, ']'), too_deep);
  expect_refused(std::string(impl::kMaxDocumentBytes, '['), too_deep);
  std::string dashes;
  while (dashes.size() < impl::kMaxDocumentBytes) dashes += "- ";
  expect_refused(dashes, too_deep);

  std::string laughs = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int i = 1; i < 12; ++i) {
    laughs += fmt::format("a{0}: &a{0} [{1}, {1}, {1}, {1}, {1}, {1}, {1}, {1}]\n", i,
                          fmt::format("*a{}", i - 1));
  }
  expect_refused(laughs, {"line 7", "more than 500000 values"});
  expect_refused("a: &a [*a]", {"an alias of itself"});
  expect_refused("hosts: [{ranks: [0-65535, 0-65535]}]", {"more than 65536"});
}

TEST(ConfigFile, OfMooncakesSamplesGivesTheSizeAndThePlace) {
  constexpr std::string_view kSample = R"(
distributed:
  enabled: true
  world_size: 2
  master_addr: "127.0.0.1"
  master_port: "29500"
mooncake:
  store_ip: 127.0.0.1
  port_start: 12345
  metadata_url: http://127.0.0.1:8080/metadata
  grpc_url: 127.0.0.1:50051
)";
  const JobFile file = load(kSample);
  EXPECT_EQ(file.world_size(), 2);
  EXPECT_EQ(file.rendezvous_host().value_or(impl::HostPort()).text(), "127.0.0.1:29500");
  EXPECT_EQ(file.mooncake.value_or(JobFile::Mooncake()).metadata_url,
            "http://127.0.0.1:8080/metadata");
  EXPECT_EQ(load(edited(kSample, "true", "False")).world_size(), std::nullopt);
  expect_refused(edited(kSample, "29500", "99999"), {"line 6: master_port", "1 to 65535"});
}

TEST(ConfigFile, IsBeatenByTheEnvironmentWhichTheProgramBeats) {
  run_ranks(1, [](Rank&) {
    impl::JobConfig config{{}, std::make_shared<JobFile>(load(kConfig))};
    ::setenv("XFER_INTERFACE", "lo", 1);
    ::setenv("XFER_DEVICE_ID", "1", 1);
    ::unsetenv("XFER_TIMEOUT");
    config.values.set("device_id", "2");
    const impl::Settings settings = config.for_rank(0, 3).resolve();
    EXPECT_EQ(settings.timeout, std::chrono::seconds(30));
    EXPECT_EQ(settings.interface, "lo");
    EXPECT_EQ(settings.device_id, 2);
    EXPECT_THAT(inner_error_of([&] { config.for_rank(0, 4); }),
                is_error(XFER_INVALID_ARGUMENT, {"lists 3 ranks, and the job has 4"}));
  });
}

}  // namespace
}  // namespace xfer::test
