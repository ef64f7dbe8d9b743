#include "collectives/on_stream/stream_engine.h"

#include <algorithm>

#include "device/gpu/launches.h"

namespace xfer::impl {
namespace {

constexpr size_t kCellAlignment = 256;

/// What two_shot must save in reads of peers' memory, to pay for its extra kernel.
constexpr size_t kLeastSaving = 512 * kKiB;

/// Whether each peer gets a message of its own in the first round. Otherwise a rank sends only one.
bool is_personalized(Operation operation, Algorithm algorithm) {
  return algorithm == Algorithm::kTwoShot || operation == Operation::kReduceScatter ||
         operation == Operation::kQuantReduceScatter || operation == Operation::kAllToAll ||
         operation == Operation::kScatter;
}

Algorithm algorithm_on_stream(const CollectiveDesc& desc, int ranks, Algorithm forced) {
  if (desc.operation != Operation::kAllReduce && desc.operation != Operation::kQuantAllReduce) {
    return Algorithm::kOneShot;
  }
  if (forced == Algorithm::kOneShot || forced == Algorithm::kTwoShot) return forced;
  const uint64_t operand = desc.reduction.input.bytes(desc.count);
  const uint64_t result = bytes_of(desc.reduction.output, desc.count);
  const uint64_t from_each_peer = (operand + result) / ranks;
  return operand > from_each_peer + (kLeastSaving / std::max(1, ranks - 1)) ? Algorithm::kTwoShot
                                                                            : Algorithm::kOneShot;
}

}  // namespace

/// Queues one call.
class StreamEngine::Run {
 public:
  Run(StreamEngine& engine, const Call& call, const Signature& signature, const Target& target)
      : engine_(engine),
        call_(call),
        signature_(signature.header()),
        target_(target),
        plan_(engine.plans_.plan_for(call)),
        rank_(engine.ranks_.rank()),
        is_two_shot_(plan_.choice.algorithm == Algorithm::kTwoShot),
        is_personalized_(is_personalized(call.desc.operation, plan_.choice.algorithm)),
        cell_bytes_(engine.cell_bytes(call.desc, plan_.choice.algorithm)),
        copies_(engine.copies_) {
    copies_.clear();
  }

  void queue() {
    uint64_t tiles = 1;
    for (const Step& step : steps())
      tiles = std::max(tiles, plan_.schedule.chunks_in(step.moved()));
    for (tile_ = 0; tile_ < tiles; ++tile_) {
      stage();
      queue_copies(tile_ == 0);
      engine_.flags_.queue_barrier(target_.stream, 2 * tile_);
      receive(1);
      if (!is_two_shot_) queue_copies();
      engine_.flags_.queue_barrier(target_.stream, (2 * tile_) + 1);
      receive(2);
      queue_copies();
    }
    finish();
  }

 private:
  std::span<const Step> steps() const { return plan_.schedule.steps(); }

  ChunkLocation location_of(const Slice& slice) const {
    return plan_.location_of(slice, tile_, call_.desc);
  }
  BufferView input_at(const ChunkLocation& location, size_t part) const {
    return call_.input[part].slice(location.offsets[part], location.bytes[part]);
  }
  BufferView output_at(const ChunkLocation& location) const {
    return call_.output.slice(location.offsets[0], location.bytes[0]);
  }
  BufferView staging_of(int rank, size_t offset, size_t bytes) const {
    const Memory& memory = *engine_.staging_[rank];
    return {memory.base() + offset, bytes, &memory};
  }
  /// Where a part of a first round's message lies. It has the sizes of `location`.
  BufferView message(int from, int to, const ChunkLocation& location, size_t part) const {
    const size_t cell = is_personalized_ ? to * cell_bytes_ : 0;
    return staging_of(from, cell + (part * round_up(location.bytes[0], kCellAlignment)),
                      location.bytes[part]);
  }
  BufferView result_of(int rank, size_t bytes) const {
    return staging_of(rank, engine_.send_area_, bytes);
  }

