#include "net/dialer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.h"

namespace xfer::impl {
namespace {

constexpr Duration kMaxBackoff = std::chrono::milliseconds(200);

}  // namespace

bool Dialer::Round::has(CloseReason::Kind kind) const {
  return std::ranges::find(failures, kind, &CloseReason::kind) != failures.end();
}

std::string Dialer::Round::text() const {
  return fmt::format("{}", fmt::join(failures | std::views::transform(&CloseReason::text), "; "));
}

Dialer::Dialer(EventLoop& loop, std::vector<Address> addresses, Credentials credentials,
               Events events, Duration delay)
    : loop_(loop),
      addresses_(std::move(addresses)),
      credentials_(std::move(credentials)),
      events_(std::move(events)),
      retry_timer_(loop) {
  retry_timer_.set(delay, [this] { try_next(); });
}

void Dialer::try_next() {
  // The callbacks are copied, since they may destroy the dialer.
  MessageSocket::Events events{
      [this] { std::function(events_.on_authenticated)(std::move(attempt_)); }, nullptr,
      [this](const CloseReason& reason) { on_attempt_failed(reason); }};
  try {
    attempt_ = std::make_unique<MessageSocket>(loop_, addresses_[round_.failures.size()],
                                               credentials_, std::move(events));
  } catch (...) {
    on_attempt_failed({CloseReason::kNoSocket, Error::current().what()});
  }
}

void Dialer::on_attempt_failed(const CloseReason& reason) {
  round_.failures.push_back(reason);
  const bool is_last = round_.failures.size() == addresses_.size();
  retry_timer_.set(is_last ? backoff_ : Duration(), [this] { try_next(); });
  if (!is_last) return;
  backoff_ = std::min(2 * backoff_, kMaxBackoff);
  std::function(events_.on_failed)(std::exchange(round_, {}));
}

}  // namespace xfer::impl
