#include "collectives/engine.h"

#include <algorithm>

namespace xfer::impl {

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
    plan_.make(call, ranks_, budget_, settings_.algorithm);
    planned_ = call.shape;
  }
  call_ = &call;
  label_ = signature.label();
  announcement_due_ = plan_.expects_announcement;
  tick_ = 0;
  step_ = 0;
}

Progress Engine::advance() {
  const std::span<const Step> steps = plan_.schedule.steps();
  Progress progress = Progress::kStalled;
  if (announcement_due_) {
    check_neighbour();
    if (neighbour_.full()) {
      lane_.ring();
      return progress;
    }
    neighbour_.push(label_);
    announcement_due_ = false;
  }
  if (tick_ < plan_.ticks) {
    for (; step_ < steps.size() && steps[step_].lag <= tick_; ++step_) {
      if (!run(steps[step_], tick_ - steps[step_].lag)) {
        lane_.drain();
        lane_.ring();
        return progress;
      }
      progress = Progress::kMoved;
    }
    step_ = 0;
    if (++tick_ < plan_.ticks) {
      lane_.settle();
      // Ringing waits for this rank's stores to land, so a short call puts it off until it stalls.
      if (tick_ > 1) lane_.ring();
      return Progress::kMoved;
    }
  }
  lane_.drain();
  lane_.ring();
  return loans_returned() ? Progress::kDone : progress;
}

bool Engine::run(const Step& step, uint64_t chunk) {
  // An empty slice still makes one message, which carries the signature.
  if (chunk > 0 && chunk * plan_.chunk >= step.count()) return true;
  switch (step.kind) {
    case Step::kSend: return send(step, chunk_of(step.from, chunk));
    case Step::kReduce: return reduce(step, chunk_of(step.from, chunk), chunk_of(step.to, chunk));
    case Step::kCopy: return copy(step, chunk_of(step.to, chunk));
    case Step::kKeep: keep(step, chunk_of(step.from, chunk), chunk_of(step.to, chunk)); break;
  }
  return true;
}

bool Engine::send(const Step& step, const Slice& from) {
  const bool may_lend = !step.overwritten_early || !call_->output.overlaps(call_->input[0]);
  const Lane::Sent sent = lane_.send(step.peers, label_of(step.count()), parts_of(from), may_lend,
                                     {staging_, plan_.window});
  if (sent == Lane::Sent::kLent) {
    for (const int peer : step.peers) {
      if (last_loan_[peer] == 0) borrowers_.push_back(peer);
      last_loan_[peer] = lane_.channel(peer).last_reserved();
    }
  }
  return sent != Lane::Sent::kNo;
}

bool Engine::reduce(const Step& step, const Slice& own, const Slice& to) {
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
  const Reduction& reduction = call_->shape.reduction;
  lane_.reduce({reduction,
                {},
                reduction.input.offset_in_group(own.first),
                own.count,
                nullptr,
                stores_for(step)},
               operands_, parts_of(to)[0]);
  operands_.clear();
  for (const int peer : step.peers) {
    if (peer != ranks_.rank()) lane_.consume(lane_.channel(peer));
  }
  return true;
}

bool Engine::copy(const Step& step, const Slice& to) {
  const Parts destination = parts_of(to);
  const Message* const message = receive(step, step.peers[0], destination);
  if (message == nullptr) return false;
  lane_.copy(destination[0], message->parts[0], stores_for(step));
  lane_.consume(lane_.channel(step.peers[0]));
  return true;
}

void Engine::keep(const Step& step, const Slice& from, const Slice& to) {
  const Buffer source = parts_of(from)[0];
  const Buffer destination = parts_of(to)[0];
  if (source.data == destination.data) return;
  // Peers need not sleep through this copy.
  if (source.bytes >= 16 * kKiB) lane_.ring();
  lane_.copy(destination, source, stores_for(step));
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
    if (message == nullptr) return false;
    if (message->label != neighbour_.front()) {
      fail_mismatch(neighbour_.front(), previous_rank_, message->label);
    }
    lane_.consume(channel);
  }
  return true;
}

const Message* Engine::receive(const Step& step, int peer, const Parts& expected) {
  if (peer == previous_rank_ && !check_neighbour()) return nullptr;
  const Message* const message = lane_.channel(peer).peek();
  if (message == nullptr) return nullptr;
  const Label label = label_of(step.count());
  if (message->label != label) fail_mismatch(label, peer, message->label);
  if (message->parts[0].bytes != expected[0].bytes ||
      message->parts[1].bytes != expected[1].bytes) {
    throw Error(XFER_PEER_FAILED, fmt::format("rank {} sent a chunk of the wrong size", peer),
                {peer});
  }
  return message;
}

std::vector<int> Engine::awaited() {
  if (announcement_due_) return {previous_rank_};
  const Step* const step = tick_ < plan_.ticks ? &plan_.schedule.steps()[step_] : nullptr;
  const bool receiving = step != nullptr && step->kind != Step::kSend;
  std::vector<int> peers;
  for (const int peer : receiving ? step->peers : ranks_.everyone()) {
    if (peer == ranks_.rank()) continue;
    Channel& channel = lane_.channel(peer);
    if (receiving ? channel.peek() == nullptr : !channel.is_released(channel.last_reserved())) {
      peers.push_back(peer);
    }
  }
  return peers;
}

void Engine::look_for_mismatch() {
  const bool neighbour_is_checked = check_neighbour();
  lane_.ring();
  const uint64_t call = Signature::from(label_).call;
  for (const int peer : ranks_.others()) {
    const Message* const message = lane_.channel(peer).peek();
    if (message == nullptr || (peer == previous_rank_ && !neighbour_is_checked)) continue;
    // A peer that has finished this call may well have begun the next.
    const Signature theirs = Signature::from(message->label);
    const Label mine = label_of(theirs.count);
    if (theirs.call <= call && message->label != mine) fail_mismatch(mine, peer, message->label);
  }
}

void Engine::fail_mismatch(const Label& mine, int peer, const Label& theirs) {
  disputed_call_ = std::min(Signature::from(mine).call, Signature::from(theirs).call);
  throw mismatch(ranks_.rank(), Signature::from(mine), peer, Signature::from(theirs));
}

Slice Engine::chunk_of(const Slice& slice, uint64_t chunk) const {
  const uint64_t done = chunk * plan_.chunk;
  return {slice.area, slice.first + done, std::min(plan_.chunk, slice.count - done)};
}

Parts Engine::parts_of(const Slice& slice) const {
  if (slice.count == 0) return {};
  const Reduction& reduction = call_->shape.reduction;
  if (slice.area == Area::kOutput) {
    return {call_->output.slice(bytes_of(reduction.output, slice.first),
                                bytes_of(reduction.output, slice.count))};
  }
  // Quantized data travels from the start of a group.
  const Encoding& input = reduction.input;
  const uint32_t lead = input.offset_in_group(slice.first);
  const uint64_t first = slice.first - lead;
  const uint64_t count = slice.count + lead;
  return {call_->input[0].slice(input.element_bytes(first), input.element_bytes(count)),
          call_->input[1].slice(input.scale_bytes(first), input.scale_bytes(count))};
}

Stores Engine::stores_for(const Step& step) const {
  // In place, the lines are in the cache already, having just been read, unless more is gathered.
  const bool just_read =
      call_->output.bytes <= call_->input[0].bytes && call_->output.overlaps(call_->input[0]);
  const bool stream = call_->output.bytes >= settings_.streaming_size &&
                      step.lag > plan_.forwarded_lag && !just_read;
  return stream ? Stores::kStreaming : Stores::kCached;
}

}  // namespace xfer::impl
