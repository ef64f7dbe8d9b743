#include "core/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>

namespace xfer::impl {
namespace {

std::atomic<LogLevel> threshold{LogLevel::kWarn};

/// Outside spdlog's registry, which belongs to the application. Never destroyed, since the
/// library's threads may outlive main().
spdlog::logger& logger() {
  static spdlog::logger* const instance = [] {
    auto* made = new spdlog::logger("xfer", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("[xfer %P %T.%e %l] %v");
    made->set_level(spdlog::level::trace);
    return made;
  }();
  return *instance;
}

spdlog::level::level_enum to_spdlog(LogLevel level) {
  if (level == LogLevel::kDebug) return spdlog::level::debug;
  return level == LogLevel::kInfo ? spdlog::level::info : spdlog::level::warn;
}

}  // namespace

void set_log_level(LogLevel level) { threshold = level; }

void log_formatted(LogLevel level, fmt::string_view format, fmt::format_args args) {
  if (level < threshold.load(std::memory_order_relaxed)) return;
  const std::string line = fmt::vformat(format, args);
  logger().log(to_spdlog(level), spdlog::string_view_t(line));
}

}  // namespace xfer::impl
