#include "profile/input/profile_builder.h"

#include <fmt/core.h>

#include "core/error.h"
#include "core/text.h"
#include "profile/model/vendor_names.h"
#include "profile/text/numbers.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kMostBegun = 10'000;

uint64_t hash_of(std::string_view text) { return std::hash<std::string_view>{}(text); }

uint64_t count_in(std::string_view text) {
  return std::max<int64_t>(integer_in(text).value_or(0), 0);
}

double amount_in(std::string_view text) { return std::max(real_in(text).value_or(0), 0.0); }

Nanos part_of(Span span, std::string_view microseconds) {
  return std::clamp<Nanos>(nanos_in(microseconds).value_or(0), 0, span.end - span.begin);
}

/// The first in `["float", "int"]`.
std::string_view first_type_in(std::string_view types) {
  const std::vector<std::string_view> pieces = split(types, '"');
  return pieces.size() > 2 ? pieces[1] : "";
}

}  // namespace

ProfileBuilder::ProfileBuilder(ParsedTrace& parsed, const TraceOptions& options)
    : parsed_(parsed),
      profile_(parsed.profile),
      flow_category_(lower_case(options.flow_category)),
      keeps_python_calls_(options.keeps_python_calls) {}

ProfileBuilder::Kind ProfileBuilder::kind_by_default(std::string_view category) {
  static constexpr auto kKinds = std::to_array<std::pair<std::string_view, Kind>>({
      {"cpu_op", Kind::kOperator},
      {"operator", Kind::kOperator},
      {"cpu_operator", Kind::kOperator},
      {"user_annotation", Kind::kAnnotation},
      {"python_function", Kind::kPython},
      {"gc", Kind::kGarbageCollection},
      {"runtime", Kind::kRuntime},
      {"kernel", Kind::kKernel},
      {"mtia_ccp_events", Kind::kKernel},
      {"gpu_memcpy", Kind::kCopy},
      {"gpu_memset", Kind::kCopy},
      {"memcpy", Kind::kCopy},
      {"memset", Kind::kCopy},
      {"xfer", Kind::kXfer},
      {"ac2g", Kind::kLaunchFlow},
      {"async", Kind::kLaunchFlow},
      {"async_gpu", Kind::kLaunchFlow},
      {"async_cpu_to_gpu", Kind::kLaunchFlow},
      {"async_npu", Kind::kLaunchFlow},
      {"fwdbwd", Kind::kBackwardFlow},
      {"forward_backward", Kind::kBackwardFlow},
      {"trace", Kind::kIgnored},
      {"overhead", Kind::kIgnored},
      {"cuda_sync", Kind::kIgnored},
      {"cuda_event", Kind::kIgnored},
      {"cuda_profiler_range", Kind::kIgnored},
      {"xpu_sync", Kind::kIgnored},
      {"mtia_insight", Kind::kIgnored},
      {"gpu_user_annotation", Kind::kIgnored},
      {"enqueue", Kind::kIgnored},
      {"dequeue", Kind::kIgnored},
      {"xfer_part", Kind::kIgnored},
  });
  for (const auto& [known, kind] : kKinds) {
    if (known == category) return kind;
  }
  return category.ends_with("_runtime") || category.ends_with("_driver") ? Kind::kRuntime
                                                                         : Kind::kUnknown;
}

ProfileBuilder::Kind ProfileBuilder::kind_of(const Event& event) {
  const Name name = categories_.intern(event[Field::kCategory]);
  if (name == kinds_.size()) kinds_.push_back(kind_by_default(lower_case(categories_[name])));
  return kinds_[name];
}

Thread ProfileBuilder::thread_of(const Event& event, std::string_view lane) {
  key_.assign(event[Field::kProcess]).append(1, '\n').append(event[Field::kThread]).append(lane);
  const Thread thread = threads_.intern(key_);
  if (thread == parsed_.threads.size()) {
    parsed_.threads.push_back(
        {intern(event[Field::kProcess]), small_number_in(event[Field::kThread])});
  }
  return thread;
}

