#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "trace/trace_writer.h"

namespace xfer::impl {

/// Records a process's one-sided transfers and store calls. They belong to no rank, and so have a
/// trace file of their own. Thread-safe.
class AccessTracer {
 public:
  /// Records a call of the store when it is destroyed. It does nothing with a null tracer.
  class StoreCall {
   public:
    /// `name` must be a literal.
    StoreCall(AccessTracer* tracer, std::string_view name);
    StoreCall(const StoreCall&) = delete;
    StoreCall& operator=(const StoreCall&) = delete;
    ~StoreCall();

    void add_key(uint64_t bytes, bool has_failed);

   private:
    AccessTracer* tracer_;
    int exceptions_ = std::uncaught_exceptions();
    TracedCall call_{};
  };

  /// Null unless the settings ask for a trace.
  static std::shared_ptr<AccessTracer> of_this_process(const Settings& settings);

  explicit AccessTracer(const Settings& settings);

  /// The calls so far are in the file on return.
  void flush() const { trace_->flush(); }

  uint64_t now() const { return cycles_.now(); }
  /// `name` and `path` must be literals. `begin` is from now().
  void record_transfer(std::string_view name, std::string_view path, uint64_t bytes, uint64_t begin,
                       bool has_failed);

 private:
  const std::string* opening_of(std::string_view name, std::string_view group,
                                std::string_view path);

  ForkGuard fork_guard_;
  CycleCounter cycles_;
  std::atomic<uint64_t> calls_{0};
  std::mutex mutex_;
  std::map<std::pair<std::string_view, std::string_view>, std::string> openings_;
  std::shared_ptr<TraceWriter> trace_;
};

}  // namespace xfer::impl
