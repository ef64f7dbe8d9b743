#include "collectives/engine.h"

#include <algorithm>

namespace xfer::impl {
namespace {

/// For a message that is needed and has not come: throws if it never will.
void require_open(const Channel& channel) {
  if (const Error* const end = channel.end()) throw Error(*end);
}

/// Where operator!= would call memcmp.
bool differ(const Label& a, const Label& b) {
  return ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3])) != 0;
}

void require_sizes(const Message& message, const Parts& expected, int peer) {
  if (message.parts[0].bytes != expected[0].bytes || message.parts[1].bytes != expected[1].bytes) {
    throw Error(XFER_PEER_FAILED, fmt::format("rank {} sent a chunk of the wrong size", peer),
                {peer});
  }
}

}  // namespace

Engine::Engine(const Topology& ranks, const Settings& settings, const Budget& budget, Lane& lane,
               Buffer staging)
    : ranks_(ranks),
      settings_(settings),
      budget_(budget),
      lane_(lane),
      staging_(staging, ranks.size() * Outbox::kCells),
      previous_rank_(ranks.after(-1)),
      last_loan_(ranks.size()) {
  operands_.reserve(ranks.size());
  borrowers_.reserve(ranks.size());
}

void Engine::start(const Call& call, const Signature& signature) {
  if (planned_ != call.shape || has_varying_counts(call.shape.operation)) {
    planned_.reset();
    method_ = choose_method(call.shape, ranks_, settings_, budget_);
    plan_.make(call, ranks_, budget_, method_);
    planned_ = call.shape;
  }
  if (const uint64_t elements = plan_.schedule.scratch_size(); elements > 0) {
    // Encoding reads the input and the residual, and so is done where they are.
    const bool encodes = call.shape.compression.is_on() && call.input[0].bytes > 0;
    scratch_ = lane_.partials((encodes ? call.input[0] : call.output).device(),
                              2 * bytes_of(partial_type_of(call.shape.reduction), elements));
  }
  call_ = &call;
  label_ = signature.label();
  announcement_due_ = plan_.expects_announcement;
  tick_ = 0;
  step_ = 0;
}

Progress Engine::advance() {
  const std::span<const Step> steps = plan_.schedule.steps();
  Progress progress = lane_.flush() ? Progress::kMoved : Progress::kStalled;
  if (announcement_due_) {
    if (neighbour_.is_due()) check_neighbour();
    if (neighbour_.full()) {
      lane_.ring();
      return progress;
    }
    neighbour_.push(label_);
    announcement_due_ = false;
  }
  while (tick_ < plan_.ticks) {
    for (; step_ < steps.size() && steps[step_].lag <= tick_; ++step_) {
      const std::optional<uint64_t> chunk = plan_.schedule.chunk_due(steps[step_], tick_);
      if (chunk && !run(steps[step_], *chunk)) {
        lane_.drain();
        lane_.ring();
        return progress;
      }
      progress = Progress::kMoved;
    }
    step_ = 0;
    if (++tick_ < plan_.ticks) {
      lane_.settle();
      lane_.ring();
      // Between chunks, the caller looks out for a failure.
      if (!plan_.is_one_chunk) return Progress::kMoved;
    }
  }
  lane_.drain();
  lane_.ring();
  return loans_returned() && lane_.is_flushed() ? Progress::kDone : progress;
}

bool Engine::run(const Step& step, uint64_t chunk) {
  // A device may have yet to read what the host is about to overwrite there.
  if (step.to.is_scratch() && !scratch_.on_device() && call_->output.on_device()) lane_.drain();
  switch (step.kind) {
    case Step::kSend: return step.announces ? announce(step) : send(step, chunk);
    case Step::kReduce:
    case Step::kDecode: return reduce(step, chunk);
    case Step::kEncode: encode(step, chunk); break;
    case Step::kCopy: return copy(step, chunk);
    case Step::kKeep: keep(step, chunk); break;
  }
  return true;
}

bool Engine::announce(const Step& step) {
  Channel& channel = lane_.channel(step.peers[0]);
  if (!channel.has_room()) return false;
  if (channel.last_reserved() % NeighbourCheck::kBatch != 0) channel.let_next_linger();
  return lane_.signal(channel, label_of(0));
}

