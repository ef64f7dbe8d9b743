#include "net/connection.h"

#include <endian.h>
#include <netinet/in.h>

#include <array>
#include <boost/asio/generic/stream_protocol.hpp>
#include <list>

#include "core/error.h"
#include "net/auth_handshake.h"
#include "net/sockets.h"

namespace xfer::impl {
namespace {

namespace asio = boost::asio;
using Protocol = asio::generic::stream_protocol;
using boost::system::error_code;

/// Long enough for a lost SYN to be retransmitted twice.
constexpr Duration kConnectTime = std::chrono::seconds(4);
constexpr Duration kHandshakeTime = std::chrono::seconds(10);

/// An entry of the send queue: the connection's own bytes, then optionally a shared buffer.
struct SendEntry {
  std::string_view tail() const { return shared ? *shared : std::string_view(); }

  std::string own;
  std::shared_ptr<const std::string> shared;
};

/// Returns a reason to close, unless the peer is known to run as the same user.
std::optional<CloseReason> check_user(const FileDescriptor& socket) {
  try {
    const std::optional<bool> is_same = is_same_user(socket);
    if (!is_same)
      return CloseReason{CloseReason::kSilent, "its user is not known, so XFER_TOKEN is needed"};
    if (!*is_same) return CloseReason{CloseReason::kDenied, "it runs as another user"};
    return std::nullopt;
  } catch (const Error& error) {
    return CloseReason{CloseReason::kNoSocket, error.what()};
  }
}

}  // namespace

/// Shared with the handlers that Asio holds, which outlive the Connection.
class Connection::State : public std::enable_shared_from_this<State> {
 public:
  State(EventLoop& loop, AuthHandshake::Role role, const Credentials& credentials, Events given)
      : events(std::move(given)),
        loop_(loop),
        socket_(loop.context()),
        deadline_(loop),
        handshake_(role, credentials.secret),
        must_check_user_(credentials.same_user) {}

  void dial(const Address& address) {
    peer = address;
    if (!adopt(open_socket(address))) {
      set_deadline({}, {CloseReason::kUnreachable, "this host lacks that kind of address"});
      return;
    }
    keep_icmp_errors(1);
    set_deadline(kConnectTime, {CloseReason::kSilent, "no answer"});
    socket_.async_connect(
        {address.get(), address.size()},
        handler([](State& self, const error_code& error) { self.on_connected(error); }));
  }

  void accept(FileDescriptor socket) {
    peer = Address::of_peer(socket.get());
    adopt(std::move(socket));
    send(handshake_.challenge());
    await_handshake();
  }

  /// Sends one message that consists of `own` followed by `shared`.
  void send(std::string_view own, std::shared_ptr<const std::string> shared = nullptr) {
    if (!descriptor) return;
    const bool was_idle = send_queue_.empty();
    SendEntry& entry =
        was_idle || send_queue_.back().shared ? send_queue_.emplace_back() : send_queue_.back();
    entry.shared = std::move(shared);
    const size_t bytes = own.size() + entry.tail().size();
    const uint32_t length = htole32(static_cast<uint32_t>(bytes));
    entry.own.append(reinterpret_cast<const char*>(&length), sizeof length).append(own);
    unsent += sizeof length + bytes;
    queued += sizeof length + bytes;
    if (was_idle) write();
  }

  FileDescriptor release() {
    deadline_.cancel();
    drop_unsent();
    error_code ignored;
    socket_.release(ignored);
    return std::move(descriptor);
  }

  Events events;
  FileDescriptor descriptor;
  Address peer;
  size_t unsent = 0;
  uint64_t queued = 0;

 private:
  using Callback = void (*)(State&, const error_code&);

  struct Handler {
    void operator()(const error_code& error, size_t bytes = 0) const {
      if (!self->descriptor) return;
      self->unread_ += bytes;
      callback(*self, error);
    }

    std::shared_ptr<State> self;
    Callback callback;
  };

  EventLoop::Gated<Handler> handler(Callback callback) {
    return loop_.gated(Handler{shared_from_this(), callback});
  }

  bool adopt(FileDescriptor socket) {
    if (!socket) return false;
    socket_.assign(Protocol(Address::of_socket(socket.get()).family(), 0), socket.get());
    descriptor = std::move(socket);
    must_check_user_ = must_check_user_ || peer.is_local();
    socket_.non_blocking(true);
    set_no_delay(descriptor);
    return true;
  }

  /// Lets has_icmp_error() work for IPv6; IPv4 needs no option. It is on only while dialing,
  /// because later a transient error would break the connection.
  void keep_icmp_errors(int is_on) const {
    if (peer.family() != AF_INET6) return;
    ::setsockopt(descriptor.get(), IPPROTO_IPV6, IPV6_RECVERR, &is_on, sizeof is_on);
  }

  void set_deadline(Duration delay, const CloseReason& reason) {
    deadline_.set(delay, [this, reason] { shared_from_this()->close(reason); });
  }

  void on_connected(const error_code& error) {
    if (error == asio::error::connection_refused && !peer.is_local() &&
        has_icmp_error(descriptor)) {
      close({CloseReason::kUnreachable, "a firewall rejects it"});
    } else if (error == asio::error::connection_refused ||
               // With nothing listening on loopback, a socket can be given the port that it dials.
               (!error && Address::of_socket(descriptor.get()) == peer)) {
      close({CloseReason::kRefused, "nothing listens there"});
    } else if (error == asio::error::network_unreachable ||
               error == asio::error::host_unreachable) {
      close({CloseReason::kUnreachable, error.message()});
    } else if (error) {
      close({CloseReason::kSilent, error.message()});
    } else {
      keep_icmp_errors(0);
      await_handshake();
    }
  }

