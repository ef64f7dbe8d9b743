#pragma once

#include "profile/analysis/cause.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

/// What went from one rank to another over the network.
struct Link {
  size_t from;
  size_t to;
  /// Names such as "rank 2" stand in where the hosts' names do not tell them apart.
  std::string from_host;
  std::string to_host;
  double bytes = 0;
  double stall = 0;  ///< How long the receiver waited for the rest of messages that had begun.
  double stall_bytes = 0;    ///< What arrived in that time.
  double longest_stall = 0;  ///< In one sample.
};

/// From the samples that XFER_TRACE took during the job's steps. The longest stall is first.
std::vector<Link> links_of(const Job& job);

Table link_table(const std::vector<Link>& links, const Job& job);

/// The links that are far slower than the others, if they cost enough to report.
std::optional<Cause> find_slow_link(const std::vector<Link>& links, const Job& job,
                                    const SymbolTable& symbols);

}  // namespace xfer::impl::profile
