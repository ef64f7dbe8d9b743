#include "collectives/engine/engine.h"

#include <algorithm>

namespace xfer::impl {
namespace {

/// Throws if a message that has not arrived on `channel` never will.
void require_open(const Channel& channel) {
  if (const Error* const end = channel.end()) throw Error(*end);
}

void require_sizes(const Message& message, const Parts& expected, int peer) {
  if (message.parts[0].bytes != expected[0].bytes || message.parts[1].bytes != expected[1].bytes) {
    throw Error(XFER_PEER_FAILED, fmt::format("rank {} sent a chunk of the wrong size", peer),
                {peer});
  }
}

}  // namespace

Engine::Engine(const Topology& ranks, const Settings& settings, const StagingLayout& layout,
               ChannelSet& channels, BufferView staging)
    : ranks_(ranks),
      settings_(settings),
      layout_(layout),
      channels_(channels),
      staging_(staging, ranks.size() * SendQueue::kCells),
      previous_rank_(ranks.after(-1)),
      plans_(ranks, settings, layout),
      row_mover_(ranks, channels, settings.streaming_size),
      sources_(ranks.size()),
      last_zero_copy_(ranks.size()) {
  std::ranges::remove_copy(ranks.own_host(), std::back_inserter(local_peers_), ranks.rank());
  operands_.reserve(ranks.size());
  zero_copy_readers_.reserve(ranks.size());
}

void Engine::start(const Call& call, const MessageHeader& signature) {
  if (call.routed) [[unlikely]] {
    start_routed(call);
  } else {
    plan_ = &plans_.plan_for(call);
  }
  if (plan_->schedule.scratch_size() + plan_->scale_scratch_bytes > 0) {
    // Encoding reads the input and the residual, and so is done where they are.
    const bool encodes = call.desc.compression.is_on() && call.input[0].bytes > 0;
    scratch_ = channels_.partials((encodes ? call.input[0] : call.output).device(),
                                  plan_->scratch_bytes(call.desc));
  }
  call_ = &call;
  header_ = signature;
  announcement_due_ = plan_->expects_announcement;
  is_straight_ = plan_->is_one_round && plan_->window <= staging_.capacity() &&
                 !call.input[0].on_device() && !call.input[1].on_device() &&
                 !call.output.on_device();
  pipeline_step_ = 0;
  step_ = 0;
}

bool Engine::expect_announcement() {
  if (mismatch_check_.is_due() &&
      channels_.channel(previous_rank_).has_arrived(MismatchCheck::kBatch)) {
    check_announcements(MismatchCheck::kBatch);
    channels_.ring();
  }
  if (mismatch_check_.full()) return false;
  mismatch_check_.push(header_);
  announcement_due_ = false;
  return true;
}

Progress Engine::advance_pipeline() {
  const std::span<const Step> steps = plan_->schedule.steps();
  Progress progress = channels_.flush() ? Progress::kMoved : Progress::kStalled;
  if (announcement_due_ && !expect_announcement()) return progress;
  while (pipeline_step_ < plan_->pipeline_steps) {
    for (; step_ < steps.size() && steps[step_].stage_offset <= pipeline_step_; ++step_) {
      const std::optional<uint64_t> chunk = plan_->schedule.chunk_due(steps[step_], pipeline_step_);
      if (chunk && !run(steps[step_], *chunk)) {
        channels_.drain();
        channels_.ring();
        return progress;
      }
      progress = Progress::kMoved;
    }
    step_ = 0;
    if (++pipeline_step_ < plan_->pipeline_steps) {
      channels_.settle();
      channels_.ring();
      // Return between chunks, so that the caller can check for failures.
      if (!plan_->is_one_chunk) return Progress::kMoved;
    }
  }
  channels_.drain();
  channels_.ring();
  if (!are_zero_copies_released() || !channels_.is_flushed()) return progress;
  channels_.give_back();
  return Progress::kDone;
}

bool Engine::run(const Step& step, uint64_t chunk) {
  // A device may have yet to read what the host is about to overwrite there.
  if (step.to.is_scratch() && !scratch_.on_device() && call_->output.on_device()) channels_.drain();
  switch (step.kind) {
    case Step::kSend: return step.announces ? announce(step) : send(step, chunk);
    case Step::kReduce:
    case Step::kDecode: return reduce(step, chunk);
    case Step::kEncode: encode(step, chunk); break;
    case Step::kCopy: return copy(step, chunk);
    case Step::kLocalCopy: local_copy(step, chunk); break;
    default: return run_routed(step, chunk);
  }
  return true;
}

bool Engine::announce(const Step& step) {
  Channel& channel = channels_.channel(step.peers[0]);
  if (!channel.has_room()) return false;
  if (channel.last_reserved() % MismatchCheck::kBatch != 0) channel.cork_next();
  return channels_.signal(channel, header_of(0));
}

bool Engine::send(const Step& step, uint64_t chunk) {
  const bool may_zero_copy = !step.from.is_scratch() &&
                             (!step.overwritten_early || !call_->output.overlaps(call_->input[0]));
  // The root of a broadcast in place would only wait for its readers. Staging takes it no longer,
  // and lets it leave earlier.
  const bool is_idle =
      call_->desc.operation == Operation::kBroadcast && call_->output.overlaps(call_->input[0]);
  const BufferView& whole = step.from.area == Area::kInput ? call_->input[0] : call_->output;
  const ChunkLocation source = source_of(step, chunk);
  const ChannelSet::ZeroCopy zero_copy{
      may_zero_copy ? ChannelSet::ZeroCopy::kIfFaster : ChannelSet::ZeroCopy::kNever,
      is_idle ? 0 : whole.bytes, !lacks_tensor_scale(source)};
  const ChannelSet::Sent sent =
      channels_.send(step.peers, header_of(step.from.count), operand_at(source), zero_copy,
                     {&staging_, plan_->window});
  if (sent == ChannelSet::Sent::kZcopy) {
    for (const int peer : step.peers) {
      if (last_zero_copy_[peer] == 0) zero_copy_readers_.push_back(peer);
      last_zero_copy_[peer] = channels_.channel(peer).last_reserved();
    }
  }
  return sent != ChannelSet::Sent::kNo;
}

bool Engine::reduce(const Step& step, uint64_t chunk) {
  const ChunkLocation own = source_of(step, chunk);
  const Parts mine = parts_of(own);
  const auto partial = [&] {
    return Parts{BufferView{nullptr, bytes_of(partial_type_of(call_->desc.reduction), own.count)}};
  };
  while (operands_.size() < step.peers.size()) {
    const int peer = step.peers[operands_.size()];
    if (peer == ranks_.rank()) {
      operands_.push_back(mine);
    } else if (const Message* const message =
                   receive(step, peer, step.continues && operands_.empty() ? partial() : mine)) {
      operands_.push_back(message->parts);
    } else {
      return false;
    }
  }
  if (lacks_tensor_scale(own)) [[unlikely]] {
    const auto self = std::ranges::find(step.peers, ranks_.rank());
    if (self != step.peers.end()) operands_[self - step.peers.begin()] = operand_at(own);
  }
  const bool is_packed = step.from.area == Area::kPacked;
  channels_.reduce({plan_->prepared[step_].reduction,
                    {},
                    own.group_offset,
                    own.count,
                    nullptr,
                    stores_for(step),
                    plan_->prepared[step_].average,
                    is_packed && call_->desc.compression.rotates,
                    is_packed ? range_of_results() : std::nullopt},
                   step.continues ? operands_[0][0] : BufferView(),
                   std::span(operands_).subspan(step.continues ? 1 : 0),
                   parts_of(destination_of(step, chunk))[0]);
  operands_.clear();
  for (const int peer : step.peers) {
    if (peer != ranks_.rank()) channels_.consume(channels_.channel(peer));
  }
  return true;
}

bool Engine::copy(const Step& step, uint64_t chunk) {
  const Parts destination = parts_of(destination_of(step, chunk));
  const Message* const message = receive(step, step.peers[0], destination);
  if (message == nullptr) return false;
  for (size_t i = 0; i < kParts; ++i)
    channels_.copy(destination[i], message->parts[i], stores_for(step));
  channels_.consume(channels_.channel(step.peers[0]));
  return true;
}

void Engine::encode(const Step& step, uint64_t chunk) {
  const CollectiveDesc& desc = call_->desc;
  const Slice slice = plan_->schedule.chunk_of(step.from, chunk);
  if (slice.count == 0) return;
  const BufferView input = parts_of(source_of(step, chunk))[0];
  EncodeJob job{{}, encoding_of(slice.area, desc).element, input.data, slice.count};
  if (step.to.area == Area::kPacked) {
    const Parts packed = parts_of(destination_of(step, chunk));
    job.how = desc.compression;
    job.elements = packed[0].data;
    job.scales = packed[1].data;
  }
  job.is_result = slice.area == Area::kExact;
  // An operand of an average may carry the error of all ranks, and only the result has to fit.
  const bool is_unbounded = !job.is_result && desc.reduction.op == XFER_AVG && desc.feeds_back;
  job.decoded_type = is_unbounded ? XFER_FP32 : desc.reduction.output;
  job.key = random_key(call_->seed, (2 * ranks_.rank()) + (job.is_result ? 1 : 0));
  job.first = slice.first;
  if (call_->residual.bytes > 0)
    job.residual = call_->residual.data + (slice.first * sizeof(float));
  // The residual is added to an operand, so the next average divides it again.
  const int terms = job.is_result && desc.reduction.op == XFER_AVG ? ranks_.size() : 1;
  if (slice.area == Area::kPartial && desc.reduction.op == XFER_AVG)
    job.factor = Average::of(ranks_.size(), XFER_FP32).factor;
  job.weight = static_cast<float>(terms) / static_cast<float>(step.sharers) / job.factor;
  job.counts_rounding = job.is_result || !takes_op(desc.operation);
  channels_.run_kernel(input.device(), [&](Executor& executor) { executor.encode(job); });
}

void Engine::local_copy(const Step& step, uint64_t chunk) {
  const Parts source = parts_of(source_of(step, chunk));
  const Parts destination = parts_of(destination_of(step, chunk));
  if (source[0].data == destination[0].data) return;
  channels_.ring();  // Wake the peers first, so that they work during this copy.
  channels_.copy(destination[0], source[0], stores_for(step));
}

bool Engine::are_zero_copies_released() {
  for (; !zero_copy_readers_.empty(); zero_copy_readers_.pop_back()) {
    const int peer = zero_copy_readers_.back();
    if (!channels_.channel(peer).is_released(last_zero_copy_[peer])) return false;
    last_zero_copy_[peer] = 0;
  }
  return true;
}

MessageHeader Engine::header_of(uint64_t count) const {
  if (!has_varying_counts(call_->desc.operation)) return header_;
  Signature signature = Signature::from(header_);
  signature.count = count;
  return signature.header();
}

bool Engine::check_announcements(uint64_t most) {
  for (; !mismatch_check_.empty() && most-- > 0; mismatch_check_.pop()) {
    Channel& channel = channels_.channel(previous_rank_);
    if (is_straight_ && take_announcement(channel)) continue;
    const Message* const message = channel.peek();
    if (message == nullptr) {
      require_open(channel);
      return false;
    }
    if (differ(message->header, mismatch_check_.front())) {
      fail_mismatch(mismatch_check_.front(), previous_rank_, message->header);
    }
    require_sizes(*message, {}, previous_rank_);
    channels_.consume(channel);
  }
  return mismatch_check_.empty();
}

const Message* Engine::peek(const Step& step, int peer) {
  if (peer == previous_rank_ && !check_announcements()) return nullptr;
  Channel& channel = channels_.channel(peer);
  const Message* const message = channel.peek();
  if (message == nullptr) {
    require_open(channel);
    return nullptr;
  }
  const MessageHeader header = header_of(step.moved().count);
  if (differ(message->header, header)) fail_mismatch(header, peer, message->header);
  return message;
}

const Message* Engine::receive(const Step& step, int peer, const Parts& expected) {
  const Message* const message = peek(step, peer);
  if (message == nullptr) return nullptr;
  require_sizes(*message, expected, peer);
  Channel& channel = channels_.channel(peer);
  if (channels_.fetch(channel, step.kind == Step::kCopy ? expected[0] : BufferView()))
    return message;
  require_open(channel);
  return nullptr;
}

std::vector<int> Engine::awaited() {
  if (announcement_due_) return {previous_rank_};
  const Step* const step =
      pipeline_step_ < plan_->pipeline_steps ? &plan_->schedule.steps()[step_] : nullptr;
  const bool receiving = step != nullptr && !step->sends() && !is_relaying_;
  if (receiving && step->kind == Step::kSumRows) {
    const auto chunk = plan_->schedule.chunk_due(*step, pipeline_step_);
    const auto senders = row_mover_.senders(chunk.value_or(0));
    if (operands_.size() < senders.size()) return {senders[operands_.size()].rank};
  }
  std::vector<int> peers;
  for (const int peer : receiving ? step->peers.subspan(operands_.size()) : ranks_.everyone()) {
    if (peer == ranks_.rank()) continue;
    Channel* const channel = channels_.channel_if_connected(peer);
    if (receiving
            ? (peers.empty() && !is_straight_) || channel == nullptr || channel->peek() == nullptr
            : channel != nullptr && !channel->is_released(channel->last_reserved())) {
      peers.push_back(peer);
    }
  }
  return peers;
}

void Engine::look_for_mismatch() {
  const bool are_all_checked = check_announcements();
  channels_.ring();
  const Message* const message = channels_.channel(previous_rank_).peek();
  if (message == nullptr || !are_all_checked) return;
  // A peer that has finished this call may already have begun the next.
  const Signature theirs = Signature::from(message->header);
  const MessageHeader mine = header_of(theirs.count);
  if (theirs.call <= Signature::from(header_).call && message->header != mine) {
    fail_mismatch(mine, previous_rank_, message->header);
  }
}

void Engine::fail_mismatch(const MessageHeader& mine, int peer, const MessageHeader& theirs) {
  disputed_call_ = std::min(Signature::from(mine).call, Signature::from(theirs).call);
  throw mismatch(ranks_.rank(), Signature::from(mine), peer, Signature::from(theirs));
}

ChunkLocation Engine::source_of(const Step& step, uint64_t chunk) const {
  return chunk == 0 ? plan_->prepared[step_].from
                    : plan_->location_of(step.from, chunk, call_->desc);
}

ChunkLocation Engine::destination_of(const Step& step, uint64_t chunk) const {
  return chunk == 0 ? plan_->prepared[step_].to : plan_->location_of(step.to, chunk, call_->desc);
}

Parts Engine::parts_of(const ChunkLocation& location) const {
  const auto part = [&](size_t i) {
    if (location.bytes[i] == 0 || location.base == ChunkLocation::kMessage)
      return BufferView{nullptr, location.bytes[i]};
    const BufferView& written = location.base == ChunkLocation::kOutput ? call_->output : scratch_;
    return (location.base == ChunkLocation::kInput ? call_->input[i] : written)
        .slice(location.offsets[i], location.bytes[i]);
  };
  return {part(0), part(1)};
}

bool Engine::lacks_tensor_scale(const ChunkLocation& location) const {
  return plan_->scale_scratch_bytes > 0 && location.base == ChunkLocation::kInput &&
         location.offsets[1] > 0;
}

Parts Engine::operand_at(const ChunkLocation& location) {
  Parts parts = parts_of(location);
  if (lacks_tensor_scale(location)) [[unlikely]] {
    const BufferView joined = scratch_.slice(
        plan_->scratch_bytes(call_->desc) - plan_->scale_scratch_bytes, parts[1].bytes);
    const size_t groups = joined.bytes - kTensorScaleBytes;
    channels_.copy(joined.slice(0, kTensorScaleBytes), call_->input[1].slice(0, kTensorScaleBytes),
                   Stores::kCached);
    channels_.copy(joined.slice(kTensorScaleBytes, groups),
                   parts[1].slice(kTensorScaleBytes, groups), Stores::kCached);
    parts[1] = joined;
  }
  return parts;
}

// Only a sum over several ranks may overflow the output type.
std::optional<xfer_dtype> Engine::range_of_results() const {
  const CollectiveDesc& desc = call_->desc;
  if (takes_op(desc.operation) && desc.reduction.op == XFER_SUM && ranks_.size() > 1)
    return std::nullopt;
  return desc.reduction.output;
}

Stores Engine::stores_for(const Step& step) const {
  // In place, the output was just read and is still cached, unless it is larger than the input.
  const bool just_read =
      call_->output.bytes <= call_->input[0].bytes && call_->output.overlaps(call_->input[0]);
  const bool stream = call_->output.bytes >= settings_.streaming_size &&
                      step.stage_offset > plan_->forwarded_stage_offset && !just_read &&
                      !step.to.is_scratch();
  return stream ? Stores::kStreaming : Stores::kCached;
}

}  // namespace xfer::impl
