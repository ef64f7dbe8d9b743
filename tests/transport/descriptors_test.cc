#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>

#include "support/ranks.h"

namespace xfer::test {
namespace {

using testing::ElementsAre;

/// Lets this process open `spare` more descriptors.
void limit_descriptors(int spare) {
  int highest = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    highest = std::max(highest, std::stoi(entry.path().filename()));
  }
  int lowest_free = 0;
  while ((lowest_free = ::open("/dev/null", O_RDONLY | O_CLOEXEC)) <= highest) {
  }
  ::close(lowest_free);
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = lowest_free + spare;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Whichever socket or file is the first that it cannot open, in start-up or at a first use.
TEST(FewDescriptors, FailTheJobWithoutATimeoutAndNameTheRankAndTheLimit) {
  for (const int poor : {0, 2}) {
    for (int spare = 0; spare < 26 && !HasFailure(); ++spare) {
      SCOPED_TRACE(spare);
      run_ranks(4, [&](Rank& rank) {
        rlimit before{};
        ::getrlimit(RLIMIT_NOFILE, &before);
        if (rank.rank() == poor) limit_descriptors(spare);
        const Error error = error_of([&] {
          Communicator comm =
              rank.connect({{"transport", "tcp"}, {"timeout", "20"}, {"staging_size", "1M"}});
          std::vector<int> with_everyone(4);
          comm.all_to_all(with_everyone, with_everyone);
          comm.barrier();
        });
        ::setrlimit(RLIMIT_NOFILE, &before);
        if (spare == 25 || (spare > 8 && error.status() == XFER_OK)) {
          EXPECT_THAT(error, is_error(XFER_OK));
          return;
        }
        EXPECT_THAT(error.status(), testing::AnyOf(XFER_SYSTEM_ERROR, XFER_PEER_FAILED));
        EXPECT_THAT(error.what(), testing::HasSubstr("ulimit -n"));
        if (rank.rank() != poor) {
          EXPECT_THAT(error.ranks(), ElementsAre(poor)) << error.what();
        }
      });
    }
  }
}

}  // namespace
}  // namespace xfer::test
