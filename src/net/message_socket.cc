#include "net/message_socket.h"

#include <endian.h>
#include <netinet/in.h>

#include <array>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <list>
#include <system_error>

#include "core/error.h"
#include "net/auth/auth_handshake.h"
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
  Descriptors descriptors;  ///< They travel with the first byte.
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
class MessageSocket::State : public std::enable_shared_from_this<State> {
 public:
  State(EventLoop& loop, AuthHandshake::Role role, const Credentials& credentials,
        const Address& to, Events given)
      : events(std::move(given)),
        peer(to),
        loop_(loop),
        socket_(loop.context()),
        deadline_(loop),
        role_(role),
        secret_(credentials.secret),
        handshake_(role, secret_, credentials.needs_tls(peer)),
        must_check_user_(credentials.same_user || peer.is_local()) {}

  void dial() {
    if (!adopt(open_socket(peer))) {
      set_deadline({}, {CloseReason::kUnreachable, "this host lacks that kind of address"});
      return;
    }
    keep_icmp_errors(1);
    set_deadline(kConnectTime, {CloseReason::kSilent, "no answer"});
    socket_.async_connect(
        {peer.get(), peer.size()},
        handler([](State& self, const error_code& error) { self.on_connected(error); }));
  }

  void accept(FileDescriptor socket) {
    adopt(std::move(socket));
    send(handshake_.challenge());
    await_handshake();
  }

  /// Sends one message that consists of `own` followed by `shared`.
  void send(std::string_view own, std::shared_ptr<const std::string> shared = nullptr,
            Descriptors attached = {}) {
    if (!stream) return;
    const bool was_idle = send_queue_.empty();
    if (was_idle || send_queue_.back().shared || !attached.empty()) {
      send_queue_.emplace_back().descriptors = std::move(attached);
    }
    SendEntry& entry = send_queue_.back();
    entry.shared = std::move(shared);
    const size_t bytes = own.size() + entry.tail().size();
    const uint32_t length = htole32(static_cast<uint32_t>(bytes));
    entry.own.append(reinterpret_cast<const char*>(&length), sizeof length).append(own);
    unsent += sizeof length + bytes;
    queued += sizeof length + bytes;
    if (was_idle) write();
  }

  StreamSocket release() {
    deadline_.cancel();
    drop_unsent();
    error_code ignored;
    socket_.release(ignored);
    return std::move(stream);
  }

  Events events;
  Address peer;
  StreamSocket stream;
  Descriptors received;
  size_t unsent = 0;
  uint64_t queued = 0;

 private:
  using Callback = void (*)(State&, const error_code&);

  struct Handler {
    void operator()(const error_code& error = {}) const {
      if (self->stream) callback(*self, error);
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
    set_no_delay(socket);
    stream = StreamSocket(std::move(socket));
    socket_.non_blocking(true);
    return true;
  }

  /// Lets has_icmp_error() work for IPv6; IPv4 needs no option. It is on only while dialing,
  /// because later a transient error would break the connection.
  void keep_icmp_errors(int is_on) const {
    if (peer.family() != AF_INET6) return;
    ::setsockopt(stream.descriptor().get(), IPPROTO_IPV6, IPV6_RECVERR, &is_on, sizeof is_on);
  }

  void set_deadline(Duration delay, const CloseReason& reason) {
    deadline_.set(delay, [this, reason] { shared_from_this()->close(reason); });
  }

