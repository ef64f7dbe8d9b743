#include "store/member/replicator.h"

#include <algorithm>

#include "core/log.h"
#include "core/os/thread.h"
#include "store/member/reserved_writes.h"

namespace xfer::impl::store {
namespace {

/// The pause after a failure. It doubles with each further one, up to a lease.
constexpr Duration kFirstPause = std::chrono::milliseconds(10);

}  // namespace

void Replicator::request() {
  const std::scoped_lock lock(mutex_);
  is_requested_ = true;
  start_thread_if_due();
}

void Replicator::start(DirectoryClient& client) {
  const std::scoped_lock lock(mutex_);
  client_ = &client;
  start_thread_if_due();
}

void Replicator::finish() noexcept {
  try {
    const bool must_copy = client_->term() && client_->holds_replicated_objects();
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + (must_copy ? client_->lease() : Duration());
    is_requested_ = is_leaving_ = must_copy;
    start_thread_if_due();
  } catch (...) {
    log(LogLevel::kWarn, "leaving the store without handing on replicas: {}",
        Error::current().what());
  }
  std::unique_lock lock(mutex_);
  is_finished_ = true;
  finishing_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void Replicator::start_thread_if_due() {
  if (!is_requested_ || is_running_ || is_finished_ || client_ == nullptr) return;
  if (thread_.joinable()) thread_.join();
  thread_ = start_thread("xfer-replicate", [this] { run(); });
  is_running_ = true;
}

void Replicator::run() {
  caller::set_interrupt(
      [](void* self) {
        return int{Clock::now() >= static_cast<Replicator*>(self)->deadline_.load()};
      },
      this);
  std::unique_lock lock(mutex_);
  for (Duration pause = kFirstPause;
       std::exchange(is_requested_, false) && Clock::now() < deadline_.load();) {
    const bool is_leaving = is_leaving_;
    lock.unlock();
    Round round = Round::kFailure;
    try {
      round = copy_batch(is_leaving);
    } catch (...) {
      log(LogLevel::kInfo, "making replicas: {}", Error::current().what());
    }
    lock.lock();
    if (round != Round::kIdle) is_requested_ = true;
    if (round != Round::kFailure) {
      pause = kFirstPause;
      continue;
    }
    finishing_.wait_until(lock, std::min(Clock::now() + pause, deadline_.load()));
    pause = std::min(2 * pause, client_->lease());
  }
  is_running_ = false;
}

Replicator::Round Replicator::copy_batch(bool is_leaving) {
  proto::Query query;
  query.set_kind(proto::Query::REPLICATE);
  query.set_is_leaving(is_leaving);
  // In a new term, the directory asks again.
  const std::optional<DirectoryClient::Term> term = client_->term();
  if (!term) return Round::kIdle;
  const std::optional<proto::Response> response = client_->rpc_within(*term, query);
  if (!response) return Round::kIdle;

  std::vector<Result> results = results_of(*response, response->sources_size());
  std::vector<BufferView> sources(results.size());
  std::vector<ReservedWrite> writes;
  for (int at = 0; at < response->sources_size(); ++at) {
    if (results[at].status != XFER_OK) continue;
    sources[at] = client_->local_segment().data_at(response->sources(at), results[at].bytes);
    writes.push_back({std::move(results[at]), {&sources[at], 1}});
  }
  write_and_commit(*client_, *term, writes);
  if (!std::ranges::all_of(writes, &ReservedWrite::is_written)) return Round::kFailure;
  return results.empty() && !response->has_more() ? Round::kIdle : Round::kProgress;
}

}  // namespace xfer::impl::store
