#include "bootstrap/rendezvous/client.h"

#include <thread>

#include "net/wire.h"

namespace xfer::impl {
namespace {

/// How long the server gets to report which ranks are missing.
constexpr Duration kTimeoutReplyTime = std::chrono::seconds(2);
constexpr Duration kLingerInterval = std::chrono::milliseconds(1);

}  // namespace

RendezvousClient::RendezvousClient(int rank, int size, Options options)
    : rank_(rank),
      size_(size),
      options_(std::move(options)),
      relay_(loop_, options_.credentials,
             {std::bind_front(&RendezvousClient::on_message, this), [this] { fetch_from_server(); },
              max_bytes(size)}) {
  dialer_.emplace(loop_, options_.addresses, options_.credentials,
                  Dialer::Events{std::bind_front(&RendezvousClient::on_connected, this),
                                 std::bind_front(&RendezvousClient::on_dial_failed, this)});
  loop_.start();
}

RendezvousClient::~RendezvousClient() {
  // Keep relaying for a while. A successful start-up ends with a short reply, which is not relayed.
  // A failed one makes all ranks leave at once, and the children that had yet to learn why would
  // all fall back to the server.
  const Time deadline = Clock::now() + options_.relay_timeout;
  for (bool is_needed = true; Clock::now() < deadline;
       std::this_thread::sleep_for(kLingerInterval)) {
    loop_.call([&] { is_needed = was_redirected_ && relay_.is_needed(); });
    if (!is_needed) break;
  }
  loop_.stop();
}

void RendezvousClient::update(const std::function<void()>& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

void RendezvousClient::on_connected(std::unique_ptr<MessageSocket> connection) {
  connection_ = std::move(connection);
  connection_->set_events({nullptr, std::bind_front(&RendezvousClient::on_message, this),
                           std::bind_front(&RendezvousClient::on_closed, this), max_bytes(size_)});
  update([&] { own_address_ = Address::of_socket(connection_->socket()); });
}

void RendezvousClient::on_dial_failed(const Dialer::Round& round) {
  const bool denied = round.has(CloseReason::kDenied);
  update([&] {
    dial_failure_ = round.text();
    if (round.has(CloseReason::kNoSocket)) {
      error_.emplace(XFER_SYSTEM_ERROR, "cannot call the rendezvous: " + dial_failure_);
    } else if (options_.server && options_.server->has_lacked_descriptors()) {
      error_.emplace(
          XFER_SYSTEM_ERROR,
          "this process has no descriptor for the rendezvous to take a connection; raise "
          "`ulimit -n`");
    }
    if (!denied) return;
    error_.emplace(XFER_MISMATCH, fmt::format("cannot join the rendezvous at {}{}", dial_failure_,
                                              options_.rejection_hint));
  });
  if (denied) dialer_.reset();
}

void RendezvousClient::on_message(const std::string& message) {
  wire::RendezvousReply reply;
  if (!reply.ParseFromString(message)) reply.Clear();
  if (reply.has_failure()) {
    Error error = from_wire(reply.failure(), size_);
    if (error.status() == XFER_SYSTEM_ERROR && options_.host_rank) {
      error = Error(error.status(), error.what(), {*options_.host_rank});
    }
    update([&] { error_ = error_.value_or(error); });
    return;
  }
  // By the end of round two every child has connected, and the rank may need the port itself.
  if (rounds_ > 1 || (reply.has_redirect() && reply.redirect().children() == 0))
    relay_.stop_listening();
  if (reply.has_redirect()) {
    update([&] { was_redirected_ = is_fetching_ = true; });
    relay_.fetch(reply.redirect(), relay_timeout_ * reply.redirect().depth());
    return;
  }
  if (is_fetching_) relay_.cache(message);
  auto items = from_wire(reply.items(), size_);
  update([&] {
    was_redirected_ = std::exchange(is_fetching_, false);
    items_ = std::move(items);
    if (items_ || error_) return;
    error_ = blame_host(XFER_PEER_FAILED, "sent a malformed message", "it holds the rendezvous");
  });
}

void RendezvousClient::fetch_from_server() {
  wire::RendezvousRequest request;
  request.set_wants_items(true);
  send(request);
  if (connection_->socket() < 0) update([&] { is_fetching_ = false; });
}

void RendezvousClient::on_closed(const CloseReason& reason) {
  update([&] {
    if (!error_) error_ = blame_host(XFER_PEER_FAILED, "has gone", reason.text);
    is_fetching_ = relay_.is_fetching();
  });
}

Error RendezvousClient::blame_host(xfer_status status, std::string_view what,
                                   std::string_view why) const {
  if (!options_.host_rank) {
    return {status, fmt::format("the process that made the root info {} ({})", what, why)};
  }
  return {status,
          fmt::format("rank {} {} ({})", *options_.host_rank, what, why),
          {*options_.host_rank}};
}

void RendezvousClient::send(wire::RendezvousRequest request) {
  request.set_rank(rank_);
  request.set_size(size_);
  connection_->send(request.SerializeAsString());
}

void RendezvousClient::send_item(const std::string& item, Duration timeout) {
  // Ranks that get the items sooner are already waiting for this rank in the next round.
  relay_timeout_ = std::min(options_.relay_timeout, timeout / 8);
  wire::RendezvousRequest request;
  request.set_item(item);
  if (++rounds_ == 1 && ports_ && size_ > options_.max_ranks_without_relays) {
    request.set_relay(relay_.listen(Address::of_socket(connection_->socket()), *ports_));
  }
  send(request);
}

std::vector<std::string> RendezvousClient::all_gather(const std::string& item, Duration timeout) {
  const Time deadline = Clock::now() + timeout;
  const double seconds = to_seconds(timeout);
  const InterruptCheck& interrupt = options_.interrupt;
  interrupt.check();
  std::unique_lock lock(mutex_);
  if (!interrupt.wait(changed_, lock, deadline, [this] { return own_address_ || error_; })) {
    throw blame_host(XFER_TIMED_OUT, fmt::format("did not arrive within {:g} s", seconds),
                     dial_failure_ + std::string(options_.hint));
  }
  if (own_address_) loop_.post([this, item, timeout] { send_item(item, timeout); });

  const auto no_reply_error = [&] {
    return blame_host(XFER_TIMED_OUT, fmt::format("did not answer within {:g} s", seconds),
                      "it holds the rendezvous");
  };
  const auto is_answered = [this] { return items_ || is_fetching_ || error_; };
  if (!interrupt.wait(changed_, lock, deadline, is_answered)) {
    wire::RendezvousRequest request;
    request.set_gave_up_after(seconds);
    loop_.post([this, request] { send(request); });
    if (!changed_.wait_for(lock, kTimeoutReplyTime, is_answered)) throw no_reply_error();
  }
  if (!interrupt.wait(changed_, lock, Clock::now() + std::max(timeout, kTimeoutReplyTime),
                      [this] { return !is_fetching_; })) {
    throw no_reply_error();
  }
  if (auto items = std::exchange(items_, std::nullopt)) return std::move(*items);
  throw error_.value_or(no_reply_error());
}

uint64_t RendezvousClient::bytes_sent() {
  uint64_t bytes = 0;
  loop_.call(
      [&] { bytes = relay_.bytes_sent() + (connection_ ? connection_->queued_bytes() : 0); });
  return bytes;
}

std::optional<Address> RendezvousClient::own_address() const {
  const std::scoped_lock lock(mutex_);
  return own_address_;
}

}  // namespace xfer::impl
