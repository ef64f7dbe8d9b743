#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "profile/model/unicode.h"
#include "profile/output/outputs.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kSlowerShown = 5;
constexpr size_t kFasterShown = 2;
constexpr size_t kRanksShown = 8;
constexpr size_t kStepsShown = 8;
constexpr size_t kLinksShown = 4;
constexpr size_t kSizesShown = 20;
constexpr size_t kLongestName = 56;
/// In microseconds. Less may come of rounding.
constexpr double kLeastChange = 0.05;

std::string format_cell(const Cell& cell, Unit unit) {
  if (const auto* text = std::get_if<std::string>(&cell)) {
    return printable(shortened(*text, kLongestName));
  }
  const auto* number = std::get_if<double>(&cell);
  if (number == nullptr) return "-";
  if (unit == Unit::kMicroseconds) return format_time(*number);
  if (unit == Unit::kCount) return fmt::format("{:.0f}", *number);
  if (unit == Unit::kShare) return fmt::format("{:.0f}%", 100 * *number);
  if (unit == Unit::kGigabytesPerSecond && *number < 1) return fmt::format("{:.4f}", *number);
  if (unit != Unit::kBytes) return fmt::format("{:.2f}", *number);
  const auto bytes = static_cast<uint64_t>(std::min(std::abs(*number), 1e18));
  return (*number < 0 ? "-" : "") + format_size(bytes);
}

std::string format_change(const Cell& cell, Unit unit) {
  const auto* number = std::get_if<double>(&cell);
  return (number != nullptr && *number > 0 ? "+" : "") + format_cell(cell, unit);
}

/// Lines whose cells line up.
class TextTable {
 public:
  /// Each column is aligned to the left or the right, by '<' or '>'.
  explicit TextTable(std::string alignment) : alignment_(std::move(alignment)) {}

  void add(std::vector<std::string> line) { lines_.push_back(std::move(line)); }

  std::string text() const {
    std::vector<size_t> widths(alignment_.size());
    for (const auto& line : lines_) {
      for (size_t at = 0; at < line.size(); ++at)
        widths[at] = std::max(widths[at], line[at].size());
    }
    std::string text;
    for (const auto& line : lines_) {
      std::string cells;
      for (size_t at = 0; at < line.size(); ++at) {
        cells += alignment_[at] == '<' ? fmt::format("{:<{}}  ", line[at], widths[at])
                                       : fmt::format("{:>{}}  ", line[at], widths[at]);
      }
      text.append(cells, 0, cells.find_last_not_of(' ') + 1) += '\n';
    }
    return text;
  }

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> lines_;
};

/// Whether an operator has changed only by way of another, whose row is next to its own.
bool only_wraps(const Table& table, size_t index) {
  if (table.key != "operators") return false;
  const auto number = [&](size_t row, std::string_view key, Side side = Side::kNeither) {
    return std::get<double>(table.row(row)[table.find(key, side)]);
  };
  const double change = number(index, table.charted);
  const auto is_small = [&](double part) { return std::abs(part) <= 0.02 * std::abs(change); };
  const auto is_alike = [&](size_t row) {
    return row < table.rows && is_small(number(row, table.charted) - change);
  };
  return is_small(number(index, "self_us", Side::kComparison) -
                  number(index, "self_us", Side::kBase)) &&
         (is_alike(index - 1) || is_alike(index + 1));
}

/// A table's rows are sorted by their difference, so the largest are at its two ends.
std::vector<Row> largest_changes(const Table& table, bool are_slower) {
  const size_t most = are_slower ? kSlowerShown : kFasterShown;
  std::vector<Row> rows;
  for (size_t step = 0; step < table.rows && rows.size() < most; ++step) {
    const size_t index = are_slower ? step : table.rows - 1 - step;
    Row row = table.row(index);
    const double difference = std::get<double>(row[table.find(table.charted)]);
    if ((are_slower ? difference : -difference) < kLeastChange) break;
    if (!only_wraps(table, index)) rows.push_back(std::move(row));
  }
  return rows;
}

void add_changes(const Table& table, TextTable& grid) {
  std::vector<Row> rows = largest_changes(table, true);
  for (Row& row : largest_changes(table, false)) rows.push_back(std::move(row));
  if (rows.empty()) return;
  const size_t change = table.find(table.charted);
  const Unit unit = table.columns[change].unit;
  grid.add({});
  grid.add({std::string(table.title), "base", "comparison", "difference", "ratio"});
  for (const Row& row : rows) {
    Cell name = row[0];
    if (table.columns[1].key == "shapes") {
      std::get<std::string>(name).append(" ").append(std::get<std::string>(row[1]));
    }
    grid.add({"  " + format_cell(name, Unit::kText),
              format_cell(row[table.find(table.compared, Side::kBase)], unit),
              format_cell(row[table.find(table.compared, Side::kComparison)], unit),
              format_change(row[change], unit), format_cell(row.back(), Unit::kRatio)});
  }
}

