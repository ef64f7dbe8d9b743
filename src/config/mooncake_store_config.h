#pragma once

#include "config/job_file.h"

namespace xfer::impl {

/// Whether this is the flat JSON file with which programs set up Mooncake's store.
bool is_mooncake_store_config(const Node& root);

/// Throws, and names the key, if the file asks for something that xfer's store cannot do.
JobFile read_mooncake_store_config(const Node& root);

}  // namespace xfer::impl
