#include "tensor/remote/rma_initiator.h"

#include <algorithm>

#include "net/wire.h"

namespace xfer::impl::tensor {
namespace {

/// The most frames that may await a reply. It bounds the patterns kept for reads.
constexpr size_t kWindow = 128;

/// Shows the target that a write may be in progress. See RmaControlBlock.
class Writing {
 public:
  Writing(RmaControlBlock& shared_block, uint64_t attachment) : word_(shared_block.writing) {
    word_ = attachment;
  }
  Writing(const Writing&) = delete;
  Writing& operator=(const Writing&) = delete;
  ~Writing() { word_ = 0; }

 private:
  std::atomic<uint64_t>& word_;
};

}  // namespace

RmaInitiator::RmaInitiator(ResumableConnection& connection, const std::atomic<bool>& is_target_gone,
                           FramePool& pool, OnEnded on_ended)
    : connection_(connection),
      is_target_gone_(is_target_gone),
      on_ended_(std::move(on_ended)),
      writer_(connection, pool),
      reader_(connection, pool) {}

void RmaInitiator::fail_gone() const { throw connection_.failure().value_or(target_gone()); }

void RmaInitiator::add(std::shared_ptr<PostedTransfer> transfer) {
  next_deadline_ = std::min(next_deadline_, transfer->deadline);
  transfers_.push_back(transfer);
  unsent_.push_back(std::move(transfer));
}

Attempt RmaInitiator::advance() {
  try {
    if (fatal_error_) throw Error(*fatal_error_);
    if (is_target_gone_ && awaited_.empty() && !rdma_) fail_gone();
    const bool has_received = receive();
    const bool has_sent = send();
    return {has_received || has_sent, !awaited_.empty() || rdma_, !writer_.is_idle()};
  } catch (...) {
    fatal_error_ = Error::current();
    end_all(*fatal_error_);
    unsent_.clear();
    return {true};
  }
}

bool RmaInitiator::send() {
  const bool has_started = writer_.is_idle() && start_next();
  if (writer_.is_idle()) return has_started;
  const IoResult result = writer_.advance();
  // Read the replies that have arrived before reporting the target as gone.
  if (result.ended && !receive()) fail_gone();
  return has_started || result.bytes > 0 || result.ended;
}

bool RmaInitiator::start_next() {
  while (!unsent_.empty() && unsent_.front()->has_ended) unsent_.pop_front();
  if (unsent_.empty() || awaited_.size() >= kWindow) return false;
  const std::shared_ptr<PostedTransfer> transfer = unsent_.front();
  if (is_direct(*transfer) && !transfer->cursor.is_at_end() && data_frames_ > 0) return false;
  if (!choose_rdma(*transfer)) return false;
  // A read's notification waits for the data: the target would deliver the notification even if the
  // data were then dropped here.
  if (transfer->cursor.is_at_end() && !transfer->desc.is_write && transfer->unanswered > 0)
    return false;
  bool has_notified = false;
  try {
    if (rdma_) {
      if (!advance_rdma(*rdma_, *transfer)) return false;
    } else if (transfer->cursor.is_at_end()) {
      has_notified = true;
      if (transfer->desc.notification) start_frame(transfer);
    } else {
      is_direct(*transfer) ? copy_step(*transfer->rkey, transfer->desc, transfer->cursor)
                           : start_frame(transfer);
    }
  } catch (...) {
    end(transfer, Error::current());
    return true;
  }
  if (transfer->cursor.is_at_end() && (has_notified || !transfer->desc.notification)) {
    unsent_.pop_front();
    transfer->is_sent = true;
    if (transfer->unanswered == 0) end(transfer, std::nullopt);
  }
  return true;
}

bool RmaInitiator::choose_rdma(PostedTransfer& transfer) {
  const TransferDesc& desc = transfer.desc;
  if (transfer.cursor.is_at_end() || transfer.has_tried_rdma || desc.added_as || rdma_) return true;
  if (!RdmaTransfer::suits(connection_, *transfer.rkey, *desc.plan, desc.local)) {
    transfer.has_tried_rdma = true;
    return true;
  }
  if (!awaited_.empty()) return false;
  rdma_.emplace(connection_, *transfer.rkey, *desc.plan, desc.local, desc.is_write);
  return true;
}

bool RmaInitiator::advance_rdma(RdmaTransfer& rdma, PostedTransfer& transfer) {
  using enum RdmaTransfer::Step;
  const RdmaTransfer::Step step = rdma.advance();
  if (step == kWaiting || step == kMoved) return step == kMoved;
  if (step == kFailed && connection_.failure()) fail_gone();
  // After a failure, frames move all the data again, or bring the reason why they cannot.
  if (step == kDone) transfer.cursor.skip_to_end();
  transfer.has_tried_rdma = true;
  rdma_.reset();
  return true;
}

void RmaInitiator::copy(const RemoteKey& rkey, const TransferDesc& desc) {
  if (fatal_error_) throw Error(*fatal_error_);
  for (PlanCursor cursor(*desc.plan); !cursor.is_at_end();) copy_step(rkey, desc, cursor);
}

void RmaInitiator::copy_step(const RemoteKey& rkey, const TransferDesc& desc, PlanCursor& cursor) {
  const auto require_grant = [&] {
    if (rkey.mapped.control_block().grants[rkey.mapped.slot] != rkey.attachment) throw revoked();
    if (is_target_gone_) fail_gone();
  };
  CopyEngine& copy_engine = CopyEngine::of_this_thread();
  if (desc.is_write) {
    const Writing writing(rkey.mapped.control_block(), rkey.attachment);
    require_grant();
    copy_engine.advance(*desc.plan, cursor, rkey.mapped.region, desc.local, std::nullopt);
    return;
  }
  require_grant();
  copy_engine.advance(*desc.plan, cursor, desc.local, rkey.mapped.region, std::nullopt);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  require_grant();
}

void RmaInitiator::start_frame(const std::shared_ptr<PostedTransfer>& transfer) {
  const TransferDesc& desc = transfer->desc;
  Header header{.request = transfer->number, .attachment = transfer->rkey->attachment};
  Awaited awaited{transfer, !transfer->cursor.is_at_end(), {}};
  if (!awaited.moves_data) {
    header.kind = Header::kNotify;
    writer_.start(header, desc.notification.value_or(""));
  } else if (PlanChunk chunk(transfer->cursor); desc.is_write) {
    header.kind = desc.added_as ? Header::kAdd : Header::kWrite;
    header.code = desc.added_as.value_or(XFER_UINT8);
    writer_.start(header, chunk.to.encoded(), desc.local, chunk.from, true);
  } else {
    header.kind = Header::kRead;
    writer_.start(header, chunk.from.encoded());
    awaited.local = std::move(chunk.to);
  }
  ++transfer->unanswered;
  if (awaited.moves_data) ++data_frames_;
  awaited_.push_back(std::move(awaited));
}

bool RmaInitiator::receive() {
  if (awaited_.empty()) return false;
  const FrameReader::Event event = reader_.advance();
  if (event == FrameReader::Event::kEnded) fail_gone();
  if (event == FrameReader::Event::kComplete) take_reply();
  if (event != FrameReader::Event::kDescribed) return event != FrameReader::Event::kNothing;

  Awaited& oldest = awaited_.front();
  const Header& header = reader_.header();
  if (header.kind != Header::kReply || header.request != oldest.transfer->number ||
      header.payload_bytes != (header.code == XFER_OK ? oldest.local.bytes() : 0)) {
    fail(XFER_PEER_FAILED, "the owner sent a malformed reply");
  }
  if (header.payload_bytes > 0 && !oldest.transfer->has_ended) {
    reader_.place(oldest.transfer->desc.local, std::move(oldest.local), std::nullopt);
  }
  return true;
}

void RmaInitiator::take_reply() {
  const std::shared_ptr<PostedTransfer> transfer = awaited_.front().transfer;
  std::optional<Error> failure;
  try {
    reader_.deliver();
  } catch (...) {
    failure = Error::current();
  }
  if (awaited_.front().moves_data) --data_frames_;
  awaited_.pop_front();
  --transfer->unanswered;
  if (reader_.header().code != XFER_OK) {
    wire::Failure rejection;
    rejection.set_status(reader_.header().code);
    rejection.set_text(reader_.description());
    failure = from_wire(rejection, 0);
    transfer->is_rejected = true;
  }
  if (failure || (transfer->is_sent && transfer->unanswered == 0)) end(transfer, failure);
}

void RmaInitiator::end(const std::shared_ptr<PostedTransfer>& transfer,
                       const std::optional<Error>& failure) {
  if (std::exchange(transfer->has_ended, true)) return;
  // A target that has rejected a frame rejects the rest of that request.
  bool may_be_written = !is_direct(*transfer) && transfer->unanswered > 0 && !transfer->is_rejected;
  if (rdma_ && unsent_.front() == transfer) {
    connection_.cancel();
    rdma_.reset();
    may_be_written = connection_.has_lost_writes();
  }
  if (transfer->unanswered > 0) connection_.copy_borrowed();
  if (!awaited_.empty() && awaited_.front().transfer == transfer) reader_.let_go();
  if (!awaited_.empty() && awaited_.back().transfer == transfer) {
    // After a fatal error nothing more is sent, and the source address may be invalid.
    fatal_error_ ? connection_.cancel() : writer_.let_go();
  }
  on_ended_(transfer, failure, transfer->desc.is_write && may_be_written);
  while (!transfers_.empty() && transfers_.front()->has_ended) transfers_.pop_front();
}

void RmaInitiator::review() {
  const Time now = Clock::now();
  next_deadline_ = Time::max();
  for (const std::shared_ptr<PostedTransfer>& transfer : std::deque(transfers_)) {
    if (transfer->is_cancelled) {
      end(transfer, cancelled());
    } else if (transfer->deadline <= now) {
      end(transfer, Error(XFER_TIMED_OUT,
                          fmt::format("the request was not done within {:g} s",
                                      to_seconds(transfer->desc.timeout.value_or(Duration())))));
    } else if (!transfer->has_ended) {
      next_deadline_ = std::min(next_deadline_, transfer->deadline);
    }
  }
}

void RmaInitiator::end_all(const Error& error) {
  while (!transfers_.empty()) end(std::shared_ptr(transfers_.front()), error);
}

}  // namespace xfer::impl::tensor
