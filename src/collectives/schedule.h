#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace xfer::impl {

enum class Area : uint8_t { kInput, kOutput };

/// Elements of the call's input or output.
struct Slice {
  Area area = Area::kInput;
  uint64_t first = 0;
  uint64_t count = 0;
};

struct Step {
  enum Kind : uint8_t { kSend, kReduce, kCopy, kKeep };

  Kind kind = kSend;
  std::span<const int> peers;
  Slice from;  ///< What is sent or kept, or this rank's operand in a reduction.
  Slice to;
  /// For a send: an in-place call overwrites the slice without waiting for its readers.
  bool overwritten_early = false;
  /// How many ticks the step runs behind the first. See Engine.
  uint32_t lag = 0;

  uint64_t count() const { return kind == kSend ? from.count : to.count; }
};

/// One rank's part in a collective, written as if each message were sent whole; the engine cuts it
/// into chunks and overlaps them.
///
/// It is a series of rounds, each of sends and then the steps that receive. A message is received
/// in the round in which it is sent, into a slice of the same count.
class Schedule {
 public:
  void clear() {
    steps_.clear();
    round_ = 0;
  }

  Step& send(std::span<const int> peers, Slice from) {
    if (!steps_.empty()) round_ = steps_.back().lag;
    return steps_.emplace_back(Step{Step::kSend, peers, from, {}, false, round_});
  }

  /// Reduces the operands of `ranks`, in that order: `own` for this rank, a message for another.
  void reduce(std::span<const int> ranks, Slice own, Slice to) {
    steps_.push_back({Step::kReduce, ranks, own, to, false, round_ + 1});
  }

  /// Stores the message of the one peer.
  void copy(std::span<const int> peer, Slice to) {
    steps_.push_back({Step::kCopy, peer, {}, to, false, round_ + 1});
  }

  /// Copies within this rank, unless the call is in place and the elements are there already.
  void keep(Slice from, Slice to) {
    steps_.push_back({Step::kKeep, {}, from, to, false, round_ + 1});
  }

  /// Opens the first round with an empty message, for which the peer has no step.
  void announce(std::span<const int> peer) { steps_.insert(steps_.begin(), {Step::kSend, peer}); }

  bool first_round_has(bool sending, int peer) const {
    return std::ranges::any_of(steps_, [&](const Step& step) {
      return (step.kind == Step::kSend) == sending && step.lag == (sending ? 0U : 1U) &&
             std::ranges::find(step.peers, peer) != step.peers.end();
    });
  }

  std::span<const Step> steps() const { return steps_; }

 private:
  std::vector<Step> steps_;
  uint32_t round_ = 0;
};

}  // namespace xfer::impl
