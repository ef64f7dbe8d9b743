#include "profile/output/merged_trace.h"

#include <unistd.h>
#include <zlib.h>

#include <cstring>

#include "core/json.h"
#include "core/sizes.h"
#include "profile/model/vendor_names.h"
#include "profile/text/numbers.h"

namespace xfer::impl::profile {
namespace {

/// Is written under another name, and takes its own in commit().
class OutputFile {
 public:
  explicit OutputFile(std::string path)
      : path_(std::move(path)),
        partial_(fmt::format("{}.{}.partial", path_, ::getpid())),
        file_(::gzopen(partial_.c_str(), path_.ends_with(".gz") ? "wb1e" : "wbTe"), ::gzclose) {
    check(file_ != nullptr);
    ::gzbuffer(file_.get(), 256 * kKiB);
  }
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile() { ::unlink(partial_.c_str()); }

  void write(std::string_view text) {
    check(::gzfwrite(text.data(), text.size(), 1, file_.get()) == 1);
  }
  void commit() {
    check(::gzclose(file_.release()) == Z_OK && std::rename(partial_.c_str(), path_.c_str()) == 0);
  }

 private:
  void check(bool is_done) const {
    if (!is_done) fail(XFER_SYSTEM_ERROR, "cannot write {}: {}", path_, std::strerror(errno));
  }

  std::string path_;
  std::string partial_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Kineto marks its own start and end in three processes, which would only crowd the ranks' rows.
bool is_profilers_own(const Event& event) {
  return event[Field::kCategory] == "Trace" || event[Field::kName] == "Record Window End" ||
         event[Field::kName].starts_with("Iteration Start: ");
}

/// Gives the processes, threads and flows of each trace numbers that no other trace has. Perfetto
/// takes a thread's id to be unique among all processes.
class TraceMerger {
 public:
  TraceMerger(OutputFile& file, Nanos origin) : file_(file), origin_(origin) {
    file_.write(
        fmt::format(R"({{"{}":1,"displayTimeUnit":"ns","baseTimeNanoseconds":{},"traceEvents":[)",
                    kMergedKey, origin));
  }

  void add(const TraceSource& source, int rank, std::optional<Span> window,
           const ReadOptions& rules) {
    input_ = {source.time_offset, window};
    TextStream stream(source.path, rules);
    ParsedTrace unused;
    read_chrome_trace(stream, unused, [&](const Event& event, EventParser& parser) {
      event[Field::kPhase] == "M" ? note_name(event) : add(event, parser);
    });
    name_tracks(source.profiler == Profiler::kXfer ? "xfer, " : fmt::format("rank {}: ", rank));
  }

  uint64_t finish() {
    file_.write("\n]}\n");
    return events_;
  }

 private:
  static constexpr int kMostLanes = 256;

  struct Track {
    uint64_t id = 0;
    uint64_t process = 0;
    std::string name;
    std::string label;
    bool has_events = false;
    Nanos busy_until = kEarliest;
  };

  struct Input {
    Nanos time_offset = 0;
    std::optional<Span> window;
    std::map<std::string, Track, std::less<>> processes;
    std::map<std::pair<uint64_t, std::string>, Track> threads;
    std::unordered_map<std::string, uint64_t> flows;
  };

  Track& process_of(const Event& event) {
    const auto [entry, is_new] = input_.processes.try_emplace(std::string(event[Field::kProcess]));
    if (is_new) entry->second = {.id = ++last_id_, .name = entry->first};
    return entry->second;
  }

  Track& thread_of(const Event& event, const Track& process) {
    const auto [entry, is_new] =
        input_.threads.try_emplace({process.id, std::string(event[Field::kThread])});
    if (is_new) entry->second = {++last_id_, process.id, "thread " + entry->first.second};
    return entry->second;
  }

  /// On the thread that started it, a background call would overlap others without nesting, and
  /// Perfetto drops such events.
  Track& lane_for(Span span, const Track& process) {
    for (int lane = 1;; ++lane) {
      const std::string name = fmt::format("background calls {}", lane);
      const auto [entry, is_new] = input_.threads.try_emplace({process.id, name});
      Track& track = entry->second;
      if (is_new) track = {++last_id_, process.id, name};
      if (track.busy_until > span.begin && lane < kMostLanes) continue;
      track.busy_until = span.end;
      return track;
    }
  }

