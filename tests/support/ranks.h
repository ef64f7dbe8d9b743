#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <set>
#include <string>
#include <xfer/xfer.hpp>

namespace xfer::test {

/// A SIMD level that this CPU cannot have.
#ifdef __x86_64__
inline constexpr const char* kForeignSimd = "neon";
#else
inline constexpr const char* kForeignSimd = "avx2";
#endif

/// TEST_FABRIC_PROVIDER, or else the provider that runs on any host.
const char* fabric_provider();
/// Whether that provider's RDMA needs no work from the target's process.
inline bool has_rdma_hardware() { return !std::string_view(fabric_provider()).starts_with("tcp"); }

struct Board;

/// One process of a multi-process test.
class Rank {
 public:
  Rank(int rank, int size, Board& board) : rank_(rank), size_(size), board_(board) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  pid_t pid_of(int rank) const;

  /// Unless `config` says otherwise, calls time out well within the test's own limit.
  Communicator connect(const Config& config = {});

  /// An xfer_all_gather_fn that does not use the library. Its context is a Rank.
  static xfer_status all_gather(const void* send, void* recv, size_t bytes, double timeout,
                                void* context);
  /// A barrier that does not use the library.
  void meet();

 private:
  int rank_;
  int size_;
  Board& board_;
  uint64_t meetings_ = 0;
};

/// Rank `root`'s value, on all ranks.
template <class T>
T broadcast(Rank& rank, const T& value, int root = 0) {
  std::vector<T> all(rank.size());
  check(Rank::all_gather(&value, all.data(), sizeof value, 120, &rank));
  return all[root];
}

/// Runs `body` in `size` new processes. The test fails unless all exit with their expectations
/// met, except that the ranks in `killed` must die of SIGKILL.
void run_ranks(int size, const std::function<void(Rank&)>& body, const std::set<int>& killed = {});

/// run_ranks() for ranks that need only a communicator.
void run_connected(int size, const std::function<void(Communicator&)>& body);

/// Returns the Error that `call` throws, or an Error with XFER_OK.
Error error_of(const std::function<void()>& call);
Error error_of(xfer_status status);

/// Matches an Error with this status whose text has all these pieces.
testing::Matcher<const Error&> is_error(xfer_status status,
                                        const std::vector<std::string>& pieces = {});

void sleep_for_ms(int milliseconds);

/// The names of this process's threads that the library has started.
std::vector<std::string> library_threads();

/// Reads a figure in kB from a file in /proc/self, and returns it in bytes.
size_t proc_bytes(const std::string& file, const std::string& key);

}  // namespace xfer::test

namespace xfer {

void PrintTo(const Error& error, std::ostream* out);  // NOLINT(readability-identifier-naming)

}  // namespace xfer
