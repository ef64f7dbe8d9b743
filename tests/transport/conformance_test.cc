// What every Connection must do. Each test runs between two processes, on each transport.

#include <algorithm>
#include <csignal>
#include <random>

#include "memory/copy.h"
#include "memory/heap.h"
#include "net/acceptor.h"
#include "net/sockets.h"
#include "net/wire.h"
#include "support/arrays.h"
#include "support/internal.h"
#include "support/labels.h"
#include "support/sockets.h"
#include "transport/fabric/endpoint.h"
#include "transport/link/peer_connections.h"

namespace xfer::test {
namespace {

using namespace impl;
using namespace std::chrono_literals;

struct Medium {
  const char* name;
  TransportKind kind;
  std::vector<std::pair<std::string, std::string>> settings;
};

Settings settings_for(const Medium& medium) {
  impl::Config config;
  config.set("transport", name_of(medium.kind));
  config.set("heartbeat_timeout", has_rdma_hardware() ? "60" : "4");
  for (const auto& [key, value] : medium.settings) config.set(key, value);
  return config.resolve();
}

/// One process's end of a lane.
class End {
 public:
  End(Rank& rank, const Medium& medium) : settings_(settings_for(medium)) {
    const bool is_local = medium.kind == TransportKind::kShm;
    const std::string name = fmt::format("xfer-conformance-{}", rank.pid_of(0));
    const Address loopback = resolve({"127.0.0.1", 0}).front();
    uint16_t port = 0;
    if (rank.rank() == 0) {
      FileDescriptor listener = bind_socket(is_local ? Address::local(name) : loopback);
      if (!is_local) port = Address::of_socket(listener.get()).port();
      acceptor_.listen(std::move(listener));
    }
    port = broadcast(rank, port);
    std::vector<Address> addresses;
    if (rank.rank() == 1) addresses = {is_local ? Address::local(name) : loopback.with_port(port)};

    fabric = FabricAccess::open(*worker_, {settings_, choose_interfaces("", true, std::nullopt)});
    const auto end = [](int id) { return LinkSetup::End{id, fmt::format("end {}", id)}; };
    peer_ = std::make_unique<PeerConnections>(
        LinkSetup{loop_, poller_, *worker_, settings_, credentials_, end(rank.rank()),
                  end(1 - rank.rank()), 0, 60s, fabric, "a test"},
        std::array{PeerConnections::Lane{"a test", {&doorbell_}}},
        PeerConnections::Events{.addresses = [addresses] { return addresses; },
                                .on_message = [](const std::string&, const Descriptors&) {},
                                .on_down = [this](const impl::Error& error,
                                                  ControlLink::Loss) { peer_->end_lanes(error); }});
    beat();
    if (rank.rank() == 1) peer_->lanes().front().want();
    loop_.start();
    while (connection().kind() == TransportKind::kAuto && !connection().failure()) sleep_for_ms(1);
    EXPECT_EQ(connection().kind(), medium.kind);
    rank.meet();
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  ~End() {
    for (bool is_closed = false; !is_closed; sleep_for_ms(1)) {
      loop_.call([&] {
        is_closed = peer_->flush(false);
        if (!is_closed) return;
        peer_->link().say_goodbye();
        loop_.stop();
      });
    }
  }

  ResumableConnection& connection() { return peer_->connection(); }

  /// Writes and reads at once, in pieces of random lengths. Whenever it stalls it sleeps until the
  /// doorbell rings. Returns false if the connection has ended.
  bool exchange(BufferView out, BufferView in, const std::function<void()>& now_and_then = [] {}) {
    std::vector<BufferView> writes = cut(out);
    std::vector<BufferView> reads = cut(in);
    for (bool is_armed = false; !writes.empty() || !reads.empty();) {
      Doorbell& doorbell = *connection().doorbell().doorbell;
      const uint32_t ticket = is_armed ? doorbell.arm() : 0;
      const IoResult written = step(writes, true);
      const IoResult read = step(reads, false);
      if (written.ended || read.ended) return false;
      const bool has_moved = written.bytes + read.bytes > 0;
      if (has_moved) now_and_then();
      if (!has_moved && is_armed) {
        connection().wake_for(!reads.empty(), !writes.empty());
        const Time start = Clock::now();
        doorbell.sleep(ticket, 100s);
        if (Clock::now() - start >= 100s) throw std::runtime_error("the doorbell has not rung");
      }
      is_armed = !has_moved;
    }
    return true;
  }

  FabricAccess fabric;

 private:
  std::vector<BufferView> cut(const BufferView& whole) {
    std::vector<BufferView> pieces;
    for (size_t at = 0; at < whole.bytes; at += pieces.back().bytes) {
      const size_t longest = size_t{2} << (random_() % 20);
      pieces.push_back(whole.slice(at, std::min(1 + (random_() % longest), whole.bytes - at)));
    }
    return pieces;
  }

  IoResult step(std::vector<BufferView>& pieces, bool writing) {
    if (pieces.empty()) return {};
    const Pieces some = Pieces(pieces).first(std::min(pieces.size(), Connection::kMaxPieces));
    const IoResult result = writing ? connection().write(some) : connection().read(some);
    size_t left = result.bytes;
    for (; left > 0 && left >= pieces.front().bytes; pieces.erase(pieces.begin()))
      left -= pieces.front().bytes;
    if (left > 0) pieces.front() = pieces.front().slice(left, pieces.front().bytes - left);
    return result;
  }

  void beat() {
    timer_.set(settings_.heartbeat_timeout / kBeatsPerTimeout, [this] { beat(); });
    peer_->beat();
  }

  Settings settings_;
  Credentials credentials_{"secret", settings_.encryption};
  std::mt19937 random_{1};
  std::shared_ptr<Worker> worker_ = Worker::of_this_process();
  Doorbell doorbell_;
  EventLoop loop_;
  Poller poller_{loop_};
  Timer timer_{loop_};
  std::unique_ptr<PeerConnections> peer_;
  Acceptor acceptor_{loop_, credentials_,
                     [this](std::unique_ptr<MessageSocket> socket, const std::string& bytes) {
                       peer_->offer(parse_from_rank<wire::Hello>(bytes, 1), std::move(socket));
                     }};
};

/// A copy of some bytes in one kind of memory.
class Held {
 public:
  Held(const Bytes& bytes, Where where) : plain_(where == Where::kHeap ? bytes.size() : 0) {
    if (where != Where::kHeap)
      allocated_.reset(allocate(bytes.size(), where == Where::kDevice ? 0 : XFER_HOST), deallocate);
    view = locate("a buffer", allocated_ ? allocated_.get() : plain_.data(), bytes.size());
    write(bytes);
  }

