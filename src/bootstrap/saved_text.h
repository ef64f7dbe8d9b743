#pragma once

#include <string>

namespace xfer::impl {

/// Undoes what editors and pasting do to a YAML or JSON file. The result is UTF-8 with line feeds,
/// and keeps every line's number. Throws if the bytes are not text.
std::string clean_saved_text(std::string bytes);

}  // namespace xfer::impl
