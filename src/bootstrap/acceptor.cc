#include "bootstrap/acceptor.h"

#include <sys/eventfd.h>

#include "bootstrap/sockets.h"
#include "core/log.h"

namespace xfer::impl {

void Acceptor::listen(Descriptor socket) {
  start_listening(socket);
  accept(doors_.emplace_back(loop_, std::move(socket)));
}

void Acceptor::keep_spare() {
  spare_ = Descriptor(::eventfd(0, EFD_CLOEXEC), "accepting a connection");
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
  doors_.clear();
  strangers_.clear();
  admitted_.clear();
}

void Acceptor::accept(Door& door) {
  // One at a time, so that a flood does not keep the loop from those that came before.
  door.watch.when_readable([this, &door] {
    try {
      if (Descriptor socket = accept_socket(door.socket)) add_stranger(std::move(socket));
      accept(door);
    } catch (...) {
      // Out of descriptors, most likely. The connection stays in the queue.
      complain(Error::current().what());
      on_shortage_();
      if (spare_ && *spare_) {
        spare_.emplace();
        accept(door);
      } else {
        door.pause.set(std::chrono::milliseconds(50), [this, &door] { accept(door); });
      }
    }
  });
}

void Acceptor::add_stranger(Descriptor socket) {
  if (strangers_.size() == kMaxStrangers) strangers_.pop_front();
  auto connection =
      std::make_unique<Connection>(loop_, std::move(socket), credentials_, Connection::Events{});
  attend(strangers_, strangers_.insert(strangers_.end(), std::move(connection)));
}

void Acceptor::attend(Queue& queue, Queue::iterator place) {
  (*place)->set_events({[this, place] {
                          if (admitted_.size() >= reserved_) return;
                          admitted_.splice(admitted_.end(), strangers_, place);
                          attend(admitted_, place);
                        },
                        [this, &queue, place](const std::string& message) {
                          std::unique_ptr<Connection> arrived = std::move(*place);
                          queue.erase(place);
                          on_arrival_(std::move(arrived), message);
                        },
                        [this, &queue, place](const Closing& closing) {
                          if (closing.kind == Closing::kDenied) {
                            complain("turned away a connection from " + closing.text);
                          }
                          if (closing.kind == Closing::kNoSocket) on_shortage_();
                          queue.erase(place);
                          restore_spare();
                        },
                        kMaxFirstMessage});
}

void Acceptor::complain(const std::string& text) {
  // Only the first is a warning, so that a port scan cannot fill the log.
  log(last_complaint_.empty() ? LogLevel::kWarn : LogLevel::kDebug, "{}", text);
  last_complaint_ = text;
}

}  // namespace xfer::impl
