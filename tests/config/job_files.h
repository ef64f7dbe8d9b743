#pragma once

// Loads config files and rank tables from text, for the tests of both.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <regex>

#include "config/job_file.h"
#include "support/internal.h"

namespace xfer::test {

inline impl::JobFile load(std::string_view text) {
  const auto path = std::filesystem::temp_directory_path() / fmt::format("xfer-job-{}", ::getpid());
  std::ofstream(path, std::ios::binary) << text;
  const std::shared_ptr<void> remover(nullptr, [&](void*) { std::filesystem::remove(path); });
  return impl::JobFile::load(path);
}

inline std::string edited(std::string_view text, const std::string& pattern,
                          const std::string& to) {
  std::string result = std::regex_replace(std::string(text), std::regex(pattern), to);
  EXPECT_NE(result, text) << pattern;
  return result;
}

/// All that a job takes from a file.
inline std::string meaning_of(std::string_view text) {
  const impl::JobFile file = load(text);
  std::string meaning = file.rendezvous_host().value_or(impl::HostPort()).text();
  for (int rank = 0; rank < file.world_size(); ++rank) {
    const impl::Settings settings = file.settings_for(rank).resolve();
    meaning += fmt::format("; {} {} {} {:g}", settings.host_id, settings.device_id.value_or(-1),
                           settings.interface, impl::to_seconds(settings.timeout));
  }
  for (const impl::Node& each : file.cases) meaning += "; " + each.at("schema").text();
  return meaning;
}

inline void expect_refused(std::string_view text, const std::vector<std::string>& pieces) {
  EXPECT_THAT(inner_error_of([&] { load(text); }), is_error(XFER_INVALID_ARGUMENT, pieces));
}

}  // namespace xfer::test
