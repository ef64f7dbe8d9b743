#include "profile/text/numbers.h"

#include <charconv>
#include <cmath>

namespace xfer::impl::profile {
namespace {

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() ? std::optional(number) : std::nullopt;
}

/// For the usual form: digits, and perhaps a point and more digits.
std::optional<Nanos> plain_nanos_in(std::string_view text) {
  const size_t point = std::min(text.find('.'), text.size());
  const auto whole = number_in<uint64_t>(text.substr(0, point));
  if (!whole || *whole > kLatest / 1000) return std::nullopt;
  int tenths = 0;
  for (int unit = 1000; const char digit : text.substr(std::min(point + 1, text.size()))) {
    if (digit < '0' || digit > '9') return std::nullopt;
    tenths += unit * (digit - '0');
    unit /= 10;
  }
  return static_cast<Nanos>(*whole) * 1000 + (tenths + 5) / 10;
}

}  // namespace

std::optional<Nanos> nanos_in(std::string_view microseconds) {
  if (const auto plain = plain_nanos_in(microseconds)) return plain;
  const auto real = real_in(microseconds);
  if (!real) return std::nullopt;
  const double nanos = *real * 1000;
  if (nanos < static_cast<double>(kEarliest) || nanos > static_cast<double>(kLatest)) {
    return std::nullopt;
  }
  return std::llround(nanos);
}

std::optional<int64_t> integer_in(std::string_view text) {
  if (text.ends_with(".0")) text.remove_suffix(2);
  return number_in<int64_t>(text);
}

int small_number_in(std::string_view text) {
  return static_cast<int>(std::clamp<int64_t>(integer_in(text).value_or(0), 0, INT32_MAX));
}

std::optional<double> real_in(std::string_view text) {
  const auto real = number_in<double>(text);
  return real && std::abs(*real) <= 1e19 ? real : std::nullopt;
}

}  // namespace xfer::impl::profile