bool Engine::send(const Step& step, uint64_t chunk) {
  const bool may_lend = !step.from.is_scratch() &&
                        (!step.overwritten_early || !call_->output.overlaps(call_->input[0]));
  const Lane::Sent sent =
      lane_.send(step.peers, label_of(step.from.count), parts_of(source_of(step, chunk)), may_lend,
                 {staging_, plan_.window});
  if (sent == Lane::Sent::kLent) {
    for (const int peer : step.peers) {
      if (last_loan_[peer] == 0) borrowers_.push_back(peer);
      last_loan_[peer] = lane_.channel(peer).last_reserved();
    }
  }
  return sent != Lane::Sent::kNo;
}

bool Engine::reduce(const Step& step, uint64_t chunk) {
  const Spot own = source_of(step, chunk);
  const Parts mine = parts_of(own);
  while (operands_.size() < step.peers.size()) {
    const int peer = step.peers[operands_.size()];
    if (peer == ranks_.rank()) {
      operands_.push_back(mine);
    } else if (const Message* const message = receive(step, peer, mine)) {
      operands_.push_back(message->parts);
    } else {
      return false;
    }
  }
  const bool is_packed = step.from.area == Area::kPacked;
  lane_.reduce({plan_.prepared[step_].reduction,
                {},
                own.lead,
                own.count,
                nullptr,
                stores_for(step),
                plan_.prepared[step_].average,
                is_packed && call_->shape.compression.rotates,
                is_packed ? range_of_results() : std::nullopt},
               operands_, parts_of(destination_of(step, chunk))[0]);
  operands_.clear();
  for (const int peer : step.peers) {
    if (peer != ranks_.rank()) lane_.consume(lane_.channel(peer));
  }
  return true;
}

bool Engine::copy(const Step& step, uint64_t chunk) {
  const Parts destination = parts_of(destination_of(step, chunk));
  const Message* const message = receive(step, step.peers[0], destination);
  if (message == nullptr) return false;
  for (size_t i = 0; i < kParts; ++i)
    lane_.copy(destination[i], message->parts[i], stores_for(step));
  lane_.consume(lane_.channel(step.peers[0]));
  return true;
}

void Engine::encode(const Step& step, uint64_t chunk) {
  const Shape& shape = call_->shape;
  const Slice slice = plan_.schedule.chunk_of(step.from, chunk);
  if (slice.count == 0) return;
  const Buffer input = parts_of(source_of(step, chunk))[0];
  EncodeJob job{{}, encoding_of(slice.area, shape).element, input.data, slice.count};
  if (step.to.area == Area::kPacked) {
    const Parts packed = parts_of(destination_of(step, chunk));
    job.how = shape.compression;
    job.elements = packed[0].data;
    job.scales = packed[1].data;
  }
  job.is_result = slice.area == Area::kExact;
  // An operand of an average may carry the error of all ranks, and only the result has to fit.
  const bool is_unbounded = !job.is_result && shape.reduction.op == XFER_AVG && shape.feeds_back;
  job.decoded_type = is_unbounded ? XFER_FP32 : shape.reduction.output;
  job.key = random_key(call_->seed, (2 * ranks_.rank()) + (job.is_result ? 1 : 0));
  job.first = slice.first;
  if (call_->residual.bytes > 0)
    job.residual = call_->residual.data + (slice.first * sizeof(float));
  // The residual is an operand, and so is divided again with the next average.
  const int terms = job.is_result && shape.reduction.op == XFER_AVG ? ranks_.size() : 1;
  if (slice.area == Area::kPartial && shape.reduction.op == XFER_AVG)
    job.factor = Average::of(ranks_.size(), XFER_FP32).factor;
  job.weight = static_cast<float>(terms) / static_cast<float>(step.sharers) / job.factor;
  job.counts_rounding = job.is_result || !takes_op(shape.operation);
  lane_.encode(job, input.device());
}

void Engine::keep(const Step& step, uint64_t chunk) {
  const Parts source = parts_of(source_of(step, chunk));
  const Parts destination = parts_of(destination_of(step, chunk));
  if (source[0].data == destination[0].data) return;
  lane_.ring();  // Peers need not sleep through this copy.
  lane_.copy(destination[0], source[0], stores_for(step));
}

bool Engine::loans_returned() {
  for (; !borrowers_.empty(); borrowers_.pop_back()) {
    const int peer = borrowers_.back();
    if (!lane_.channel(peer).is_released(last_loan_[peer])) return false;
    last_loan_[peer] = 0;
  }
  return true;
}

Label Engine::label_of(uint64_t count) const {
  if (!has_varying_counts(call_->shape.operation)) return label_;
  Signature signature = Signature::from(label_);
  signature.count = count;
  return signature.label();
}

