#include "transport/link/resumable_connection.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "memory/copy.h"

namespace xfer::impl {
namespace {

/// An acknowledgement on the control link wakes both event loops, so it waits until the peer has
/// copied this many bytes, or for a heartbeat.
constexpr uint64_t kAcknowledgementStep = 2 * kMiB;
/// What a read counts as at least, so that small messages do not pile up at the sender.
constexpr uint64_t kLeastReadCost = 2 * kKiB;

/// Far longer than RDMA takes between live hosts.
constexpr Duration kCancelTime = std::chrono::milliseconds(250);

bool has_device_memory(Pieces pieces) {
  return std::ranges::any_of(pieces, &BufferView::on_device);
}

}  // namespace

std::optional<Error> ResumableConnection::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

IoResult ResumableConnection::on_ended() {
  if (failure_) return {0, true};
  is_suspended_ = true;
  events_.on_broken();
  return {};
}

IoResult ResumableConnection::move_through_host(bool writing, Pieces pieces) {
  const BufferView& first = pieces.front();
  if (!first.on_device())
    return writing ? current_->write(pieces.first(1)) : current_->read(pieces.first(1));
  std::vector<std::byte> bytes(std::min(first.bytes, kMiB));
  const BufferView copy{bytes.data(), bytes.size()};
  if (writing) copy_and_wait(copy, first.slice(0, copy.bytes));
  const IoResult result = writing ? current_->write({&copy, 1}) : current_->read({&copy, 1});
  if (!writing) copy_and_wait(first, copy.slice(0, result.bytes));
  return result;
}

IoResult ResumableConnection::send(Pieces pieces, bool may_cork) {
  IoResult result;
  if (kind_ != TransportKind::kFabric && has_device_memory(pieces)) {
    result = move_through_host(true, pieces);
  } else {
    result = may_cork ? current_->write_corked(pieces) : current_->write(pieces);
  }
  if (result.ended) return on_ended();
  sent_ += result.bytes;
  if (!may_cork) uncorked_ = sent_;
  acknowledged_ = std::max(acknowledged_, std::min(base_ + current_->confirmed_bytes(), sent_));
  replay_.release(std::min(acknowledged_, sent_));
  return result;
}

IoResult ResumableConnection::send_missed() {
  IoResult result;
  std::array<BufferView, 16> pieces;
  while (is_usable() && sent_ < replay_.end()) {
    result = send(replay_.read(sent_, pieces), false);
    if (result.bytes == 0) break;
  }
  return {0, result.ended};
}

IoResult ResumableConnection::try_write(Pieces pieces, bool may_cork) {
  if (!is_usable()) return when_unusable();
  if (sent_ < replay_.end()) {
    const IoResult result = send_missed();
    if (sent_ < replay_.end()) return result;
  }
  if (sent_ > replay_.end()) return {std::min(sent_ - replay_.end(), total_bytes(pieces))};
  if (replay_.size() >= kWindow) return when_unusable();
  return send(pieces, may_cork);
}

IoResult ResumableConnection::write(Pieces pieces, WriteOptions options) {
  const std::scoped_lock lock(mutex_);
  // The writer may have skipped what was refused, so a later write would leave a gap.
  if (has_refused_write_) return {0, true};
  const IoResult result = try_write(pieces, options.may_cork);
  // Copying after the write overlaps the copy with the peer's work.
  replay_.append(pieces, result.bytes, options.may_borrow && kind_ == TransportKind::kTcp);
  if (result.bytes > 0) return result;
  was_blocked_ = true;
  has_refused_write_ = failure_.has_value();
  return when_unusable();
}

IoResult ResumableConnection::read(Pieces pieces) {
  const std::scoped_lock lock(mutex_);
  if (sent_ < replay_.end()) send_missed();
  if (!is_usable()) return when_unusable();
  const IoResult result = kind_ != TransportKind::kFabric && has_device_memory(pieces)
                              ? move_through_host(false, pieces)
                              : current_->read(pieces);
  if (result.ended) return on_ended();
  received_ += result.bytes;
  // The other transports tell the sender themselves.
  if (result.bytes > 0 && kind_ == TransportKind::kTcp) {
    if (pieces.front().bytes < ReplayBuffer::kLeastBorrowed)
      unacknowledged_cost_ += std::max(result.bytes, kLeastReadCost);
    // The peer may not be reading the frames that acknowledge its data.
    if (unacknowledged_cost_ >= kAcknowledgementStep || received_ - reported_ >= kWindow / 2) {
      unacknowledged_cost_ = 0;
      reported_ = received_;
      events_.on_acknowledgement_due();
    }
  }
  return result;
}

void ResumableConnection::wake_for(bool reading, bool writing) {
  const std::scoped_lock lock(mutex_);
  const bool awaits_acknowledgement = sent_ >= replay_.end() && replay_.size() >= kWindow;
  if (is_usable()) current_->wake_for(reading, writing && !awaits_acknowledgement);
}

uint64_t ResumableConnection::borrowed() const {
  const std::scoped_lock lock(mutex_);
  return replay_.borrowed();
}

void ResumableConnection::copy_borrowed(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  replay_.copy_borrowed(bytes);
}

uint64_t ResumableConnection::take_acknowledgement() {
  const std::scoped_lock lock(mutex_);
  unacknowledged_cost_ = 0;
  return received_;
}

bool ResumableConnection::moves_in_place(const BufferView& buffer) {
  if (kind_ != TransportKind::kFabric) return false;
  const std::scoped_lock lock(mutex_);
  return current_->moves_in_place(buffer);
}

std::shared_ptr<const void> ResumableConnection::register_memory(const BufferView& buffer) {
  const std::scoped_lock lock(mutex_);
  return current_ ? current_->register_memory(buffer) : nullptr;
}

IoResult ResumableConnection::start_access(const RemoteAccess& access, uint32_t generation) {
  const std::scoped_lock lock(mutex_);
  if (generation != generation_ || has_failed_accesses_) return {0, true};
  if (!is_usable()) return when_unusable();
  has_accesses_ = true;
  const IoResult result = current_->start_access(access);
  return result.ended ? on_ended() : result;
}

Connection::Completion ResumableConnection::finish_accesses() {
  const std::scoped_lock lock(mutex_);
  if (has_accesses_ && !has_failed_accesses_) {
    const Completion state = is_usable() ? current_->finish_accesses() : Completion::kFailed;
    if (state == Completion::kPending) return state;
    if (state == Completion::kFailed && is_usable()) on_ended();
    has_failed_accesses_ = state == Completion::kFailed;
  }
  // Nothing may follow accesses that have failed before the peer has fenced them.
  if (has_failed_accesses_ && is_suspended_ && !failure_) return Completion::kPending;
  has_accesses_ = false;
  return std::exchange(has_failed_accesses_, false) ? Completion::kFailed : Completion::kDone;
}

bool ResumableConnection::try_cancel(bool may_fence) {
  const std::scoped_lock lock(mutex_);
  if (!current_) return true;
  if (std::exchange(has_accesses_, false)) has_failed_accesses_ = true;
  if (!current_->cancel()) {
    if (!may_fence) return false;
    current_->fence();
    current_->cancel();
  }
  if (current_->take_lost_writes()) has_lost_writes_ = must_report_lost_writes_ = true;
  return true;
}

void ResumableConnection::cancel() {
  copy_borrowed();
  if (kind_ != TransportKind::kFabric) return;
  const Time deadline = Clock::now() + kCancelTime;
  while (!try_cancel(Clock::now() >= deadline))
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  const std::scoped_lock lock(mutex_);
  has_failed_accesses_ = false;
}

bool ResumableConnection::has_lost_writes() {
  const std::scoped_lock lock(mutex_);
  return has_lost_writes_;
}

bool ResumableConnection::take_lost_writes() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(must_report_lost_writes_, false);
}

