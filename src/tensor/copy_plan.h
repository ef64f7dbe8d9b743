#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "device/strided.h"

namespace xfer::impl::tensor {

using Axis = StridedJob::Axis;
using Row = StridedJob::Row;

/// The description of a copy: which bytes of the source go where in the destination, in order. A
/// run is a range that is contiguous on both sides, and a row is a pair of start offsets.
class CopyPlan {
 public:
  /// A list of runs, to be filled by add().
  CopyPlan() = default;
  /// A grid of elements for each row. Axes that are contiguous on both sides are merged.
  CopyPlan(uint64_t element_bytes, std::vector<Axis> axes, std::vector<Row> rows);

  void reserve(size_t runs) { rows_.reserve(runs); }
  /// Adds a run, merging it with the previous run if it continues that run on both sides.
  void add(Row start, uint64_t bytes);

  /// Declares that the destination is in no cache, and will not be read soon.
  void set_cold() { is_cold_ = true; }

  bool is_cold() const { return is_cold_; }
  uint64_t bytes() const { return bytes_; }
  uint64_t runs() const { return runs_; }

 private:
  friend class PlanCursor;

  /// Consecutive rows with the same run length. A plan with axes has one group.
  struct Group {
    uint64_t run = 0;
    size_t end = 0;  ///< One past its last row.
  };

  std::vector<Axis> axes_;
  std::vector<Row> rows_;
  std::vector<Group> groups_;
  uint64_t bytes_ = 0;
  uint64_t runs_ = 0;
  bool is_cold_ = false;
};

/// A part of a plan: a grid of runs at each of `rows`, offset by `shift`.
struct PlanPart {
  uint64_t run = 0;
  std::span<const Axis> axes;
  std::span<const Row> rows;
  Row shift;
};

/// An iterator that cuts a plan into parts of bounded size. The plan must outlive it.
class PlanCursor {
 public:
  static constexpr size_t kMaxRows = 16384;

  explicit PlanCursor(const CopyPlan& plan) : plan_(&plan) {}

  bool is_at_end() const { return group_ == plan_->groups_.size(); }
  void skip_to_end() { group_ = plan_->groups_.size(); }

  /// Visits the next parts, up to `limit` bytes and kMaxRows rows in all. If 8 divides `limit`, no
  /// element is cut.
  template <class Visit>
  void take(uint64_t limit, Visit visit) {
    for (size_t rows = kMaxRows; !is_at_end() && limit > 0 && rows > 0;) {
      const PlanPart part = next(limit, rows);
      rows -= part.rows.size();
      visit(part);
    }
  }

 private:
  /// Returns the next part, and deducts the part's bytes from `limit`.
  PlanPart next(uint64_t& limit, size_t max_rows);
  /// Takes the largest box that starts at the current position in a row, and returns its bytes.
  uint64_t cut_row(PlanPart& part, uint64_t limit);

  const CopyPlan* plan_;
  size_t group_ = 0;
  size_t row_ = 0;
  uint64_t taken_ = 0;  ///< The bytes already taken from `row_`.
  std::array<Axis, StridedJob::kMaxAxes> box_;
};

}  // namespace xfer::impl::tensor
