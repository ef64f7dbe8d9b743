#pragma once

#include <cmath>

#include "profile/model/profile.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

inline void add_traffic_columns(Table& table) {
  table.columns.push_back({"sent_bytes", "sent", Unit::kBytes});
  table.columns.push_back({"remote_bytes", "between hosts", Unit::kBytes});
}

inline void add_traffic_cells(const std::optional<Traffic>& traffic, Row& row) {
  row.push_back(traffic ? Cell(traffic->sent) : Cell());
  row.push_back(traffic && !std::isnan(traffic->remote) ? Cell(traffic->remote) : Cell());
}

}  // namespace xfer::impl::profile