  void on_connected(const error_code& error) {
    if (error == asio::error::connection_refused && !peer.is_local() &&
        has_icmp_error(stream.descriptor())) {
      close({CloseReason::kUnreachable, "a firewall rejects it"});
    } else if (error == asio::error::connection_refused ||
               // With nothing listening on loopback, a socket can be given the port that it dials.
               (!error && Address::of_socket(stream.descriptor().get()) == peer)) {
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
    receive_when_readable();
  }

  void write() {
    while (!send_queue_.empty()) {
      SendEntry& entry = send_queue_.front();
      const size_t own = std::min(written_, entry.own.size());
      const std::string_view tail = entry.tail().substr(written_ - own);
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): iovec serves both directions.
      const iovec shared{const_cast<char*>(tail.data()), tail.size()};
      const std::array rest = {iovec{&entry.own[own], entry.own.size() - own}, shared};
      const IoResult result = stream.write(rest, entry.descriptors);
      if (result.ended) {
        // The read path reports a broken socket, after it has delivered what was received.
        if (write_error_ == 0) write_error_ = errno;
        drop_unsent();
        return;
      }
      if (result.bytes == 0) {
        socket_.async_wait(Protocol::socket::wait_write,
                           handler([](State& self, const error_code&) { self.write(); }));
        return;
      }
      entry.descriptors.clear();
      unsent -= result.bytes;
      written_ += result.bytes;
      if (written_ < entry.own.size() + entry.tail().size()) continue;
      send_queue_.pop_front();
      written_ = 0;
    }
  }

  void drop_unsent() {
    send_queue_.clear();
    unsent = written_ = 0;
  }

  void receive_when_readable() {
    socket_.async_wait(Protocol::socket::wait_read,
                       handler([](State& self, const error_code&) { self.receive(); }));
  }

  /// Takes one message or one step of TLS's handshake, and then lets the loop's other work run.
  void receive() {
    if (!is_authenticated_ && handshake_.awaits_tls()) {
      if (!advance_tls()) return;
    } else {
      if (!read_message()) return;
      deliver();
    }
    asio::post(loop_.context(), handler([](State& self, const error_code&) { self.receive(); }));
  }

  /// Reads nothing past the message. Returns whether that is complete.
  bool read_message() {
    while (filled_ < sizeof length_) {
      if (!read(reinterpret_cast<char*>(&length_) + filled_, sizeof length_ - filled_))
        return false;
    }
    const size_t length = le32toh(length_);
    if (length > (is_authenticated_ ? events.max_message : AuthHandshake::kMaxMessage)) {
      close({is_authenticated_ ? CloseReason::kMalformed : CloseReason::kDenied,
             "it does not speak xfer's protocol"});
      return false;
    }
    message_.resize(length);
    while (filled_ < sizeof length_ + length) {
      const size_t at = filled_ - sizeof length_;
      if (!read(&message_[at], length - at)) return false;
    }
    filled_ = 0;
    return true;
  }

  bool read(char* into, size_t bytes) {
    const iovec piece{into, bytes};
    const bool takes_descriptors = is_authenticated_ && peer.is_local() && filled_ == 0;
    if (filled_ == 0) received.clear();
    const IoResult result = stream.read({&piece, 1}, takes_descriptors ? &received : nullptr);
    filled_ += result.bytes;
    if (result.ended) {
      on_read_error(errno);
    } else if (result.bytes == 0) {
      receive_when_readable();
    }
    return result.bytes > 0;
  }

  void deliver() {
    // The callbacks are copied, since they may replace themselves.
    if (is_authenticated_) {
      std::function(events.on_message)(message_);
    } else if (advance_handshake() && handshake_.is_done()) {
      finish_handshake();
    }
  }

  bool advance_handshake() {
    if (std::exchange(must_check_user_, false)) {
      if (const std::optional<CloseReason> reason = check_user(stream.descriptor())) {
        close(*reason);
        return false;
      }
    }
    const AuthHandshake::Result result = handshake_.receive(message_);
    if (!result.reply.empty()) send(result.reply);
    if (!result.rejection.empty()) close({CloseReason::kDenied, "it " + result.rejection});
    return result.rejection.empty();
  }