void ProfileBuilder::add(const Event& event) {
  const char phase = event[Field::kPhase].size() == 1 ? event[Field::kPhase][0] : '?';
  if (phase == 'M') add_name(event);
  if (std::string_view("XBEsfiI").find(phase) == std::string_view::npos) return;

  const auto time = nanos_in(event[Field::kTime]);
  const auto length = phase == 'X' ? nanos_in(event[Field::kLength]) : 0;
  if (!time || !length) {
    ++untimed_;
  } else if (phase == 'X') {
    add_span(event, *time, *length);
  } else if (phase == 'B') {
    begin(event, *time);
  } else if (phase == 'E') {
    end(event, *time);
  } else if (phase == 's' || phase == 'f') {
    add_flow(event, *time, phase == 'f');
  } else if (event[Field::kName] == "[memory]") {
    add_memory(event, *time);
  } else if (event[Field::kCategory] == "xfer_link") {
    add_link_sample(event, *time);
  }
}

void ProfileBuilder::finish() {
  for (const auto& [thread, begun] : begun_) untimed_ += begun.size();
  if (untimed_ > 0) {
    profile_.warnings.push_back(
        fmt::format("left out {} events whose start or length is missing or impossible", untimed_));
  }
  if (!flow_category_.empty() && !has_met_flow_category_ && !profile_.kernels.empty()) {
    profile_.warnings.push_back(
        fmt::format("it has no flows of category '{}'; kernels were tied to operators by their ids",
                    flow_category_));
  }
  for (Collective& collective : profile_.collectives) {
    if (const auto size = group_sizes_.find(collective.group); size != group_sizes_.end()) {
      collective.ranks = size->second;
    }
  }
}

void ProfileBuilder::add_name(const Event& event) {
  const std::string_view what = event[Field::kName];
  if (what == "process_name") {
    parsed_.process_names[intern(event[Field::kProcess])] = intern(event[Field::kGivenName]);
  } else if (what == "thread_name") {
    const Thread thread = thread_of(event);
    parsed_.threads[thread].name = intern(event[Field::kGivenName]);
  } else if (what == "xfer_group") {
    add_xfer_group(event);
  } else if (what == "xfer_clock") {
    profile_.clock_shift =
        std::clamp(integer_in(event[Field::kClockShift]).value_or(0), -kLatest / 2, kLatest / 2);
  }
}

void ProfileBuilder::add_flow(const Event& event, Nanos time, bool is_finish) {
  const std::string_view category = event[Field::kCategory];
  Kind kind = kind_of(event);
  if (!flow_category_.empty() && category != "async_npu") {
    if (lower_case(category) == flow_category_) {
      has_met_flow_category_ = true;
      kind = Kind::kLaunchFlow;
    } else if (kind == Kind::kLaunchFlow) {
      return;
    }
  }
  if (kind != Kind::kLaunchFlow && kind != Kind::kBackwardFlow) return;
  // Numbers keep flows in about the order of time, which is the quickest to follow them in. Some
  // ids are too long for one.
  const auto number = integer_in(event[Field::kId]);
  const uint64_t id = (number ? *number : hash_of(event[Field::kId])) + hash_of(category);
  (kind == Kind::kLaunchFlow ? parsed_.launch_flows : parsed_.backward_flows)
      .push_back({id, time, thread_of(event), is_finish});
}

void ProfileBuilder::add_memory(const Event& event, Nanos time) {
  const uint64_t device = count_in(event[Field::kDeviceType]);
  parsed_.memory.push_back(
      {{thread_of(event), time},
       real_in(event[Field::kBytes]).value_or(0),
       hash_of(event[Field::kAddress]) + 31 * hash_of(event[Field::kDevice]) + device,
       amount_in(event[Field::kAllocated]),
       amount_in(event[Field::kReserved]),
       device != 0,
       static_cast<Index>(parsed_.memory.size())});
}

