#include "profile/job/job.h"

#include <future>
#include <thread>

#include "profile/job/latest_run.h"

namespace xfer::impl::profile {
namespace {

/// Each holds a whole profile while it reads one.
constexpr unsigned kMostThreads = 8;

}  // namespace

Job load_job(const std::vector<std::filesystem::path>& traces, const LoadOptions& options,
             std::optional<StepRange> steps, SymbolTable& symbols) {
  LoadOptions with_python = options;
  with_python.events.keeps_python_calls = true;
  std::vector<std::optional<RankTrace>> loaded(traces.size());
  std::vector<std::string> skipped(traces.size());
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  const auto read = [&] {
    for (size_t index = next++; index < traces.size(); index = next++) {
      try {
        loaded[index] = condense(load_profile(traces[index], with_python), symbols, mutex);
      } catch (const NoTrace& error) {
        skipped[index] = error.what();  // Such as a report of an earlier run, or a config file.
      } catch (...) {
        next = traces.size();
        throw;
      }
    }
  };
  std::vector<std::future<void>> readers(
      std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads));
  for (std::future<void>& reader : readers) reader = std::async(std::launch::async, read);
  for (std::future<void>& reader : readers) reader.get();

  std::vector<RankTrace> all;
  for (std::optional<RankTrace>& each : loaded) {
    if (each) all.push_back(std::move(*each));
  }
  if (all.empty()) fail(XFER_INVALID_ARGUMENT, "{}", skipped.front());
  Job job = latest_run(std::move(all), steps, symbols);
  for (const std::string& each : skipped) {
    if (!each.empty()) job.warnings.push_back("left out " + each);
  }
  return job;
}

}  // namespace xfer::impl::profile
