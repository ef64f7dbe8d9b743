#include "collectives/turnstile.h"

#include <future>
#include <optional>

#include "support/ranks.h"

namespace xfer::test {
namespace {

using impl::Turnstile;

TEST(Turnstile, AnInterruptedCallEndsThoseAheadOnceAndStillWaitsForItsTurn) {
  Turnstile turnstile;
  std::optional<Turnstile::Turn> ahead(std::in_place, turnstile, turnstile.take_ticket(), [] {});
  std::atomic<int> interrupts = 0;
  std::atomic<bool> has_passed = false;
  auto behind = std::async(std::launch::async, [&] {
    impl::caller::set_interrupt([](void*) { return 1; }, nullptr);
    const Turnstile::Turn turn(turnstile, turnstile.take_ticket(), [&] { ++interrupts; });
    has_passed = true;
  });
  while (interrupts == 0) sleep_for_ms(1);
  sleep_for_ms(50);
  EXPECT_FALSE(has_passed);
  ahead.reset();
  behind.get();
  EXPECT_EQ(interrupts, 1);
}

}  // namespace
}  // namespace xfer::test
