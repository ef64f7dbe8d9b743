#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tensor/remote/frames.h"
#include "tensor/remote/rdma_transfer.h"
#include "transport/worker/request.h"

namespace xfer::impl::tensor {

inline Error target_gone() {
  return {XFER_PEER_FAILED,
          "the owner has died or has closed its endpoint, or the connection has broken"};
}

/// The description of a transfer between local memory and a target's memory region.
struct TransferDesc {
  std::shared_ptr<const CopyPlan> plan;
  BufferView local;
  bool is_write = false;
  AddedAs added_as;
  std::optional<std::string> notification;
  std::optional<Duration> timeout;
  std::shared_ptr<const void> keep_alive;  ///< Held for as long as `local` is in use.
};

/// The state of a transfer from its post to its end.
struct PostedTransfer {
  PostedTransfer(TransferDesc given, std::shared_ptr<const RemoteKey> key)
      : desc(std::move(given)),
        rkey(std::move(key)),
        deadline(desc.timeout ? Clock::now() + *desc.timeout : Time::max()) {}

  TransferDesc desc;
  std::shared_ptr<const RemoteKey> rkey;
  Time deadline;
  uint64_t number = 0;
  uint64_t traced_from = 0;
  std::atomic<bool> is_cancelled{false};
  Request completion;  ///< Runs the callbacks once the local memory is free.

  // Used by the RmaInitiator.
  PlanCursor cursor{*desc.plan};
  size_t unanswered = 0;  ///< Frames that await a reply.
  bool has_tried_rdma = false;
  bool is_sent = false;
  bool is_rejected = false;
  bool has_ended = false;

  // Set by the RmaQueue before `completion`. The last changes later, under its mutex.
  Time failed_at;
  std::optional<Error> failure;
  bool is_in_doubt = false;
};

/// The initiator's side of the data path to one target. It runs transfers in order: by copying if
/// the memory is mapped, by RDMA if the NIC can reach it, and otherwise as frames. It never blocks.
/// One thread uses it at a time.
class RmaInitiator {
 public:
  /// Called once the transfer's local memory is released. If `is_in_doubt`, the target may still
  /// write the data that it was sent.
  using OnEnded = std::function<void(const std::shared_ptr<PostedTransfer>&,
                                     const std::optional<Error>&, bool is_in_doubt)>;

  RmaInitiator(ResumableConnection& connection, const std::atomic<bool>& is_target_gone,
               FramePool& pool, OnEnded on_ended);

  bool is_idle() const { return transfers_.empty(); }
  bool is_broken() const { return fatal_error_.has_value(); }
  Time next_deadline() const { return next_deadline_; }

  void add(std::shared_ptr<PostedTransfer> transfer);
  Attempt advance();
  /// Does a whole mapped copy at once, without a PostedTransfer. Requires is_idle().
  void copy(const RemoteKey& rkey, const TransferDesc& desc);
  /// Ends the transfers that are cancelled or past their deadline.
  void review();
  void end_all(const Error& error);
  /// Whether RDMA to that attachment may be in flight.
  bool is_accessing(uint64_t attachment) const {
    return rdma_ && unsent_.front()->rkey->attachment == attachment;
  }

 private:
  struct Awaited {
    std::shared_ptr<PostedTransfer> transfer;
    bool moves_data = false;
    StridedPattern local;  ///< For a read.
  };

  bool send();
  bool start_next();
  [[noreturn]] void fail_gone() const;
  /// Returns whether it has moved.
  /// Sets `rdma_` if that suits. Returns false if it has to wait for the replies to earlier frames.
  bool choose_rdma(PostedTransfer& transfer);
  bool advance_rdma(RdmaTransfer& rdma, PostedTransfer& transfer);
  static bool is_direct(const PostedTransfer& transfer) {
    return transfer.rkey->is_mapped() && !transfer.desc.added_as;
  }
  void copy_step(const RemoteKey& rkey, const TransferDesc& desc, PlanCursor& cursor);
  void start_frame(const std::shared_ptr<PostedTransfer>& transfer);
  bool receive();
  void take_reply();
  void end(const std::shared_ptr<PostedTransfer>& transfer, const std::optional<Error>& failure);

  ResumableConnection& connection_;
  const std::atomic<bool>& is_target_gone_;
  OnEnded on_ended_;
  FrameWriter writer_;
  FrameReader reader_;
  std::deque<std::shared_ptr<PostedTransfer>> transfers_;  ///< The first has not ended.
  std::deque<std::shared_ptr<PostedTransfer>> unsent_;     ///< Some may have ended.
  std::optional<RdmaTransfer> rdma_;                       ///< For the first of those.
  std::deque<Awaited> awaited_;
  size_t data_frames_ = 0;  ///< The entries of `awaited_` that move data.
  Time next_deadline_ = Time::max();
  std::optional<Error> fatal_error_;
};

}  // namespace xfer::impl::tensor
