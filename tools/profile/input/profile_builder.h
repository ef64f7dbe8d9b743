#pragma once

#include "profile/input/event.h"
#include "profile/input/parsed_trace.h"

namespace xfer::impl::profile {

/// Adds each event of a trace to a ParsedTrace, according to its phase and category.
class ProfileBuilder {
 public:
  ProfileBuilder(ParsedTrace& parsed, const TraceOptions& options);

  void add(const Event& event);
  void finish();

 private:
  enum class Kind : uint8_t {
    kUnknown,
    kIgnored,
    kOperator,
    kAnnotation,
    kPython,
    kGarbageCollection,
    kRuntime,
    kKernel,
    kCopy,
    kXfer,
    kLaunchFlow,
    kBackwardFlow,
  };

  /// An event of phase B, kept until its E.
  struct OpenEvent {
    Nanos time;
    std::vector<std::pair<size_t, std::string>> fields;
  };

  static Kind kind_by_default(std::string_view category);
  Kind kind_of(const Event& event);
  Thread thread_of(const Event& event, std::string_view lane = "");
  Name intern(std::string_view text) { return profile_.names.intern(text); }

  void add_name(const Event& event);
  void add_flow(const Event& event, Nanos time, bool is_finish);
  void add_memory(const Event& event, Nanos time);
  void begin(const Event& event, Nanos time);
  void end(const Event& event, Nanos time);
  void add_span(const Event& event, Nanos time, Nanos length);
  void add_python_call(const Event& event, Span span);
  void add_unclassified(const Event& event, const HostOp& call);
  void add_operator(const Event& event, HostOp call);
  void add_kernel(const Event& event, const HostOp& call, KernelKind work);
  void add_xfer_call(const Event& event, HostOp call);
  void add_xfer_group(const Event& event);
  void add_link_sample(const Event& event, Nanos time);
  KernelKind work_of(const Event& event, Name kernel);

  ParsedTrace& parsed_;
  Profile& profile_;
  std::string flow_category_;
  bool keeps_python_calls_;
  bool has_met_flow_category_ = false;
  NameTable threads_;
  NameTable categories_;
  std::vector<Kind> kinds_{Kind::kUnknown};
  std::unordered_map<Thread, std::vector<OpenEvent>> begun_;
  std::unordered_map<Name, uint32_t> group_sizes_;
  std::unordered_map<Name, bool> is_communication_;  ///< By a kernel's name.
  std::string key_;
  uint64_t untimed_ = 0;
};

}  // namespace xfer::impl::profile
