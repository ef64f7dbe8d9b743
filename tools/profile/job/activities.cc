#include "profile/job/activities.h"

#include "profile/model/vendor_names.h"

namespace xfer::impl::profile {
namespace {

enum class Role : uint8_t { kOperator, kAnnotation, kAutogradEngine, kDataLoader, kCommunication };

Role role_of(std::string_view name, bool is_annotation) {
  if (is_communication_operator(name) || collective_launched_by(name, is_annotation)) {
    return Role::kCommunication;
  }
  if (is_data_loader(name)) return Role::kDataLoader;
  if (name.starts_with("autograd::engine::")) return Role::kAutogradEngine;
  // Ascend's profiler, and older ones of PyTorch, give annotations the category of operators.
  const bool is_named_so = name.find('#') != std::string_view::npos || name.ends_with(".forward");
  return is_annotation || is_named_so ? Role::kAnnotation : Role::kOperator;
}

/// Appends the self time of one thread's calls, which begin at `first`, and moves `first` past
/// them.
Timeline flatten(const Calls& calls, Index& first,
                 const std::function<ActivityId(Index)>& activity_of) {
  Timeline timeline;
  std::vector<std::pair<Index, ActivityId>> open;
  const auto run_until = [&](Nanos end) {
    timeline.append({calls[open.back().first].span.begin, end}, open.back().second);
  };
  const auto close_until = [&](Index parent) {
    for (; !open.empty() && open.back().first != parent; open.pop_back()) {
      run_until(calls[open.back().first].span.end);
    }
  };
  for (const Thread thread = calls[first].thread;
       first < calls.size() && calls[first].thread == thread; ++first) {
    close_until(calls[first].parent);
    if (!open.empty()) run_until(calls[first].span.begin);
    open.emplace_back(first, activity_of(first));
  }
  close_until(kNoIndex);
  return timeline;
}

class ActivityFinder {
 public:
  ActivityFinder(Profile& profile, InternTable<Activity>& activities)
      : profile_(profile), operators_(profile.operators), activities_(activities) {
    find_contexts();
    main_thread_ = profile.main_thread != 0 ? profile.main_thread : busiest_thread();
  }

  Timeline timeline() {
    // From the highest priority down, for activities that are otherwise equal.
    std::vector<Timeline> layers{kernels(), garbage_collections(), python_calls(), {}};
    const size_t main_layer = layers.size() - 1;
    for (Index first = 0; first < operators_.size();) {
      const bool is_main = operators_[first].thread == main_thread_;
      Timeline thread = flatten(operators_, first, [&](Index op) { return on_host(op, is_main); });
      (is_main ? layers[main_layer] : layers.emplace_back()) = std::move(thread);
    }
    const auto priority = [&](ActivityId id) {
      const Activity& activity = activities_[id];
      if (activity.phase == Phase::kOutside) return id == 0 ? 0 : 1;
      return activity.hides_communication ? 3 : 2;
    };
    // In pairs, so that many threads do not take quadratic time.
    for (size_t apart = 1; apart < layers.size(); apart *= 2) {
      for (size_t at = 0; at + apart < layers.size(); at += 2 * apart) {
        layers[at] = Timeline::overlay(layers[at], layers[at + apart], priority);
      }
    }
    return std::move(layers.front());
  }

  /// Those of the outermost operators, each at the time when its work begins.
  std::vector<WorkSize> work_sizes() const {
    std::vector<std::optional<Nanos>> starts(operators_.size());
    for (const Kernel& kernel : profile_.kernels) {
      const Index outer = kernel.op == kNoIndex ? kNoIndex : contexts_[kernel.op].outer;
      if (outer != kNoIndex)
        starts[outer] = std::min(starts[outer].value_or(kLatest), kernel.span.begin);
    }
    std::vector<WorkSize> sizes;
    for (Index op = 0; op < operators_.size(); ++op) {
      const HostOp& call = operators_[op];
      const Context& context = contexts_[op];
      if (context.outer != op || context.is_in_loader || context.is_in_collective) continue;
      const double elements = first_input_elements(profile_.names[call.shapes]);
      const auto start = profile_.has_device ? starts[op] : call.span.begin;
      if (elements > 1 && start) sizes.push_back({*start, call.name, static_cast<float>(elements)});
    }
    return sizes;
  }

 private:
  struct Context {
    Role role;
    Index outer = kNoIndex;  ///< The outermost operator that it is, or is in.
    bool is_in_loader = false;
    bool is_in_collective = false;
    bool calls_collective = false;
  };

