#include "bootstrap/exchange.h"

#include "bootstrap/wire.h"
#include "core/error.h"

namespace xfer::impl {
namespace {

class CallbackExchange final : public Exchange {
 public:
  CallbackExchange(int size, xfer_all_gather_fn function, void* context)
      : size_(size), function_(function), context_(context) {}

  std::vector<std::string> all_gather(const std::string& item, Duration timeout) override {
    if (size_ == 1) return {item};
    std::string mine = with_length(item);
    mine.resize(kSlot);
    std::string all(size_ * kSlot, '\0');
    const xfer_status status =
        function_(mine.data(), all.data(), kSlot, to_seconds(timeout), context_);
    if (status == XFER_TIMED_OUT) {
      fail(status, "not all {} ranks arrived within {:g} s", size_, to_seconds(timeout));
    }
    if (status != XFER_OK) fail(status, "the all-gather failed: {}", status_name(status));

    std::vector<std::string> items;
    for (size_t at = 0; at < all.size(); at += kSlot) {
      items.emplace_back(without_length(std::string_view(all).substr(at, kSlot)));
    }
    return items;
  }

 private:
  /// An item after its length in two bytes. The same in all versions, since ranks of two versions
  /// must get through one all-gather to find that out.
  static constexpr size_t kSlot = 2048;
  static_assert(kSlot == kLengthBytes + kMaxItem);

  int size_;
  xfer_all_gather_fn function_;
  void* context_;
};

}  // namespace

std::unique_ptr<Exchange> exchange_by_callback(int size, xfer_all_gather_fn all_gather,
                                               void* context) {
  if (all_gather == nullptr && size > 1) {
    fail(XFER_INVALID_ARGUMENT, "all_gather is null, which only a size of 1 allows");
  }
  return std::make_unique<CallbackExchange>(size, all_gather, context);
}

}  // namespace xfer::impl
