#include "core/timekeeper.h"

#include <sched.h>

namespace xfer::impl {
namespace {

class SystemTimekeeper final : public Timekeeper {
 public:
  Time now() override { return Clock::now(); }
  void yield() override { ::sched_yield(); }
  void sleep(Doorbell& doorbell, uint32_t ticket, Duration limit) override {
    doorbell.sleep(ticket, limit);
  }
};

}  // namespace

Timekeeper& Timekeeper::of_system() {
  static constinit SystemTimekeeper instance;
  return instance;
}

}  // namespace xfer::impl
