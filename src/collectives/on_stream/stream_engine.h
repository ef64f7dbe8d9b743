#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "collectives/engine/plan_cache.h"
#include "collectives/on_stream/stream_flags.h"

namespace xfer::impl {

/// The second interpreter of a Schedule. It queues a whole call on a stream, as kernels and
/// barriers, and no thread takes part after that. It is for ranks that map each other's device
/// memory. One thread uses it at a time, and it must outlive its calls.
///
/// Each rank has a staging buffer on its device, which its peers read. A call is cut into tiles
/// that fit there, and each tile takes these steps:
///
///   1. One kernel copies all that the rank sends to the buffer's *send area*.
///   2. A barrier.
///   3. One kernel reduces or copies what the rank receives, from the peers' send areas.
///   4. A barrier, after which the send areas are free.
///   5. In two_shot, step 3 has written to the buffer's *result area*, and one kernel gathers the
///      results. They stay until the next tile's first barrier.
///
/// A last kernel compares the ranks' signatures, and spoils the output if the call has failed.
class StreamEngine {
 public:
  struct Copy {
    BufferView to;
    BufferView from;
  };

  /// Where a call goes.
  struct Target {
    KernelStream& stream;
    /// A word that a failed call sets. A call that finds it set fails too.
    const void* failure;
    /// Queues copies that involve host memory, which a kernel may be unable to reach.
    std::function<void(std::vector<Copy>)> copy_with_host;
  };

  /// It depends only on what all ranks agree on.
  static bool can_run(const CollectiveDesc& desc) {
    return !has_varying_counts(desc.operation) && !is_routed(desc.operation) &&
           !desc.compression.is_on();
  }
  static size_t staging_bytes(const Settings& settings, int ranks);

  /// `staging` has each rank's buffer.
  StreamEngine(Topology ranks, const Settings& settings,
               std::vector<std::unique_ptr<Memory>> staging, StreamFlags flags);

  StreamFlags& flags() { return flags_; }

  /// The kernels supply the number in `signature`. An output in host memory is not spoiled.
  void queue(const Call& call, const Signature& signature, const Target& target);

 private:
  class Run;

  void make_plan(Plan& plan, const Call& call) const;
  /// The room for one message in the send area.
  size_t cell_bytes(const CollectiveDesc& desc, Algorithm algorithm) const;

  Topology ranks_;
  Algorithm forced_;
  size_t send_area_;
  size_t result_area_;
  PlanCache plans_;
  std::vector<std::unique_ptr<Memory>> staging_;
  StreamFlags flags_;
  // Kept to spare allocations.
  std::vector<Copy> copies_;
  std::vector<Source> sources_;
};

}  // namespace xfer::impl
