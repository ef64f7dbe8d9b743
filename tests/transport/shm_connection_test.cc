#include "transport/shm/shm_connection.h"

#include <cstdlib>

#include "support/internal.h"

namespace xfer::test {
namespace {

using impl::ShmConnection;

TEST(ShmConnection, FollowsTheSimdSetting) {
  run_ranks(1, [](Rank&) {
    ::setenv("XFER_SIMD", kForeignSimd, 1);
    EXPECT_THAT(inner_error_of([] { const ShmConnection connection; }),
                is_error(XFER_UNSUPPORTED, {"XFER_SIMD"}));
  });
}

}  // namespace
}  // namespace xfer::test
