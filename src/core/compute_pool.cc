#include "core/compute_pool.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <system_error>
#include <utility>

#include "core/cpu.h"
#include "core/os/cores.h"
#include "core/os/doorbell.h"
#include "core/os/fork.h"
#include "core/os/thread.h"
#include "core/sizes.h"

namespace xfer::impl {
namespace {

/// A few threads reach the memory bandwidth that one process can get.
constexpr int kDefaultThreads = 8;
/// Longer than a collective takes between two chunks.
constexpr Duration kSpinTime = std::chrono::microseconds(100);
/// Waking a thread costs as much as a short job. It pays once a run of jobs has touched this much.
constexpr size_t kBytesWorthWaking = 2 * kMiB;

constinit std::atomic<int> ranks_on_own_cores{1};

/// Runs one job at a time. It is never destroyed, since its threads never end.
class ComputePool {
 public:
  static ComputePool& of_this_process() {
    static constinit std::atomic<ComputePool*> current{nullptr};
    ComputePool* pool = current.load(std::memory_order_acquire);
    if (pool != nullptr && !pool->fork_guard_.inherited()) return *pool;
    auto made = std::make_unique<ComputePool>();
    return current.compare_exchange_strong(pool, made.get()) ? *made.release() : *pool;
  }

  /// Returns false, and does nothing, while another caller has the threads.
  bool try_to_run(int helpers, size_t pieces, size_t bytes,
                  const std::function<void(size_t)>& body) {
    if (is_taken_.exchange(true, std::memory_order_acquire)) return false;
    recent_bytes_ = bytes + (Clock::now() - last_ended_ < kSpinTime ? recent_bytes_ : 0);
    body_ = &body;
    pieces_ = pieces;
    helpers_.store(helpers, std::memory_order_relaxed);
    unfinished_.store(pieces, std::memory_order_relaxed);
    unclaimed_.store(pieces, std::memory_order_release);
    if (recent_bytes_ >= kBytesWorthWaking) {
      start_helpers(helpers);
      doorbell_.ring();
    }
    while (run_a_piece()) {
    }
    for (uint32_t spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) {
      spins < kSpinsBeforeYield ? relax_cpu() : std::this_thread::yield();
    }
    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    has_failed_.store(false, std::memory_order_relaxed);
    last_ended_ = Clock::now();
    is_taken_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  static constexpr uint32_t kSpinsBeforeYield = 1024;

  void start_helpers(int helpers) {
    try {
      for (; started_ < helpers; ++started_) {
        start_thread("xfer-compute", [this, index = started_] { help(index); }).detach();
      }
    } catch (const std::exception& error) {
      log(LogLevel::kDebug, "a job runs on fewer threads: {}", error.what());
    }
  }

  bool has_work_for(int helper) const {
    return unclaimed_.load(std::memory_order_acquire) > 0 &&
           helper < helpers_.load(std::memory_order_relaxed);
  }

  [[noreturn]] void help(int index) {
    for (Time idle_since = Clock::now();;) {
      if (has_work_for(index) && run_a_piece()) {
        idle_since = Clock::now();
      } else if (Clock::now() - idle_since < kSpinTime) {
        relax_cpu();
      } else {
        const uint32_t ticket = doorbell_.arm();
        if (!has_work_for(index)) doorbell_.sleep(ticket, std::chrono::hours(24));
        if (index < helpers_.load(std::memory_order_relaxed)) idle_since = Clock::now();
      }
    }
  }

  bool run_a_piece() {
    size_t left = unclaimed_.load(std::memory_order_relaxed);
    while (left > 0 &&
           !unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
    }
    if (left == 0) return false;
    // The job cannot end before this piece does, so its description is stable.
    try {
      (*body_)(pieces_ - left);
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
    unfinished_.fetch_sub(1, std::memory_order_release);
    return true;
  }

  // What idle threads poll, with the job.
  alignas(kCacheLine) std::atomic<size_t> unclaimed_{0};
  std::atomic<int> helpers_{0};
  const std::function<void(size_t)>* body_ = nullptr;
  size_t pieces_ = 0;

  alignas(kCacheLine) std::atomic<size_t> unfinished_{0};
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;
  Doorbell doorbell_;

  // The caller's.
  alignas(kCacheLine) std::atomic<bool> is_taken_{false};
  int started_ = 0;
  size_t recent_bytes_ = 0;
  Time last_ended_;
  ForkGuard fork_guard_;
};

}  // namespace

int allowed_threads(const Settings& settings) {
  if (settings.threads) return *settings.threads;
  // Launchers such as torchrun set it to a rank's share of the cores.
  const long given = std::strtol(environment("OMP_NUM_THREADS").value_or("").c_str(), nullptr, 10);
  return given > 0 && given < kDefaultThreads ? static_cast<int>(given) : kDefaultThreads;
}

void share_cores_among(int ranks) {
  int known = ranks_on_own_cores;
  while (known < ranks && !ranks_on_own_cores.compare_exchange_weak(known, ranks)) {
  }
}

int threads_with_cores(int allowed) {
  // Not a guarded static, which a fork could leave locked.
  static constinit std::atomic<int> cores{0};
  if (cores.load(std::memory_order_relaxed) == 0) cores = usable_cores();
  return std::clamp(
      cores.load(std::memory_order_relaxed) / ranks_on_own_cores.load(std::memory_order_relaxed), 1,
      allowed);
}

void parallel_for(int threads, size_t pieces, size_t bytes,
                  const std::function<void(size_t)>& body) {
  if (ComputePool::of_this_process().try_to_run(threads - 1, pieces, bytes, body)) return;
  for (size_t piece = 0; piece < pieces; ++piece) body(piece);
}

}  // namespace xfer::impl
