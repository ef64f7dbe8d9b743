#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "store/membership.h"
#include "tensor/operations.h"

namespace xfer::impl::store {

/// Moves copies of objects to or from their holders, all holders at once, with as few requests as
/// the kinds of memory allow.
class Haul {
 public:
  struct Place {
    uint64_t segment = 0;
    uint64_t offset = 0;
  };

  Haul(Membership& membership, Membership::Term term, bool is_write)
      : membership_(membership), term_(term), is_write_(is_write) {}

  /// Of the first `bytes` of `spans`. Copies are numbered in the order of these calls.
  void add(Place place, uint64_t version, std::span<const Buffer> spans, uint64_t bytes);

  /// Throws only if the caller interrupts, when writes are in doubt.
  void run(bool is_retry);

  /// After that: why a copy was not written, or not read whole.
  std::optional<Error> failure(size_t copy) const;

 private:
  struct Piece {
    std::byte* local = nullptr;
    uint64_t remote = 0;
    uint64_t bytes = 0;
  };

  /// What moves to or from one segment.
  struct Load {
    std::optional<tensor::Tensor> remote;
    std::map<const Memory*, std::vector<Piece>> pieces;  ///< Null stands for all host memory.
    std::vector<uint64_t> stamps;
    std::vector<xfer_piece> stamp_pieces;
    std::vector<tensor::Request> requests;
    std::optional<Error> failure;
  };

  struct Copy {
    const Load* load = nullptr;
    size_t index = 0;
    uint64_t stamp = 0;
  };

  void attach(uint64_t segment, Load& load);
  void attach_all(bool suspects_silence);
  void post(Load& load, tensor::Start start) const;

  Membership& membership_;
  Membership::Term term_;
  bool is_write_;
  std::map<uint64_t, Load> loads_;
  std::vector<Copy> copies_;
};

}  // namespace xfer::impl::store
