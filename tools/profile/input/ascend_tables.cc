#include "profile/input/ascend_tables.h"

#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/sizes.h"
#include "profile/text/csv_reader.h"

namespace xfer::impl::profile {
namespace {

double nanos_of(double microseconds) { return std::round(1000 * microseconds); }

class AscendTableReader {
 public:
  AscendTableReader(const std::optional<Step>& step, Profile& profile)
      : step_(step), profile_(profile) {}

  void read_kernels(CsvReader& csv) {
    const auto name = csv.require("Name");
    const auto length = csv.require("Duration(us)");
    const auto type = csv.find("Type");
    const auto step = csv.find("Step Id");
    const auto start = csv.find("Start Time(us)");
    std::unordered_map<Name, Name> types;
    while (csv.next()) {
      const double time = nanos_of(csv.number(length).value_or(0));
      const KernelTotal kernel{intern(csv.text(name)), intern(csv.text(type)), 1, time, time, time};
      types[kernel.name] = kernel.type;
      const auto number = step_ ? csv.number(step) : std::nullopt;
      if (step_ && number ? *number == static_cast<double>(step_->number)
                          : is_kept(csv, start, &Step::on_device)) {
        profile_.listed_kernels.push_back(kernel);
      }
    }
    for (Kernel& kernel : profile_.kernels) kernel.type = types[kernel.name];
  }

  void read_types(CsvReader& csv) {
    const auto type = csv.require("OP Type");
    const auto calls = csv.require("Count");
    const auto total = csv.require("Total Time(us)");
    const auto least = csv.find("Min Time(us)");
    const auto most = csv.find("Max Time(us)");
    while (csv.next()) {
      const Name name = intern(csv.text(type));
      const double count = csv.number(calls).value_or(0);
      const double time = csv.number(total).value_or(0);
      const double mean = time / std::max(count, 1.0);
      profile_.listed_types.push_back({name, name, count, nanos_of(time),
                                       nanos_of(csv.number(least).value_or(mean)),
                                       nanos_of(csv.number(most).value_or(mean))});
    }
  }

  void read_allocations(CsvReader& csv) {
    const auto name = csv.require("Name");
    const auto size = csv.require("Size(KB)");
    const auto start = csv.find("Allocation Time(us)");
    const auto lifetime = csv.find("Duration(us)");
    profile_.allocations.clear();
    while (csv.next()) {
      const double bytes = std::round(csv.number(size).value_or(0) * kKiB);
      // A release of what was allocated before the profile began has no time of allocation.
      const bool is_release = csv.has("Allocation Time(us)") && csv.text(start).empty();
      if (bytes <= 0 || is_release || !is_kept(csv, start, &Step::on_host)) continue;
      Allocation allocation{intern(csv.text(name)), bytes};
      if (const auto time = csv.number(lifetime)) allocation.lifetime = nanos_of(*time);
      profile_.allocations.push_back(allocation);
    }
  }

  void read_peaks(CsvReader& csv) {
    const auto time = csv.find("Timestamp(us)");
    const auto allocated = csv.find("Total Allocated(MB)");
    const auto reserved = csv.require("Total Reserved(MB)");
    const auto raise = [&](std::optional<double>& peak, CsvReader::Column column) {
      if (const auto size = csv.number(column)) {
        peak = std::max(peak.value_or(0), std::round(*size * kMiB));
      }
    };
    while (csv.next()) {
      if (!is_kept(csv, time, &Step::on_host)) continue;
      raise(profile_.peak_allocated, allocated);
      raise(profile_.peak_reserved, reserved);
    }
  }

  /// Whether a row has been kept, since the last call, for want of its exact time.
  bool has_guessed() { return std::exchange(has_guessed_, false); }

 private:
  Name intern(std::string_view text) { return profile_.names.intern(text); }

  bool is_kept(const CsvReader& csv, CsvReader::Column column, Span Step::* part) {
    if (!step_) return true;
    const auto microseconds = csv.number(column);
    // A spreadsheet saves a time of day as 1.73641E+15.
    const std::string_view text = csv.text(column);
    if (!microseconds || (text.find_first_of("Ee") != std::string_view::npos && text.size() < 18)) {
      has_guessed_ = true;
      return true;
    }
    const Span span = (*step_).*part;
    return 1000 * *microseconds >= static_cast<double>(span.begin) &&
           1000 * *microseconds < static_cast<double>(span.end);
  }

  const std::optional<Step>& step_;
  Profile& profile_;
  bool has_guessed_ = false;
};

}  // namespace

void read_ascend_tables(const std::filesystem::path& folder, const ReadOptions& rules,
                        const std::optional<Step>& step, Profile& profile) {
  AscendTableReader tables(step, profile);
  for (const auto& [name, read] :
       {std::pair{"kernel_details.csv", &AscendTableReader::read_kernels},
        {"op_statistic.csv", &AscendTableReader::read_types},
        {"operator_memory.csv", &AscendTableReader::read_allocations},
        {"memory_record.csv", &AscendTableReader::read_peaks}}) {
    std::string path = folder / name;
    if (!std::filesystem::exists(path)) path += ".gz";
    if (!std::filesystem::exists(path)) continue;
    try {
      TextStream stream(path, {rules.force});
      CsvReader csv(stream);
      if (csv.is_empty()) {
        profile.warnings.push_back(fmt::format("{} is empty", name));
        continue;
      }
      (tables.*read)(csv);
      if (csv.is_cut_short()) {
        profile.warnings.push_back(
            fmt::format("{} is cut short; it was read as far as it goes", name));
      }
    } catch (const Error& error) {
      throw error.within(name);
    }
    if (tables.has_guessed()) {
      profile.warnings.push_back(
          fmt::format("{} has no exact times, so its rows of all steps were kept", name));
    }
  }
}

}  // namespace xfer::impl::profile
