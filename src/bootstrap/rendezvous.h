#pragma once

#include <xfer/xfer.h>

#include <array>
#include <cstring>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/clock.h"

namespace xfer::impl {

/// Takes the ranks through the steps of start-up together, over the caller's all-gather. A rank
/// whose step fails still takes part in the exchange, so that the others learn why and do not
/// wait for it.
class Rendezvous {
 public:
  static constexpr size_t kMaxResult = 768;

  Rendezvous(int rank, int size, xfer_all_gather_fn all_gather, void* context);

  int rank() const { return rank_; }
  int size() const { return size_; }
  void set_timeout(Duration timeout) { timeout_ = timeout; }

  /// Runs `step` and returns every rank's result. If it threw anywhere, this throws everywhere.
  template <class Result>
  std::vector<Result> gather(const std::function<Result()>& step) const {
    static_assert(std::is_trivially_copyable_v<Result> && sizeof(Result) <= kMaxResult);
    std::vector<Result> results(size_);
    exchange(std::as_writable_bytes(std::span(results)), [&] { results[rank_] = step(); });
    return results;
  }

  /// The same for a step without a result.
  void agree(const std::function<void()>& step) const { exchange({}, step); }

 private:
  void exchange(std::span<std::byte> results, const std::function<void()>& step) const;

  int rank_;
  int size_;
  xfer_all_gather_fn all_gather_;
  void* context_;
  Duration timeout_ = std::chrono::seconds(60);  ///< Until the settings have been read.
};

/// Text of bounded length that can be sent as it is. Longer text is cut.
template <size_t kCapacity>
class FixedText {
 public:
  FixedText() = default;
  explicit FixedText(std::string_view text) { text.copy(letters_.data(), kCapacity); }

  std::string_view view() const { return {letters_.data(), ::strnlen(letters_.data(), kCapacity)}; }

 private:
  std::array<char, kCapacity> letters_{};
};

}  // namespace xfer::impl