void ProfileBuilder::begin(const Event& event, Nanos time) {
  std::vector<OpenEvent>& begun = begun_[thread_of(event)];
  if (begun.size() == kMostBegun) {
    fail(XFER_INVALID_ARGUMENT, "its events of phase B are nested deeper than the limit of {}",
         kMostBegun);
  }
  auto& fields = begun.emplace_back(OpenEvent{time}).fields;
  for (size_t field = 0; field < event.fields.size(); ++field) {
    if (!event.fields[field].empty()) fields.emplace_back(field, event.fields[field]);
  }
}

void ProfileBuilder::end(const Event& event, Nanos time) {
  std::vector<OpenEvent>& begun = begun_[thread_of(event)];
  if (begun.empty()) {
    ++untimed_;
    return;
  }
  Event whole = event;
  for (const auto& [field, text] : begun.back().fields) whole.fields[field] = text;
  add_span(whole, begun.back().time, time - begun.back().time);
  begun.pop_back();
}

void ProfileBuilder::add_span(const Event& event, Nanos time, Nanos length) {
  constexpr std::string_view kStep = "ProfilerStep#";
  const Kind kind = kind_of(event);
  const std::string_view name = event[Field::kName];
  if (kind == Kind::kIgnored) return;
  if (length < 0 || length > kLongest) {
    if (kind != Kind::kPython) ++untimed_;
    return;
  }
  const Span span{time, time + length};
  if (const auto step =
          name.starts_with(kStep) ? integer_in(name.substr(kStep.size())) : std::nullopt) {
    profile_.steps.try_emplace(*step, span).first->second.cover(span);
    profile_.main_thread = thread_of(event);
    return;
  }
  if (kind == Kind::kGarbageCollection || is_garbage_collection(name)) {
    profile_.garbage_collections.push_back(span);
  }
  if (kind == Kind::kPython) {
    add_python_call(event, span);
    return;
  }

  HostOp call{span, thread_of(event), intern(name)};
  switch (kind) {
    case Kind::kRuntime:
      call.id = count_in(event[Field::kCorrelation]);
      profile_.runtime_calls.push_back(call);
      break;
    case Kind::kOperator:
    case Kind::kAnnotation:
      call.is_annotation = kind == Kind::kAnnotation;
      add_operator(event, call);
      break;
    case Kind::kKernel: add_kernel(event, call, work_of(event, call.name)); break;
    case Kind::kCopy: add_kernel(event, call, KernelKind::kCopy); break;
    case Kind::kXfer: add_xfer_call(event, call); break;
    case Kind::kGarbageCollection: break;
    default: add_unclassified(event, call);
  }
}

void ProfileBuilder::add_python_call(const Event& event, Span span) {
  constexpr std::string_view kModule = "nn.Module: ";
  const std::string_view name = event[Field::kName];
  if (name.starts_with(kModule)) {
    profile_.modules.push_back({span, thread_of(event), intern(name.substr(kModule.size()))});
  } else if (keeps_python_calls_ && !name.starts_with('<')) {
    // A built-in function's name has an address in it, and tells less than its caller's.
    profile_.python_calls.push_back({span, thread_of(event), intern(name)});
  }
}

void ProfileBuilder::add_unclassified(const Event& event, const HostOp& call) {
  const bool has_peer = event[Field::kSourceRank] != event[Field::kPeer];
  parsed_.unclassified.push_back({.span = call.span,
                                  .thread = call.thread,
                                  .name = call.name,
                                  .task_type = intern(event[Field::kTaskType]),
                                  .format = intern(event[Field::kFormat]),
                                  .algorithm = intern(event[Field::kAlgorithm]),
                                  .category = intern(event[Field::kCategory]),
                                  .elements = amount_in(event[Field::kElements]),
                                  .peer_bytes = has_peer ? amount_in(event[Field::kBytes]) : 0,
                                  .correlation = count_in(event[Field::kCorrelation])});
}

KernelKind ProfileBuilder::work_of(const Event& event, Name kernel) {
  const auto [known, is_new] = is_communication_.try_emplace(kernel);
  if (is_new) known->second = is_communication_kernel(profile_.names[kernel]);
  return known->second || !event[Field::kCollective].empty() ? KernelKind::kCommunication
                                                             : KernelKind::kCompute;
}

