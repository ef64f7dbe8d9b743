#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "core/error.h"
#include "net/message_socket.h"

namespace xfer::impl {

/// Accepts connections, authenticates them, and hands each to its owner with its first message.
/// Connections that fail to authenticate are dropped without delaying the others. Use it only on
/// its loop's thread.
class Acceptor {
 public:
  /// The limit on connections that have not been handed over. Beyond it, the oldest is dropped.
  static constexpr size_t kMaxUnauthenticated = 256;
  static constexpr size_t kMaxFirstMessage = 4096;

  /// The handler must set the connection's events, release it, or drop it.
  using AcceptHandler =
      std::function<void(std::unique_ptr<MessageSocket>, const std::string& message)>;

  Acceptor(EventLoop& loop, Credentials credentials, AcceptHandler on_accept)
      : loop_(loop), credentials_(std::move(credentials)), on_accept_(std::move(on_accept)) {}

  /// Takes a bound socket.
  void listen(FileDescriptor socket);

  /// Lets up to `count` authenticated connections wait for their first message without counting
  /// towards kMaxUnauthenticated. A dialer that is dropped before authentication retries, but one
  /// that is dropped after it cannot distinguish that from the exit of this process.
  void reserve(size_t count) { reserved_ = count; }
  /// The number of connections that have not been handed over yet.
  size_t waiting() const { return unauthenticated_.size() + authenticated_.size(); }

  /// Reserves a spare descriptor, which is used for a connection when the process has no other. The
  /// peer can then be sent an error instead of waiting in the listen backlog. Throws if no
  /// descriptor is free.
  void keep_spare();
  /// Reopens the spare if it was used. Returns the error if no descriptor is free.
  std::optional<Error> restore_spare();
  /// The error, if connections are stuck in the kernel's queue: another thread has taken the
  /// spare's descriptor, so their dialers cannot be told.
  std::optional<Error> blockage() const { return waiting() == 0 ? accept_error_ : std::nullopt; }

  /// Runs `callback` whenever a connection cannot be accepted for lack of a descriptor.
  void on_shortage(std::function<void()> callback) { on_shortage_ = std::move(callback); }

  /// Stops listening, and drops the connections that have not been handed over.
  void close();

  /// Why a connection was last rejected or could not be accepted. Empty if none was.
  const std::string& last_error() const { return last_error_; }

 private:
  using Queue = std::list<std::unique_ptr<MessageSocket>>;

  struct Listener {
    Listener(EventLoop& loop, FileDescriptor bound)
        : socket(std::move(bound)), watcher(loop, socket.get()), retry_timer(loop) {}

    FileDescriptor socket;
    ReadWatcher watcher;
    Timer retry_timer;
  };

  void accept(Listener& listener);
  bool try_accept(const Listener& listener);
  void add_unauthenticated(FileDescriptor socket);
  void await_first_message(Queue& queue, Queue::iterator entry);
  void record_error(const std::string& text);

  EventLoop& loop_;
  Credentials credentials_;
  AcceptHandler on_accept_;
  std::function<void()> on_shortage_ = [] {};
  std::list<Listener> listeners_;
  Queue unauthenticated_;
  Queue authenticated_;
  size_t reserved_ = 0;
  std::optional<FileDescriptor> spare_;  ///< Holds an empty descriptor once it has been used.
  std::optional<Error> accept_error_;    ///< Set if the latest accept has failed.
  std::string last_error_;
};

}  // namespace xfer::impl