  bool begins_with_tensor_scale(size_t part) const {
    return part == 1 && call_.desc.reduction.input.has_one_tensor_scale();
  }
  /// Whether a kernel reads a part of this rank's own operand from the input.
  bool is_read_in_place(size_t part) const {
    return call_.input[part].on_device() && !begins_with_tensor_scale(part);
  }

  void add_copy(const BufferView& to, const BufferView& from) {
    if (from.bytes > 0 && from.data != to.data) copies_.push_back({to, from});
  }

  void stage() {
    bool is_own_operand_staged = false;
    for (const Step& step : steps()) {
      const bool sends = step.kind == Step::kSend && step.stage_offset == 0 && !step.announces &&
                         !step.peers.empty();
      if (!sends && (step.kind != Step::kReduce || is_own_operand_staged)) continue;
      const ChunkLocation from = location_of(step.from);
      for (size_t part = 0; part < kParts; ++part) {
        if (!sends && is_read_in_place(part)) continue;
        const BufferView to = message(rank_, sends ? step.peers[0] : rank_, from, part);
        const size_t head = begins_with_tensor_scale(part) && to.bytes > 0 ? kTensorScaleBytes : 0;
        add_copy(to.slice(0, head), call_.input[part].slice(0, head));
        add_copy(to.slice(head, to.bytes - head),
                 input_at(from, part).slice(head, to.bytes - head));
      }
      is_own_operand_staged = !is_personalized_;
    }
  }

  void receive(uint32_t stage_offset) {
    for (size_t index = 0; index < steps().size(); ++index) {
      const Step& step = steps()[index];
      if (step.kind == Step::kSend || step.stage_offset != stage_offset) continue;
      const ChunkLocation to = location_of(step.to);
      if (to.count == 0) continue;
      if (step.kind == Step::kReduce) {
        reduce(step, plan_.prepared[index], output_at(to));
      } else if (step.kind == Step::kLocalCopy) {
        add_copy(output_at(to), input_at(location_of(step.from), 0));
      } else {
        add_copy(output_at(to), stage_offset == 1 ? message(step.peers[0], rank_, to, 0)
                                                  : result_of(step.peers[0], to.bytes[0]));
      }
    }
  }

  void reduce(const Step& step, const Plan::Prepared& prepared, const BufferView& output) {
    const ChunkLocation own = location_of(step.from);
    std::vector<Source>& sources = engine_.sources_;
    sources.clear();
    for (const int peer : step.peers) {
      const auto operand = [&](size_t part) {
        const bool is_in_place = peer == rank_ && is_read_in_place(part);
        return (is_in_place ? input_at(own, part) : message(peer, rank_, own, part)).data;
      };
      sources.push_back({operand(0), operand(1)});
    }
    const BufferView result =
        is_two_shot_ || !output.on_device() ? result_of(rank_, output.bytes) : output;
    launch(target_.stream.queue(),
           ReduceJob{prepared.reduction, sources, own.group_offset, own.count, result.data,
                     Stores::kCached, prepared.average},
           staging_of(rank_, engine_.send_area_ + engine_.result_area_, 0).data);
    add_copy(output, result);
  }

  void queue_copies(bool begins_call = false) {
    const auto with_host = std::ranges::partition(
        copies_, [](const Copy& copy) { return copy.to.on_device() && copy.from.on_device(); });
    std::span<const Copy> rest(copies_.begin(), with_host.begin());
    for (; !rest.empty() || begins_call; begins_call = false) {
      const size_t count = std::min<size_t>(rest.size(), kernel::kMaxPieces);
      launch_copies(rest.first(count), begins_call);
      rest = rest.subspan(count);
    }
    if (!with_host.empty()) target_.copy_with_host({with_host.begin(), with_host.end()});
    copies_.clear();
  }

