#include "profile/job/period.h"

#include <boost/algorithm/searching/knuth_morris_pratt.hpp>
#include <span>

#include "profile/model/vendor_names.h"

namespace xfer::impl::profile {
namespace {

/// A call that moves less of a run's bytes, such as one for logging, does not set the period.
constexpr double kLeastShareOfBytes = 0.02;

/// Stands for what tells a call from the others of its step, on any rank.
using Signature = uint32_t;

/// A rank's calls that recur throughout its run, and that move much of its bytes.
struct Sequence {
  std::vector<Signature> signatures;
  std::vector<const Call*> calls;
};

class SequenceMaker {
 public:
  SequenceMaker(const SymbolTable& symbols, bool with_sizes)
      : symbols_(symbols), with_sizes_(with_sizes) {}

  Sequence sequence_of(const RankTrace& trace) {
    const std::vector<Call>& calls = trace.calls;
    std::vector<Signature> all;
    all.reserve(calls.size());
    std::unordered_map<Signature, Occurrences> found;
    for (const Call& call : calls) {
      Occurrences& each = found[all.emplace_back(signature_of(call))];
      if (each.count++ == 0) each.first = all.size();
      each.last = all.size();
      each.bytes += call.bytes;
    }
    // Calls of the start-up, such as broadcasts of parameters, lie close together.
    std::erase_if(found, [&](const auto& each) {
      return each.second.count < kLeastRepeats ||
             2 * (each.second.last - each.second.first + 1) < calls.size();
    });
    double bytes = 0;
    double most_bytes = 0;
    for (const auto& [signature, each] : found) {
      bytes += each.bytes;
      most_bytes = std::max(most_bytes, each.bytes);
    }
    const double least = std::min(kLeastShareOfBytes * bytes, most_bytes / 2);
    Sequence sequence;
    for (size_t index = 0; index < calls.size(); ++index) {
      const auto each = found.find(all[index]);
      if (each == found.end() || each->second.bytes < least) continue;
      sequence.signatures.push_back(all[index]);
      sequence.calls.push_back(&calls[index]);
    }
    return sequence;
  }

 private:
  struct Occurrences {
    size_t count = 0;
    size_t first = 0;
    size_t last = 0;
    double bytes = 0;
  };

  Signature signature_of(const Call& call) {
    const CallKind& kind = symbols_.kinds[call.kind];
    const bool has_size = with_sizes_ && !has_varying_size(symbols_.names[kind.name]);
    return signatures_.intern({kind.name, kind.format, kind.is_pairwise ? call.number : kind.ranks,
                               has_size ? call.bytes : 0});
  }

  const SymbolTable& symbols_;
  bool with_sizes_;
  InternTable<std::tuple<Name, Name, uint32_t, double>> signatures_;
};

/// The text's length less that of its longest proper prefix that is also a suffix.
size_t shortest_period(std::span<const Signature> text) {
  std::vector<size_t> borders(text.size());
  for (size_t at = 1; at < text.size(); ++at) {
    size_t border = borders[at - 1];
    while (border > 0 && text[at] != text[border]) border = borders[border - 1];
    borders[at] = text[at] == text[border] ? border + 1 : 0;
  }
  return text.size() - borders.back();
}

/// One period, which ends at the call that has the most time after it. Empty if there is none.
std::vector<Signature> pattern_of(const Sequence& sequence) {
  const std::span all(sequence.signatures);
  // In eighths. A run's start and end may differ from the rest, and an evaluation may lie between.
  for (const auto& [from, to] : {std::pair{0, 8}, {2, 8}, {2, 6}, {4, 7}, {3, 5}}) {
    const size_t first = all.size() * from / 8;
    const std::span part = all.subspan(first, (all.size() * to / 8) - first);
    const size_t period = part.empty() ? 1 : shortest_period(part);
    if (2 * period > part.size()) continue;
    std::vector<double> idle_after(period);
    for (size_t at = 0; at < (part.size() - 1) / period * period; ++at) {
      idle_after[at % period] +=
          Span{sequence.calls[first + at]->span.end, sequence.calls[first + at + 1]->span.begin}
              .length();
    }
    const std::span pattern =
        part.subspan(std::ranges::max_element(idle_after) - idle_after.begin() + 1, period);
    return {pattern.begin(), pattern.end()};
  }
  return {};
}

std::vector<Nanos> ends_of(const std::vector<Signature>& pattern, const Sequence& sequence) {
  if (pattern.empty()) return {};
  const std::vector<Signature>& all = sequence.signatures;
  const boost::algorithm::knuth_morris_pratt search(pattern.begin(), pattern.end());
  std::vector<Nanos> ends;
  for (auto match = search(all.begin(), all.end()); match.first != all.end();
       match = search(match.second, all.end())) {
    const Nanos end = sequence.calls[match.second - all.begin() - 1]->span.end;
    ends.push_back(std::max(end, ends.empty() ? kEarliest : ends.back()));
  }
  ends.shrink_to_fit();
  return ends.size() < kLeastRepeats ? std::vector<Nanos>() : ends;
}

}  // namespace

std::vector<std::vector<Nanos>> find_period_ends(const Job& job, const SymbolTable& symbols) {
  std::vector<std::vector<Nanos>> ends(job.ranks.size());
  // With sequences of varying length, no size recurs.
  for (const bool with_sizes : {true, false}) {
    SequenceMaker maker(symbols, with_sizes);
    const std::vector<Signature> shared = pattern_of(maker.sequence_of(job.ranks.front()));
    for (size_t trace = 0; trace < job.ranks.size() && !shared.empty(); ++trace) {
      const Sequence sequence = maker.sequence_of(job.ranks[trace]);
      ends[trace] = ends_of(shared, sequence);
      // The stages of a pipeline make different calls.
      if (ends[trace].empty()) ends[trace] = ends_of(pattern_of(sequence), sequence);
    }
    if (!ends.front().empty()) break;
  }
  return ends;
}

}  // namespace xfer::impl::profile
