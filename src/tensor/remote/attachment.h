#pragma once

#include <memory>

#include "tensor/remote/target_peer.h"
#include "transport/worker/request.h"

namespace xfer::impl::tensor {

/// A target's memory region that this process has attached. Destroying it detaches the region.
class Attachment {
 public:
  /// Asks the target for the region. Nothing else may be called before await().
  Attachment(std::shared_ptr<TargetPeer> target, const proto::Handle& handle)
      : target_(std::move(target)),
        rkey_(target_->request_attach(handle)),
        is_writable_(handle.writable()) {}
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() { target_->detach(rkey_->attachment); }

  void await(uint64_t bytes) {
    target_->await_attach(*rkey_, bytes, is_writable_ ? Access::kReadWrite : Access::kRead);
  }

  TargetPeer& target() const { return *target_; }
  const std::shared_ptr<RemoteKey>& rkey() const { return rkey_; }
  bool is_writable() const { return is_writable_; }

 private:
  std::shared_ptr<TargetPeer> target_;
  std::shared_ptr<RemoteKey> rkey_;
  bool is_writable_;
};

/// The caller's handle to a posted transfer. Destroying it cancels the transfer, without waiting
/// for the target.
class Transfer {
 public:
  /// A request that has already succeeded.
  Transfer() = default;
  Transfer(std::shared_ptr<const Attachment> attachment, TransferDesc desc, StartMode start);
  Transfer(Transfer&&) noexcept = default;
  Transfer& operator=(Transfer&&) = delete;
  ~Transfer();

  /// Returns whether the transfer has ended by `deadline`. Throws its failure.
  bool wait(Time deadline = Time::max()) const;
  /// Like wait(), for a caller that will not wait again: an interrupt cancels the transfer.
  void complete() const;
  /// Cancels the transfer. Throws XFER_IN_DOUBT if its data may still be written at `deadline`.
  void cancel(Time deadline) const;

 private:
  friend class RmaRequest;

  RmaQueue& queue() const;

  std::shared_ptr<const Attachment> attachment_;
  std::shared_ptr<PostedTransfer> transfer_;
};

/// A Transfer as the Request that the C interface hands out.
class RmaRequest final : public Request {
 public:
  explicit RmaRequest(Transfer transfer) : transfer_(std::move(transfer)) {}

  bool is_done() const override;
  bool wait(Time deadline) override { return transfer_.wait(deadline); }
  void cancel(Time deadline) override { transfer_.cancel(deadline); }
  void abandon() override {}
  void on_done(std::function<void()> callback) override;

 private:
  Transfer transfer_;
};

}  // namespace xfer::impl::tensor
