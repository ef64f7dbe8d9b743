#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "store/member/directory_client.h"

namespace xfer::impl::store {

/// Copies this member's replicas to other members, when the directory asks for that. It has a
/// thread only while there is work. Thread-safe.
class Replicator {
 public:
  Replicator() = default;
  Replicator(const Replicator&) = delete;
  Replicator& operator=(const Replicator&) = delete;

  /// A request may precede start().
  void request();
  void start(DirectoryClient& client);
  /// Copies the replicated objects that would be lost with this member, for at most a lease, and
  /// stops. It must be called after start(), while the client still exists.
  void finish() noexcept;

 private:
  enum class Round : uint8_t { kIdle, kProgress, kFailure };

  /// Under the mutex.
  void start_thread_if_due();
  void run();
  Round copy_batch(bool is_leaving);

  std::mutex mutex_;
  std::condition_variable finishing_;
  DirectoryClient* client_ = nullptr;
  bool is_requested_ = false;
  bool is_leaving_ = false;
  bool is_running_ = false;
  bool is_finished_ = false;
  std::atomic<Time> deadline_{Time::max()};
  std::thread thread_;
};

}  // namespace xfer::impl::store
