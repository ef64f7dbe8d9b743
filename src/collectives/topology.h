#pragma once

#include <span>
#include <vector>

namespace xfer::impl {

/// The ranks of a communicator, as one of them sees them.
class Topology {
 public:
  Topology(int rank, int size) : rank_(rank), size_(size) {
    for (int i = 0; i < 2 * size; ++i) twice_.push_back(i % size);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The rank `steps` places after this one, around the ring. `steps` may be negative.
  int after(int steps) const { return (((rank_ + steps) % size_) + size_) % size_; }

  // These lists live as long as the topology.
  std::span<const int> everyone() const { return std::span(twice_).first(size_); }
  /// Starts after this rank, so that not all ranks turn to the same peer first.
  std::span<const int> others() const { return std::span(twice_).subspan(rank_ + 1, size_ - 1); }
  std::span<const int> only(int peer) const { return std::span(twice_).subspan(peer, 1); }

 private:
  int rank_;
  int size_;
  std::vector<int> twice_;
};

}  // namespace xfer::impl
