#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "net/message_socket.h"

namespace xfer::impl {

/// Dials each address once, sends `make_hello`'s message on the first connection that
/// authenticates, and blocks until the reply. `on_reply` then gets the connection and the reply on
/// the loop's thread, and must set its events, release it or drop it. Throws if there is no reply
/// by `deadline`. Do not call it on the loop's thread.
void connect_with_hello(
    EventLoop& loop, const std::vector<Address>& addresses, const Credentials& credentials,
    const std::function<std::string(const MessageSocket&)>& make_hello, Time deadline,
    const std::function<void(std::unique_ptr<MessageSocket>, const std::string&)>& on_reply);

}  // namespace xfer::impl
