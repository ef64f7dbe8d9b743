#include "trace/access_tracer.h"

#include "core/log.h"

namespace xfer::impl {

AccessTracer::StoreCall::StoreCall(AccessTracer* tracer, std::string_view name) : tracer_(tracer) {
  if (tracer_ == nullptr) return;
  call_.opening = tracer_->opening_of(name, "store", "directory");
  call_.keys = 0;
  call_.times.begin = tracer_->now();
}

AccessTracer::StoreCall::~StoreCall() {
  if (tracer_ == nullptr) return;
  call_.number = ++tracer_->calls_;
  call_.times.end = tracer_->now();
  call_.has_failed = std::uncaught_exceptions() > exceptions_;
  tracer_->trace_->record(call_);
}

void AccessTracer::StoreCall::add_key(uint64_t bytes, bool has_failed) {
  call_.bytes += bytes;
  ++call_.keys;
  if (has_failed) ++call_.failed_keys;
}

std::shared_ptr<AccessTracer> AccessTracer::of_this_process(const Settings& settings) {
  if (settings.trace.empty()) return nullptr;
  static std::mutex& mutex = make_fork_safe_mutex();
  // Kept until the process ends, so that endpoints that come and go share one file.
  static auto* const tracers = new std::multimap<std::string, std::shared_ptr<AccessTracer>>;
  const std::scoped_lock lock(mutex);
  for (const auto& [folder, tracer] : *tracers) {
    if (folder == settings.trace && !tracer->fork_guard_.inherited()) return tracer;
  }
  return tracers->emplace(settings.trace, std::make_shared<AccessTracer>(settings))->second;
}

AccessTracer::AccessTracer(const Settings& settings) : trace_(TraceWriter::for_access(settings)) {}

const std::string* AccessTracer::opening_of(std::string_view name, std::string_view group,
                                            std::string_view path) {
  const std::scoped_lock lock(mutex_);
  const auto [found, is_new] = openings_.try_emplace({name, path});
  if (is_new) {
    found->second = trace_->opening(
        name, fmt::format(R"("group":"{}","format":"uint8","algorithm":"direct","transport":"{}")",
                          group, path));
  }
  return &found->second;
}

void AccessTracer::record_transfer(std::string_view name, std::string_view path, uint64_t bytes,
                                   uint64_t begin, bool has_failed) {
  trace_->record({.opening = opening_of(name, "one_sided", path),
                  .number = ++calls_,
                  .bytes = bytes,
                  .times = {begin, now()},
                  .has_failed = has_failed,
                  .is_posted = true});
}

}  // namespace xfer::impl
