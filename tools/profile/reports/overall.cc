#include "profile/reports/overall.h"

#include "profile/model/vendor_names.h"

namespace xfer::impl::profile {
namespace {

/// The time that any of its spans covers.
class SpanUnion {
 public:
  void add(Span span) {
    if (!spans_.empty() && spans_.back().begin <= span.begin && span.begin <= spans_.back().end) {
      spans_.back().cover(span);
    } else {
      spans_.push_back(span);
    }
  }

  /// Takes all of the other's.
  void add(SpanUnion&& other) {
    for (; !other.spans_.empty(); other.spans_.pop_front()) add(other.spans_.front());
  }

  double length() {
    if (!std::ranges::is_sorted(spans_, {}, &Span::begin)) {
      std::ranges::sort(spans_, {}, &Span::begin);
    }
    double covered = 0;
    for (Nanos reached = kEarliest; const Span& span : spans_) {
      covered += Span{std::max(span.begin, reached), span.end}.length();
      reached = std::max(reached, span.end);
    }
    return covered;
  }

 private:
  std::deque<Span> spans_;
};

struct BusySpans {
  Span whole = Span::none();
  std::array<SpanUnion, 4> compute;
  SpanUnion communication;

  SpanUnion& of(Category category) { return compute[static_cast<size_t>(category)]; }
};

class CategoryCache {
 public:
  explicit CategoryCache(const NameTable& names) : names_(names), known_(names.size()) {}

  Category of(Name name) {
    std::optional<Category>& known = known_[name];
    if (!known) known = category_of(names_[name]);
    return *known;
  }

