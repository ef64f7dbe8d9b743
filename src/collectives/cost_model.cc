#include "collectives/cost_model.h"

#include <algorithm>

#include "collectives/algorithms/all_reduce.h"
#include "collectives/algorithms/rooted.h"

namespace xfer::impl {
namespace {

using enum Algorithm;

constexpr double kOperandByte = 0.03;  // A kernel's work on an operand, or on its result.

/// A larger result does not stay in the cache.
constexpr double kCacheBytes = 16 * kMiB;

/// Counts that vary are not known alike to all ranks, so those calls are priced at this one.
constexpr uint64_t kTypicalCount = 1 << 16;

struct Link {
  double latency;  // A message's way, and the wait for the slowest rank.
  double message;  // Handling one on both sides.
  double byte;
};

constexpr Link kSharedMemory{1000, 40, 0.08};
constexpr Link kNetwork{20'000, 4000, 0.8};

/// A team, and what joins it.
struct Level {
  double round(double messages) const { return link.latency + (messages * link.message); }
  double others() const { return members - 1; }
  /// What a byte costs while all members send at once.
  double shared_byte() const { return link.byte * sharing; }

  int members;
  Link link;
  double sharing = 1;  // How many members' bytes go through one link.
};

struct Bytes {
  double operand;
  double partial;
  double result;
  double chunk;
};

double cost_of_all_reduce(Algorithm algorithm, const Level& level, const Bytes& bytes) {
  const double n = level.members;
  if (algorithm == kTree) {
    return all_reduce_rounds(kTree, level.members) *
           (level.round(1) + (bytes.partial * (level.shared_byte() + (4 * kOperandByte))));
  }
  const double reduce_all = (level.others() * bytes.operand * level.shared_byte()) +
                            (((n * bytes.operand) + bytes.result) * kOperandByte);
  if (algorithm == kOneShot) return level.round(level.others()) + reduce_all;
  const double collect = level.others() / n * bytes.result * (level.shared_byte() + kOperandByte);
  // The second round waits for a first chunk, and what is passed on cannot bypass the cache.
  const double delay = std::min(bytes.result / n, bytes.chunk) * kSharedMemory.byte;
  const double write_back = bytes.result > kCacheBytes ? bytes.result / n * kSharedMemory.byte : 0;
  return (2 * level.round(level.others())) + (reduce_all / n) + collect + delay + write_back;
}

double cost_of_reduce(Algorithm algorithm, Level level, const Bytes& bytes) {
  // The root's link sets the pace, and its part is that of any member in an all-reduce.
  if (algorithm == kOneShot) level.sharing = 1;
  // Two shots spare it only arithmetic, and load every other link to do so.
  if (algorithm == kTwoShot) level.sharing *= 1.25;
  if (algorithm != kTree) return cost_of_all_reduce(algorithm, level, bytes);
  return tree_depth(level.members) *
         (level.round(1) + (bytes.partial * (level.shared_byte() + (4 * kOperandByte))));
}

double cost_of_broadcast(Algorithm algorithm, const Level& level, const Bytes& sizes) {
  const double bytes = sizes.result;
  if (algorithm == kOneShot) {
    return level.round(level.others()) + (level.others() * bytes * level.link.byte);
  }
  if (algorithm == kTree) {
    return tree_depth(level.members) * (level.round(1) + (bytes * level.shared_byte()));
  }
  return (level.others() * (level.round(1) + (std::min(bytes, sizes.chunk) * level.link.byte))) +
         (bytes * level.shared_byte());
}

}  // namespace

double cost_of(const Method& method, const Shape& shape, const Topology& ranks,
               uint64_t chunk_bytes) {
  const uint64_t count = has_varying_counts(shape.operation) ? kTypicalCount : shape.count;
  const Reduction& reduction = shape.reduction;
  Bytes bytes{static_cast<double>(reduction.input.bytes(count)),
              static_cast<double>(bytes_of(partial_type_of(reduction), count)),
              static_cast<double>(bytes_of(reduction.output, count)),
              static_cast<double>(chunk_bytes)};

  const int size = ranks.size();
  const double mates = ranks.largest_host();
  const Level hosts{ranks.hosts(), kNetwork};
  Level level = ranks.hosts() == 1 ? Level{size, kSharedMemory}
                                   : Level{size, kNetwork, mates * (size - mates) / (size - 1)};
  double within_host = 0;
  if (method.by_host) {
    const Level host{ranks.largest_host(), kSharedMemory};
    within_host = (2 * host.round(host.others())) +
                  ((bytes.operand + bytes.result) * (kSharedMemory.byte + kOperandByte));
    if (method.keeps_order) {
      // A host takes in its share of all other ranks' operands, and the other hosts' results.
      const double crossing =
          ((size - ranks.smallest_host()) * bytes.operand) + (hosts.others() * bytes.result);
      return within_host + level.round(level.others()) + hosts.round(hosts.others()) +
             (crossing / hosts.members * kNetwork.byte) +
             (bytes.operand * size * kOperandByte / ranks.hosts());
    }
    level = hosts;
    if (takes_op(shape.operation)) bytes.operand = bytes.partial;
  }

  switch (shape.operation) {
    case Operation::kBarrier: return within_host + (tree_depth(level.members) * level.round(1));
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce:
      return within_host + cost_of_all_reduce(method.algorithm, level, bytes);
    case Operation::kReduce: return within_host + cost_of_reduce(method.algorithm, level, bytes);
    case Operation::kBroadcast:
      return within_host + cost_of_broadcast(method.algorithm, level, bytes);
    default:
      // A part for each rank on another host crosses: once, or once for each rank of this one.
      return within_host + level.round(level.others()) +
             ((size - mates) * (method.by_host ? 1 : mates) * bytes.operand * kNetwork.byte);
  }
}

}  // namespace xfer::impl