  void find_contexts() {
    std::unordered_map<Name, Role> roles;
    contexts_.reserve(operators_.size());
    for (const HostOp& call : operators_) {
      const auto [known, is_new] = roles.try_emplace(call.name);
      if (is_new) known->second = role_of(profile_.names[call.name], call.is_annotation);
      Context context = call.parent == kNoIndex ? Context{} : contexts_[call.parent];
      context.role = known->second;
      if (context.outer == kNoIndex && context.role == Role::kOperator) {
        context.outer = contexts_.size();
      }
      if (context.role == Role::kDataLoader) context.is_in_loader = true;
      if (context.role == Role::kCommunication) context.is_in_collective = true;
      contexts_.push_back(context);
    }
    for (Index op = operators_.size(); op-- > 0;) {
      const Index parent = operators_[op].parent;
      if (parent != kNoIndex &&
          (contexts_[op].is_in_collective || contexts_[op].calls_collective)) {
        contexts_[parent].calls_collective = true;
      }
    }
  }

  /// A device's backward pass has a thread of its own, which has few calls of other kinds.
  Thread busiest_thread() const {
    std::map<Thread, size_t> counts{{0, 0}};
    for (Index op = 0; op < operators_.size(); op = operators_[op].after) {
      const Role role = contexts_[op].role;
      if (role == Role::kAutogradEngine || role == Role::kCommunication) continue;
      counts[operators_[op].thread] += operators_[op].after - op;
    }
    return std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; })
        ->first;
  }

  Activity in_operator(Index op, bool hides_communication) const {
    const Index outer = contexts_[op].outer;
    return {Phase::kOperator, operators_[op].name, operators_[outer == kNoIndex ? op : outer].name,
            hides_communication};
  }

  /// Other threads count only while they compute: a loader that runs there holds nothing up.
  ActivityId on_host(Index op, bool is_main) {
    const Context& context = contexts_[op];
    if (context.is_in_loader) {
      return is_main ? activities_.intern({Phase::kDataLoader, 0, 0, !profile_.has_device}) : 0;
    }
    if (context.is_in_collective && !is_main) return 0;
    if (context.role == Role::kAnnotation && context.outer == kNoIndex) {
      return is_main ? activities_.intern({Phase::kOutside, operators_[op].name}) : 0;
    }
    const bool may_block = context.is_in_collective || context.calls_collective;
    return activities_.intern(in_operator(op, !profile_.has_device && !may_block));
  }

  Timeline kernels() {
    std::vector<const Kernel*> order;
    for (const Kernel& kernel : profile_.kernels) {
      if (kernel.work != KernelKind::kCommunication) order.push_back(&kernel);
    }
    std::ranges::sort(order, {}, [](const Kernel* kernel) { return kernel->span.begin; });
    Timeline timeline;
    std::unordered_map<Name, Name> types;
    for (const Kernel* kernel : order) {
      const bool computes = kernel->work == KernelKind::kCompute;  // A collective has copies too.
      Activity activity{Phase::kOperator, 0, 0, computes};
      if (kernel->op != kNoIndex && contexts_[kernel->op].outer != kNoIndex) {
        activity = in_operator(kernel->op, computes);
      } else {
        Name& type = types[kernel->name];
        if (type == 0) type = profile_.names.intern(kernel_type(profile_.names[kernel->name]));
        activity.name = activity.within = type;
      }
      timeline.append(kernel->span, activities_.intern(activity));
    }
    return timeline;
  }

  Timeline garbage_collections() {
    std::ranges::sort(profile_.garbage_collections, {}, &Span::begin);
    Timeline timeline;
    for (const Span span : profile_.garbage_collections) {
      timeline.append(span,
                      activities_.intern({Phase::kGarbageCollection, 0, 0, !profile_.has_device}));
    }
    return timeline;
  }

  Timeline python_calls() {
    const Calls& calls = profile_.python_calls;
    Index first = std::ranges::find(calls, main_thread_, &HostOp::thread) - calls.begin();
    if (first == calls.size()) return {};
    return flatten(calls, first, [&](Index call) {
      return activities_.intern({Phase::kOutside, calls[call].name});
    });
  }

  Profile& profile_;
  const Calls& operators_;
  InternTable<Activity>& activities_;
  std::vector<Context> contexts_;
  Thread main_thread_;
};

}  // namespace

void find_activities(Profile& profile, InternTable<Activity>& activities, RankTrace& trace) {
  ActivityFinder finder(profile, activities);
  trace.timeline = finder.timeline();
  trace.work = finder.work_sizes();
  trace.has_operators = !trace.timeline.extent().is_none();
}

}  // namespace xfer::impl::profile
