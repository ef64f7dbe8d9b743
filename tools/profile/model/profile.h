#pragma once

// One rank's profile, whichever profiler wrote it.

#include <map>
#include <optional>

#include "profile/model/host_ops.h"

namespace xfer::impl::profile {

enum class KernelKind : uint8_t { kCompute, kCommunication, kCopy };

/// Anything that ran on a device: a kernel, a memcpy or a memset.
struct Kernel {
  Span span;
  Thread stream = 0;
  Name name = 0;
  Name type = 0;
  KernelKind work = KernelKind::kCompute;
  uint64_t correlation = 0;  ///< The id of the runtime call that launched it, or 0.
  uint64_t external_id = 0;  ///< The id of its operator, or 0.
  ThreadTimestamp launch;
  Index op = kNoIndex;
  Index module = kNoIndex;

  ThreadTimestamp start() const { return {stream, span.begin}; }
};

/// The load of a rank in a route, a dispatch or a combine.
struct ExpertLoad {
  double tokens = 0;
  double rows = 0;
  double missing = 0;
};

/// What a rank really sent during a call.
struct Traffic {
  double sent = 0;
  double remote = 0;  ///< The part that went to other hosts, or NaN if that is not known.

  Traffic operator+(const Traffic& more) const { return {sent + more.sent, remote + more.remote}; }
  void operator+=(const Traffic& more) { *this = *this + more; }
};

/// One rank's part in a call of a communication library.
struct Collective {
  Span span;
  Name name = 0;
  Name group = 0;
  Name format = 0;
  Name method = 0;          ///< The algorithm and the transport, or else the backend.
  uint32_t ranks = 0;       ///< The group's size, or 0.
  Index kernel = kNoIndex;  ///< The kernel that ran it, if the trace has one.
  uint64_t number = 0;      ///< Its sequence number in the group, or 0.
  double bytes = 0;
  Nanos wait = 0;  ///< Only xfer's traces give `wait` and `kernel_time`.
  Nanos kernel_time = 0;
  std::optional<Traffic> traffic;
  ExpertLoad load;
  int peer = 0;    ///< Of a send or a receive in xfer's trace.
  int thread = 0;  ///< The id of the thread that made it, in xfer's trace.
  bool is_pairwise = false;
  bool has_failed = false;
};

/// What came from a peer on another host since the last sample, from xfer's trace.
struct LinkSample {
  Nanos time;
  Name group;
  int peer;  ///< Its rank in the group.
  double bytes;
  double stall;        ///< How long the receiver waited for the rest of messages that had begun.
  double stall_bytes;  ///< What arrived in that time.
};

struct Allocation {
  Name op = 0;
  double bytes = 0;
  std::optional<double> lifetime;  ///< None if it outlives the profile.
};

/// The durations of `calls` kernels that have the same name or type.
struct KernelTotal {
  Name name = 0;
  Name type = 0;
  double calls = 1;
  double total = 0;
  double least = 0;
  double most = 0;
};

/// An event of Ascend's "Overlap Analysis", which says what a device did during a span.
struct OverlapSpan {
  enum class Kind : uint8_t { kCompute, kCommunication, kExposed, kFree };

  Span span;
  Kind kind;
};

/// An operator of the backward pass, and the module that ran its forward operator.
struct BackwardOperator {
  Index op;
  Index module;

  auto operator<=>(const BackwardOperator&) const = default;
};

enum class Profiler : uint8_t { kPyTorch, kAscend, kXfer };

struct Profile {
  std::string path;
  Profiler profiler = Profiler::kPyTorch;
  std::optional<int> rank;
  int ranks = 0;
  std::string host;
  int process = -1;  ///< The id of the process that wrote xfer's trace, and so of its main thread.
  bool has_subgroups = false;
  bool is_one_step = false;
  Nanos base_time = 0;    ///< The time of day from which its times count.
  Nanos clock_shift = 0;  ///< What xfer added to its host's clock, to match rank 0's.
  std::vector<std::string> warnings;
  bool is_cut_short = false;

  NameTable names;
  Calls operators;
  Calls modules;
  Calls runtime_calls;
  Calls python_calls;  ///< Empty unless they were asked for.
  std::vector<Span> garbage_collections;
  std::map<int64_t, Span> steps;  ///< ProfilerStep#N on the host, by N.
  Thread main_thread = 0;         ///< The thread of the steps, if there are any.
  std::deque<Kernel> kernels;
  std::deque<Collective> collectives;
  /// Its rank in each group of xfer's trace, even those that made no call.
  std::map<Name, int> groups;
  std::deque<LinkSample> link_samples;
  std::vector<BackwardOperator> backward;
  std::deque<OverlapSpan> overlap;

  /// From Ascend's CSV tables. The report on kernels uses these in place of `kernels`.
  std::deque<KernelTotal> listed_kernels;
  std::deque<KernelTotal> listed_types;

  std::deque<Allocation> allocations;
  std::optional<double> peak_allocated;
  std::optional<double> peak_reserved;

  /// Without a device, an operator's time is its time on the host.
  bool has_device = false;
};

}  // namespace xfer::impl::profile
