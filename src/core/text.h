#pragma once

// Reading and writing the values that people type and read.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace xfer::impl {

/// "a, b or c".
std::string list_choices(std::span<const std::string_view> choices);

/// The position of `text` among `choices`, ignoring case. The error calls it a `what`.
size_t parse_choice(std::string_view what, std::string_view text,
                    std::span<const std::string_view> choices);

/// Bytes, with an optional binary unit: "4096", "64M", "1.5GiB".
uint64_t parse_size(std::string_view text);

int64_t parse_integer(std::string_view text, int64_t lowest, int64_t highest);
double parse_real(std::string_view text, double lowest, double highest);
bool parse_bool(std::string_view text);

/// "512 B", "20 MiB", "1.50 GiB".
std::string format_size(uint64_t bytes);

/// "rank 2", "ranks 1 and 3". Long lists are cut short.
std::string format_ranks(std::span<const int> ranks);

}  // namespace xfer::impl
