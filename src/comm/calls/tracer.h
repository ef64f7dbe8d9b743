#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>

#include "collectives/engine/channel_set.h"
#include "collectives/p2p/point_to_point.h"
#include "collectives/tuning/algorithm_choice.h"
#include "membership/topology.h"
#include "trace/trace_writer.h"

namespace xfer::impl {

/// Records one communicator's calls in its rank's trace. One collective and one batch of transfers
/// may be recorded concurrently.
class Tracer {
 public:
  Tracer(const Settings& settings, const TraceWriter::Member& member,
         const std::shared_ptr<TraceWriter>& parent, const Topology& ranks,
         const Transport& transport);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  const std::shared_ptr<TraceWriter>& trace() const { return trace_; }
  void start(PhaseTimer& watch) const { watch.start(cycles_); }

  void record(const Call& call, uint64_t number, const AlgorithmChoice& choice,
              ChannelSet& channels, bool has_failed, bool is_posted);
  /// Leaves out the library's own messages.
  void record(std::string_view name, std::span<const SendRecvRequest> batch, PhaseTimer& watch,
              const ChannelSet& channels, bool has_failed);

 private:
  /// A bit for each TransportKind.
  using Paths = uint8_t;

  /// A cache of each trace event's opening text, shared by calls that differ only in their numbers.
  template <class Key>
  using Openings = std::deque<std::pair<Key, std::string>>;

  struct CollectiveKind {
    CollectiveDesc desc;  ///< Without count or root.
    AlgorithmChoice choice;

    bool operator==(const CollectiveKind&) const = default;
  };

  struct TransferKind {
    std::string_view name;
    std::string_view format;
    Paths paths;

    bool operator==(const TransferKind&) const = default;
  };

  struct SentBytes {
    uint64_t all = 0;
    uint64_t remote = 0;
  };

  bool is_remote(int peer) const { return ranks_.host_of(peer) != ranks_.host_of(ranks_.rank()); }
  /// What the collectives have sent since the last call.
  SentBytes take_sent(const ChannelSet& channels);
  /// Records what each link has delivered, unless it is before `due`, which it then moves on.
  void sample_links(const ChannelSet& channels, uint64_t now, Time& due);
  Paths path_to(int peer) const;
  std::string opening_of(const CollectiveKind& kind) const;
  std::string opening_of(const TransferKind& kind) const;
  template <class Key>
  const std::string* find(Openings<Key>& openings, const Key& kind) const;

  std::string group_;
  const Topology& ranks_;
  const Transport& transport_;
  CycleCounter cycles_;
  std::shared_ptr<TraceWriter> trace_;
  Openings<CollectiveKind> collectives_;
  Openings<TransferKind> transfers_;
  uint64_t batches_ = 0;
  SentBytes sent_;
  std::string link_opening_;
  Time collective_links_due_;
  Time transfer_links_due_;
};

}  // namespace xfer::impl