  void launch_copies(std::span<const Copy> copies, bool begins_call) {
    constexpr size_t kBlockBytes =
        size_t{kernel::kBlockItems} * kernel::kCopyWords * kernel::kWordBytes;
    kernel::Copying parameters{};
    kernel::Operands operands{};
    uint64_t blocks = 0;
    for (const Copy& copy : copies) {
      const size_t piece = parameters.pieces++;
      operands[2 * piece] = copy.to.data;
      operands[(2 * piece) + 1] = copy.from.data;
      parameters.bytes[piece] = copy.from.bytes;
      blocks += parameters.blocks[piece] = divide_up(copy.from.bytes, kBlockBytes);
    }
    parameters.begins_call = begins_call ? 1 : 0;
    std::ranges::copy(signature_, std::begin(parameters.signature));
    operands[kernel::kOwnFlags] = engine_.flags_.for_kernels(rank_);
    operands[kernel::kStreamFailure] = static_cast<const std::byte*>(target_.failure);
    launch(target_.stream.queue(), kernel::Id::copy_for_call,
           std::max<uint64_t>(blocks, 1) * kernel::kBlockItems, parameters, operands);
  }

  void finish() {
    kernel::Finishing parameters{};
    kernel::Operands operands{};
    parameters.rank = rank_;
    parameters.ranks = engine_.ranks_.size();
    if (call_.output.on_device()) {
      parameters.output_bytes = call_.output.bytes;
      operands[kernel::kOutput] = call_.output.data;
    }
    operands[kernel::kAllFlags] = engine_.flags_.for_kernels(0);
    operands[kernel::kStreamFailure] = static_cast<const std::byte*>(target_.failure);
    launch(target_.stream.queue(), kernel::Id::finish_call, 1, parameters, operands);
  }

  StreamEngine& engine_;
  const Call& call_;
  MessageHeader signature_;
  const Target& target_;
  const Plan& plan_;
  int rank_;
  bool is_two_shot_;
  bool is_personalized_;
  size_t cell_bytes_;
  std::vector<Copy>& copies_;  ///< Those that have yet to be queued.
  uint64_t tile_ = 0;
};

size_t StreamEngine::staging_bytes(const Settings& settings, int ranks) {
  const size_t scratch = ranks > kernel::kMaxSources ? kGpuScratchBytes : 0;
  return round_up(settings.stream_staging_size + scratch, kHugePage);
}

StreamEngine::StreamEngine(Topology ranks, const Settings& settings,
                           std::vector<std::unique_ptr<Memory>> staging, StreamFlags flags)
    : ranks_(std::move(ranks)),
      forced_(settings.algorithm),
      send_area_(round_down(settings.stream_staging_size / 4 * 3, kCellAlignment)),
      result_area_(round_down(settings.stream_staging_size / 4, kCellAlignment)),
      plans_(ranks_.size(), [this](Plan& plan, const Call& call) { make_plan(plan, call); }),
      staging_(std::move(staging)),
      flags_(std::move(flags)) {}

size_t StreamEngine::cell_bytes(const CollectiveDesc& desc, Algorithm algorithm) const {
  const int cells = is_personalized(desc.operation, algorithm) ? ranks_.size() : 1;
  return round_down(send_area_ / cells, kCellAlignment);
}

void StreamEngine::make_plan(Plan& plan, const Call& call) const {
  const CollectiveDesc& desc = call.desc;
  const Algorithm algorithm = algorithm_on_stream(desc, ranks_.size(), forced_);
  // A message may have padding before its scales, and one more group than its chunk.
  uint64_t groups =
      ((cell_bytes(desc, algorithm) - kCellAlignment) / desc.reduction.input.bytes(kLargeGroup)) -
      1;
  if (takes_op(desc.operation)) {
    groups = std::min(groups, result_area_ / bytes_of(desc.reduction.output, kLargeGroup));
  }
  plan.make(call, ranks_, {algorithm}, groups * kLargeGroup, 0);
}

void StreamEngine::queue(const Call& call, const Signature& signature, const Target& target) {
  Run(*this, call, signature, target).queue();
}

}  // namespace xfer::impl