bool Engine::check_neighbour() {
  for (; !neighbour_.empty(); neighbour_.pop()) {
    Channel& channel = lane_.channel(previous_rank_);
    const Message* const message = channel.peek();
    if (message == nullptr) {
      require_open(channel);
      return false;
    }
    if (differ(message->label, neighbour_.front())) {
      fail_mismatch(neighbour_.front(), previous_rank_, message->label);
    }
    require_sizes(*message, {}, previous_rank_);
    lane_.consume(channel);
  }
  return true;
}

const Message* Engine::receive(const Step& step, int peer, const Parts& expected) {
  if (peer == previous_rank_ && !check_neighbour()) return nullptr;
  Channel& channel = lane_.channel(peer);
  if (const Message* const message = channel.peek()) {
    const Label label = label_of(step.moved().count);
    if (differ(message->label, label)) fail_mismatch(label, peer, message->label);
    require_sizes(*message, expected, peer);
    if (lane_.fetch(channel, step.kind == Step::kCopy ? expected[0] : Buffer())) return message;
  }
  require_open(channel);
  return nullptr;
}

std::vector<int> Engine::awaited() {
  if (announcement_due_) return {previous_rank_};
  const Step* const step = tick_ < plan_.ticks ? &plan_.schedule.steps()[step_] : nullptr;
  const bool receiving = step != nullptr && step->kind != Step::kSend;
  std::vector<int> peers;
  for (const int peer : receiving ? step->peers.subspan(operands_.size()) : ranks_.everyone()) {
    if (peer == ranks_.rank()) continue;
    Channel* const channel = lane_.channel_if_connected(peer);
    if (receiving ? peers.empty() || channel == nullptr || channel->peek() == nullptr
                  : channel != nullptr && !channel->is_released(channel->last_reserved())) {
      peers.push_back(peer);
    }
  }
  return peers;
}

void Engine::look_for_mismatch() {
  const bool neighbour_is_checked = check_neighbour();
  lane_.ring();
  const Message* const message = lane_.channel(previous_rank_).peek();
  if (message == nullptr || !neighbour_is_checked) return;
  // A peer that has finished this call may well have begun the next.
  const Signature theirs = Signature::from(message->label);
  const Label mine = label_of(theirs.count);
  if (theirs.call <= Signature::from(label_).call && message->label != mine) {
    fail_mismatch(mine, previous_rank_, message->label);
  }
}

void Engine::fail_mismatch(const Label& mine, int peer, const Label& theirs) {
  disputed_call_ = std::min(Signature::from(mine).call, Signature::from(theirs).call);
  throw mismatch(ranks_.rank(), Signature::from(mine), peer, Signature::from(theirs));
}

Spot Engine::source_of(const Step& step, uint64_t chunk) const {
  return chunk == 0 ? plan_.prepared[step_].from : plan_.spot_of(step.from, chunk, call_->shape);
}

Spot Engine::destination_of(const Step& step, uint64_t chunk) const {
  return chunk == 0 ? plan_.prepared[step_].to : plan_.spot_of(step.to, chunk, call_->shape);
}

Parts Engine::parts_of(const Spot& spot) const {
  const auto part = [&](size_t i) {
    if (spot.bytes[i] == 0 || spot.base == Spot::kMessage) return Buffer{nullptr, spot.bytes[i]};
    const Buffer& written = spot.base == Spot::kOutput ? call_->output : scratch_;
    return (spot.base == Spot::kInput ? call_->input[i] : written)
        .slice(spot.offsets[i], spot.bytes[i]);
  };
  return {part(0), part(1)};
}

// Only a true sum may overflow.
std::optional<xfer_dtype> Engine::range_of_results() const {
  const Shape& shape = call_->shape;
  if (takes_op(shape.operation) && shape.reduction.op == XFER_SUM && ranks_.size() > 1)
    return std::nullopt;
  return shape.reduction.output;
}

Stores Engine::stores_for(const Step& step) const {
  // In place, the lines are in the cache already, having just been read, unless more is gathered.
  const bool just_read =
      call_->output.bytes <= call_->input[0].bytes && call_->output.overlaps(call_->input[0]);
  const bool stream = call_->output.bytes >= settings_.streaming_size &&
                      step.lag > plan_.forwarded_lag && !just_read && !step.to.is_scratch();
  return stream ? Stores::kStreaming : Stores::kCached;
}

}  // namespace xfer::impl
