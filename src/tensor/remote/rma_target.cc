#include "tensor/remote/rma_target.h"

#include <xfer/endpoint.h>

#include <thread>

#include "core/log.h"
#include "transport/worker/worker.h"

namespace xfer::impl::tensor {
namespace {

/// A longer yield shows that another thread wants this core. Yielding to it would delay each
/// request by a time slice, whereas a thread that wakes from a sleep runs at once.
constexpr Duration kLongestYield = std::chrono::microseconds(100);
/// Yields then stop for this many times as long, so that they waste about 1% of the time.
constexpr int kTimeWithoutYields = 100;

}  // namespace

RmaTarget::RmaTarget(Worker& worker, ResumableConnection& connection, FramePool& pool,
                     NotificationQueue& notifications)
    : RequestQueue(worker),
      connection_(connection),
      notifications_(notifications),
      reader_(connection, pool),
      writer_(connection, pool),
      backoff_(ClockSource::of_system(), *connection.doorbell().doorbell, Duration::max(), true) {}

RmaTarget::~RmaTarget() {
  close();
  connection_.cancel();
}

void RmaTarget::start(std::function<void(const Error&)> on_failure) {
  on_failure_ = std::move(on_failure);
  worker().start();
  worker().schedule(*this);
}

std::unique_lock<std::mutex> RmaTarget::lock_with_priority() {
  // A mutex is not fair: a busy Worker would take it again at once.
  ++priority_waiters_;
  std::unique_lock lock(mutex_);
  --priority_waiters_;
  return lock;
}

void RmaTarget::add(uint64_t attachment, std::shared_ptr<const MemoryRegion> region) {
  const auto lock = lock_with_priority();
  attachments_.emplace(attachment, std::move(region));
}

void RmaTarget::remove(uint64_t attachment, Removal cause) {
  const auto lock = lock_with_priority();
  if (current_.attachment == attachment) {
    // On the fabric, a detach can overtake the confirmation of a read. The owner may know that the
    // read is over, and have freed the memory.
    cause == Removal::kDetached ? writer_.pad_with_zeros() : writer_.let_go();
    reject(revoked());
    connection_.doorbell().ring();
  }
  connection_.copy_borrowed();
  attachments_.erase(attachment);
}

void RmaTarget::cancel(uint64_t request) {
  const auto lock = lock_with_priority();
  if (request == current_.request) reject(cancelled());
  if (request > current_.request) cancelled_.insert(request);
  connection_.doorbell().ring();
}

void RmaTarget::reject(const Error& error) {
  reader_.let_go();
  if (!failure_) failure_ = error;
}

std::optional<Pause> RmaTarget::advance_in_background() {
  try {
    if (const Time now = Clock::now(); yielded_at_ && now - *yielded_at_ > kLongestYield)
      backoff_.sleep_early_until(now + (kTimeWithoutYields * (now - *yielded_at_)));
    const Attempt result = advance();
    if (!result.has_moved && backoff_.is_armed())
      connection_.wake_for(result.wants_to_read, result.wants_to_write);
    const Pause pause = backoff_.next(result.has_moved ? Progress::kMoved : Progress::kStalled,
                                      Backoff::Sleeper::kWorker);
    yielded_at_ = pause.kind == Pause::kYield ? std::optional(Clock::now()) : std::nullopt;
    return pause;
  } catch (...) {
    const Error error = Error::current();
    log(error.status() == XFER_PEER_FAILED ? LogLevel::kDebug : LogLevel::kWarn,
        "no longer serving a guest: {}", error.what());
    on_failure_(error);
    return std::nullopt;
  }
}

Attempt RmaTarget::advance() {
  while (priority_waiters_ > 0) std::this_thread::yield();
  const std::scoped_lock lock(mutex_);
  if (!writer_.is_idle()) {
    const IoResult result = writer_.advance();
    if (result.ended) fail(XFER_PEER_FAILED, "it has gone");
    return {.has_moved = result.bytes > 0, .wants_to_write = true};
  }
  const FrameReader::Event event = reader_.advance();
  if (event == FrameReader::Event::kEnded) fail(XFER_PEER_FAILED, "it has gone");
  if (event == FrameReader::Event::kDescribed) begin_frame();
  if (event == FrameReader::Event::kComplete) end_frame();
  return {.has_moved = event != FrameReader::Event::kNothing, .wants_to_read = true};
}

const MemoryRegion& RmaTarget::region() const {
  const auto found = attachments_.find(current_.attachment);
  if (found == attachments_.end()) throw revoked();
  return *found->second;
}

void RmaTarget::begin_frame() {
  if (reader_.header().request != current_.request) failure_.reset();
  current_ = reader_.header();
  if (cancelled_.contains(current_.request)) reject(cancelled());
  cancelled_.erase(cancelled_.begin(), cancelled_.upper_bound(current_.request));
  if (failure_ || (current_.kind != Header::kWrite && current_.kind != Header::kAdd)) return;
  try {
    // If an earlier read's reply is sent again, it must not show this write.
    connection_.copy_borrowed();
    const MemoryRegion& destination = region();
    if (!destination.is_writable) fail(XFER_READ_ONLY, "the handle is read-only");
    AddedAs added_as;
    if (current_.kind == Header::kAdd) {
      require_one_of("type", xfer_dtype{current_.code}, kPlainTypes);
      added_as = xfer_dtype{current_.code};
    }
    StridedPattern pattern = StridedPattern::decode(reader_.description(), destination.buffer.bytes,
                                                    added_as ? bytes_of(*added_as, 1) : 1);
    if (pattern.bytes() != current_.payload_bytes) fail(XFER_PEER_FAILED, "a malformed write");
    reader_.place(destination.buffer, std::move(pattern), added_as);
  } catch (...) {
    reject(Error::current());
  }
}

void RmaTarget::end_frame() {
  Header reply{.kind = Header::kReply, .request = current_.request};
  try {
    if (failure_) throw Error(*failure_);
    reader_.deliver();
    if (current_.kind == Header::kRead) {
      const BufferView& source = region().buffer;
      // An owner that knows the read to be over may free its memory before the acknowledgement.
      const bool outlives_free =
          region().hold && source.memory != nullptr && source.memory->handle() >= 0;
      writer_.start(reply, {}, source,
                    StridedPattern::decode(reader_.description(), source.bytes, 1), outlives_free);
      return;
    }
    if (current_.kind == Header::kNotify) {
      region();
      if (current_.description_bytes > XFER_MAX_NOTIFICATION) {
        fail(XFER_PEER_FAILED, "a malformed notification");
      }
      notifications_.require_room();
    }
  } catch (...) {
    failure_ = Error::current();
    reply.code = failure_->status();
    writer_.start(reply, failure_->what());
    return;
  }
  writer_.start(reply, {});
  if (current_.kind != Header::kNotify) return;
  // The reply goes first, since this process may exit as soon as it has the notification.
  writer_.advance();
  notifications_.add(reader_.description());
}

}  // namespace xfer::impl::tensor
