#pragma once

// A profile under construction, with the events that are needed only while it is loaded.

#include "profile/model/profile.h"

namespace xfer::impl::profile {

/// The start or the finish of a flow, which is Chrome's arrow between two events.
struct FlowEnd {
  uint64_t id;
  Nanos time;
  Thread thread;
  bool is_finish;
};

struct MemoryEvent {
  ThreadTimestamp moment;
  double bytes;           ///< Below zero for a release.
  uint64_t address_hash;  ///< A hash of the device and the address.
  double allocated;
  double reserved;
  bool is_on_device;
  Index order;  ///< Its position in the file.
};

/// An event whose meaning depends on the name of its process, which may come last in the file.
struct UnclassifiedEvent {
  Span span;
  Thread thread = 0;
  Name name = 0;
  Name task_type = 0;
  Name format = 0;
  Name algorithm = 0;
  Name category = 0;
  double elements = 0;
  double peer_bytes = 0;  ///< What a task of HCCL moved between this rank and another.
  uint64_t correlation = 0;
};

struct TraceOptions {
  std::string flow_category;  ///< Replaces the default categories, unless it is empty.
  bool keeps_python_calls = false;
};

struct ThreadInfo {
  Name process = 0;  ///< The id of the thread's process.
  int id = 0;        ///< Its own id, if that is a number.
  Name name = 0;
};

struct ParsedTrace {
  Profile profile;
  std::deque<FlowEnd> launch_flows;
  std::deque<FlowEnd> backward_flows;
  std::deque<MemoryEvent> memory;
  std::deque<UnclassifiedEvent> unclassified;
  std::vector<ThreadInfo> threads{1};
  std::unordered_map<Name, Name> process_names;
  bool is_left_open = false;  ///< A bare array without its closing bracket.
};

}  // namespace xfer::impl::profile
