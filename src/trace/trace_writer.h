#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "core/os/fork.h"
#include "core/settings.h"
#include "trace/trace_backlog.h"
#include "trace/trace_file.h"

namespace xfer::impl {

/// Writes the trace of one rank's calls in all of its groups. Callers queue records, and a
/// background thread writes them. A caller never waits for the disk: if the queue is full, its
/// record is dropped and counted. The thread may share a core with the callers, so it limits the
/// calls that it prints per second, and keeps the rest of a burst in a backlog. Thread-safe.
class TraceWriter {
 public:
  static constexpr size_t kMaxQueued = size_t{1} << 16;

  /// A rank's membership of a group.
  struct Member {
    std::string group;
    int rank;
    int size;
    uint32_t epoch;
    std::string_view host;
  };

  /// Returns the trace for a new communicator. In order of preference: its parent's, a trace that
  /// this process already writes in the same folder and that has no other rank of the group, or a
  /// new one.
  static std::shared_ptr<TraceWriter> join(const Settings& settings, const Member& member,
                                           const std::shared_ptr<TraceWriter>& parent);
  /// Returns a new trace for calls that belong to no rank.
  static std::shared_ptr<TraceWriter> for_access(const Settings& settings);
  void flush() { write(true); }
  /// The group's calls are in the file on return.
  void leave(const std::string& group);

  TraceWriter(const Settings& settings, const TraceFile::Owner& owner);
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  ~TraceWriter();

  /// The offset from Clock::now() to this host's wall clock.
  static Duration local_clock_offset();
  /// Sets the offset to the job's wall clock, and returns the offset in use. Only the first call
  /// changes it.
  Duration align_clock(Duration offset);

  /// Returns the prefix of all events of one kind. `arguments` are members of a JSON object.
  std::string opening(std::string_view name, std::string_view arguments) const;

  /// Returns the prefix of a group's link samples.
  std::string link_opening(std::string_view group) const;

  void record(const TracedCall& call);

 private:
  static std::shared_ptr<TraceWriter> open(const Settings& settings, const TraceFile::Owner& owner,
                                           const std::set<std::string>& groups);
  static void finish_all();
  void finish();
  /// A made-up thread id on which a posted call overlaps no other. Under the queue's mutex.
  int track_for(const PhaseTimer::Times& times);
  void write_in_background();
  void write(bool everything);
  void print(std::span<const TracedCall> calls, const CycleScale& scale);
  void print(const TracedCall& call, const CycleScale& scale, std::string& text) const;

  ForkGuard fork_guard_;
  std::string folder_;
  int process_;  ///< The `pid` of its events.
  bool has_rank_;
  std::set<std::string> groups_;  ///< Guarded by the mutex of the process's list of traces.

  std::mutex queue_mutex_;
  std::condition_variable due_;
  std::vector<TracedCall> queue_;
  std::vector<uint64_t> track_ends_;
  uint64_t dropped_ = 0;
  bool is_urgent_ = false;
  bool is_ending_ = false;

  std::mutex file_mutex_;  ///< Locked before queue_mutex_.
  TraceFile file_;
  TraceBacklog backlog_;
  std::vector<TracedCall> taken_;
  std::vector<TracedCall> overdue_;
  double allowance_ = 0;  ///< How many calls the rate limit allows now.
  Time allowance_updated_at_;
  CycleScale scale_;
  Duration clock_offset_ = local_clock_offset();
  bool is_aligned_ = false;

  std::thread writer_;
};

}  // namespace xfer::impl
