#include "net/poller.h"

#include <sys/epoll.h>

#include <array>
#include <cerrno>

#include "core/error.h"

namespace xfer::impl {

Poller::Poller(EventLoop& loop)
    : epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"), watcher_(loop, epoll_.get()) {
  dispatch();
}

void Poller::arm(int descriptor, uint32_t events, Task& task) {
  epoll_event event{.events = events | EPOLLONESHOT, .data = {.ptr = &task}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, descriptor, &event) == 0) return;
  if (errno != ENOENT || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
    fail_errno("watching a connection");
  }
}

void Poller::disarm(int descriptor) {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
}

void Poller::dispatch() {
  std::array<epoll_event, 64> events{};
  const int ready = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  watcher_.when_readable([this] { dispatch(); });
  for (int i = 0; i < ready; ++i) (*static_cast<Task*>(events[i].data.ptr))();
}

}  // namespace xfer::impl
