#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>

namespace xfer::impl::profile {

/// Shows on standard error how much of large files has been read. Threads may share it.
class Progress {
 public:
  struct Stopped : std::exception {};

  explicit Progress(uint64_t total) : total_(total) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Counts `stored` more bytes read from disk, which decompressed to `unzipped` bytes.
  void advance(uint64_t stored, uint64_t unzipped);
  /// Makes every later advance() throw Stopped.
  void stop() { is_stopped_ = true; }

 private:
  std::atomic<bool> is_stopped_ = false;
  std::mutex mutex_;
  uint64_t total_;
  uint64_t stored_ = 0;
  uint64_t unzipped_ = 0;
  uint64_t shown_ = 0;  ///< In percent.
};

}  // namespace xfer::impl::profile
