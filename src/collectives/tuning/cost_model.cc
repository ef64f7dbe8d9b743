#include "collectives/tuning/cost_model.h"

#include <algorithm>

#include "collectives/algorithms/all_reduce.h"
#include "collectives/algorithms/relay_host_groups.h"
#include "collectives/algorithms/rooted.h"

namespace xfer::impl {
namespace {

using enum Algorithm;

/// Ranks do not all know the same counts in a call whose counts vary, so its cost assumes this one.
constexpr uint64_t kTypicalCount = 1 << 16;

/// The nanoseconds that some rounds take for one tile, on the busiest rank.
struct Cost {
  Cost operator+(const Cost& other) const {
    return {alone + other.alone, work + other.work, wire + other.wire};
  }
  Cost operator*(double times) const { return {alone * times, work * times, wire * times}; }

  double alone = 0;  ///< Elapsed time, if nothing overlaps it.
  double work = 0;   ///< CPU time.
  double wire = 0;   ///< Time on the host's link.
};

/// A team's size, and the kind of link between its members.
struct Level {
  /// A round in which a rank sends and receives `messages` of `bytes` each, and its kernels touch
  /// `operands` bytes.
  Cost round(double messages, double bytes, double operands = 0) const {
    const double own = (messages * link.message) + (messages * bytes * link.byte);
    const double wire = messages * (bytes + kHeaderBytes) * sharing * link.wire;
    const double kernel = operands * kOperandByteCost;
    // Sending overlaps the wire once the first message is made. Receiving does not: it goes in rank
    // order, and some rank's first operand is the last to come.
    const double first = messages > 0 ? own / 2 / messages : 0;
    return {link.latency + std::max(own / 2, first + wire) + (own / 2) + kernel, own + kernel,
            wire};
  }
  double others() const { return members - 1; }

  int members;
  LinkCosts link;
  double sharing = 1;  // How many members' bytes go through one link.
};

/// The sizes of a tile, or of a rail's share of a tile.
struct Bytes {
  Bytes operator/(double parts) const { return {operand / parts, partial / parts, result / parts}; }

  double operand;
  double partial;
  double result;
};

Cost cost_of_pairwise(Algorithm algorithm, const Level& level, const Bytes& bytes) {
  const int core = power_of_two_in(level.members);
  Cost cost;
  if (core < level.members) {
    // A link carries one way in each of these two rounds.
    cost = level.round(1, bytes.operand, 3 * bytes.partial) + level.round(1, bytes.result);
    cost.wire /= 2;
  }
  for (int parts = 2; parts <= core; parts *= 2) {
    const Bytes part = bytes / (algorithm == kTree ? 1 : parts);
    cost = cost + level.round(1, part.partial, 3 * part.partial);
    if (algorithm == kHalving) cost = cost + level.round(1, part.result);
  }
  return cost;
}

Cost cost_of_all_reduce(Algorithm algorithm, const Level& level, const Bytes& bytes) {
  if (algorithm > kTwoShot) return cost_of_pairwise(algorithm, level, bytes);
  const Bytes part = bytes / (algorithm == kOneShot ? 1 : level.members);
  Cost cost =
      level.round(level.others(), part.operand, (level.members * part.operand) + part.result);
  if (algorithm == kOneShot) return cost;
  // The second round waits for a first chunk.
  cost.alone += part.result * kSharedMemoryCosts.byte;
  return cost + level.round(level.others(), part.result, level.others() * part.result);
}

Cost cost_of_reduce(Algorithm algorithm, Level level, const Bytes& bytes) {
  if (algorithm == kTree) {
    return level.round(1, bytes.partial, 3 * bytes.partial) * tree_depth(level.members);
  }
  // The root's link is the bottleneck, and the root does as much as any member of an all-reduce.
  if (algorithm == kOneShot) level.sharing = 1;
  // two_shot saves the root only arithmetic, and loads every other link to do so.
  if (algorithm == kTwoShot) level.sharing *= 1.25;
  return cost_of_all_reduce(algorithm, level, bytes);
}

Cost cost_of_broadcast(Algorithm algorithm, Level level, double bytes) {
  if (algorithm != kTree) level.sharing = 1;
  if (algorithm == kOneShot) return level.round(level.others(), bytes);
  // Each member has one round's work, however many rounds the data takes to reach the last.
  Cost cost = level.round(algorithm == kTree ? std::min(2.0, level.others()) : 1, bytes);
  cost.alone *= algorithm == kTree ? binary_tree_depth(level.members) : level.others();
  return cost;
}

/// Estimates the cost of one tile of a call under one algorithm.
class CostEstimator {
 public:
  CostEstimator(const AlgorithmChoice& choice, const CollectiveDesc& desc, const Topology& ranks,
                const Bytes& tile)
      : choice_(choice),
        desc_(desc),
        ranks_(ranks),
        tile_(tile),
        host_{ranks.largest_host(), kSharedMemoryCosts} {}

