#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "core/os/file_descriptor.h"
#include "trace/phase_timer.h"

namespace xfer::impl {

/// The record of one call, before it is formatted as a trace event.
struct TracedCall {
  static constexpr int kNone = -1;

  /// From TraceWriter::opening(). The string must live until its group has left the trace.
  const std::string* opening;
  uint64_t number;
  uint64_t bytes;
  PhaseTimer::Times times;
  bool has_failed;
  int peer = kNone;  ///< The root, for a call without a tag.
  int tag = kNone;
  /// It was not made by one thread from start to end, and may overlap other calls.
  bool is_posted = false;
  int thread = 0;
  int keys = kNone;  ///< Of a call of the store.
  int failed_keys = 0;
  // The load of a routed call.
  int tokens = kNone;
  int rows = kNone;
  int missing = 0;
  /// It is no call, but tells of the `bytes` that came from `peer` since the last such record.
  /// `times.waiting` is how long they stalled on the link, and `sent` how many came in that time.
  bool is_link_sample = false;
  /// What the rank sent to all peers, and the part of it that went to other hosts.
  uint64_t sent = 0;
  uint64_t sent_remote = 0;
};

/// A FIFO of calls that wait to be printed, kept in an unlinked file. Storing a call there takes a
/// tenth as long as printing it.
class TraceBacklog {
 public:
  TraceBacklog(std::string folder, uint64_t max_calls)
      : folder_(std::move(folder)), max_calls_(max_calls) {}

  bool empty() const { return batches_.empty(); }

  /// Returns false if there is no room.
  bool push(std::span<const TracedCall> calls, const CycleScale& scale);
  /// Takes the oldest batch. Returns false if it cannot be read; only calls.size() is valid then.
  bool pop(std::vector<TracedCall>& calls, CycleScale& scale);

 private:
  struct Batch {
    size_t size;
    CycleScale scale;
  };

  std::string folder_;
  uint64_t max_calls_;
  FileDescriptor file_;
  std::deque<Batch> batches_;
  uint64_t pushed_ = 0;  ///< Counted since the backlog was last empty.
  uint64_t popped_ = 0;
};

}  // namespace xfer::impl