void ProfileBuilder::add_operator(const Event& event, HostOp call) {
  if (!event[Field::kShapes].empty()) call.shapes = intern(plain_shapes(event[Field::kShapes]));
  call.id = count_in(event[Field::kExternalId]);
  const auto name = host_collective_in(event[Field::kName]);
  // It is shown on the thread that started it, among calls that are no part of it.
  if (is_background_collective(event[Field::kName]))
    call.thread = thread_of(event, "in the background");
  profile_.operators.push_back(call);

  if (name) {
    const std::string_view type = first_type_in(event[Field::kTypes]);
    Collective collective{call.span, intern(collective_name(*name))};
    collective.format = intern(type);
    collective.method = intern(event[Field::kName].substr(0, event[Field::kName].find(':')));
    collective.bytes = first_input_elements(profile_.names[call.shapes]) * element_bytes(type);
    profile_.collectives.push_back(collective);
  }
}

void ProfileBuilder::add_kernel(const Event& event, const HostOp& call, KernelKind work) {
  if (work == KernelKind::kCommunication) {
    const std::string_view name = event[Field::kCollective];
    Collective collective{call.span, name.empty() ? 0 : intern(collective_name(name))};
    collective.group = intern(event[Field::kGroup]);
    collective.format = intern(event[Field::kFormat]);
    collective.ranks = count_in(event[Field::kGroupSize]);
    collective.kernel = profile_.kernels.size();
    collective.number = count_in(event[Field::kNumber]);
    collective.bytes =
        std::max(amount_in(event[Field::kElements]), amount_in(event[Field::kOutputElements])) *
        element_bytes(event[Field::kFormat]);
    profile_.collectives.push_back(collective);
  }
  profile_.kernels.push_back({call.span, call.thread, call.name, 0, work,
                              count_in(event[Field::kCorrelation]),
                              count_in(event[Field::kExternalId])});
}

void ProfileBuilder::add_xfer_call(const Event& event, HostOp call) {
  profile_.profiler = Profiler::kXfer;
  Collective collective{call.span, call.name, intern(event[Field::kGroup]),
                        intern(event[Field::kFormat])};
  key_.assign(event[Field::kAlgorithm]).append(" on ").append(event[Field::kTransport]);
  collective.method = intern(key_);
  collective.number = count_in(event[Field::kNumber]);
  collective.bytes = amount_in(event[Field::kBytes]);
  collective.wait = part_of(call.span, event[Field::kWait]);
  collective.kernel_time = part_of(call.span, event[Field::kKernelTime]);
  if (!event[Field::kSent].empty()) {
    collective.traffic = {amount_in(event[Field::kSent]), amount_in(event[Field::kSentRemote])};
  }
  collective.load = {amount_in(event[Field::kTokens]), amount_in(event[Field::kRows]),
                     amount_in(event[Field::kMissing])};
  collective.peer = small_number_in(event[Field::kPeer]);
  collective.thread = small_number_in(event[Field::kThread]);
  collective.has_failed = event[Field::kFailed] == "true";
  profile_.collectives.push_back(collective);

  key_.assign(event[Field::kBytes]).append(" B of ").append(event[Field::kFormat]);
  call.shapes = intern(key_);
  profile_.operators.push_back(call);
}

void ProfileBuilder::add_xfer_group(const Event& event) {
  profile_.profiler = Profiler::kXfer;
  const Name group = intern(event[Field::kGroup]);
  profile_.groups[group] = small_number_in(event[Field::kRank]);
  group_sizes_[group] = count_in(event[Field::kGroupSize]);
}

void ProfileBuilder::add_link_sample(const Event& event, Nanos time) {
  profile_.link_samples.push_back(
      {time, intern(event[Field::kGroup]), small_number_in(event[Field::kPeer]),
       amount_in(event[Field::kBytes]), 1000 * amount_in(event[Field::kStall]),
       amount_in(event[Field::kStallBytes])});
}

}  // namespace xfer::impl::profile
