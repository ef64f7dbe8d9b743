#pragma once

#include <csv.h>

#include <optional>
#include <string>
#include <vector>

#include "profile/text/text_stream.h"

namespace xfer::impl::profile {

/// A table with a heading, as a profiler writes it or as a spreadsheet saves it again: with commas,
/// semicolons or tabs between cells, and with a decimal point or comma.
class CsvReader {
 public:
  using Column = size_t;

  explicit CsvReader(TextStream& stream);
  CsvReader(const CsvReader&) = delete;
  CsvReader& operator=(const CsvReader&) = delete;

  bool is_empty() const { return headings_.empty(); }
  bool has(std::string_view heading) const { return find(heading) < headings_.size(); }
  /// A column that the table lacks reads as empty cells.
  Column find(std::string_view heading) const;
  Column require(std::string_view heading) const;

  /// Goes to the next row that is neither blank nor a "Total" that a user has added.
  bool next();
  /// Whether the file ended within a row, which was left out.
  bool is_cut_short() const { return is_cut_short_ || stream_.is_cut_short(); }

  /// Trimmed, and empty for "N/A".
  std::string_view text(Column column) const;
  /// Returns nothing for an empty cell. Throws if it has anything but a number.
  std::optional<double> number(Column column) const;

 private:
  /// The cell's own mark if it is unambiguous, or else the table's, or else the likelier mark.
  char decimal_mark_of(Column column) const;
  /// Fills `cells_`. Returns false at the end of the file.
  bool parse_row();
  /// As parse_row(), but skips blank rows.
  bool read_row();

  TextStream& stream_;
  std::string_view unread_;
  csv_parser parser_{};
  std::unique_ptr<csv_parser, void (*)(csv_parser*)> parser_owner_{&parser_, csv_free};
  bool has_row_ended_ = false;
  bool is_after_return_ = false;  ///< A line feed that follows ends no further line.
  char separator_ = 0;
  char decimal_mark_ = 0;  ///< 0 until a number has shown it.
  uint64_t line_ = 1;
  uint64_t first_line_ = 0;  ///< The line on which the current row starts.
  std::vector<std::string> headings_;
  std::vector<std::string> cells_;
  bool is_cut_short_ = false;
};

}  // namespace xfer::impl::profile
