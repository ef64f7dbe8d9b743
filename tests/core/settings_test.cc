#include "core/settings.h"

#include <cstdlib>

#include "support/internal.h"

namespace xfer::test {
namespace {

// Tests that change the environment run in a process of their own.

TEST(Settings, HaveTheDocumentedDefaults) {
  const impl::Settings settings = impl::Config().resolve();
  EXPECT_EQ(settings.alloc_segment_size, 1U << 30);
  EXPECT_EQ(settings.staging_size, 20U << 20);
  EXPECT_EQ(settings.log, impl::LogLevel::kWarn);
  EXPECT_EQ(settings.device_id, std::nullopt);
}

TEST(Settings, WhatIsPrintedReadsBackTheSame) {
  impl::Config config;
  config.set("staging_size", "1048577");
  config.set("timeout", "0.25");
  const impl::Settings settings = config.resolve();
  impl::Config copy;
  for (const impl::Setting& setting : impl::settings_table()) {
    copy.set(setting.key, setting.print(settings));
  }
  EXPECT_EQ(copy.resolve().staging_size, 1048577U);
  EXPECT_EQ(copy.resolve().timeout, std::chrono::milliseconds(250));
}

TEST(Settings, ConfigBeatsEnvironmentBeatsDefault) {
  run_ranks(1, [](Rank&) {
    ::setenv("XFER_CHUNK_SIZE", "8K", 1);
    ::setenv("XFER_ALGORITHM", "two_shot", 1);
    ::setenv("XFER_STAGING_SIZE", "", 1);
    impl::Config config;
    config.set("algorithm", "one_shot");
    const impl::Settings settings = config.resolve();
    EXPECT_EQ(settings.algorithm, impl::Algorithm::kOneShot);
    EXPECT_EQ(settings.chunk_size, 8192U);
    EXPECT_EQ(settings.staging_size, 20U << 20);
  });
}

TEST(Settings, EveryMalformedVariableIsAnErrorThatNamesIt) {
  run_ranks(1, [](Rank&) {
    for (const impl::Setting& setting : impl::settings_table()) {
      const bool is_text = setting.type == "text" || setting.type == "folder";
      const size_t length = setting.type == "text" ? 256 : 4001;
      const std::string wrong = is_text ? std::string(length, 'x') : "bana na";
      ::setenv(setting.variable().c_str(), wrong.c_str(), 1);
      EXPECT_THAT(inner_error_of([] { impl::Config().resolve(); }),
                  is_error(XFER_INVALID_ARGUMENT,
                           {setting.variable(),
                            is_text ? std::to_string(length) + " bytes" : "'bana na'"}));
      ::unsetenv(setting.variable().c_str());
    }
  });
}

TEST(Settings, AWrongKeyOrValueListsTheChoicesAndChangesNothing) {
  impl::Config config;
  config.set("algorithm", "two_shot");
  EXPECT_THAT(inner_error_of([&] { config.set("algorithm", "ring"); }),
              is_error(XFER_INVALID_ARGUMENT, {"'ring'", "auto, one_shot, two_shot, tree"}));
  EXPECT_THAT(inner_error_of([&] { config.set("time_out", "1"); }),
              is_error(XFER_INVALID_ARGUMENT, {"'time_out'", "timeout"}));
  EXPECT_EQ(config.resolve().algorithm, impl::Algorithm::kTwoShot);
}

}  // namespace
}  // namespace xfer::test