void ResumableConnection::fence() {
  const std::scoped_lock lock(mutex_);
  if (current_) current_->fence();
}

uint64_t ResumableConnection::suspend() {
  const std::scoped_lock lock(mutex_);
  is_suspended_ = true;
  return received_;
}

bool ResumableConnection::is_suspended() const {
  const std::scoped_lock lock(mutex_);
  return is_suspended_;
}

void ResumableConnection::resume(std::unique_ptr<Connection> next, uint32_t generation,
                                 uint64_t peer_received, std::optional<DoorbellRef> doorbell) {
  const std::scoped_lock lock(mutex_);
  if (peer_received < acknowledged_ || peer_received > UINT64_MAX / 4) {
    fail(XFER_PEER_FAILED, "it asks again for data that it has acknowledged");
  }
  current_ = std::move(next);
  base_ = sent_ = acknowledged_ = peer_received;
  replay_.release(peer_received);
  is_suspended_ = has_lost_writes_ = false;
  if (doorbell) doorbell_ = *doorbell;
  generation_ = generation;
  kind_ = current_->kind();
  doorbell_.ring();
}

bool ResumableConnection::replay() {
  const std::scoped_lock lock(mutex_);
  const bool has_ended = send_missed().ended;
  doorbell_.ring();
  return !has_ended && is_usable() && sent_ < replay_.end();
}

void ResumableConnection::end(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = error;
  is_suspended_ = false;
  if (current_) current_->on_peer_gone();
  doorbell_.ring();
}

void ResumableConnection::cut() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(is_cut_, true)) doorbell_.ring();
}

void ResumableConnection::acknowledge(uint64_t peer_received) {
  const std::scoped_lock lock(mutex_);
  const bool was_full = replay_.size() >= kWindow;
  acknowledged_ = std::max(acknowledged_, peer_received);
  replay_.release(std::min(acknowledged_, sent_));
  if (was_full) doorbell_.ring();
}

uint64_t ResumableConnection::received() const {
  const std::scoped_lock lock(mutex_);
  return received_;
}

uint64_t ResumableConnection::take_offered() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(was_blocked_, false)) return sent_ < replay_.end() ? replay_.end() : uncorked_;
  // A blocked writer has more to send, even if all that it wrote was read. It has to try again, or
  // the next beat would not know of it.
  doorbell_.ring();
  return std::max({replay_.end(), sent_, acknowledged_}) + 1;
}

ConnectionActivity ResumableConnection::activity(bool is_beat) {
  const std::scoped_lock lock(mutex_);
  if (!is_usable()) return {false, generation_, received_};
  return {true, generation_, received_, is_flushing_ || current_->has_input(),
          is_beat && current_->is_stuck()};
}

bool ResumableConnection::flush() {
  const std::scoped_lock lock(mutex_);
  if (failure_ || !current_) return true;
  is_flushing_ = true;
  send_missed();
  if (is_usable() && sent_ >= replay_.end()) {
    const Completion state = current_->flush();
    if (state != Completion::kFailed) return state == Completion::kDone;
    on_ended();
  }
  return replay_.size() == 0 && kind_ != TransportKind::kFabric;
}

}  // namespace xfer::impl
