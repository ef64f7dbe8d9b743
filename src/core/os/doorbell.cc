#include "core/os/doorbell.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace xfer::impl {

void Doorbell::sleep(uint32_t ticket, Duration limit) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
  const timespec timeout{seconds.count(), std::chrono::nanoseconds(limit - seconds).count()};
  ::syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout, nullptr, 0);
}

void Doorbell::wake_all(int worker_event) {
  // One exchange disarms and counts. Of several wakers, only the first finds anything armed.
  uint32_t word = word_.load(std::memory_order_relaxed);
  while ((word & kArmed) != 0 && !word_.compare_exchange_weak(word, (word | kArmed) + 1)) {
  }
  if ((word & static_cast<uint32_t>(Sleeper::kCaller)) != 0) {
    ::syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
  if ((word & static_cast<uint32_t>(Sleeper::kWorker)) != 0) ::eventfd_write(worker_event, 1);
}

}  // namespace xfer::impl
