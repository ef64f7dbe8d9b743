#include <array>
#include <boost/algorithm/string/replace.hpp>

#include "profile/model/unicode.h"
#include "profile/output/json_writer.h"
#include "profile/output/outputs.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kMostPageRows = 5000;
constexpr size_t kLongestPageText = 1000;

/// page.html with its style and its script.
constexpr std::string_view kPage =
#include "profile/output/page.inc"
    ;
constexpr std::string_view kGap = "%REPORT%";

void write_table(const Table& table, JsonWriter& json) {
  constexpr std::array kUnits = {"text", "count", "us", "bytes", "ratio", "share", "GB/s"};
  constexpr std::array kSides = {"", "base", "comparison"};
  json.StartObject();
  json.text("key").text(table.key).text("title").text(table.title);
  json.text("charted").text(table.charted).text("size").Uint64(table.rows);
  json.text("columns").list(table.columns, [&](const Column& column) {
    json.StartObject();
    json.text("key").text(column.key).text("title").text(column.title);
    json.text("unit").text(kUnits[static_cast<size_t>(column.unit)]);
    json.text("side").text(kSides[static_cast<size_t>(column.side)]).EndObject();
  });
  json.text("rows").list(table.heaviest(kMostPageRows), [&](size_t index) {
    json.list(table.row(index), [&](const Cell& cell) {
      const auto* const text = std::get_if<std::string>(&cell);
      text != nullptr ? json.text(shortened(*text, kLongestPageText)) : json.cell(cell);
    });
  });
  json.EndObject();
}

void write_timeline(const TimelineView& view, JsonWriter& json) {
  const auto write_text = [&](std::string_view text) { json.text(text); };
  const auto write_number = [&](int64_t number) { json.Int64(number); };
  json.StartObject();
  json.text("tick").cell(view.tick).text("resolution").cell(view.resolution);
  json.text("phases").list(view.phases, write_text);
  json.text("columns").list(view.columns, write_text);
  json.text("labels").list(view.labels, [&](const TimelineView::Label& label) {
    json.StartObject();
    json.text("text").text(label.text).text("phase").Uint64(label.phase);
    json.EndObject();
  });
  json.text("ranks").list(view.ranks, [&](const TimelineView::RankRow& row) {
    json.StartObject();
    json.text("name").text(row.name).text("start").Int64(row.start);
    json.text("runs").list(row.runs, write_number);
    json.text("columnEnds").list(row.column_ends, write_number);
    json.text("cells").list(row.cells, write_number);
    json.EndObject();
  });
  json.EndObject();
}

}  // namespace

void write_page(const Report& report, const std::string& path) {
  rapidjson::StringBuffer buffer;
  JsonWriter json(buffer);
  const auto write_text = [&](std::string_view text) { json.text(text); };
  json.StartObject();
  json.text("title").text(report.title);
  json.text("findings").list(report.findings, write_text);
  json.text("warnings").list(report.warnings, write_text);
  json.text("inputs").list(report.inputs, [&](const Input& input) {
    json.list(std::array<std::string_view, 3>{input.role, input.path, input.profiler}, write_text);
  });
  json.text("tables").list(report.tables, [&](const Table& table) { write_table(table, json); });
  if (report.timeline) write_timeline(*report.timeline, json.text("timeline"));
  json.EndObject();

  // The JSON stands in a script element, which a "</script>" in a name would end.
  const std::string data = boost::replace_all_copy(std::string(buffer.GetString()), "<", "\\u003c");
  std::ofstream file(path);
  const size_t gap = kPage.find(kGap);
  file << kPage.substr(0, gap) << data << kPage.substr(gap + kGap.size());
  file.close();
  require_written(file, path);
}

}  // namespace xfer::impl::profile
