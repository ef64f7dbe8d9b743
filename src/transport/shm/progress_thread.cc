#include "transport/shm/progress_thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

#include "core/error.h"
#include "core/log.h"
#include "core/thread.h"

namespace xfer::impl {

ProgressThread::ProgressThread(int descriptor, const std::function<void()>& progress)
    : stop_(::eventfd(0, EFD_CLOEXEC), "eventfd"),
      thread_(start_thread("xfer-progress", [=, this] { serve(descriptor, progress); })) {}

ProgressThread::~ProgressThread() {
  ::eventfd_write(stop_.get(), 1);
  thread_.join();
}

void ProgressThread::serve(int descriptor, const std::function<void()>& progress) const {
  std::array<pollfd, 2> fds = {{{stop_.get(), POLLIN, 0}, {descriptor, POLLIN, 0}}};
  while (fds[0].revents == 0) {
    try {
      progress();
    } catch (...) {
      log(LogLevel::kWarn, "a message from a peer was lost: {}", Error::current().what());
    }
    ::poll(fds.data(), fds.size(), -1);
  }
}

}  // namespace xfer::impl
