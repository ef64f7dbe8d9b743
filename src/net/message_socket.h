#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "core/os/file_descriptor.h"
#include "net/address.h"
#include "net/auth/credentials.h"
#include "net/event_loop.h"
#include "net/stream_socket.h"

namespace xfer::impl {

/// Why a connection closed or could not be opened.
struct CloseReason {
  enum Kind : uint8_t {
    kRefused,      ///< Nothing listens at the address.
    kUnreachable,  ///< The address cannot be reached.
    kSilent,       ///< The handshake timed out or was cut short. A retry may work.
    kDenied,       ///< The peer does not belong to this job.
    kNoSocket,     ///< This process has no free descriptor, or cannot set up TLS.
    // After authentication. A firewall or a proxy can cause these, so none proves the peer dead.
    kEnded,      ///< The peer closed it, and all that the peer sent has been received.
    kBroken,     ///< By a reset, a timeout, or a change of its data that TLS has found.
    kMalformed,  ///< The peer has sent too long a message.
  };

  Kind kind = kEnded;
  std::string text;  ///< Such as "10.0.0.2:4000: Connection refused".
};

/// An authenticated socket for messages, encrypted if the credentials of either end ask for that.
/// Each message has a 4-byte length prefix. Use it on its loop's thread, which also runs all its
/// callbacks.
class MessageSocket {
 public:
  struct Events {
    std::function<void()> on_authenticated;
    std::function<void(const std::string&)> on_message;
    std::function<void(const CloseReason&)> on_closed;
    size_t max_message = 0;  ///< A longer message closes the connection.
  };

  /// Connects to `address`.
  MessageSocket(EventLoop& loop, const Address& address, const Credentials& credentials,
                Events events);
  /// Takes a socket that was accepted.
  MessageSocket(EventLoop& loop, FileDescriptor socket, const Credentials& credentials,
                Events events);
  MessageSocket(const MessageSocket&) = delete;
  MessageSocket& operator=(const MessageSocket&) = delete;
  ~MessageSocket();

  void set_events(Events events);

  /// Queues what the socket does not take at once. Does nothing on a closed connection.
  /// A local socket also passes `descriptors`.
  void send(std::string_view message, Descriptors descriptors = {});
  /// The same without a copy, for a long message that many connections send.
  void send(std::shared_ptr<const std::string> message);
  size_t unsent_bytes() const;
  /// The total number of bytes queued since the connection was opened.
  uint64_t queued_bytes() const;
  /// Whether the peer's host has acknowledged all those bytes.
  bool is_delivered() const;

  /// Within on_message: those that came with the message.
  Descriptors take_descriptors();

  /// -1 once the connection is closed.
  int socket() const;
  const Address& peer() const;

  /// Closes the socket by a reset, which the peer does not take for the end of this process.
  void abort();
  /// Gives up the socket. Nothing past the last message has been read from it. Call it only from a
  /// callback, or between authentication and the next callback.
  StreamSocket release();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace xfer::impl
