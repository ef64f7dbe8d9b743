// Resolves settings from their sources, and holds the process-wide ones.

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/os/fork.h"
#include "core/settings.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

void parse_named(const Setting& setting, std::string_view name, std::string_view text,
                 Settings& into) {
  try {
    setting.parse(into, text);
  } catch (const Error& error) {
    throw error.within(name);
  }
}

void warn_of_unknown_variables() {
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::string_view name = assignment.substr(0, assignment.find('='));
    // CMake's find_package reads the first two, and the plug-in for vLLM the others.
    constexpr std::array<std::string_view, 4> kOthers = {"XFER_ROOT", "XFER_DIR", "XFER_VLLM",
                                                         "XFER_VLLM_COMPRESS"};
    if (!name.starts_with("XFER_") || std::ranges::count(kOthers, name) > 0) continue;
    if (std::ranges::none_of(settings_table(),
                             [&](const Setting& known) { return known.variable() == name; })) {
      log(LogLevel::kWarn, "{} is not a setting and has no effect; `xfer info` lists the settings",
          name);
    }
  }
}

/// Locked access to the process's settings. On the first use, `first` supplies their values.
class ProcessSettings {
 public:
  explicit ProcessSettings(const Config& first) : lock_(mutex()) {
    // Never destroyed, since exit handlers may call the library.
    static Settings* settings = nullptr;
    if (settings == nullptr) {
      settings = new Settings(first.resolve());
      set_log_level(settings->log);
      warn_of_unknown_variables();
    }
    settings_ = settings;
  }

  Settings& get() const { return *settings_; }

 private:
  static std::mutex& mutex() {
    static std::mutex& instance = make_fork_safe_mutex();
    return instance;
  }

  std::scoped_lock<std::mutex> lock_;
  Settings* settings_ = nullptr;
};

}  // namespace

void Config::set(std::string_view key, std::string_view value) {
  std::vector<std::string_view> keys;
  for (const Setting& setting : settings_table()) keys.push_back(setting.key);
  const Setting& setting = settings_table()[parse_choice("setting", key, keys)];
  Settings trial;
  parse_named(setting, setting.key, value, trial);
  values_[&setting] = value;
}

void Config::overlay(const Config& other) {
  for (const auto& [setting, value] : other.values_) values_[setting] = value;
}

void Config::underlay(const Config& file) {
  for (const auto& [setting, value] : file.values_) file_values_[setting] = value;
}

Settings Config::resolve() const {
  Settings settings;
  for (const Setting& setting : settings_table()) {
    const std::string variable = setting.variable();
    if (const auto given = values_.find(&setting); given != values_.end()) {
      setting.parse(settings, given->second);
    } else if (const auto inherited = environment(variable)) {
      parse_named(setting, variable, *inherited, settings);
    } else if (const auto in_file = file_values_.find(&setting); in_file != file_values_.end()) {
      setting.parse(settings, in_file->second);
    } else {
      setting.parse(settings, setting.default_value);
    }
  }
  return settings;
}

Config Config::filled_from(const Settings& settings) const {
  Config filled = *this;
  for (const Setting& setting : settings_table()) {
    if (setting.scope != Scope::kProcess && !file_values_.contains(&setting)) {
      filled.values_.try_emplace(&setting, setting.print(settings));
    }
  }
  return filled;
}

void Config::apply_to_process() const {
  const ProcessSettings held(*this);
  Settings& settings = held.get();
  for (const auto& [setting, value] : file_values_) {
    if (setting->scope == Scope::kProcess && !environment(setting->variable())) {
      setting->parse(settings, value);
    }
  }
  for (const auto& [setting, value] : values_) {
    if (setting->scope == Scope::kProcess) setting->parse(settings, value);
  }
  set_log_level(settings.log);
}

Settings process_settings() { return ProcessSettings(Config()).get(); }

}  // namespace xfer::impl