  /// Returns whether TLS's handshake has succeeded.
  bool advance_tls() {
    using enum TlsSession::Handshake;
    try {
      if (stream.tls() == nullptr) {
        stream.start_tls(role_ == AuthHandshake::Role::kDialer ? TlsSession::Role::kClient
                                                               : TlsSession::Role::kServer,
                         secret_);
      }
    } catch (const Error& error) {
      close({CloseReason::kNoSocket, error.what()});
      return false;
    }
    const TlsSession::Handshake step = stream.tls()->advance_handshake();
    switch (step) {
      case kPending: receive_when_readable(); break;
      case kDone: finish_handshake(); break;
      case kDenied:
        close({CloseReason::kDenied, fmt::format("it {}", AuthHandshake::rejection_by(role_))});
        break;
      case kCut: close({CloseReason::kSilent, "it closed the connection"}); break;
    }
    return step == kDone;
  }

  void finish_handshake() {
    is_authenticated_ = true;
    deadline_.cancel();
    std::function(events.on_authenticated)();
  }

  /// `error` is an errno, or 0 at the end of the stream.
  void on_read_error(int error) {
    // A write consumes the socket's error, after which a read sees only EOF. A broken pipe means
    // that the EOF came first.
    if (write_error_ != 0 && write_error_ != EPIPE) error = write_error_;
    CloseReason reason{CloseReason::kBroken, std::generic_category().message(error)};
    if (error == 0) reason = {CloseReason::kEnded, "it closed the connection"};
    if (error == EBADMSG) reason.text = "TLS has found that its data was changed on the way";
    if (!is_authenticated_) reason.kind = CloseReason::kSilent;
    close(reason);
  }

  void close(CloseReason reason) {
    if (reason.kind == CloseReason::kBroken) stream.reset_on_close();
    release();
    reason.text = fmt::format("{}: {}", peer.text(), reason.text);
    std::function(events.on_closed)(reason);
  }

  EventLoop& loop_;
  Protocol::socket socket_;
  Timer deadline_;
  AuthHandshake::Role role_;
  std::string secret_;
  AuthHandshake handshake_;
  bool must_check_user_;
  bool is_authenticated_ = false;
  uint32_t length_ = 0;
  std::string message_;
  size_t filled_ = 0;  ///< Bytes read of the next message, with its length.
  std::list<SendEntry> send_queue_;
  size_t written_ = 0;  ///< Bytes of the first queue entry that have been sent.
  int write_error_ = 0;
};

MessageSocket::MessageSocket(EventLoop& loop, const Address& address,
                             const Credentials& credentials, Events events)
    : state_(std::make_shared<State>(loop, AuthHandshake::Role::kDialer, credentials, address,
                                     std::move(events))) {
  state_->dial();
}

MessageSocket::MessageSocket(EventLoop& loop, FileDescriptor socket, const Credentials& credentials,
                             Events events)
    : state_(std::make_shared<State>(loop, AuthHandshake::Role::kAcceptor, credentials,
                                     Address::of_peer(socket.get()), std::move(events))) {
  state_->accept(std::move(socket));
}

MessageSocket::~MessageSocket() { state_->release(); }

void MessageSocket::set_events(Events events) { state_->events = std::move(events); }
void MessageSocket::send(std::string_view message, Descriptors descriptors) {
  state_->send(message, nullptr, std::move(descriptors));
}
void MessageSocket::send(std::shared_ptr<const std::string> message) {
  state_->send({}, std::move(message));
}
size_t MessageSocket::unsent_bytes() const { return state_->unsent; }
uint64_t MessageSocket::queued_bytes() const { return state_->queued; }
bool MessageSocket::is_delivered() const {
  return unsent_bytes() == 0 && unacknowledged_bytes(state_->stream.descriptor()) == 0;
}
Descriptors MessageSocket::take_descriptors() { return std::exchange(state_->received, {}); }
int MessageSocket::socket() const { return state_->stream.descriptor().get(); }
const Address& MessageSocket::peer() const { return state_->peer; }
void MessageSocket::abort() { state_->release().reset_on_close(); }
StreamSocket MessageSocket::release() { return state_->release(); }

}  // namespace xfer::impl
