#include <gmock/gmock.h>

#include "profile/input/load.h"
#include "profile/model/unicode.h"
#include "profile/model/vendor_names.h"
#include "profile/text/numbers.h"
#include "support/memory_file.h"

namespace xfer::impl::profile {
namespace {

Profile profile_of(std::string_view text) {
  return load_profile(test::MemoryFile(text).path(), {{.force = true}});
}

std::string event_named(std::string_view name) {
  return fmt::format(R"({{"ph":"X","cat":"cpu_op","name":"{}",{}"pid":1,"tid":1,"ts":1,"dur":2}})",
                     name, '\n');
}

TEST(Reading, KeepsEveryDigitOfATimeOfDay) {
  EXPECT_EQ(nanos_in("1736408883733616.141"), 1736408883733616141);
  EXPECT_EQ(nanos_in("53.7410625"), 53741);
  EXPECT_EQ(nanos_in("0.0005"), 1);
  EXPECT_EQ(integer_in("7.0"), 7);
  EXPECT_EQ(nanos_in("-1.5e3"), -1'500'000);
  for (const char* bad : {"", "nan", "inf", "1e300", "9000000000000000", "1.5x", "true"}) {
    EXPECT_EQ(nanos_in(bad), std::nullopt) << bad;
  }
}

TEST(Reading, MendsTheStringsThatProfilersGetWrong) {
  for (const auto& [written, meant] : std::vector<std::pair<std::string, std::string>>{
           {R"(a\"b\n\u00e9\ud83d\ude00)", "a\"b\né😀"},
           {R"(C:\users\new\x.py)", R"(C:\users\new\x.py)"},
           {R"(C:\dir\)", R"(C:\dir\)"},
           {R"(C:\temp\)", R"(C:\temp\)"},
           {"a\tb", "a\tb"},
           {"caf\xe9", "caf\uFFFD"},
           {R"(\ud800!)", "\uFFFD!"},
           {R"(\udc00!)", "\uFFFD!"},
           {"}]{[", "}]{["}}) {
    const Profile profile = profile_of(fmt::format("[{0},\n{0}]", event_named(written)));
    ASSERT_EQ(profile.operators.size(), 2) << written;
    EXPECT_EQ(profile.names[profile.operators[1].name], meant);
  }
}

TEST(Reading, TakesUnescapedQuotesInANameAsKinetoWritesThem) {
  for (const char* name : {R"(load "x")", R"(5" disk)", R"("")", R"x(f("a", "b"))x",
                           R"({"a": "x", "b": {"c": "y"}})", R"(C:\dir "x")"}) {
    const std::string event = fmt::format(
        "  {{\n    \"ph\": \"X\", \"cat\": \"cpu_op\", \"name\": \"{}\", \"pid\": 1, \"tid\": 1,\n"
        "    \"ts\": 1, \"dur\": 2,\n"
        R"(    "args": {{"Concrete Inputs": ["say "hi""], "External id": 7}})"
        "\n  }},\n",
        name);
    std::string text = "[";
    // Enough for the end of a piece of the file to fall in many parts of an event.
    for (int copy = 0; copy < 20'000; ++copy) text += event;
    const Profile profile = profile_of(text + event_named("last") + "]");
    ASSERT_EQ(profile.operators.size(), 20'001) << name;
    EXPECT_EQ(profile.names.size(), 4) << name;  // With the empty name, "last" and the pid.
    EXPECT_EQ(profile.names[profile.operators[0].name], name);
    EXPECT_EQ(profile.operators[0].id, 7);
  }
}

TEST(Reading, DoesNotTakeAMissingCommaForAQuoteInAName) {
  EXPECT_THROW(profile_of(R"([{"ph":"X","name":"a" "cat":"kernel","pid":1,"ts":1,"dur":2}])"),
               Error);
}

TEST(Reading, GivesTheWholeEventsBeforeACutAtAnyByte) {
  const std::string event = event_named(R"(a\u00e9\"\\)");
  const std::string heading = R"({"a":{"b":[1]},"n":12,"traceEvents":[)";
  const std::string text = fmt::format(R"({0}{1},{1},{1}],"z":"y"}})", heading, event);
  for (size_t size = heading.size() + event.size(); size <= text.size(); ++size) {
    const Profile profile = profile_of(text.substr(0, size));
    const size_t whole = (size - heading.size() + 1) / (event.size() + 1);
    ASSERT_EQ(profile.operators.size(), std::min<size_t>(whole, 3)) << size;
    if (size < text.find("],\"z")) {
      ASSERT_THAT(profile.warnings, testing::ElementsAre(testing::HasSubstr("cut short"))) << size;
    }
  }
}

TEST(Reading, TakesEventsAcrossThePiecesOfAFile) {
  std::string text = "[";
  for (int index = 0; index < 20'000; ++index) {
    text += event_named(fmt::format(R"(\u00e9\"{})", std::string(index % 37, 'x'))) + ",";
  }
  const Profile profile = profile_of(text + event_named(std::string(1'000'000, 'y')));
  EXPECT_EQ(profile.operators.size(), 20'001);
  EXPECT_THAT(profile.warnings, testing::IsEmpty());
}

TEST(VendorNames, GivesACollectiveOneNameWhoeverRanIt) {
  for (const char* name : {"allreduce", "nccl:all_reduce", "hcom_allReduce__586_0_1",
                           "ncclDevKernel_AllReduce_Sum_f32_RING_LL(Args)", "all_reduce_async"}) {
    EXPECT_EQ(collective_name(name), "all_reduce");
  }
  EXPECT_EQ(collective_name("_reduce_scatter_base"), "reduce_scatter");
  EXPECT_EQ(collective_name("ncclKernel_Reduce_RING_LL"), "reduce");
  EXPECT_EQ(collective_name("ncclDevKernel_Generic(Args)"), "generic");
}

TEST(VendorNames, ShortensAKernelToItsType) {
  EXPECT_EQ(kernel_type("void at::(anonymous namespace)::sum<4, F<(int)2> >(int, F<1>)"),
            "at::sum");
  EXPECT_EQ(kernel_type("std::enable_if<true, void>::type gemvx::kernel<int>(P)"), "gemvx::kernel");
  EXPECT_EQ(kernel_type("Memcpy DtoH (Device -> Pageable)"), "Memcpy DtoH");
}

TEST(VendorNames, DoesNotTakeAConversionForAConvolution) {
  EXPECT_EQ(category_of("convert_fp8_kernel"), Category::kOther);
  EXPECT_EQ(category_of("ThresholdGradV2D"), Category::kOther);
  EXPECT_EQ(category_of("sm80_xmma_fprop_implicit_gemm"), Category::kConvolution);
}

TEST(Unicode, ShortensBetweenCharacters) {
  EXPECT_EQ(shortened("ééééé", 8), "éé...");
  EXPECT_EQ(valid_utf8("\xc0\x80|\xed\xa0\x80|\xf0\x9f"), "\uFFFD|\uFFFD|\uFFFD");
}

}  // namespace
}  // namespace xfer::impl::profile
