#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "collectives/experts/placement.h"
#include "collectives/experts/route_list.h"
#include "membership/error_state.h"
#include "membership/topology.h"
#include "memory/buffer_view.h"

namespace xfer::impl {

/// What does not change when a routing is given other tokens. It is the same on all ranks.
struct RoutingShape {
  static constexpr int kMaxTopK = 256;
  /// For one rank's tokens, and for one rank's rows.
  static constexpr uint64_t kMaxPairs = INT32_MAX;

  /// With a capacity: the most pairs that one rank may send to `rank`.
  uint64_t max_pairs_to(int rank) const {
    return capacity * std::min(top_k, placement.experts_on(rank));
  }

  ExpertPlacement placement;
  int top_k;
  uint64_t capacity;      ///< The most tokens on a rank, or 0 for any number.
  uint32_t window_pairs;  ///< The most that one rank has in a window. At least `top_k`.
};

/// Where this rank's tokens go.
class OutgoingRoutes {
 public:
  /// Throws XFER_INVALID_ARGUMENT, naming the id or the count that is out of range.
  void assign(std::span<const int64_t> ids, const RoutingShape& shape, const Topology& ranks);

  uint64_t tokens() const { return window_starts_.back(); }
  /// The pairs whose expert is on no rank.
  uint64_t missing() const { return missing_; }
  const RouteList& list_for(int rank) const { return lists_[rank]; }
  /// The tokens that go to the other ranks of `host`.
  std::span<const uint32_t> stream_to(int host) const { return streams_[host]; }
  std::span<const uint32_t> own_stream() const { return streams_.back(); }

  uint64_t windows() const { return window_starts_.size() - 1; }
  uint64_t first_token_of(uint64_t window) const {
    return window_starts_[std::min(window, windows())];
  }
  /// By token and slot: the rank of the pair's expert, or ExpertPlacement::kNowhere.
  std::span<const int> ranks_of_pairs() const { return ranks_of_pairs_; }

 private:
  void find_ranks(std::span<const int64_t> ids, const RoutingShape& shape);
  void cut_windows(const RoutingShape& shape, int ranks);

  std::vector<int> ranks_of_pairs_;
  std::vector<uint32_t> window_starts_ = {0};
  std::vector<RouteList> lists_;
  std::vector<std::vector<uint32_t>> streams_;  ///< By host, and then this rank's own.
  uint64_t missing_ = 0;
};

/// Which rows this rank's experts get from each rank.
class IncomingRoutes {
 public:
  void reset(const RouteList& own, int own_rank, int ranks);
  /// Takes the next piece of `peer`'s list. All but the last have `pairs_in_piece`. Throws if the
  /// peer has another shape.
  void add(int peer, const RouteList::Header& header, std::span<const std::byte> pairs,
           uint64_t pairs_in_piece, const RoutingShape& shape);
  bool has_all_lists() const { return incomplete_ == 0; }
  /// Numbers the rows: by expert, then by rank, then as the lists are. Requires has_all_lists().
  void number_rows(const RoutingShape& shape);

  int ranks() const { return static_cast<int>(lists_.size()); }
  /// Its header is zero until a piece has arrived.
  const RouteList& list_from(int rank) const { return lists_[rank]; }
  // After number_rows().
  /// The row of each pair in list_from().
  std::span<const uint32_t> rows_from(int rank) const { return rows_[rank]; }
  /// By local expert.
  std::span<const int64_t> counts() const { return counts_; }
  uint64_t rows() const { return row_count_; }

 private:
  void require_well_formed(int peer, const RoutingShape& shape) const;

  int own_rank_ = 0;
  int incomplete_ = 0;
  std::vector<RouteList> lists_;
  std::vector<std::vector<uint32_t>> rows_;
  std::vector<int64_t> counts_;
  uint64_t row_count_ = 0;
};

/// One rank's part of a routing of tokens to experts. The collectives that use it change it as they
/// run, one at a time. Callers may meanwhile use only its constants and its atomics.
struct Routing {
  enum class State : uint8_t {
    kEmpty,
    kAssigned,  ///< It has ids, and the lists have yet to be exchanged.
    kExchanged,
  };

  bool has_capacity() const { return shape.capacity > 0; }

  const uint64_t communicator;  ///< Its serial number.
  const RoutingShape shape;
  const BufferView counts;  ///< Where the caller wants incoming.counts(), if anywhere.

  /// As of the last call of route that was made, whether or not it has run.
  std::atomic<uint64_t> tokens{0};
  /// The rows of dispatch's output. With a capacity it is constant.
  std::atomic<uint64_t> rows{0};

  State state = State::kEmpty;
  // The call that gave it its ids. Calls on asynchronous streams are numbered apart from the
  // others, and have an ErrorState of their own.
  uint64_t route_call = 0;
  const ErrorState* route_errors = nullptr;
  OutgoingRoutes outgoing;
  IncomingRoutes incoming;
};

}  // namespace xfer::impl
