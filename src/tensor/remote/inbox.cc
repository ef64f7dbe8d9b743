#include "tensor/remote/inbox.h"

#include "core/error.h"
#include "core/interrupt.h"

namespace xfer::impl::tensor {

void Inbox::require_room() {
  const std::scoped_lock lock(mutex_);
  if (texts_.size() < kCapacity) return;
  fail(XFER_OUT_OF_MEMORY,
       "the data has moved, but its notification is lost: the owner has {} that it has not taken",
       kCapacity);
}

void Inbox::add(std::string text) {
  const std::scoped_lock lock(mutex_);
  texts_.push_back(std::move(text));
  arrived_.notify_one();
}

std::optional<std::string> Inbox::take(Time deadline) {
  std::unique_lock lock(mutex_);
  if (!Interrupt::of_caller().wait(arrived_, lock, deadline, [this] { return !texts_.empty(); })) {
    return std::nullopt;
  }
  std::string text = std::move(texts_.front());
  texts_.pop_front();
  return text;
}

}  // namespace xfer::impl::tensor
