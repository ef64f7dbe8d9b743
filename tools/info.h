#pragma once

namespace xfer::tools {

/// Prints what xfer finds on this machine, and every setting. Throws if a setting is wrong.
void print_info();

/// Prints the table of docs/settings.md.
void print_settings_as_markdown();

}  // namespace xfer::tools
