#include "profile/input/chrome_trace.h"

#include "core/error.h"
#include "core/text.h"
#include "profile/text/json_splitter.h"
#include "profile/text/numbers.h"
#include "trace/trace_file.h"

namespace xfer::impl::profile {
namespace {

constexpr char kEnd = JsonSplitter::kEnd;

class ChromeTraceReader {
 public:
  ChromeTraceReader(TextStream& stream, ParsedTrace& parsed, const EventSink& sink)
      : stream_(stream), json_(stream), parsed_(parsed), sink_(sink) {}

  void read() {
    if (json_.peek() == kEnd) throw NoTrace("it is empty");
    Ending ending{};
    if (json_.take('[')) {
      ending = read_events();
      // The format lets a bare array go without its closing bracket.
      parsed_.is_left_open = ending == Ending::kBetweenValues;
      if (parsed_.is_left_open) ending = Ending::kClosed;
      if (parsed_.is_left_open && has_comma_) {
        profile().warnings.emplace_back("it ends with a comma, so it may be cut short");
      }
    } else if (json_.take('{')) {
      ending = read_object();
    } else {
      throw NoTrace("it is no trace: it does not start as JSON does, with { or [");
    }
    if (ending == Ending::kClosed && json_.peek() != kEnd) {
      fail(XFER_INVALID_ARGUMENT, "more text follows the end of the trace, at {}", json_.place());
    }
    if (ending != Ending::kClosed || stream_.is_cut_short()) {
      profile().is_cut_short = true;
      profile().warnings.push_back(fmt::format(
          "it is cut short at {}; the {} events before that were read", json_.place(), events_));
    }
  }

 private:
  enum class Ending : uint8_t { kClosed, kBetweenValues, kWithinValue };

  Profile& profile() { return parsed_.profile; }

  Ending read_events() {
    for (; !json_.take(']'); has_comma_ = json_.take(',')) {
      if (json_.peek() == kEnd) return Ending::kBetweenValues;
      if (json_.peek() != '{') {
        if (events_ == 0) throw NoTrace("it is no trace: there is no event at " + json_.place());
        fail(XFER_INVALID_ARGUMENT, "it is damaged: there is no event at {}", json_.place());
      }
      const auto text = json_.take_value();
      if (!text) return Ending::kWithinValue;
      const Event* const event = parser_.parse(*text);
      if (event == nullptr) {
        fail(XFER_INVALID_ARGUMENT, "the event at {} is not valid JSON", json_.place());
      }
      if (++events_ == INT32_MAX) fail(XFER_INVALID_ARGUMENT, "it has over 2 billion events");
      sink_(*event, parser_);
    }
    return Ending::kClosed;
  }

  Ending read_object() {
    bool has_events = false;
    Ending ending = Ending::kClosed;
    for (; ending == Ending::kClosed && json_.peek() != kEnd && !json_.take('}'); json_.take(',')) {
      const std::string key = read_key();
      if (key == "traceEvents" && json_.take('[')) {
        has_events = true;
        ending = read_events();
      } else if (const auto value = key.empty() ? std::nullopt : json_.take_value()) {
        read_heading(key, *value);
      } else {
        ending = Ending::kWithinValue;
      }
    }
    if (!has_events) throw NoTrace("it is no trace: it has no list of traceEvents");
    return ending;
  }

  /// Empty if the text ends first.
  std::string read_key() {
    if (json_.peek() == '"') {
      const auto quoted = json_.take_value();
      if (!quoted) return "";
      const std::string key(quoted->size() > 2 ? quoted->substr(1, quoted->size() - 2) : " ");
      if (json_.peek() == kEnd || json_.take(':')) return key;
    }
    fail(XFER_INVALID_ARGUMENT, "it is not valid JSON at {}", json_.place());
  }

  void read_heading(std::string_view key, std::string_view value) {
    if (key == kMergedKey) throw NoTrace("it is merged from the traces of several ranks");
    if (key == "host_name") {
      const std::string object =
          fmt::format(R"({{"host":{}}}{:{}})", value, "", JsonSplitter::kPadding);
      if (const Event* const fields = parser_.parse(trim(object)))
        profile().host = (*fields)[Field::kHost];
    } else if (key == "baseTimeNanoseconds") {
      profile().base_time = std::clamp<Nanos>(integer_in(value).value_or(0), 0, kLatest);
    } else if (key == "finished" && value == "false" && profile().profiler == Profiler::kXfer) {
      profile().is_cut_short = true;
      profile().warnings.emplace_back("its rank was killed or still runs, so calls may be missing");
    } else if (key == "droppedCalls" && integer_in(value).value_or(0) > 0) {
      profile().is_cut_short = true;
      profile().warnings.push_back(fmt::format(
          "it lacks {} calls, for which the disk was too slow or XFER_TRACE_SIZE too small",
          value));
    }
    const Event* const fields =
        key == "xfer" || key == "distributedInfo" ? parser_.parse(value) : nullptr;
    if (fields == nullptr) return;
    if (key == "xfer") {
      if (const int version = small_number_in((*fields)[Field::kVersion]);
          version > TraceFile::kVersion) {
        fail(XFER_INVALID_ARGUMENT, "it has format {}, from a later xfer; this one reads up to {}",
             version, TraceFile::kVersion);
      }
      profile().host = (*fields)[Field::kHost];
      profile().process = small_number_in((*fields)[Field::kProcess]);
    } else if (integer_in((*fields)[Field::kRank]).value_or(-1) >= 0) {
      profile().rank = small_number_in((*fields)[Field::kRank]);
      profile().has_subgroups = small_number_in((*fields)[Field::kGroups]) > 1;
      profile().ranks = small_number_in((*fields)[Field::kRanks]);
    }
  }

  TextStream& stream_;
  JsonSplitter json_;
  EventParser parser_;
  ParsedTrace& parsed_;
  const EventSink& sink_;
  uint64_t events_ = 0;
  bool has_comma_ = false;
};

}  // namespace

void read_chrome_trace(TextStream& stream, ParsedTrace& parsed, const EventSink& sink) {
  ChromeTraceReader(stream, parsed, sink).read();
}

}  // namespace xfer::impl::profile
