#include "profile/text/csv_reader.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/sizes.h"
#include "core/text.h"
#include "profile/model/unicode.h"
#include "profile/model/vendor_names.h"
#include "profile/text/numbers.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kLongestRow = kMiB;

/// libcsv trims these from unquoted cells. Tabs stay for is_kept_as_text(). Ctrl-Z ends a file
/// that the `copy` of Windows has joined, and a crash may leave zeros at the end of one.
int is_padding(unsigned char letter) {
  return static_cast<int>(letter == ' ' || letter == '\x1a' || letter == '\0');
}

/// A spreadsheet leaves a number as the profiler wrote it, if it has a tab or too many digits.
bool is_kept_as_text(std::string_view cell) {
  return (cell.ends_with('\t') || cell.size() > 16) && cell.find(',') == std::string_view::npos;
}

/// 0 unless the cell shows which it is, as "1,959" does not.
char decimal_mark_in(std::string_view cell) {
  const size_t last = cell.find_last_of(".,");
  if (last == std::string_view::npos ||
      cell.find_first_not_of("0123456789.,-+Ee") != std::string_view::npos)
    return 0;
  const bool is_first_group = last <= 3 && !cell.starts_with('0');
  const bool may_group =
      cell.size() - last == 4 && (is_first_group || cell.find(cell[last]) != last);
  return may_group ? '\0' : cell[last];
}

/// "1959.079" from "1,959.079", "1.959,079" or "1 959,079".
std::string plain_number(std::string_view text, char decimal_mark) {
  const size_t point = text.rfind(decimal_mark);
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool is_grouping = std::string_view(".,' ").find(text[at]) != std::string_view::npos ||
                             static_cast<uint8_t>(text[at]) >= 0x80;  // A no-break space.
    if (at == point) plain += '.';
    if (!is_grouping) plain += text[at];
  }
  return plain;
}

}  // namespace

CsvReader::CsvReader(TextStream& stream) : stream_(stream), unread_(stream.next()) {
  const std::string_view first_line = trim(unread_).substr(0, trim(unread_).find_first_of("\r\n"));
  // Excel's way to name the separator.
  const bool is_named = first_line.size() == 5 && first_line.starts_with("sep=");
  const auto count = [&](char each) { return std::ranges::count(first_line, each); };
  separator_ = is_named ? first_line[4] : std::ranges::max({',', ';', '\t'}, {}, count);

  csv_init(&parser_, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  csv_set_delim(&parser_, separator_);
  csv_set_space_func(&parser_, is_padding);
  if (is_named) read_row();
  if (!read_row()) return;
  while (!cells_.empty() && trim(cells_.back()).empty()) cells_.pop_back();
  for (const std::string& cell : cells_) headings_.push_back(lower_case(trim(cell)));
}

CsvReader::Column CsvReader::find(std::string_view heading) const {
  const auto found = std::ranges::find(headings_, lower_case(heading));
  return found == headings_.end() ? SIZE_MAX : found - headings_.begin();
}

CsvReader::Column CsvReader::require(std::string_view heading) const {
  if (!has(heading)) {
    fail(XFER_INVALID_ARGUMENT, "it has no column '{}'", heading);
  }
  return find(heading);
}

bool CsvReader::next() {
  while (read_row()) {
    if (lower_case(text(0)) != "total") return true;
  }
  return false;
}

std::string_view CsvReader::text(Column column) const {
  const std::string_view cell = column < cells_.size() ? trim(cells_[column]) : "";
  return cell == "N/A" || cell == "#N/A" ? "" : cell;
}

std::optional<double> CsvReader::number(Column column) const {
  if (text(column).empty()) return std::nullopt;
  const auto number = real_in(plain_number(text(column), decimal_mark_of(column)));
  if (!number) {
    fail(XFER_INVALID_ARGUMENT, "line {} has '{}' under '{}', which is no number", first_line_,
         shortened(text(column), 40), headings_[column]);
  }
  return number;
}

char CsvReader::decimal_mark_of(Column column) const {
  if (const char shown = decimal_mark_in(text(column)); shown != 0) return shown;
  const bool has_point = text(column).find('.') != std::string_view::npos;
  // Semicolons are chosen because the comma is taken, whatever other columns may have.
  if (separator_ == ';' && !has_point) return ',';
  if (decimal_mark_ != 0 && !is_kept_as_text(cells_[column])) return decimal_mark_;
  return separator_ == ',' || has_point ? '.' : ',';
}

bool CsvReader::parse_row() {
  const auto add_cell = [](void* cell, size_t size, void* self) {
    static_cast<CsvReader*>(self)->cells_.push_back(valid_utf8({static_cast<char*>(cell), size}));
  };
  const auto end_row = [](int /*letter*/, void* self) {
    static_cast<CsvReader*>(self)->has_row_ended_ = true;
  };
  cells_.clear();
  first_line_ = line_;
  // libcsv gets one line at a time, so that it stops after a row and an error has its line.
  for (size_t size = 0; !std::exchange(has_row_ended_, false);) {
    if (unread_.empty()) unread_ = stream_.next();
    if (unread_.empty()) {
      const bool is_in_quotes = csv_fini(&parser_, add_cell, nullptr, this) != 0;
      is_cut_short_ = is_in_quotes || (!cells_.empty() && cells_.size() < headings_.size());
      return !is_cut_short_ && !cells_.empty();
    }
    const auto* const end =
        std::ranges::find_if(unread_, [](char each) { return each == '\r' || each == '\n'; });
    const std::string_view line = unread_.substr(0, end - unread_.begin() + 1);
    unread_.remove_prefix(line.size());
    size += line.size();
    if (size > kLongestRow) {
      fail(XFER_INVALID_ARGUMENT, "the row at line {} is over the limit of {}", first_line_,
           format_size(kLongestRow));
    }
    if (csv_parse(&parser_, line.data(), line.size(), add_cell, end_row, this) < line.size()) {
      fail(XFER_INVALID_ARGUMENT,
           "line {} has a stray quote; put the whole cell in quotes, and double those within it",
           line_);
    }
    if (line.ends_with('\r') || (line.ends_with('\n') && !(is_after_return_ && line == "\n")))
      ++line_;
    is_after_return_ = line.ends_with('\r');
  }
  return true;
}

bool CsvReader::read_row() {
  while (parse_row()) {
    if (std::ranges::all_of(cells_, [](const auto& cell) { return trim(cell).empty(); })) continue;
    for (size_t at = 0; at < cells_.size() && decimal_mark_ == 0; ++at) {
      if (!is_kept_as_text(cells_[at])) decimal_mark_ = decimal_mark_in(trim(cells_[at]));
    }
    return true;
  }
  return false;
}

}  // namespace xfer::impl::profile
