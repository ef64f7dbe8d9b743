#include "api/entry.h"

using namespace xfer::impl;

xfer_status xfer_config_create(xfer_config** config) {
  return enter(__func__, [&] {
    require("config", config);
    *config = new xfer_config;
  });
}

xfer_status xfer_config_set(xfer_config* config, const char* key, const char* value) {
  return enter(__func__, [&] {
    require("config", config)->values.set(require("key", key), require("value", value));
  });
}

xfer_status xfer_config_load(xfer_config* config, const char* path) {
  return enter({}, [&] {
    require("config", config);
    config->file = std::make_shared<JobFile>(JobFile::load(require("path", path)));
  });
}

void xfer_config_destroy(xfer_config* config) { delete config; }
