#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "calling.h"

namespace xfer::python {

class Config {
 public:
  Config(const std::optional<nb::bytes>& path, const std::map<std::string, std::string>& settings) {
    xfer_config* made = nullptr;
    check(xfer_config_create(&made));
    config_.reset(made);
    if (path) check(xfer_config_load(made, path->c_str()));
    for (const auto& [key, value] : settings)
      check(xfer_config_set(made, key.c_str(), value.c_str()));
  }

  const xfer_config* get() const { return config_.get(); }

 private:
  std::unique_ptr<xfer_config, void (*)(xfer_config*)> config_{nullptr, xfer_config_destroy};
};

}  // namespace xfer::python
