#pragma once

// This part is written by hand because no JSON library reads real traces in bounded memory.
// simdjson needs the whole text and an index of it (114 MB for a trace of 50 MB), and takes at most
// 4 GiB. RapidJSON can stream, but it stops at the backslashes and quotes that Kineto leaves
// unescaped. So the splitter only finds where each event ends, and simdjson parses the event.

#include <optional>
#include <string>
#include <string_view>

#include "profile/text/text_stream.h"

namespace xfer::impl::profile {

/// Splits JSON into values without parsing them. Only one value is in memory at a time, and a
/// truncated file yields every value that is complete.
class JsonSplitter {
 public:
  static constexpr char kEnd = '\0';
  /// A parser may read this many bytes past the end of a value.
  static constexpr size_t kPadding = 64;

  explicit JsonSplitter(TextStream& stream) : stream_(stream) {}

  /// The next character that is not white space.
  char peek();
  /// Consumes the next character that is not white space, if it is `expected`.
  bool take(char expected);
  /// The next value, valid until the next call. Returns nothing if the text ends within it.
  std::optional<std::string_view> take_value();

  /// The position of the last value or peeked character, as in "line 7, byte 512".
  std::string place() const;

 private:
  std::string_view rest() const { return std::string_view(text_).substr(at_, size_ - at_); }
  bool read_more(size_t wanted);
  size_t length_of_value() const;

  TextStream& stream_;
  std::string text_;
  size_t size_ = 0;
  size_t at_ = 0;
  size_t mark_ = 0;
  uint64_t lines_before_ = 0;
  uint64_t bytes_before_ = 0;
};

/// Repairs what profilers get wrong in the strings of a splitter's value: unescaped backslashes,
/// quotes and control characters, and bytes that are not UTF-8. Also replaces infinities and NaNs.
std::string repair_strings(std::string_view json);

}  // namespace xfer::impl::profile
