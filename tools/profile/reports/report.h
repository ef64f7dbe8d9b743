#pragma once

// What a command found, in a form that each kind of output can write.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace xfer::impl::profile {

enum class Unit : uint8_t {
  kText,
  kCount,
  kMicroseconds,
  kBytes,
  kRatio,
  kShare,
  kGigabytesPerSecond
};

enum class Side : uint8_t { kNeither, kBase, kComparison };

struct Column {
  std::string_view key;  ///< The column's key in the JSON report.
  std::string title;
  Unit unit = Unit::kText;
  Side side = Side::kNeither;
};

/// Texts are valid UTF-8.
using Cell = std::variant<std::monostate, double, std::string>;
using Row = std::vector<Cell>;

/// A table of a report. Any thread may make its rows on demand, since there may be millions.
struct Table {
  enum class Layout : uint8_t {
    kNamed,     ///< A row for each name, the worst first.
    kSequence,  ///< A row for each call, in the order of time.
    kMeasures,  ///< A row for each measure, whose key is the first cell.
  };

  std::string_view key;
  std::string_view title;
  Layout layout = Layout::kNamed;
  std::vector<Column> columns;
  size_t rows = 0;
  std::function<Row(size_t)> row;
  /// How much a row matters, for outputs that cannot take them all.
  std::function<double(size_t)> weight;
  /// The keys of the column that a chart shows, and of the two columns whose difference it is.
  std::string_view charted;
  std::string_view compared;

  void set_rows(std::vector<Row> all);
  /// The index of a column. Throws if there is no such column.
  size_t find(std::string_view column, Side side = Side::kNeither) const;
  /// The indices of the `most` rows of the highest weight, in the table's order.
  std::vector<size_t> heaviest(size_t most) const;
};

struct Input {
  std::string role;
  std::string path;
  std::string_view profiler;
};

/// What a page needs to draw a row for each rank, and a map of ranks by steps.
struct TimelineView {
  struct Label {
    std::string text;
    size_t phase;
  };
  struct RankRow {
    std::string name;
    int64_t start = 0;
    std::vector<int64_t> runs;         ///< A length and the index of its label, for each activity.
    std::vector<int64_t> column_ends;  ///< Where each column of the map ends.
    std::vector<int64_t> cells;        ///< For each column and phase, the mean time in a step.
  };

  double tick = 1;        ///< The unit of all its times, in nanoseconds.
  double resolution = 0;  ///< Shorter activities may have been merged.
  std::vector<std::string_view> phases;
  std::vector<Label> labels;
  std::vector<std::string> columns;  ///< Such as "step 7" or "steps 1-20".
  std::vector<RankRow> ranks;
};

struct Report {
  std::string_view title;
  std::vector<Table> tables;
  std::vector<std::pair<std::string_view, Cell>> facts;  ///< For programs.
  std::vector<std::string> findings;                     ///< For people.
  std::vector<Input> inputs;
  std::vector<std::string> warnings;
  std::optional<TimelineView> timeline;
};

/// Converts to microseconds, rounded to the nanosecond.
double microseconds(double nanoseconds);

/// Empty if the divisor is 0.
Cell quotient(double dividend, double divisor);

/// "12.3 ms".
std::string format_time(double microseconds);

/// "Base total (us)".
std::string heading_of(const Column& column);

}  // namespace xfer::impl::profile
