#include "net/hello.h"

#include <optional>

#include "net/dialer.h"
#include "net/pending_rpcs.h"

namespace xfer::impl {

void connect_with_hello(
    EventLoop& loop, const std::vector<Address>& addresses, const Credentials& credentials,
    const std::function<std::string(const MessageSocket&)>& make_hello, Time deadline,
    const std::function<void(std::unique_ptr<MessageSocket>, const std::string&)>& on_reply) {
  constexpr size_t kMaxReply = 8192;
  PendingRpcs<bool> outcome;
  uint64_t number = 0;
  std::optional<Dialer> dialer;
  std::unique_ptr<MessageSocket> connection;

  const auto give_up = [&](const std::string& why) {
    outcome.fail_all({XFER_PEER_FAILED, why});
    dialer.reset();
  };
  const auto on_message = [&](const std::string& reply) {
    try {
      on_reply(std::move(connection), reply);
      bool is_handled = true;
      outcome.complete(number, is_handled);
    } catch (...) {
      outcome.fail_all(Error::current());
    }
  };
  const auto on_authenticated = [&](std::unique_ptr<MessageSocket> authenticated) {
    connection = std::move(authenticated);
    connection->set_events(
        {nullptr, on_message, [&](const CloseReason& reason) { give_up(reason.text); }, kMaxReply});
    try {
      connection->send(make_hello(*connection));
    } catch (...) {
      outcome.fail_all(Error::current());
    }
  };
  const auto disconnect = [&] {
    loop.call([&] {
      dialer.reset();
      connection.reset();
    });
  };

  try {
    const std::optional<bool> is_handled = outcome.call(deadline, [&](uint64_t assigned) {
      number = assigned;
      loop.call([&] {
        dialer.emplace(loop, addresses, credentials,
                       Dialer::Events{on_authenticated,
                                      [&](const Dialer::Round& round) { give_up(round.text()); }});
      });
    });
    if (!is_handled) fail(XFER_TIMED_OUT, "{} does not answer", addresses.front().text());
  } catch (...) {
    disconnect();
    throw;
  }
  disconnect();
}

}  // namespace xfer::impl
