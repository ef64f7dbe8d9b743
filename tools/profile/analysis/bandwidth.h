#pragma once

#include "profile/job/collective_instances.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

/// Sums up the calls by collective, size, format and algorithm.
class BandwidthTable {
 public:
  void add(const CollectiveInstance& instance, const SymbolTable& symbols);
  bool empty() const { return sums_.empty(); }
  Table table() const;

 private:
  struct Kind {
    std::string_view name;
    double bytes;  ///< For a collective whose size varies, rounded up to a power of two.
    std::string_view format;
    std::string_view method;
    size_t ranks;

    auto operator<=>(const Kind&) const = default;
  };

  struct Sums {
    std::vector<double> times;
    double time = 0;
    double wait = 0;
    double bytes = 0;
    std::optional<Traffic> traffic;
  };

  std::map<Kind, Sums> sums_;
};

}  // namespace xfer::impl::profile