void add_measures(const Table& table, TextTable& grid) {
  grid.add({});
  grid.add({std::string(table.title), "base", "comparison", "difference", "ratio"});
  for (size_t index = 0; index < table.rows; ++index) {
    const Row row = table.row(index);
    const auto cell = [&](std::string_view key) -> const Cell& { return row[table.find(key)]; };
    if (cell("base") == Cell(0.0) && cell("comparison") == Cell(0.0)) continue;
    const Unit unit = cell("unit") == Cell("us") ? Unit::kMicroseconds : Unit::kBytes;
    grid.add({"  " + format_cell(cell("name"), unit), format_cell(cell("base"), unit),
              format_cell(cell("comparison"), unit), format_change(cell("difference"), unit),
              format_cell(cell("ratio"), Unit::kRatio)});
  }
}

/// Leaves out the columns in which no row that is shown has a value.
std::string format_table(const Table& table, size_t most) {
  std::vector<Row> rows;
  for (const size_t index : table.heaviest(most)) rows.push_back(table.row(index));
  std::string alignment;
  std::vector<std::vector<std::string>> lines(1 + rows.size());
  for (size_t at = 0; at < table.columns.size(); ++at) {
    const Column& column = table.columns[at];
    const auto is_blank = [&](const Row& row) {
      return row[at] == Cell() || row[at] == Cell("") ||
             (row[at] == Cell(0.0) && column.unit != Unit::kCount);
    };
    if (std::ranges::all_of(rows, is_blank)) continue;
    alignment += column.unit == Unit::kText ? '<' : '>';
    lines[0].push_back(column.title + (column.unit == Unit::kGigabytesPerSecond ? " GB/s" : ""));
    for (size_t line = 1; const Row& row : rows)
      lines[line++].push_back(format_cell(row[at], column.unit));
  }
  TextTable grid(alignment);
  for (std::vector<std::string>& line : lines) grid.add(std::move(line));
  return grid.text() + (table.rows > most ? fmt::format("and {} more\n", table.rows - most) : "");
}

/// Empty if the report has no such table, or that has no rows.
std::string section_on(const Report& report, std::string_view key, std::string_view heading,
                       size_t most) {
  const auto table = std::ranges::find(report.tables, key, &Table::key);
  if (table == report.tables.end() || table->rows == 0) return "";
  return fmt::format("\n{}\n{}", heading, format_table(*table, most));
}

std::string findings_of(const Report& report) {
  std::string text;
  for (const std::string& finding : report.findings) text.append(printable(finding)) += '\n';
  return text;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string safe = valid_utf8(text);
  for (size_t at = 0; at < safe.size(); ++at) {
    const auto byte = static_cast<uint8_t>(safe[at]);
    if (byte < ' ' || byte == 0x7f) safe[at] = '?';
    if (byte == 0xc2 && static_cast<uint8_t>(safe[at + 1]) < 0xa0) safe.replace(at, 2, "?");
  }
  return safe;
}

std::string summarize_comparison(const Report& report) {
  TextTable inputs("<<");
  for (const Input& input : report.inputs) {
    inputs.add({input.role, fmt::format("{} ({})", printable(input.path), input.profiler)});
  }
  const auto reports = std::ranges::count_if(report.tables, [](const Table& each) {
    return each.key != "changes" && each.key != "ranks";
  });
  TextTable grid("<>>>>");
  for (const std::string_view key :
       {"operators", "kernels", "communication", "modules", "api", "memory", "overall"}) {
    const auto table = std::ranges::find(report.tables, key, &Table::key);
    if (table == report.tables.end()) continue;
    // With everything chosen, the first three tell the story.
    const bool is_minor = key == "modules" || key == "api" || key == "memory";
    if (is_minor && reports > 5) continue;
    key == "overall" ? add_measures(*table, grid) : add_changes(*table, grid);
  }
  return inputs.text() + '\n' + findings_of(report) +
         section_on(report, "changes", "The largest changes by rank", kRanksShown) + grid.text();
}

std::string summarize_analysis(const Report& report) {
  return findings_of(report) +
         section_on(report, "breakdown", "Each rank's mean step, the busiest first", kRanksShown) +
         section_on(report, "steps", "The longest steps in their order, as means of the ranks",
                    kStepsShown) +
         section_on(report, "ranks", "Arrivals at collectives", kRanksShown) +
         section_on(report, "bandwidth", "Bandwidth", kSizesShown) +
         section_on(report, "links", "Links between hosts", kLinksShown);
}

}  // namespace xfer::impl::profile