  void write(Bytes bytes) const { copy_and_wait(view, {bytes.data(), bytes.size()}); }
  Bytes read() const {
    Bytes bytes(view.bytes);
    copy_and_wait({bytes.data(), bytes.size()}, view);
    return bytes;
  }

  BufferView view;

 private:
  Bytes plain_;
  std::shared_ptr<std::byte> allocated_;
};

class Conformance : public testing::TestWithParam<Medium> {
 protected:
  static void run(const std::function<void(Rank&, End&)>& body, const std::set<int>& killed = {}) {
    ::setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 1);
    run_ranks(
        2,
        [&](Rank& rank) {
          End end(rank, GetParam());
          body(rank, end);
        },
        killed);
  }
};

INSTANTIATE_TEST_SUITE_P(
    On, Conformance,
    testing::Values(
        Medium{"shm", TransportKind::kShm, {}}, Medium{"tcp", TransportKind::kTcp, {}},
        Medium{"tls", TransportKind::kTcp, {{"encryption", "required"}}},
        Medium{"striped_tls",
               TransportKind::kTcp,
               {{"encryption", "required"}, {"tcp_connections", "3"}}},
        Medium{"fabric", TransportKind::kFabric, {{"fabric_provider", fabric_provider()}}}),
    [](const auto& each) { return each.param.name; });

LABEL("Conformance.CarriesAnyPiecesOfAnyMemoryBothWaysAtOnce", kThreads);
TEST_P(Conformance, CarriesAnyPiecesOfAnyMemoryBothWaysAtOnce) {
  run([](Rank& rank, End& end) {
    constexpr size_t kBytes = (3 * kMiB) + 1;
    const Bytes given = test::random_bytes(kBytes, rank.rank());
    const Bytes expected = test::random_bytes(kBytes, 1 - rank.rank());
    for (const Where from : kEverywhere) {
      for (const Where to : kEverywhere) {
        const Held out(given, from);
        const Held in(Bytes(kBytes), to);
        ASSERT_TRUE(end.exchange(out.view, in.view));
        ASSERT_TRUE(in.read() == expected);
      }
    }
  });
}

LABEL("Conformance.BuffersABoundedAmountAndThenWaitsForItsReader", kWaits);
TEST_P(Conformance, BuffersABoundedAmountAndThenWaitsForItsReader) {
  run([](Rank& rank, End& end) {
    const Bytes expected = test::random_bytes(ResumableConnection::kWindow + (4 * kMiB), 1);
    const Held data(rank.rank() == 0 ? expected : Bytes(expected.size()), Where::kHeap);
    if (rank.rank() == 1) {
      rank.meet();
      ASSERT_TRUE(end.exchange({}, data.view));
      EXPECT_TRUE(data.read() == expected);
      return;
    }
    constexpr size_t kPiece = 32 * kKiB;
    size_t written = 0;
    for (int stalls = 0; stalls < 100 && written + kPiece <= expected.size();) {
      const BufferView piece = data.view.slice(written, kPiece);
      const size_t bytes = end.connection().write({&piece, 1}).bytes;
      written += bytes;
      stalls = bytes == 0 ? (sleep_for_ms(1), stalls + 1) : 0;
    }
    EXPECT_GE(written, kPiece);
    EXPECT_LE(written, ResumableConnection::kWindow + kPiece);
    rank.meet();
    ASSERT_TRUE(end.exchange(data.view.slice(written, expected.size() - written), {}));
  });
}

TEST_P(Conformance, DeliversWhatWasWrittenBeforeItsCloseAndThenEnds) {
  run_ranks(2, [](Rank& rank) {
    std::optional<End> end(std::in_place, rank, GetParam());
    const Bytes expected = test::random_bytes(30'000, 1);
    const Held data(rank.rank() == 0 ? expected : Bytes(expected.size()), Where::kHeap);
    if (rank.rank() == 0) {
      ASSERT_TRUE(end->exchange(data.view, {}));
      end.reset();
    }
    rank.meet();
    if (rank.rank() == 0) return;
    ASSERT_TRUE(end->exchange({}, data.view));
    EXPECT_TRUE(data.read() == expected);
    EXPECT_FALSE(end->exchange({}, data.view));
    EXPECT_THAT(end->connection().failure().value().what(), testing::HasSubstr("end 0 has gone"));
  });
}

TEST_P(Conformance, EndsItsWritesAndReadsWhenThePeerIsKilled) {
  run(
      [](Rank& rank, End& end) {
        const Held data(Bytes(ResumableConnection::kWindow * 2), Where::kXfer);
        if (rank.rank() == 0) {
          end.exchange({}, data.view.slice(0, kMiB));
          ::raise(SIGKILL);
        }
        EXPECT_FALSE(end.exchange(data.view, {}));
        EXPECT_FALSE(end.exchange({}, data.view));
        end.connection().cancel();
      },
      {0});
}

TEST_P(Conformance, LetsGoOfBuffersThatAreCancelledAndGoesOn) {
  run([](Rank& rank, End& end) {
    const Bytes expected = test::random_bytes(12 * kMiB, 1);
    const Bytes scribble(expected.size(), std::byte{7});
    const bool is_writer = rank.rank() == 0;
    const Held first(is_writer ? expected : scribble, Where::kXfer);
    const Held second(is_writer ? expected : scribble, Where::kXfer);
    size_t done = 0;
    while (done < kMiB) {
      const BufferView rest = first.view.slice(done, expected.size() - done);
      done += (is_writer ? end.connection().write({&rest, 1}) : end.connection().read({&rest, 1}))
                  .bytes;
    }
    end.connection().cancel();
    copy_and_wait(second.view, first.view.slice(0, done));
    first.write(scribble);
    const BufferView rest = second.view.slice(done, expected.size() - done);
    ASSERT_TRUE(is_writer ? end.exchange(rest, {}) : end.exchange({}, rest));
    EXPECT_TRUE(second.read() == expected);
    EXPECT_TRUE(first.read() == scribble);
  });
}

TEST_P(Conformance, LosesAndDoublesNoByteHoweverOftenItBreaks) {
  if (GetParam().kind == TransportKind::kShm) GTEST_SKIP() << "shared memory does not break";
  run([](Rank& rank, End& end) {
    constexpr size_t kBytes = 2 * kMiB;
    std::mt19937 random(rank.rank());
    const auto sometimes_break = [&] {
      if (random() % 24 != 0) return;
      const std::vector<int> sockets = connected_sockets();
      if (end.fabric.endpoint) {
        end.connection().fence();
      } else if (!sockets.empty()) {
        reset_connection(sockets[random() % sockets.size()]);
      }
    };
    const uint32_t generations = end.fabric.endpoint ? 6 : 40;
    for (int round = 0; broadcast(rank, end.connection().generation()) < generations; ++round) {
      const Held out(test::random_bytes(kBytes, (2 * round) + rank.rank()),
                     round % 2 == 0 ? Where::kHeap : Where::kXfer);
      const Held in(Bytes(kBytes), round % 4 < 2 ? Where::kHeap : Where::kXfer);
      ASSERT_TRUE(end.exchange(out.view, in.view, sometimes_break))
          << end.connection().failure().value().what();
      ASSERT_TRUE(in.read() == test::random_bytes(kBytes, (2 * round) + 1 - rank.rank()));
    }
  });
}

TEST_P(Conformance, ReachesExposedMemoryByRdmaOrSaysThatItHasNone) {
  run([](Rank& rank, End& end) {
    const Bytes expected = test::random_bytes(3 * kMiB, 1);
    const Held memory(rank.rank() == 0 ? Bytes(expected.size()) : expected, Where::kXfer);
    if (!end.fabric.endpoint) {
      EXPECT_FALSE(end.connection().moves_in_place(memory.view));
      return;
    }
    const auto exposure = end.fabric.endpoint->expose(memory.view, true);
    const auto [address, key] = exposure->address_and_key();
    const std::array target = broadcast(rank, std::array{address, key});
    const auto access = [&](bool is_write, const BufferView& local) {
      for (size_t done = 0; done < local.bytes;) {
        const IoResult result = end.connection().start_access(
            {is_write, local.slice(done, local.bytes - done), target[0] + done, target[1]}, 1);
        ASSERT_FALSE(result.ended);
        done += result.bytes;
      }
      auto state = Connection::Completion::kPending;
      while (state == Connection::Completion::kPending) state = end.connection().finish_accesses();
      ASSERT_EQ(state, Connection::Completion::kDone);
    };
    if (rank.rank() == 1) {
      access(true, memory.view);
      const Held copy(Bytes(expected.size()), Where::kHeap);
      access(false, copy.view);
      EXPECT_TRUE(copy.read() == expected);
    }
    rank.meet();
    EXPECT_TRUE(memory.read() == expected);
  });
}

}  // namespace
}  // namespace xfer::test
