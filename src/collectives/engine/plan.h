#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "collectives/algorithms/schedule.h"
#include "collectives/experts/row_layout.h"
#include "collectives/tuning/algorithm_choice.h"

namespace xfer::impl {

/// The encoding of the elements in an area.
Encoding encoding_of(Area area, const CollectiveDesc& desc);

/// Where a chunk lies in a call's buffers.
struct ChunkLocation {
  enum Base : uint8_t { kInput, kOutput, kScratch, kMessage };

  Base base = kMessage;
  /// Quantized input is sent from the start of a group, this many elements before the chunk.
  uint32_t group_offset = 0;
  uint64_t count = 0;
  std::array<size_t, kParts> offsets{};
  std::array<size_t, kParts> bytes{};
};

/// One rank's schedule for a CollectiveDesc, with what the engine precomputes from it.
struct Plan {
  /// Reuses the schedule's storage, so that planning another call allocates nothing once warm.
  void make(const Call& call, const Topology& ranks, const StagingLayout& layout,
            const AlgorithmChoice& chosen) {
    make(call, ranks, chosen, chosen.chunk(call.desc, ranks, layout), layout.collectives);
  }
  /// `chunk` is in elements, and `ring_bytes` is the size of the staging ring, if any.
  void make(const Call& call, const Topology& ranks, const AlgorithmChoice& chosen, uint64_t chunk,
            size_t ring_bytes);

  /// For a routed call, with what its routing knows now. `rows` must have been set.
  void make_routed(const Call& call, const Topology& ranks, size_t ring_bytes);

  /// The engine's scratch has two halves, which a slice's chunks use alternately. The scratch for
  /// scales follows them.
  size_t scratch_bytes(const CollectiveDesc& desc) const {
    return (2 * bytes_of(partial_type_of(desc.reduction), schedule.scratch_size())) +
           scale_scratch_bytes;
  }

  ChunkLocation location_of(const Slice& whole, uint64_t chunk, const CollectiveDesc& desc) const;

  /// Values precomputed for a step. A small call would otherwise spend much of its time on them.
  struct Prepared {
    Reduction reduction;  ///< For a step that reduces or decodes.
    Average average;      ///< The step's part in an average.
    // The locations of the step's first chunk.
    ChunkLocation from;
    ChunkLocation to;
  };

  AlgorithmChoice choice;
  Schedule schedule;
  std::vector<Prepared> prepared;  ///< By step.
  uint64_t pipeline_steps = 0;
  /// Room in which the scales of a chunk of NVFP4 input are joined to its tensor scale.
  size_t scale_scratch_bytes = 0;
  bool is_one_chunk = false;  ///< No step has a second chunk.
  /// It has one round of one chunk, with fixed counts, and neither encodes nor needs scratch.
  bool is_one_round = false;
  /// The previous rank has no data for this rank in the first round, and sends only its signature.
  bool expects_announcement = false;
  size_t window = 0;  ///< How much of the staging ring to cycle through.
  /// Steps up to this stage offset write output that is forwarded, and so should stay in the cache.
  uint32_t forwarded_stage_offset = 0;

  // For a routed call.
  RowLayout rows;
  bool exchanges_routes = false;

 private:
  void add_announcement(const Topology& ranks);
  void choose_window(size_t staged_per_pipeline_step, size_t ring_bytes);
};

}  // namespace xfer::impl
