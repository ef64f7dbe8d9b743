#include "tensor/remote/attachment.h"

namespace xfer::impl::tensor {

Transfer::Transfer(std::shared_ptr<const Attachment> attachment, TransferDesc desc, StartMode start)
    : attachment_(std::move(attachment)),
      transfer_(std::make_shared<PostedTransfer>(std::move(desc), attachment_->rkey())) {
  queue().post(transfer_, start);
}

Transfer::~Transfer() {
  if (transfer_) attachment_->target().queue().stop(*transfer_);
}

RmaQueue& Transfer::queue() const {
  attachment_->target().fork_guard().require_own("endpoint");
  return attachment_->target().queue();
}

bool Transfer::wait(Time deadline) const {
  return !transfer_ || queue().wait(*transfer_, deadline);
}

void Transfer::complete() const {
  try {
    wait();
  } catch (const Error& error) {
    if (error.status() != XFER_ABORTED) throw;
    queue().stop(*transfer_);
    queue().settle(*transfer_, Clock::now() + RmaQueue::kGrace, {});
    throw;
  }
}

void Transfer::cancel(Time deadline) const {
  if (!transfer_) return;
  queue().stop(*transfer_);
  queue().settle(*transfer_, deadline, InterruptCheck::of_caller());
}

bool RmaRequest::is_done() const {
  return !transfer_.transfer_ || transfer_.transfer_->completion.is_done();
}

void RmaRequest::on_done(std::function<void()> callback) {
  transfer_.transfer_ ? transfer_.transfer_->completion.on_done(std::move(callback)) : callback();
}

}  // namespace xfer::impl::tensor
