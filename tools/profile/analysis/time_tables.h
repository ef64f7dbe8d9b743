#pragma once

// Where the time went, by rank and by step.

#include "profile/job/breakdown.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

struct PhaseName {
  std::string_view key;
  const char* title;
};

/// In the order of Phase. Without operators, all of a rank's own time is outside communication.
std::array<PhaseName, kPhases> phase_names(bool has_operators);

/// The length of a step, and its phases.
void add_phase_columns(const Job& job, Side side, Table& table);
void add_phase_cells(const PhaseTimes& phases, Row& row);

/// A row for each rank, with its mean times in a step. The busiest is first.
Table breakdown_table(const Job& job, const SymbolTable& symbols);

/// A row for each step, with the mean times of a rank, and the rank that was busiest.
Table step_table(const Job& job, const SymbolTable& symbols);

}  // namespace xfer::impl::profile
