#include "profile/text/json_splitter.h"

#include <algorithm>
#include <bit>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <cstring>

#include "core/error.h"
#include "core/sizes.h"
#include "core/text.h"
#include "profile/model/unicode.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kDamaged = kNone - 1;
constexpr size_t kLargestValue = 64 * kMiB;
constexpr int kDeepest = 64;
/// How far the end of a string with unescaped quotes is looked for.
constexpr size_t kLookahead = 4 * kKiB;

/// With the end-of-file mark of DOS, and the zeros that a crash leaves at the end of a file.
bool is_blank(char letter) {
  return letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t' || letter == '\x1a' ||
         letter == '\0';
}

/// The UTF-16 unit of "\u00e9", or -1.
int unit_at(std::string_view text) {
  if (text.size() < 6 || !text.starts_with("\\u")) return -1;
  uint16_t unit = 0;
  const char* const end = text.begin() + 6;
  return std::from_chars(text.begin() + 2, end, unit, 16).ptr == end ? unit : -1;
}

/// 0 if JSON has no such escape. One that the text may cut off takes the rest.
size_t length_of_escape(std::string_view text) {
  if (text.size() < 2 || (text[1] == 'u' && text.size() < 6)) {
    return text.find('"') == kNone ? text.size() : 0;
  }
  if (std::string_view("\"\\/bfnrt").find(text[1]) != kNone) return 2;
  return unit_at(text) < 0 ? 0 : 6;
}

/// Finds the next of a few characters, eight bytes at a time. It reads up to seven past the end.
template <char... kLetters>
size_t find_any(std::string_view text, size_t at) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  static_assert(std::endian::native == std::endian::little);
  for (; at < text.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, &text[at], 8);
    const auto first_zero = [](uint64_t bytes) { return (bytes - kOnes) & ~bytes & kOnes << 7; };
    if (const uint64_t found = (first_zero(word ^ kOnes * kLetters) | ...)) {
      return at + std::countr_zero(found) / 8;
    }
  }
  return text.size();
}

std::string_view skip_blanks(std::string_view text) {
  while (!text.empty() && is_blank(text[0])) text.remove_prefix(1);
  return text;
}

/// Whether `rest` goes on as an event does after a value: with a bracket, or a comma and a key.
bool follows_value(std::string_view rest) {
  rest = skip_blanks(rest);
  if (rest.starts_with('}') || rest.starts_with(']')) return true;
  if (!rest.starts_with(',')) return false;
  rest = skip_blanks(rest.substr(1));
  const size_t end = rest.starts_with('"') ? rest.find('"', 1) : kNone;
  return end != kNone && skip_blanks(rest.substr(end + 1)).starts_with(':');
}

/// Kineto follows a name with the pid or ends the line, which finds the end of a name that itself
/// looks like JSON.
size_t end_of_name(std::string_view line) {
  size_t end = std::min(line.find(R"(", "pid":)"), line.find(R"(","pid":)"));
  if (end == kNone && trim(line).ends_with(R"(",)")) end = line.rfind('"');
  const std::string_view name = line.substr(0, end);
  for (const char* key : {R"("ph":)", R"("cat":)", R"("tid":)", R"("ts":)", R"("args":)"}) {
    if (name.find(key) != kNone) return kNone;
  }
  return end;
}

/// The quote that ends a string, which is its `first` unless the writer did not escape that.
/// kDamaged if no quote can be.
size_t closing_quote(std::string_view text, size_t opening, size_t first) {
  if (first == kNone) return kNone;
  const std::string_view next = skip_blanks(text.substr(first + 1));
  if (next.empty() || next[0] == ':' || next[0] == ',' || next[0] == '}' || next[0] == ']') {
    return first;
  }
  const std::string_view rest = text.substr(first, kLookahead);
  const std::string_view line = rest.substr(0, rest.find('\n'));
  const std::string_view key = text.substr(0, opening);
  if (key.ends_with(R"("name": )") || key.ends_with(R"("name":)")) {
    if (const size_t end = end_of_name(line); end != kNone) return first + end;
  }
  for (size_t at = 0; (at = line.find('"', at + 1)) != kNone;) {
    if (follows_value(rest.substr(at + 1))) return first + at;
    if (rest.substr(at + 1).starts_with(':')) return kDamaged;  // A key that lacks its comma.
  }
  return first + line.size() == text.size() ? kNone : kDamaged;
}

struct StringEnd {
  size_t quote;     ///< Or kNone, or kDamaged.
  bool is_literal;  ///< Its writer did not escape its backslashes.
};

StringEnd end_of_string(std::string_view text, size_t opening) {
  const auto as_literal = [&] {
    return StringEnd{closing_quote(text, opening, text.find('"', opening + 1)), true};
  };
  bool has_escapes = false;
  for (size_t at = opening + 1; (at = find_any<'"', '\\', '\n'>(text, at)) < text.size(); ++at) {
    if (text[at] == '"') return {closing_quote(text, opening, at), false};
    if (text[at] == '\\') {
      const size_t length = length_of_escape(text.substr(at));
      if (length == 0) return as_literal();
      has_escapes = true;
      at += length - 1;
    } else if (has_escapes) {
      // What seemed an escaped quote was the end of "C:\temp\".
      return as_literal();
    }
  }
  return {kNone, false};
}

void append_repaired(std::string& json, std::string_view text, bool is_literal) {
  while (!text.empty()) {
    size_t length = 1;
    if (text[0] == '\\' && !is_literal) {
      length = std::max<size_t>(length_of_escape(text), 1);
      const int half = unit_at(text) & ~0x3ff;
      const bool is_pair = half == 0xd800 && (unit_at(text.substr(6)) & ~0x3ff) == 0xdc00;
      if (is_pair) length = 12;
      json += !is_pair && (half == 0xd800 || half == 0xdc00) ? "\\ufffd" : text.substr(0, length);
    } else if (text[0] == '\\' || text[0] == '"' || static_cast<uint8_t>(text[0]) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<uint8_t>(text[0]));
    } else {
      json += text[0];
    }
    text.remove_prefix(length);
  }
}

