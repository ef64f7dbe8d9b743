#include "bootstrap/rendezvous/relay.h"

#include <algorithm>

#include "core/crypto.h"
#include "core/log.h"
#include "net/sockets.h"
#include "net/wire.h"

namespace xfer::impl {
namespace {

constexpr std::string_view kLocalName = "@xfer-relay-";

/// Far more than the server assigns. Any further children fall back to the server.
constexpr size_t kMaxChildren = 256;

}  // namespace

std::string digest_of(std::string_view items) { return hmac("xfer meeting", items); }

std::optional<Address> relay_address(const std::string& text) {
  if (text.starts_with(kLocalName)) return Address::local(text.substr(1));
  return text.empty() ? std::nullopt : address_from_wire(text);
}

RendezvousRelay::RendezvousRelay(EventLoop& loop, const Credentials& credentials, Events events)
    : loop_(loop),
      credentials_(credentials),
      events_(std::move(events)),
      fetch_timer_(loop),
      acceptor_(loop, credentials, std::bind_front(&RendezvousRelay::on_accept, this)) {}

std::string RendezvousRelay::listen(const Address& own, PortRange ports) {
  try {
    FileDescriptor socket = bind_socket(
        own.is_local() ? Address::local(std::string(kLocalName.substr(1)) + random_name())
                       : own.with_port(0),
        ports);
    std::string address = Address::of_socket(socket.get()).text();
    acceptor_.listen(std::move(socket));
    return address;
  } catch (...) {
    log(LogLevel::kInfo, "not relaying for the rendezvous: {}", Error::current().what());
    return {};
  }
}

void RendezvousRelay::fetch(const wire::Redirect& redirect, Duration timeout) {
  redirect_ = redirect;
  items_.reset();
  served_ = 0;
  const std::optional<Address> address = relay_address(redirect.parent());
  if (!address || has_lost_parent_) {
    events_.on_miss();
    return;
  }
  is_fetching_ = true;
  fetch_timer_.set(timeout, [this] { drop_parent(redirect_.parent() + ": no answer"); });
  if (parent_) {
    request_from_parent();
    return;
  }
  try {
    parent_ = std::make_unique<MessageSocket>(
        loop_, *address, credentials_,
        MessageSocket::Events{[this] { request_from_parent(); },
                              std::bind_front(&RendezvousRelay::on_parent_reply, this),
                              [this](const CloseReason& reason) { drop_parent(reason.text); },
                              events_.max_message});
  } catch (...) {
    drop_parent(Error::current().what());
  }
}

void RendezvousRelay::request_from_parent() { parent_->send(redirect_.digest()); }

void RendezvousRelay::on_parent_reply(const std::string& items) {
  if (!is_fetching_ || digest_of(items) != redirect_.digest()) {
    drop_parent(redirect_.parent() + ": it sent something else");
    return;
  }
  is_fetching_ = false;
  fetch_timer_.cancel();
  events_.on_items(items);
}

void RendezvousRelay::drop_parent(std::string_view why) {
  has_lost_parent_ = true;
  parent_.reset();
  fetch_timer_.cancel();
  if (!std::exchange(is_fetching_, false)) return;
  log(LogLevel::kInfo, "asking the rendezvous itself, in place of its relay ({})", why);
  events_.on_miss();
}

void RendezvousRelay::cache(const std::string& items) {
  if (redirect_.children() == 0) return;
  items_ = std::make_shared<const std::string>(items);
  for (Child& child : children_) serve(child);
}

bool RendezvousRelay::is_needed() const {
  const auto is_reading = [](const Child& child) { return child.connection->unsent_bytes() > 0; };
  return items_ && (served_ < redirect_.children() || std::ranges::any_of(children_, is_reading));
}

void RendezvousRelay::on_accept(std::unique_ptr<MessageSocket> connection,
                                const std::string& digest) {
  if (children_.size() == kMaxChildren) return;
  Child& child = children_.emplace_back(Child{std::move(connection)});
  const auto on_request = [this, &child](const std::string& wanted) {
    child.wanted = wanted;
    serve(child);
  };
  child.connection->set_events({nullptr, on_request, [](const CloseReason&) {}, kSecretBytes});
  on_request(digest);
}

void RendezvousRelay::serve(Child& child) {
  // A child sends its next request only after it has read the whole previous reply.
  if (!items_ || child.wanted != redirect_.digest() || child.connection->unsent_bytes() > 0) return;
  child.wanted.clear();
  child.connection->send(items_);
  ++served_;
}

uint64_t RendezvousRelay::bytes_sent() const {
  uint64_t bytes = parent_ ? parent_->queued_bytes() : 0;
  for (const Child& child : children_) bytes += child.connection->queued_bytes();
  return bytes;
}

}  // namespace xfer::impl
