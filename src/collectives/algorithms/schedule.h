#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "core/sizes.h"

namespace xfer::impl {

/// The buffer that a Slice refers to.
enum class Area : uint8_t {
  kInput,
  kOutput,
  // The rest are in the engine's scratch. A chunk lasts for the round that makes it and the next.
  kPartial,  ///< The reduction of some ranks' operands, in fp32 for narrower floats.
  kResult,   ///< The full reduction, on a rank that has no output.
  kExact,    ///< The full reduction in fp32, in a compressed call.
  kPacked,   ///< Quantized data, with groups counted from the slice's start.
};

/// A range of elements in an area. A scratch slice keeps the indices of the elements it comes from.
struct Slice {
  Area area = Area::kInput;
  uint64_t first = 0;
  uint64_t count = 0;
  uint64_t scratch_offset = 0;  ///< The offset of `first` in the scratch.

  /// The scratch offset of a slice that is only ever read from a peer's message.
  static constexpr uint64_t kInMessage = UINT64_MAX;

  bool is_scratch() const { return area >= Area::kPartial; }

  /// One of `parts` nearly equal parts, each a multiple of `unit`. The last parts may be empty.
  Slice part(uint64_t index, uint64_t parts, uint64_t unit) const {
    const uint64_t share = round_up(divide_up(count, parts), unit);
    const uint64_t skipped = std::min(index * share, count);
    return {area, first + skipped, std::min(share, count - skipped), scratch_offset + skipped};
  }
};

/// One operation of a Schedule.
struct Step {
  enum Kind : uint8_t {
    kSend,
    kReduce,
    kCopy,
    kLocalCopy,
    kEncode,
    kDecode,
    // The rest belong to the routed calls. Their slices count chunks. See algorithms/experts.h.
    kSendRoutes,
    kReceiveRoutes,
    kUseRoutes,    ///< Plans the call again, with what has arrived of the peers' routes.
    kSendTokens,   ///< Gathers a stream, and sends it.
    kPickTokens,   ///< Receives a stream, and writes this rank's rows from it.
    kRelayTokens,  ///< Likewise, and passes it on to the host's other ranks.
    kSendRows,
    kSumRows,
  };

  Kind kind = kSend;
  std::span<const int> peers;
  Slice from;  ///< What is sent or copied locally, or this rank's operand in a reduction.
  Slice to;
  /// For a send: an in-place call overwrites the slice without waiting for its readers.
  bool overwritten_early = false;
  /// The pipeline step in which this step handles its first chunk. See Engine.
  uint32_t stage_offset = 0;
  int sharers = 1;         ///< For an encode of a result: how many ranks feed back its error.
  bool announces = false;  ///< For a send: it carries only the signature. No peer waits for it.
  /// For a reduction: the first peer's message is a partial result, which the others continue.
  bool continues = false;
  int source = 0;         ///< For a step that receives a stream: the rank whose tokens it has.
  uint32_t sequence = 0;  ///< For a routed step: the order in which it was added.

  bool sends() const {
    return kind == kSend || kind == kSendRoutes || kind == kSendTokens || kind == kSendRows;
  }
  const Slice& moved() const { return kind == kSend ? from : to; }
  bool is_in_first_round() const { return stage_offset == (sends() ? 0U : 1U); }
};

/// The steps that one rank takes in a collective, written as if each message were sent whole. The
/// engine cuts messages into chunks and pipelines them.
///
/// A schedule is a series of rounds, the same number on all ranks. Each round has its sends first,
/// then the steps that receive. A message is received in the round in which it is sent, into a
/// slice of the same count. All operands of a reduction are in the same area, except for a partial
/// result that it continues.
class Schedule {
 public:
  /// Starts a new schedule, in which no message has more than `chunk` elements. Arrays are split
  /// only at multiples of `unit`, which divides `chunk`.
  void clear(uint64_t chunk, uint64_t unit) {
    steps_.clear();
    lists_used_ = 0;
    round_ = 0;
    chunk_ = chunk;
    unit_ = unit;
    tile_ = 0;
    period_ = 1;
    scratch_ = next_offset_ = 0;
  }

  /// Makes the steps describe only the first tile of `count` elements; they repeat for the other
  /// tiles. Returns the tile size, which is a multiple of the unit and at most `chunks` chunks.
  uint64_t cut_into_tiles(uint64_t count, uint64_t chunks) {
    const uint64_t tiles = std::max<uint64_t>(1, divide_up(count, chunks * chunk_));
    total_ = count;
    return tile_ = round_up(divide_up(count, tiles), unit_);
  }

  /// Share `index` of a slice that is split among `parts` ranks.
  Slice share_of(const Slice& slice, int index, int parts) const {
    return slice.part(index, parts, unit_);
  }

  /// Makes each step handle a chunk only once per `period` pipeline steps. Rounds then take turns,
  /// so channels and the staging buffer need not hold a chunk for every round at once.
  void pace(uint32_t period) { period_ = period; }

  Step& send(std::span<const int> peers, Slice from) {
    return steps_.emplace_back(Step{Step::kSend, peers, from, {}, false, round_});
  }

  /// Reduces the operands of `ranks`, in that order: `own` for this rank, a message for another.
  Step& reduce(std::span<const int> ranks, Slice own, Slice to) {
    return steps_.emplace_back(Step{Step::kReduce, ranks, own, to, false, round_ + 1});
  }

  /// Receives the message of a single peer into `to`.
  void copy(std::span<const int> peer, Slice to) {
    steps_.push_back({Step::kCopy, peer, {}, to, false, round_ + 1});
  }

