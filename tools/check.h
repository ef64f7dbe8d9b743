#pragma once

#include <string>

namespace xfer::tools {

/// Prints what a config file or rank table lays out, or throws. It connects to nothing, and looks
/// up no name.
void check_file(const std::string& path);

}  // namespace xfer::tools