  void note_name(const Event& event) {
    Track& process = process_of(event);
    const std::string_view what = event[Field::kName];
    if (what == "process_name") process.name = event[Field::kGivenName];
    if (what == "process_labels") process.label = event[Field::kLabels];
    if (what == "thread_name") thread_of(event, process).name = event[Field::kGivenName];
  }

  void add(const Event& event, EventParser& parser) {
    const auto own_time = nanos_in(event[Field::kTime]);
    if (!own_time || is_profilers_own(event)) return;
    const Nanos time = shifted(*own_time, input_.time_offset);
    const Nanos end = shifted(time, nanos_in(event[Field::kLength]).value_or(0));
    const auto& window = input_.window;
    if (window && !window->holds(time) && !Span{time, end}.holds(window->begin)) return;

    Track& process = process_of(event);
    Track& thread = is_background_collective(event[Field::kName]) ? lane_for({time, end}, process)
                                                                  : thread_of(event, process);
    process.has_events = thread.has_events = true;
    const Nanos since = time - origin_;
    text_ = fmt::format(R"("pid":{},"tid":{},"ts":{}{}.{:03})", process.id, thread.id,
                        since < 0 ? "-" : "", std::abs(since) / 1000, std::abs(since) % 1000);
    if (const std::string_view id = event[Field::kId]; !id.empty()) {
      const auto [flow, is_new] = input_.flows.try_emplace(std::string(id), last_flow_ + 1);
      last_flow_ = std::max(last_flow_, flow->second);
      text_ += fmt::format(R"(,"id":{})", flow->second);
    }
    parser.for_each_member([&](std::string_view key, std::string_view value) {
      if (key == "pid" || key == "tid" || key == "ts" || key == "id") return;
      text_.append(",").append(json_string(key)).append(":").append(value);
    });
    write_event(text_);
    ++events_;
  }

  void name_tracks(std::string_view prefix) {
    const auto write = [&](const char* what, uint64_t process, uint64_t thread,
                           std::string_view argument) {
      write_event(fmt::format(R"("ph":"M","name":"{}","pid":{},"tid":{},"args":{{{}}})", what,
                              process, thread, argument));
    };
    const auto name = [](std::string_view text) { return R"("name":)" + json_string(text); };
    for (const auto& [key, process] : input_.processes) {
      if (!process.has_events) continue;
      const char* const space = process.label.empty() ? "" : " ";
      write("process_name", process.id, 0,
            name(fmt::format("{}{}{}{}", prefix, process.name, space, process.label)));
      write("process_sort_index", process.id, 0, fmt::format(R"("sort_index":{})", process.id));
    }
    for (const auto& [key, thread] : input_.threads) {
      if (thread.has_events) write("thread_name", thread.process, thread.id, name(thread.name));
    }
  }

  void write_event(std::string_view members) {
    file_.write(std::exchange(has_written_, true) ? ",\n{" : "\n{");
    file_.write(members);
    file_.write("}");
  }

  OutputFile& file_;
  Nanos origin_;
  Input input_;
  uint64_t last_id_ = 0;
  uint64_t last_flow_ = 0;
  uint64_t events_ = 0;
  bool has_written_ = false;
  std::string text_;
};

}  // namespace

uint64_t write_merged_trace(const Job& job, bool only_steps, const ReadOptions& rules,
                            const std::string& path) {
  // Perfetto drops events whose time is negative, and some begin before any operator.
  constexpr Nanos kMargin = 1'000'000'000;
  Span whole = Span::none();
  for (const RankTrace& trace : job.ranks) whole.cover(trace.extent);

  OutputFile file(path);
  TraceMerger merger(file, whole.begin - kMargin);
  for (size_t index = 0; index < job.ranks.size(); ++index) {
    const RankTrace& trace = job.ranks[index];
    for (const TraceSource& source : trace.sources) {
      // XFER_TRACE covers the whole run, of which a profile beside it has a small part.
      std::optional<Span> window =
          &source == &trace.source() ? std::nullopt : std::optional(trace.extent);
      if (only_steps) {
        window = trace.steps.whole();
        if (!trace.steps.host_leads.empty()) window->begin -= trace.steps.host_leads.front();
      }
      merger.add(source, job.rank_of(index), window, rules);
    }
  }
  const uint64_t events = merger.finish();
  file.commit();
  return events;
}

}  // namespace xfer::impl::profile
