#pragma once

#include <fmt/core.h>

#include <cstdint>

namespace xfer::impl {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarn, kOff };

void set_log_level(LogLevel level);
void log_formatted(LogLevel level, fmt::string_view format, fmt::format_args args);

/// Writes a line to standard error, if the level is enabled.
template <class... Args>
void log(LogLevel level, fmt::format_string<const Args&...> format, const Args&... args) {
  log_formatted(level, format, fmt::make_format_args(args...));
}

}  // namespace xfer::impl
