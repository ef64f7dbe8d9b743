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
    require("config", config)->set(require("key", key), require("value", value));
  });
}

void xfer_config_destroy(xfer_config* config) { delete config; }