/// `text` has no strings. JSON has no infinity and no NaN, so they become null.
void append_finite(std::string& json, std::string_view text) {
  if (text.find_first_of("nN") == kNone) {
    json += text;
    return;
  }
  std::string finite(text);
  for (const char* word : {"-infinity", "infinity", "-inf", "inf", "-nan", "nan"}) {
    boost::ireplace_all(finite, word, "null", std::locale::classic());
  }
  json += finite;
}

}  // namespace

char JsonSplitter::peek() {
  do {
    while (at_ < size_ && is_blank(text_[at_])) ++at_;
    mark_ = at_;
  } while (at_ == size_ && read_more(1));
  return at_ < size_ ? text_[at_] : kEnd;
}

bool JsonSplitter::take(char expected) {
  const bool is_there = peek() == expected;
  if (is_there) ++at_;
  return is_there;
}

std::optional<std::string_view> JsonSplitter::take_value() {
  if (peek() == kEnd) return std::nullopt;
  if (rest().size() < 2 * kLookahead) read_more(2 * kLookahead);
  size_t length = 0;
  while ((length = length_of_value()) == kNone) {
    if (rest().size() >= kLargestValue) {
      fail(XFER_INVALID_ARGUMENT, "the value at {} is over the limit of {}", place(),
           format_size(kLargestValue));
    }
    if (!read_more(std::min(2 * rest().size(), kLargestValue))) return std::nullopt;
  }
  const std::string_view value = rest().substr(0, length);
  at_ += length;
  return value;
}

std::string JsonSplitter::place() const {
  return fmt::format("line {}, byte {}",
                     lines_before_ + std::count(text_.data(), text_.data() + mark_, '\n') + 1,
                     bytes_before_ + mark_ + 1);
}

bool JsonSplitter::read_more(size_t wanted) {
  const std::string_view passed(text_.data(), at_);
  for (size_t at = 0; (at = passed.find('\n', at)) != kNone; ++at) ++lines_before_;
  bytes_before_ += at_;
  text_.resize(size_);
  text_.erase(0, at_);
  at_ = mark_ = 0;

  const size_t had = text_.size();
  while (text_.size() < wanted) {
    const std::string_view piece = stream_.next();
    if (piece.empty()) break;
    text_ += piece;
  }
  size_ = text_.size();
  text_.append(kPadding, ' ');
  return size_ > had;
}

size_t JsonSplitter::length_of_value() const {
  const std::string_view text = rest();
  if (std::string_view("{[\"").find(text[0]) == kNone) return text.find_first_of(",]} \t\r\n");
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      at = end_of_string(text, at).quote;
      if (at == kNone) return kNone;
      if (at == kDamaged) fail(XFER_INVALID_ARGUMENT, "the value at {} is not valid JSON", place());
    } else if (letter == '{' || letter == '[') {
      if (++depth > kDeepest) {
        fail(XFER_INVALID_ARGUMENT, "the value at {} is nested deeper than the limit of {} levels",
             place(), kDeepest);
      }
    } else if (letter == '}' || letter == ']') {
      --depth;
    }
    if (depth == 0) return at + 1;
  }
  return kNone;
}

std::string repair_strings(std::string_view json) {
  std::string repaired;
  size_t done = 0;
  for (size_t opening = 0; (opening = json.find('"', done)) != kNone;) {
    const auto [quote, is_literal] = end_of_string(json, opening);
    if (quote >= kDamaged) break;
    append_finite(repaired, json.substr(done, opening + 1 - done));
    append_repaired(repaired, json.substr(opening + 1, quote - opening - 1), is_literal);
    repaired += '"';
    done = quote + 1;
  }
  append_finite(repaired, json.substr(done));
  return valid_utf8(repaired);
}

}  // namespace xfer::impl::profile
