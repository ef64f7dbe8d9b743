#include "trace/trace_writer.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>

#include "core/os/host_name.h"
#include "core/os/thread.h"
#include "core/sizes.h"

namespace xfer::impl {
namespace {

/// A write is due after this many calls, or after this delay.
constexpr size_t kBatch = 2048;
constexpr Duration kLongestDelay = std::chrono::milliseconds(500);

/// Printing at this rate takes 0.2% of a core.
constexpr double kPrintedPerSecond = 5000;
constexpr uint64_t kShortestEvent = 200;

/// Text is written in pieces that fit in the CPU's cache.
constexpr size_t kPiece = 128 * kKiB;

/// A shorter call gets no events for its wait, transfer and kernel parts, which appear only in its
/// arguments. This halves the cost of recording it.
constexpr Duration kShortestDrawn = std::chrono::microseconds(100);

struct OpenTraces {
  std::mutex& mutex = make_fork_safe_mutex();
  std::vector<std::weak_ptr<TraceWriter>> all;
};

OpenTraces& open_traces() {
  static auto* const traces = new OpenTraces;
  return *traces;
}

std::vector<std::shared_ptr<TraceWriter>> live_traces() {
  const std::scoped_lock lock(open_traces().mutex);
  std::erase_if(open_traces().all, [](const auto& each) { return each.expired(); });
  std::vector<std::shared_ptr<TraceWriter>> live;
  for (const auto& each : open_traces().all) {
    if (auto trace = each.lock()) live.push_back(std::move(trace));
  }
  return live;
}

/// Prints the numbers of an event as JSON. It is written by hand because it runs for every traced
/// call: it takes about 45 ns for an event's eight numbers, and RapidJSON's writer about 290 ns.
/// With fmt, printing would cost more than all the rest of tracing.
class Fields {
 public:
  Fields& add(std::string_view text) {
    end_ = std::ranges::copy(text, end_).out;
    return *this;
  }
  Fields& add(std::string_view key, int64_t number) {
    add(key);
    end_ = std::to_chars(end_, end_ + kLongestNumber, number).ptr;
    return *this;
  }
  /// In microseconds.
  Fields& add(std::string_view key, Duration time) {
    const int64_t nanoseconds = std::abs(time.count());
    add(key).add(time.count() < 0 ? "-" : "", nanoseconds / 1000);
    *end_++ = '.';
    for (const int unit : {100, 10, 1}) *end_++ = static_cast<char>('0' + nanoseconds / unit % 10);
    return *this;
  }

  std::string_view text() const { return {text_.data(), end_}; }

 private:
  static constexpr int kLongestNumber = 20;