 private:
  const NameTable& names_;
  std::vector<std::optional<Category>> known_;
};

/// An operator takes the category of the one of PyTorch's own that it serves.
std::vector<Category> operator_categories(const Profile& profile, CategoryCache& categories) {
  std::vector<Category> all;
  all.reserve(profile.operators.size());
  for (const HostOp& call : profile.operators) {
    const std::string_view name = profile.names[call.name];
    const bool tells = !call.is_annotation && name.find("::") != std::string_view::npos &&
                       !name.starts_with("autograd::");
    all.push_back(std::min(tells ? categories.of(call.name) : Category::kOther,
                           call.parent == kNoIndex ? Category::kOther : all[call.parent]));
  }
  return all;
}

BusySpans device_spans(const Profile& profile) {
  BusySpans spans;
  CategoryCache categories(profile.names);
  const std::vector<Category> of_operators = operator_categories(profile, categories);
  for (const Kernel& kernel : profile.kernels) {
    spans.whole.cover(kernel.span);
    if (kernel.work == KernelKind::kCommunication) spans.communication.add(kernel.span);
    if (kernel.work != KernelKind::kCompute) continue;
    // A convolution may run as a kernel that is named for a matrix product, or for nothing at all.
    const Category served = kernel.op == kNoIndex ? Category::kOther : of_operators[kernel.op];
    spans.of(std::min({categories.of(kernel.name), categories.of(kernel.type), served}))
        .add(kernel.span);
  }
  // xfer has no kernel that lasts as long as a call, as NCCL does.
  for (const Collective& each : profile.collectives) {
    if (profile.names[each.method] != "xfer") continue;
    spans.whole.cover(each.span);
    spans.communication.add(each.span);
  }
  return spans;
}

BusySpans host_spans(const Profile& profile) {
  BusySpans spans;
  const Calls& operators = profile.operators;
  for (const Collective& each : profile.collectives) spans.communication.add(each.span);

  // An operator that communicates, or calls one that does, is not computing all that time.
  std::vector<bool> communicates(operators.size(), profile.profiler == Profiler::kXfer);
  for (Index index = operators.size(); index-- > 0;) {
    const HostOp& call = operators[index];
    if (is_communication_operator(profile.names[call.name])) communicates[index] = true;
    if (communicates[index] && call.parent != kNoIndex) communicates[call.parent] = true;
  }
  CategoryCache categories(profile.names);
  for (Index index = 0; const HostOp& call : operators) {
    spans.whole.cover(call.span);
    if (!communicates[index++] && !call.is_annotation) {
      spans.of(categories.of(call.name)).add(call.span);
    }
  }
  return spans;
}

void take_ascend_account(const Profile& profile, OverallTimes& overall) {
  Span whole = Span::none();
  std::array<double, 4> sums{};
  for (const auto& [span, kind] : profile.overlap) {
    whole.cover(span);
    sums[static_cast<size_t>(kind)] += span.length();
  }
  const auto [compute, communication, exposed, free] = sums;
  overall.by_category.back() =
      std::max(overall.by_category.back() + compute - overall.compute, 0.0);
  overall.total = whole.length();
  overall.compute = compute;
  overall.communication = communication;
  overall.exposed = exposed;
}

void take_xfer_account(const Profile& profile, OverallTimes& overall) {
  double whole = 0;
  double wait = 0;
  double kernel = 0;
  for (const Collective& collective : profile.collectives) {
    whole += collective.span.length();
    wait += static_cast<double>(collective.wait);
    kernel += static_cast<double>(collective.kernel_time);
  }
  overall.wait = wait;
  overall.kernel = kernel;
  overall.transfer = whole - wait - kernel;
}

struct OverallRow {
  const char* key;
  const char* title;
  std::optional<double> value;
};

auto measures_of(const OverallTimes& overall) {
  const auto [attention, convolution, matmul, other] = overall.by_category;
  return std::to_array<OverallRow>({
      {"total_us", "total", overall.total},
      {"compute_us", "compute", overall.compute},
      {"communication_us", "communication", overall.communication},
      {"exposed_communication_us", "exposed communication", overall.exposed},
      {"free_us", "free", std::max(overall.total - overall.compute - overall.exposed, 0.0)},
      {"attention_us", "compute: attention", attention},
      {"matmul_us", "compute: matmul", matmul},
      {"convolution_us", "compute: convolution", convolution},
      {"other_compute_us", "compute: other", other},
      {"wait_us", "in xfer: waiting", overall.wait},
      {"transfer_us", "in xfer: transfer", overall.transfer},
      {"kernel_us", "in xfer: kernels", overall.kernel},
      {"peak_memory_bytes", "peak memory", overall.peak_allocated},
      {"peak_reserved_bytes", "peak reserved memory", overall.peak_reserved},
  });
}

}  // namespace

OverallTimes overall_of(const Profile& profile) {
  BusySpans spans = profile.has_device ? device_spans(profile) : host_spans(profile);
  OverallTimes overall;
  overall.total = spans.whole.length();
  overall.communication = spans.communication.length();
  SpanUnion busy;
  for (size_t category = 0; category < spans.compute.size(); ++category) {
    busy.add(std::move(spans.compute[category]));
    overall.by_category[category] = busy.length() - overall.compute;
    overall.compute += overall.by_category[category];
  }
  busy.add(std::move(spans.communication));
  overall.exposed = busy.length() - overall.compute;
  if (!profile.overlap.empty()) take_ascend_account(profile, overall);
  if (profile.profiler == Profiler::kXfer) take_xfer_account(profile, overall);
  overall.peak_allocated = profile.peak_allocated;
  overall.peak_reserved = profile.peak_reserved;
  return overall;
}

Table compare_overall(const OverallTimes& base, const OverallTimes& comparison) {
  Table table{"overall", "Overall", Table::Layout::kMeasures};
  table.columns = {{"key", "key"},
                   {"name", "measure"},
                   {"unit", "unit"},
                   {"base", "base", Unit::kCount},
                   {"comparison", "comparison", Unit::kCount},
                   {"difference", "difference", Unit::kCount},
                   {"ratio", "ratio", Unit::kRatio}};
  const auto before = measures_of(base);
  const auto after = measures_of(comparison);
  std::vector<Row> rows;
  for (size_t index = 0; index < before.size(); ++index) {
    const auto& [key, title, one] = before[index];
    const std::optional<double>& other = after[index].value;
    if (!one && !other) continue;
    const bool is_time = std::string_view(key).ends_with("_us");
    const auto cell = [&](std::optional<double> value) {
      if (!value) return Cell();
      return Cell(is_time ? microseconds(*value) : *value);
    };
    rows.push_back({key, title, is_time ? "us" : "bytes", cell(one), cell(other),
                    one && other ? cell(*other - *one) : Cell(),
                    one && other ? quotient(*other, *one) : Cell()});
  }
  table.set_rows(std::move(rows));
  return table;
}

}  // namespace xfer::impl::profile