  Cost of_tile() const {
    switch (desc_.operation) {
      case Operation::kBarrier:
        return (choice_.by_host ? host_.round(host_.others(), 0) * 2 : Cost()) +
               (across(1).round(1, 0) * tree_depth(across(1).members));
      case Operation::kAllReduce:
      case Operation::kQuantAllReduce: return of_all_reduce();
      case Operation::kReduce:
        return !choice_.by_host ? cost_of_reduce(choice_.algorithm, across(1), tile_)
                                : local_reduce(tile_) +
                                      cost_of_reduce(choice_.algorithm, across(1), summed(tile_));
      case Operation::kBroadcast:
        return cost_of_broadcast(choice_.algorithm, across(1), tile_.result) +
               (choice_.by_host ? host_.round(1, tile_.result) : Cost());
      default: return of_parts();
    }
  }

 private:
  /// The team that runs the algorithm. By host, `rails` such teams run in parallel.
  Level across(int rails) const {
    const int size = ranks_.size();
    if (ranks_.hosts() == 1) return host_;
    if (choice_.by_host) return {ranks_.hosts(), kNetworkCosts, static_cast<double>(rails)};
    const double local_ranks = host_.members;
    return {size, kNetworkCosts, local_ranks * (size - local_ranks) / (size - 1)};
  }

  Cost local_reduce(const Bytes& bytes) const {
    return host_.round(host_.others(), bytes.operand,
                       (host_.members * bytes.operand) + bytes.partial);
  }
  static Bytes summed(const Bytes& bytes) { return {bytes.partial, bytes.partial, bytes.result}; }

  Cost of_all_reduce() const {
    const int rails = choice_.chunks_in_a_tile(desc_, ranks_);
    if (!choice_.by_host) return cost_of_all_reduce(choice_.algorithm, across(1), tile_);
    const Bytes share = tile_ / rails;
    const Cost local_all_gather = host_.round(rails, share.result);
    if (!choice_.keeps_order) {
      return local_reduce(share) +
             cost_of_all_reduce(choice_.algorithm, across(rails), summed(share)) + local_all_gather;
    }
    if (choice_.is_chain())
      return local_reduce(share) + of_chain(across(rails), share) + local_all_gather;
    // Each rail takes in its piece of all ranks' operands, and the other hosts' results.
    const Bytes piece = share / ranks_.hosts();
    const Level rail = across(rails);
    return rail.round(ranks_.size() - ranks_.smallest_host(), piece.operand,
                      ranks_.size() * piece.operand) +
           rail.round(rail.others(), piece.result) + local_all_gather;
  }

  /// Partial results pass along the hosts, and then the results do.
  Cost of_chain(const Level& rails, const Bytes& share) const {
    const auto forth = [&](const Level& level) {
      return level.round(1, share.partial, (host_.members * share.operand) + (2 * share.partial));
    };
    const Cost back = rails.round(1, share.result);
    Cost cost = forth(rails) + back;
    // The hosts at the ends send less than the others, which leaves the network to other traffic.
    // So the average link counts as much as the busiest.
    const double busiest = rails.members == 2 ? std::max(forth(rails).wire, back.wire) : cost.wire;
    cost.wire = (busiest + (cost.wire * rails.others() / rails.members)) / 2;
    // A rail's message moves on while those of the other rails are still on the link.
    const Level one{rails.members, rails.link};
    cost.alone = cost.wire + (rails.others() * (forth(one) + one.round(1, share.result)).alone);
    return cost;
  }

  /// Here a tile is a chunk of each rank's part.
  Cost of_parts() const {
    const Level level = across(host_.members);
    const bool reduces = takes_op(desc_.operation);
    if (choice_.algorithm == kTree) {
      Cost cost;
      for (int held = 1; held < level.members; held *= 2) {
        cost = cost + level.round(1, std::min(held, level.members - held) * tile_.result);
      }
      return cost;
    }
    const double operands = reduces ? ranks_.size() * tile_.operand : 0;
    if (!choice_.by_host) return level.round(level.others(), tile_.operand, operands);
    Cost cost = level.round(level.others(), reduces ? tile_.partial : tile_.operand) +
                host_.round(ranks_.size() - ranks_.hosts(), tile_.operand, operands);
    cost.alone += (RelayHostGroups(ranks_).count() - 1) * level.link.latency;
    return cost;
  }

  const AlgorithmChoice& choice_;
  const CollectiveDesc& desc_;
  const Topology& ranks_;
  Bytes tile_;
  Level host_;
};

}  // namespace

double cost_of(const AlgorithmChoice& choice, const CollectiveDesc& desc, const Topology& ranks,
               const StagingLayout& layout) {
  const Operation operation = desc.operation;
  const Reduction& reduction = desc.reduction;
  const uint64_t count = has_varying_counts(operation) ? kTypicalCount : desc.count;
  const bool is_tiled = reduces_whole_array(operation);
  const uint64_t most =
      choice.chunk(desc, ranks, layout) * (is_tiled ? choice.chunks_in_a_tile(desc, ranks) : 1);
  const auto tiles = static_cast<double>(std::max<uint64_t>(1, divide_up(count, most)));
  const Bytes whole{static_cast<double>(reduction.input.bytes(count)),
                    static_cast<double>(bytes_of(partial_type_of(reduction), count)),
                    static_cast<double>(bytes_of(reduction.output, count))};
  const Cost tile = CostEstimator(choice, desc, ranks, whole / tiles).of_tile();
  // Tiles overlap, so each after the first adds only the larger of its CPU and link times.
  return tile.alone + ((tiles - 1) * std::max(tile.work, tile.wire));
}

}  // namespace xfer::impl
