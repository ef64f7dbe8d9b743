#include "tensor/remote/attachment.h"

namespace xfer::impl::tensor {

Transfer::Transfer(std::shared_ptr<const Attachment> attachment, TransferDesc desc, StartMode start)
    : attachment_(std::move(attachment)),
      transfer_(std::make_shared<PostedTransfer>(std::move(desc), attachment_->rkey())) {
  link().post(transfer_, start);
}

Transfer::~Transfer() {
  if (transfer_) attachment_->link().stop(*transfer_);
}

Link& Transfer::link() const {
  attachment_->link().fork_guard().require_own("endpoint");
  return attachment_->link();
}

bool Transfer::wait(Time deadline) const { return !transfer_ || link().wait(*transfer_, deadline); }

void Transfer::complete() const {
  try {
    wait();
  } catch (const Error& error) {
    if (error.status() != XFER_ABORTED) throw;
    link().stop(*transfer_);
    link().settle(*transfer_, Clock::now() + Link::kGrace, {});
    throw;
  }
}

void Transfer::cancel(Time deadline) const {
  if (!transfer_) return;
  link().stop(*transfer_);
  link().settle(*transfer_, deadline, InterruptCheck::of_caller());
}

bool RmaRequest::is_done() const {
  return !transfer_.transfer_ || transfer_.transfer_->completion.is_done();
}

void RmaRequest::on_done(std::function<void()> callback) {
  transfer_.transfer_ ? transfer_.transfer_->completion.on_done(std::move(callback)) : callback();
}

}  // namespace xfer::impl::tensor