  /// Copies within this rank, unless the call is in place and the elements are there already.
  void local_copy(Slice from, Slice to) {
    steps_.push_back({Step::kLocalCopy, {}, from, to, false, round_ + 1});
  }

  /// Quantizes into the scratch, for this round's sends.
  Slice encode(Slice from) {
    const Slice packed = scratch(Area::kPacked, from);
    steps_.push_back({Step::kEncode, {}, from, packed, false, round_});
    return packed;
  }

  /// Adds to the residual this rank's share of the error from rounding a result to the output type.
  void feed_back(Slice exact, int sharers) {
    steps_.push_back({Step::kEncode, {}, exact, exact, false, round_ + 1, sharers});
  }

  /// Converts the operand of one rank: `own` for this rank, a message for another.
  void decode(std::span<const int> rank, Slice own, Slice to) {
    steps_.push_back({Step::kDecode, rank, own, to, false, round_ + 1});
  }
  void decode(std::span<const int> peer, Slice to) {
    decode(peer, {Area::kPacked, to.first, to.count, Slice::kInMessage}, to);
  }

  /// Adds a step of a routed call, in any round. Call order_routed() after the last.
  void add_routed(Step::Kind kind, std::span<const int> peers, uint64_t chunks, uint32_t round,
                  int source = 0) {
    Step& step = steps_.emplace_back(Step{kind, peers, {.count = chunks}, {.count = chunks}});
    step.stage_offset = round + (step.sends() ? 0 : 1);
    step.source = source;
    step.sequence = steps_.size();
  }

  /// Within a round, the steps keep the order in which they were added, but sends come first.
  void order_routed() {
    std::ranges::sort(steps_, {}, [](const Step& step) {
      return std::tuple(step.stage_offset, step.sends(), step.sequence);
    });
  }

  void end_round(uint32_t rounds = 1) { round_ += rounds; }

  /// Allocates scratch for values computed from the elements of `source`.
  Slice scratch(Area area, const Slice& source) {
    const Slice slice{area, source.first, source.count, next_offset_};
    const uint64_t count = std::min(source.count, chunk_);
    // With packed data the scratch is counted in fp32, and a third of that holds the widest format.
    next_offset_ += round_up(area == Area::kPacked ? (count / 3) + 2 : count, kCacheLine);
    scratch_ = std::max(scratch_, next_offset_);
    return slice;
  }

  /// Reuses the scratch of two rounds ago. The schedule must be paced so that the two rounds do not
  /// overlap, and no round may allocate more than `slices` slices.
  void recycle_scratch(uint64_t slices) { next_offset_ = round_ % 2 * slices * chunk_; }

  /// Returns an empty rank list that lives as long as the steps. Fill it before taking another.
  std::vector<int>& new_list() {
    if (lists_used_ == lists_.size()) lists_.emplace_back();
    lists_[lists_used_].clear();
    return lists_[lists_used_++];
  }

  /// Starts the first round with an announcement: a signature-only message for which the peer has
  /// no step. See MismatchCheck.
  void announce(std::span<const int> peer) {
    steps_.insert(steps_.begin(), {.kind = Step::kSend, .peers = peer, .announces = true});
  }

  bool first_round_has(bool sending, int peer) const {
    return std::ranges::any_of(steps_, [&](const Step& step) {
      return step.sends() == sending && step.is_in_first_round() &&
             std::ranges::find(step.peers, peer) != step.peers.end();
    });
  }

  std::span<const Step> steps() const { return steps_; }
  uint32_t period() const { return period_; }
  /// In elements, for one chunk of each slice.
  uint64_t scratch_size() const { return scratch_; }

  /// An empty slice still makes one message, which carries the signature.
  uint64_t chunks_in(const Slice& slice) const {
    if (slice.count == 0) return 1;
    return tile_ == 0 ? divide_up(slice.count, chunk_)
                      : std::max<uint64_t>(1, divide_up(left_of(slice.first), tile_));
  }

  /// The number of pipeline steps until `step` has handled its last chunk.
  uint64_t pipeline_steps_for(const Step& step) const {
    return step.stage_offset + ((chunks_in(step.moved()) - 1) * period_) + 1;
  }

  /// The chunk that `step` handles in `pipeline_step`, if any. `pipeline_step` must be at least the
  /// step's stage offset.
  std::optional<uint64_t> chunk_due(const Step& step, uint64_t pipeline_step) const {
    uint64_t chunk = pipeline_step - step.stage_offset;
    if (chunk == 0) return 0;
    if (period_ > 1) [[unlikely]] {
      if (chunk % period_ != 0) return std::nullopt;
      chunk /= period_;
    }
    return chunk_of(step.moved(), chunk).count > 0 ? std::optional(chunk) : std::nullopt;
  }

  /// Chunk `index` of a slice. Chunks past the last are empty.
  Slice chunk_of(Slice slice, uint64_t index) const {
    const uint64_t skipped = index * (tile_ == 0 ? chunk_ : tile_);
    slice.first += skipped;
    slice.count = tile_ == 0 ? std::min(chunk_, slice.count - std::min(skipped, slice.count))
                             : std::min(slice.count, left_of(slice.first));
    return slice;
  }

 private:
  uint64_t left_of(uint64_t first) const { return total_ - std::min(first, total_); }

  std::vector<Step> steps_;
  std::vector<std::vector<int>> lists_;
  size_t lists_used_ = 0;
  uint32_t round_ = 0;
  uint32_t period_ = 1;
  uint64_t chunk_ = 0;
  uint64_t unit_ = 1;
  uint64_t tile_ = 0;
  uint64_t total_ = 0;
  uint64_t scratch_ = 0;
  uint64_t next_offset_ = 0;
};

}  // namespace xfer::impl