  void await_handshake() {
    set_deadline(kHandshakeTime, {CloseReason::kSilent, "no answer"});
    read_length();
  }

  void write() {
    for (; !send_queue_.empty(); send_queue_.pop_front(), written_ = 0) {
      const SendEntry& entry = send_queue_.front();
      const size_t own = std::min(written_, entry.own.size());
      const std::array rest = {asio::buffer(entry.own) + own,
                               asio::buffer(entry.tail()) + (written_ - own)};
      error_code error;
      const size_t bytes = socket_.write_some(rest, error);
      written_ += bytes;
      unsent -= bytes;
      if (error && error != asio::error::would_block && error != asio::error::interrupted) {
        // The read path reports a broken socket, after it has delivered what was received.
        if (!write_error_) write_error_ = error;
        drop_unsent();
        return;
      }
      if (bytes < asio::buffer_size(rest)) {
        socket_.async_wait(Protocol::socket::wait_write,
                           handler([](State& self, const error_code&) { self.write(); }));
        return;
      }
    }
  }

  void drop_unsent() {
    send_queue_.clear();
    unsent = written_ = 0;
  }

  /// Fills `buffer`, and then calls `then`. Asio's async_read would use the socket between its
  /// steps, even after the loop has stopped.
  void read(asio::mutable_buffer buffer, void (State::*then)()) {
    unread_ = buffer;
    after_read_ = then;
    socket_.async_read_some(unread_, handler([](State& self, const error_code& error) {
                              if (error) {
                                self.on_read_error(error);
                              } else if (self.unread_.size() > 0) {
                                self.read(self.unread_, self.after_read_);
                              } else {
                                (self.*self.after_read_)();
                              }
                            }));
  }

  void read_length() { read(asio::buffer(&length_, sizeof length_), &State::read_message); }

  void read_message() {
    const bool authenticated = handshake_.is_done();
    if (le32toh(length_) > (authenticated ? events.max_message : AuthHandshake::kMaxMessage)) {
      close({authenticated ? CloseReason::kBroken : CloseReason::kDenied,
             "it does not speak xfer's protocol"});
      return;
    }
    message_.resize(le32toh(length_));
    read(asio::buffer(message_), &State::deliver);
  }

  void deliver() {
    // The callbacks are copied, since they may replace themselves.
    if (handshake_.is_done()) {
      std::function(events.on_message)(message_);
    } else if (advance_handshake() && handshake_.is_done()) {
      deadline_.cancel();
      std::function(events.on_authenticated)();
    }
    if (descriptor) read_length();
  }

  bool advance_handshake() {
    if (std::exchange(must_check_user_, false)) {
      if (const std::optional<CloseReason> reason = check_user(descriptor)) {
        close(*reason);
        return false;
      }
    }
    const AuthHandshake::Result result = handshake_.receive(message_);
    if (!result.reply.empty()) send(result.reply);
    if (!result.rejection.empty()) close({CloseReason::kDenied, "it " + result.rejection});
    return result.rejection.empty();
  }

  void on_read_error(error_code error) {
    // A write consumes the socket's error, after which a read sees only EOF. A broken pipe means
    // that the EOF came first.
    if (write_error_ && write_error_ != asio::error::broken_pipe) error = write_error_;
    CloseReason reason{CloseReason::kBroken, error.message()};
    if (error == asio::error::eof) reason = {CloseReason::kEnded, "it closed the connection"};
    if (error == asio::error::connection_reset) reason.kind = CloseReason::kReset;
    if (!handshake_.is_done()) reason.kind = CloseReason::kSilent;
    close(reason);
  }

  void close(CloseReason reason) {
    release();
    reason.text = fmt::format("{}: {}", peer.text(), reason.text);
    std::function(events.on_closed)(reason);
  }

  EventLoop& loop_;
  Protocol::socket socket_;
  Timer deadline_;
  AuthHandshake handshake_;
  bool must_check_user_;
  uint32_t length_ = 0;
  std::string message_;
  asio::mutable_buffer unread_;
  void (State::*after_read_)() = nullptr;
  std::list<SendEntry> send_queue_;
  size_t written_ = 0;  ///< Bytes of the first queue entry that have been sent.
  error_code write_error_;
};

Connection::Connection(EventLoop& loop, const Address& address, const Credentials& credentials,
                       Events events)
    : state_(std::make_shared<State>(loop, AuthHandshake::Role::kDialer, credentials,
                                     std::move(events))) {
  state_->dial(address);
}

Connection::Connection(EventLoop& loop, FileDescriptor socket, const Credentials& credentials,
                       Events events)
    : state_(std::make_shared<State>(loop, AuthHandshake::Role::kAcceptor, credentials,
                                     std::move(events))) {
  state_->accept(std::move(socket));
}

Connection::~Connection() { state_->release(); }

void Connection::set_events(Events events) { state_->events = std::move(events); }
void Connection::send(std::string_view message) { state_->send(message); }
void Connection::send(std::shared_ptr<const std::string> message) {
  state_->send({}, std::move(message));
}
size_t Connection::unsent_bytes() const { return state_->unsent; }
uint64_t Connection::queued_bytes() const { return state_->queued; }
bool Connection::is_delivered() const {
  return unsent_bytes() == 0 && unacknowledged_bytes(state_->descriptor) == 0;
}
int Connection::socket() const { return state_->descriptor.get(); }
const Address& Connection::peer() const { return state_->peer; }
FileDescriptor Connection::release() { return state_->release(); }

}  // namespace xfer::impl
