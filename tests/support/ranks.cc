#include "support/ranks.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "support/fork.h"

namespace xfer::test {

/// Memory that all processes of a test share.
struct Board {
  static constexpr int kMaxRanks = 64;
  static constexpr size_t kMaxBytes = 4096;

  std::atomic<uint64_t> arrivals;
  std::array<std::atomic<pid_t>, kMaxRanks> pids;
  /// Two sets, used in turn: a rank may start the next round while others still read this one.
  std::array<std::array<std::array<std::byte, kMaxBytes>, kMaxRanks>, 2> slots;
};

namespace {

constexpr double kMeetingSeconds = 120;

[[noreturn]] void be_rank(Rank rank, const std::function<void(Rank&)>& body) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setenv("XFER_TIMEOUT", "100", 1);
  if (const char* const transport = std::getenv("TEST_TRANSPORT")) {
    ::setenv("XFER_TRANSPORT", transport, 1);
    ::setenv("XFER_FABRIC_PROVIDER", fabric_provider(), 1);
  }
  {
    SCOPED_TRACE("on rank " + std::to_string(rank.rank()) + " of " + std::to_string(rank.size()));
    try {
      body(rank);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "threw: " << error.what();
    }
  }
  // Not _exit: the library must survive static destruction, and the leak checker runs then.
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

pid_t Rank::pid_of(int rank) const { return board_.pids[rank]; }

Communicator Rank::connect(const Config& config) {
  return init_all_gather(rank_, size_, all_gather, this, config);
}

xfer_status Rank::all_gather(const void* send, void* recv, size_t bytes, double timeout,
                             void* context) {
  Rank& self = *static_cast<Rank*>(context);
  if (bytes > Board::kMaxBytes) return XFER_INVALID_ARGUMENT;
  auto& slots = self.board_.slots[self.meetings_++ % 2];
  std::memcpy(slots[self.rank_].data(), send, bytes);
  ++self.board_.arrivals;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(timeout);
  while (self.board_.arrivals < self.meetings_ * self.size_) {
    if (std::chrono::steady_clock::now() > deadline) return XFER_TIMED_OUT;
    sleep_for_ms(1);
  }
  for (int rank = 0; rank < self.size_; ++rank) {
    std::memcpy(static_cast<std::byte*>(recv) + (rank * bytes), slots[rank].data(), bytes);
  }
  return XFER_OK;
}

void Rank::meet() {
  char nothing = 0;
  if (all_gather(&nothing, &nothing, 0, kMeetingSeconds, this) != XFER_OK) {
    throw std::runtime_error("the other ranks did not come to the meeting");
  }
}

void run_ranks(int size, const std::function<void(Rank&)>& body, const std::set<int>& killed) {
  ASSERT_LE(size, Board::kMaxRanks);
  void* const shared =
      ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  Board& board = *static_cast<Board*>(shared);

  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    const pid_t pid = fork_among_threads();
    ASSERT_GE(pid, 0);
    if (pid == 0) {
      board.pids[rank] = ::getpid();
      // By default only large buffers are read in place, which would leave that path to few tests.
      if (rank % 2 == 0) ::setenv("XFER_HOST_COPY", "direct", 0);
      be_rank({rank, size, board}, body);
    }
    board.pids[rank] = pid;
  }
  std::map<pid_t, int> running;
  for (int rank = 0; rank < size; ++rank) running[board.pids[rank]] = rank;
  for (int status = 0; !running.empty();) {
    const auto ended = running.extract(::wait(&status));
    if (!ended || status == (killed.contains(ended.mapped()) ? SIGKILL : 0)) continue;
    ADD_FAILURE() << "rank " << ended.mapped() << " ended with the wait status " << status;
    // The other ranks may be waiting for this one, or it may have left them stopped.
    for (const auto& [pid, rank] : running) ::kill(pid, WIFSIGNALED(status) ? SIGKILL : SIGCONT);
  }
  ::munmap(shared, sizeof(Board));
}

void run_connected(int size, const std::function<void(Communicator&)>& body) {
  run_ranks(size, [&](Rank& rank) {
    Communicator comm = rank.connect();
    body(comm);
  });
}

Error error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  return {XFER_OK, "no error"};
}

Error error_of(xfer_status status) {
  return error_of([&] { check(status); });
}

testing::Matcher<const Error&> is_error(xfer_status status,
                                        const std::vector<std::string>& pieces) {
  std::vector<testing::Matcher<const Error&>> all = {testing::Property(&Error::status, status)};
  const auto text = [](const Error& error) { return std::string(error.what()); };
  for (const std::string& piece : pieces) {
    all.push_back(testing::ResultOf(text, testing::HasSubstr(piece)));
  }
  return testing::AllOfArray(all);
}

const char* fabric_provider() {
  const char* const given = std::getenv("TEST_FABRIC_PROVIDER");
  return given != nullptr ? given : "tcp;ofi_rxm";
}

void sleep_for_ms(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

std::vector<std::string> library_threads() {
  std::vector<std::string> names;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::getline(std::ifstream(task.path() / "comm"), name);
    if (name.starts_with("xfer-")) names.push_back(name);
  }
  return names;
}

size_t proc_bytes(const std::string& file, const std::string& key) {
  std::ifstream lines("/proc/self/" + file);
  size_t kilobytes = 0;
  for (std::string word; lines >> word;) {
    if (word == key + ":" && lines >> kilobytes) return kilobytes * 1024;
  }
  throw std::runtime_error(file + " has no " + key);
}

}  // namespace xfer::test

void xfer::PrintTo(const Error& error, std::ostream* out) {
  *out << xfer_status_name(error.status()) << ": " << error.what();
}