  std::array<char, 1024> text_;  // NOLINT(*-member-init): it is written before it is read.
  char* end_ = text_.data();
};

}  // namespace

std::shared_ptr<TraceWriter> TraceWriter::join(const Settings& settings, const Member& member,
                                               const std::shared_ptr<TraceWriter>& parent) {
  std::vector<std::shared_ptr<TraceWriter>> candidates = live_traces();
  if (parent) candidates.insert(candidates.begin(), parent);
  const auto try_join = [&](const std::shared_ptr<TraceWriter>& each) {
    if (each->fork_guard_.inherited() || !each->has_rank_ || each->folder_ != settings.trace) {
      return false;
    }
    const std::scoped_lock lock(open_traces().mutex);
    return each->groups_.insert(member.group).second;
  };
  const auto found = std::ranges::find_if(candidates, try_join);
  std::shared_ptr<TraceWriter> trace =
      found != candidates.end()
          ? *found
          : open(settings, {member.host, member.rank, member.size}, {member.group});
  const std::scoped_lock lock(trace->file_mutex_);
  trace->file_.append(
      fmt::format(",\n"
                  R"({{"ph":"M","name":"xfer_group","pid":{},)"
                  R"("args":{{"group":"{}","rank":{},"size":{},"epoch":{}}}}})",
                  trace->process_, member.group, member.rank, member.size, member.epoch));
  return trace;
}

std::shared_ptr<TraceWriter> TraceWriter::for_access(const Settings& settings) {
  return open(settings, {settings.host_id.empty() ? host_name() : settings.host_id}, {});
}

std::shared_ptr<TraceWriter> TraceWriter::open(const Settings& settings,
                                               const TraceFile::Owner& owner,
                                               const std::set<std::string>& groups) {
  static const int registered = std::atexit(finish_all);
  std::ignore = registered;
  auto trace = std::make_shared<TraceWriter>(settings, owner);
  const std::scoped_lock lock(open_traces().mutex);
  trace->groups_ = groups;
  open_traces().all.push_back(trace);
  return trace;
}

void TraceWriter::leave(const std::string& group) {
  write(true);
  const std::scoped_lock lock(open_traces().mutex);
  groups_.erase(group);
}

void TraceWriter::finish() {
  write(true);
  const std::scoped_lock lock(file_mutex_);
  file_.note_finished();
}

void TraceWriter::finish_all() {
  for (const std::shared_ptr<TraceWriter>& trace : live_traces()) {
    if (!trace->fork_guard_.inherited()) trace->finish();
  }
}

TraceWriter::TraceWriter(const Settings& settings, const TraceFile::Owner& owner)
    : folder_(settings.trace),
      process_(owner.process()),
      has_rank_(owner.rank.has_value()),
      file_(folder_, owner, settings.trace_size),
      backlog_(folder_, settings.trace_size / kShortestEvent) {
  // This takes only address space until a queue grows that long.
  queue_.reserve(kMaxQueued);
  taken_.reserve(kMaxQueued);
  writer_ = start_thread("xfer-trace", [this] { write_in_background(); });
  log(LogLevel::kInfo, "{} writes its trace to {}", owner.name(), file_.path());
}

TraceWriter::~TraceWriter() {
  {
    const std::scoped_lock lock(queue_mutex_);
    is_ending_ = true;
  }
  due_.notify_one();
  writer_.join();
  finish();
}

Duration TraceWriter::local_clock_offset() {
  return std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
}

Duration TraceWriter::align_clock(Duration offset) {
  const std::scoped_lock lock(file_mutex_);
  if (std::exchange(is_aligned_, true)) return clock_offset_;
  // Other profilers use this host's clock, and can be aligned by the same shift.
  file_.append(
      fmt::format(",\n"
                  R"({{"ph":"M","name":"xfer_clock","pid":{},"args":{{"shift_ns":{}}}}})",
                  process_, (offset - local_clock_offset()).count()));
  clock_offset_ = offset;
  return clock_offset_;
}

std::string TraceWriter::opening(std::string_view name, std::string_view arguments) const {
  return fmt::format(
      ",\n"
      R"({{"ph":"X","cat":"xfer","name":"{}","pid":{},"args":{{{})",
      name, process_, arguments);
}

std::string TraceWriter::link_opening(std::string_view group) const {
  return fmt::format(
      ",\n"
      R"({{"ph":"i","cat":"xfer_link","name":"received","pid":{},"args":{{"group":"{}")",
      process_, group);
}

void TraceWriter::record(const TracedCall& call) {
  static thread_local const int thread = ::gettid();
  const std::scoped_lock lock(queue_mutex_);
  if (queue_.size() == kMaxQueued) {
    ++dropped_;
    return;
  }
  queue_.emplace_back(call).thread = call.is_posted ? track_for(call.times) : thread;
  if (call.has_failed) is_urgent_ = true;
  if (queue_.size() == kBatch || call.has_failed) due_.notify_one();
}

int TraceWriter::track_for(const PhaseTimer::Times& times) {
  auto track = std::ranges::find_if(track_ends_, [&](uint64_t end) { return end <= times.begin; });
  if (track == track_ends_.end()) track = track_ends_.emplace(track);
  *track = times.end;
  return TraceFile::kFirstPostedTrack + static_cast<int>(track - track_ends_.begin());
}

void TraceWriter::write_in_background() {
  std::unique_lock lock(queue_mutex_);
  while (!is_ending_) {
    if (queue_.size() < kBatch && !is_urgent_) due_.wait_for(lock, kLongestDelay);
    lock.unlock();
    write(false);
    lock.lock();
  }
}

void TraceWriter::write(bool everything) {
  const std::scoped_lock lock(file_mutex_);
  uint64_t dropped = 0;
  {
    const std::scoped_lock queue_lock(queue_mutex_);
    taken_.swap(queue_);
    std::swap(dropped, dropped_);
    if (std::exchange(is_urgent_, false)) everything = true;
  }
  if (dropped > 0) file_.note_dropped(dropped);
  scale_.update();
  const Time now = Clock::now();
  const std::chrono::duration<double> passed = now - std::exchange(allowance_updated_at_, now);
  allowance_ = std::min(allowance_ + passed.count() * kPrintedPerSecond, kPrintedPerSecond);

  const bool is_idle = taken_.empty();
  const bool must_wait = !backlog_.empty() || allowance_ <= 0;
  if (must_wait && !everything && !file_.is_full() && backlog_.push(taken_, scale_)) taken_.clear();
  // To keep the order, the backlog is drained before any calls that did not go into it.
  const auto may_go_on = [&] {
    const std::scoped_lock queue_lock(queue_mutex_);
    return everything || allowance_ > 0 || !taken_.empty() || (is_idle && queue_.empty());
  };
  for (CycleScale scale = scale_; !backlog_.empty() && may_go_on();) {
    backlog_.pop(overdue_, scale) ? print(overdue_, scale) : file_.note_dropped(overdue_.size());
  }
  print(taken_, scale_);
  taken_.clear();
}

void TraceWriter::print(std::span<const TracedCall> calls, const CycleScale& scale) {
  std::string text;
  size_t written = 0;
  for (size_t printed = 0; printed < calls.size() && !file_.is_full();) {
    text.reserve(kPiece + 2 * kKiB);
    while (printed < calls.size() && text.size() < kPiece) print(calls[printed++], scale, text);
    if (file_.append(text)) written = printed;
    text.clear();
  }
  if (written < calls.size()) file_.note_dropped(calls.size() - written);
  allowance_ = std::max(allowance_ - static_cast<double>(written), -kPrintedPerSecond);
}

void TraceWriter::print(const TracedCall& call, const CycleScale& scale, std::string& text) const {
  const PhaseTimer::Times& times = call.times;
  const auto length_of = [&](uint64_t cycles) {
    return std::max(scale.length_of(static_cast<int64_t>(cycles)), Duration{});
  };
  Duration begin =
      scale.time_of(times.begin).time_since_epoch() + clock_offset_ - Duration(file_.base_time());
  Fields fields;
  if (call.is_link_sample) {
    fields.add(",\"peer\":", call.peer).add(",\"bytes\":", static_cast<int64_t>(call.bytes));
    fields.add(",\"stall_us\":", length_of(times.waiting));
    fields.add(",\"stall_bytes\":", static_cast<int64_t>(call.sent));
    fields.add("},\"tid\":", call.thread).add(",\"ts\":", begin).add("}");
    text.append(*call.opening).append(fields.text());
    return;
  }

  const Duration length = length_of(times.end - times.begin);
  const Duration waiting = std::min(length_of(times.waiting), length);
  const Duration kernel = std::min(length_of(times.kernel), length - waiting);
  const Duration transfer = length - waiting - kernel;
  fields.add(",\"seq\":", static_cast<int64_t>(call.number))
      .add(",\"bytes\":", static_cast<int64_t>(call.bytes))
      .add(",\"wait_us\":", waiting)
      .add(",\"transfer_us\":", transfer)
      .add(",\"kernel_us\":", kernel);
  if (has_rank_) fields.add(",\"sent\":", static_cast<int64_t>(call.sent));
  if (call.sent_remote > 0) fields.add(",\"sent_remote\":", static_cast<int64_t>(call.sent_remote));
  if (call.tag != TracedCall::kNone) fields.add(",\"tag\":", call.tag);
  if (call.peer != TracedCall::kNone) {
    fields.add(call.tag == TracedCall::kNone ? ",\"root\":" : ",\"peer\":", call.peer);
  }
  if (call.tokens != TracedCall::kNone) fields.add(",\"tokens\":", call.tokens);
  if (call.rows != TracedCall::kNone) fields.add(",\"rows\":", call.rows);
  if (call.missing > 0) fields.add(",\"missing\":", call.missing);
  if (call.keys != TracedCall::kNone) {
    fields.add(",\"keys\":", call.keys).add(",\"failed_keys\":", call.failed_keys);
  }
  if (call.has_failed) fields.add(",\"failed\":true");
  fields.add("},\"tid\":", call.thread).add(",\"ts\":", begin).add(",\"dur\":", length).add("}");

  // The parts alternate chunk by chunk, but are drawn as totals, one after another.
  for (const auto& [name, part] :
       {std::pair{"wait", waiting}, {"transfer", transfer}, {"kernel", kernel}}) {
    if (!has_rank_ || length < kShortestDrawn || part == Duration{}) continue;
    fields.add(",\n{\"ph\":\"X\",\"cat\":\"xfer_part\",\"name\":\"")
        .add(name)
        .add(R"(","pid":)", process_)
        .add(",\"tid\":", call.thread)
        .add(",\"ts\":", begin)
        .add(",\"dur\":", part)
        .add("}");
    begin += part;
  }
  text.append(*call.opening).append(fields.text());
}

}  // namespace xfer::impl
