#include "net/acceptor.h"

#include <sys/eventfd.h>

#include "core/log.h"
#include "net/sockets.h"

namespace xfer::impl {

void Acceptor::listen(FileDescriptor socket) {
  start_listening(socket);
  accept(listeners_.emplace_back(loop_, std::move(socket)));
}

void Acceptor::keep_spare() {
  spare_ = FileDescriptor(::eventfd(0, EFD_CLOEXEC), "accepting a connection");
}

std::optional<Error> Acceptor::restore_spare() {
  try {
    if (spare_ && !*spare_) keep_spare();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

void Acceptor::close() {
  spare_.reset();
  listeners_.clear();
  unauthenticated_.clear();
  authenticated_.clear();
}

void Acceptor::accept(Listener& listener) {
  // Accept one at a time, so that a flood of connections cannot starve the existing ones.
  listener.watcher.when_readable([this, &listener] {
    if (!try_accept(listener) && spare_ && *spare_) {
      // In this same callback, or a dial on this loop could take the descriptor that is freed.
      spare_.emplace();
      try_accept(listener);
    }
    if (accept_error_) {
      listener.retry_timer.set(std::chrono::milliseconds(50),
                               [this, &listener] { accept(listener); });
    } else {
      accept(listener);
    }
  });
}

bool Acceptor::try_accept(const Listener& listener) {
  try {
    if (FileDescriptor socket = accept_socket(listener.socket))
      add_unauthenticated(std::move(socket));
    accept_error_.reset();
  } catch (...) {
    // Out of descriptors, most likely. The connection stays in the queue.
    record_error(accept_error_.emplace(Error::current()).what());
    on_shortage_();
  }
  return !accept_error_;
}

void Acceptor::add_unauthenticated(FileDescriptor socket) {
  if (unauthenticated_.size() == kMaxUnauthenticated) unauthenticated_.pop_front();
  auto connection = std::make_unique<MessageSocket>(loop_, std::move(socket), credentials_,
                                                    MessageSocket::Events{});
  await_first_message(unauthenticated_,
                      unauthenticated_.insert(unauthenticated_.end(), std::move(connection)));
}

void Acceptor::await_first_message(Queue& queue, Queue::iterator entry) {
  (*entry)->set_events({[this, entry] {
                          if (authenticated_.size() >= reserved_) return;
                          authenticated_.splice(authenticated_.end(), unauthenticated_, entry);
                          await_first_message(authenticated_, entry);
                        },
                        [this, &queue, entry](const std::string& message) {
                          std::unique_ptr<MessageSocket> connection = std::move(*entry);
                          queue.erase(entry);
                          on_accept_(std::move(connection), message);
                        },
                        [this, &queue, entry](const CloseReason& reason) {
                          if (reason.kind == CloseReason::kDenied) {
                            record_error("turned away a connection from " + reason.text);
                          }
                          if (reason.kind == CloseReason::kNoSocket) on_shortage_();
                          queue.erase(entry);
                          restore_spare();
                        },
                        kMaxFirstMessage});
}

void Acceptor::record_error(const std::string& text) {
  // Only the first is a warning, so that a port scan cannot fill the log.
  log(last_error_.empty() ? LogLevel::kWarn : LogLevel::kDebug, "{}", text);
  last_error_ = text;
}

}  // namespace xfer::impl
