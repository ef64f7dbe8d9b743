// Every plain collective, with MPI's as the oracle. It runs under mpirun, on the transport that
// the environment asks for. An argument such as "aab" gives a letter for each rank's host.

#include <gtest/gtest.h>
#include <xfer/mpi.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>

#include "support/arrays.h"

namespace xfer::test {
namespace {

std::optional<Communicator> world;

const std::array<MPI_Datatype, 12>& mpi_types() {
  static const std::array<MPI_Datatype, 12> types = {
      MPI_INT8_T,  MPI_UINT8_T,  MPI_INT16_T, MPI_UINT16_T, MPI_INT32_T, MPI_UINT32_T,
      MPI_INT64_T, MPI_UINT64_T, MPI_FLOAT,   MPI_FLOAT,    MPI_FLOAT,   MPI_DOUBLE};
  return types;
}

MPI_Op mpi_op(xfer_op op) {
  return std::array{MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN, MPI_SUM, MPI_BAND, MPI_BOR, MPI_BXOR}[op];
}

/// A count for each rank, in both libraries' types.
struct Parts {
  explicit Parts(const std::vector<int>& sizes) : counts(sizes), starts(sizes.size()) {
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    wide.assign(counts.begin(), counts.end());
  }
  size_t total() const { return starts.back() + counts.back(); }

  std::vector<int> counts, starts;
  std::vector<uint64_t> wide;
};

class Conformance : public testing::Test {
 protected:
  using Own = std::function<xfer_status(void* send, void* recv)>;
  using Oracle = std::function<void(void* send, void* recv)>;

  /// Floats are small whole numbers, so that no order of reduction rounds, even in bf16.
  Bytes input(xfer_dtype type, size_t count) {
    Bytes bytes = random_bytes(reference::bytes(type, count), own_random_());
    for (size_t i = 0; type >= XFER_FP16 && type <= XFER_FP64 && i < count; ++i) {
      const double value = std::array{-3.0, -1.0, 1.0, 2.0}[own_random_() % 4];
      reference::set_code(bytes, type, i, reference::encode(type, value));
    }
    return bytes;
  }

  static Bytes converted(const Bytes& bytes, xfer_dtype from, xfer_dtype to) {
    if (from == to) return bytes;
    const size_t count = bytes.size() / reference::bytes(from, 1);
    Bytes result(reference::bytes(to, count));
    for (size_t i = 0; i < count; ++i) {
      const double value = reference::decode(from, reference::code_at(bytes, from, i));
      reference::set_code(result, to, i, reference::encode(to, value));
    }
    return result;
  }

  /// Runs `own` out of place and in place, each rank in memory of its own choice. In place, the
  /// shorter array starts at element `part` of the longer, if there is such a form.
  void compare(xfer_dtype type, size_t send_count, size_t recv_count, std::optional<size_t> part,
               const Own& own, const Oracle& oracle, bool reduces = false) {
    const bool widen = reduces && (type == XFER_FP16 || type == XFER_BF16);
    const xfer_dtype wire = widen ? XFER_FP32 : type;
    const Bytes sent = input(type, send_count);
    Bytes wide = converted(sent, type, wire);
    Bytes result(reference::bytes(wire, recv_count));
    wide.reserve(1);
    result.reserve(1);
    oracle(wide.data(), result.data());
    const Bytes expected = converted(result, wire, type);

    const Placed send(sent, anywhere(), comm.device());
    const Placed recv(expected.size(), anywhere(), comm.device());
    check(own(send.data(), recv.data()));
    EXPECT_TRUE(same_bits(recv.read(), expected, type));
    EXPECT_EQ(send.read(), sent);
    if (!part) return;

    const Placed both(std::max(sent.size(), expected.size()), anywhere(), comm.device());
    const auto within = [&](size_t bytes) {
      const bool is_part = bytes > 0 && bytes < both.span().size();
      return both.span().subspan(is_part ? reference::bytes(type, *part) : 0, bytes);
    };
    xfer::copy(within(sent.size()), sent);
    check(own(within(sent.size()).data(), within(expected.size()).data()));
    Bytes found(expected.size());
    xfer::copy(found, within(expected.size()));
    EXPECT_TRUE(same_bits(found, expected, type)) << "in place";
  }

  /// Some are empty. The same on all ranks.
  int any_count(int most) { return shared_random_() % 4 == 0 ? 0 : shared_random_() % most; }

  Parts any_parts(int most) {
    std::vector<int> counts(size);
    for (int& count : counts) count = any_count(most);
    return Parts(counts);
  }

  void check_reductions(xfer_dtype type, xfer_op op, int count, int root) {
    SCOPED_TRACE(testing::Message() << "type " << type << ", op " << op << ", count " << count);
    MPI_Datatype t = mpi_types()[type];
    MPI_Op o = mpi_op(op);
    const Parts parts = any_parts(count + 2);
    compare(
        type, count, count, 0,
        [&](void* s, void* r) { return xfer_all_reduce(s, r, count, type, op, c, nullptr); },
        [&](void* s, void* r) { MPI_Allreduce(s, r, count, t, o, MPI_COMM_WORLD); }, true);
    compare(
        type, count, rank == root ? count : 0, 0,
        [&](void* s, void* r) { return xfer_reduce(s, r, count, type, op, root, c, nullptr); },
        [&](void* s, void* r) { MPI_Reduce(s, r, count, t, o, root, MPI_COMM_WORLD); }, true);
    compare(
        type, size * count, count, rank * count,
        [&](void* s, void* r) { return xfer_reduce_scatter(s, r, count, type, op, c, nullptr); },
        [&](void* s, void* r) { MPI_Reduce_scatter_block(s, r, count, t, o, MPI_COMM_WORLD); },
        true);
    compare(
        type, parts.total(), parts.counts[rank], parts.starts[rank],
        [&](void* s, void* r) {
          return xfer_reduce_scatterv(s, parts.wide.data(), nullptr, r, type, op, c, nullptr);
        },
        [&](void* s, void* r) {
          MPI_Reduce_scatter(s, r, parts.counts.data(), t, o, MPI_COMM_WORLD);
        },
        true);
  }

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): main() has set it.
  Communicator& comm = *world;
  xfer_comm* c = comm.get();
  int rank = comm.rank();
  int size = comm.size();

 private:
  Where anywhere() { return kEverywhere[own_random_() % kEverywhere.size()]; }

  std::mt19937 own_random_{static_cast<unsigned>(rank) + 1};
  std::mt19937 shared_random_{0};
};

constexpr std::array kCounts = {0, 1, 33, 1000, 20011};
constexpr std::array kMoved = {XFER_UINT8, XFER_INT16, XFER_FP32, XFER_FP64};

TEST_F(Conformance, ReductionsOfEveryTypeAndOp) {
  int turn = 0;
  for (const auto& [type, op] : all_plain_reductions()) {
    // MPI has no average.
    if (op == XFER_AVG) continue;
    ++turn;
    check_reductions(type, op, kCounts[1 + (turn % 3)], turn % size);
  }
  for (const int count : kCounts) check_reductions(XFER_FP32, XFER_SUM, count, size - 1);
}

TEST_F(Conformance, RootedMoves) {
  int turn = 0;
  for (const int count : kCounts) {
    for (int root = 0; root < size; ++root) {
      const xfer_dtype type = kMoved[++turn % kMoved.size()];
      MPI_Datatype t = mpi_types()[type];
      const int at_root = rank == root ? count : 0;
      compare(
          type, at_root, count, 0,
          [&](void* s, void* r) { return xfer_broadcast(s, r, count, type, root, c, nullptr); },
          [&](void* s, void* r) {
            std::copy_n(static_cast<char*>(s), reference::bytes(type, at_root),
                        static_cast<char*>(r));
            MPI_Bcast(r, count, t, root, MPI_COMM_WORLD);
          });
      compare(
          type, count, size * at_root, rank * at_root,
          [&](void* s, void* r) { return xfer_gather(s, r, count, type, root, c, nullptr); },
          [&](void* s, void* r) { MPI_Gather(s, count, t, r, count, t, root, MPI_COMM_WORLD); });
      compare(
          type, size * at_root, count, rank * at_root,
          [&](void* s, void* r) { return xfer_scatter(s, r, count, type, root, c, nullptr); },
          [&](void* s, void* r) { MPI_Scatter(s, count, t, r, count, t, root, MPI_COMM_WORLD); });
    }
  }
}

TEST_F(Conformance, AllGathers) {
  for (const int count : kCounts) {
    for (const xfer_dtype type : kMoved) {
      MPI_Datatype t = mpi_types()[type];
      const Parts parts = any_parts(count + 2);
      compare(
          type, count, size * count, rank * count,
          [&](void* s, void* r) { return xfer_all_gather(s, r, count, type, c, nullptr); },
          [&](void* s, void* r) { MPI_Allgather(s, count, t, r, count, t, MPI_COMM_WORLD); });
      compare(
          type, parts.counts[rank], parts.total(), parts.starts[rank],
          [&](void* s, void* r) {
            return xfer_all_gatherv(s, r, parts.wide.data(), nullptr, type, c, nullptr);
          },
          [&](void* s, void* r) {
            MPI_Allgatherv(s, parts.counts[rank], t, r, parts.counts.data(), parts.starts.data(), t,
                           MPI_COMM_WORLD);
          });
    }
  }
}

TEST_F(Conformance, AllToAlls) {
  for (const int count : kCounts) {
    for (const xfer_dtype type : kMoved) {
      MPI_Datatype t = mpi_types()[type];
      compare(
          type, size * count, size * count, 0,
          [&](void* s, void* r) { return xfer_all_to_all(s, r, count, type, c, nullptr); },
          [&](void* s, void* r) { MPI_Alltoall(s, count, t, r, count, t, MPI_COMM_WORLD); });

      std::vector<int> row(size);
      std::vector<int> column(size);
      for (int i = 0; i < size * size; ++i) {
        const int between = any_count(count + 2);
        if (i / size == rank) row[i % size] = between;
        if (i % size == rank) column[i / size] = between;
      }
      const Parts out(row);
      const Parts in(column);
      compare(
          type, out.total(), in.total(), std::nullopt,
          [&](void* s, void* r) {
            return xfer_all_to_allv(s, out.wide.data(), nullptr, r, in.wide.data(), nullptr, type,
                                    c, nullptr);
          },
          [&](void* s, void* r) {
            MPI_Alltoallv(s, out.counts.data(), out.starts.data(), t, r, in.counts.data(),
                          in.starts.data(), t, MPI_COMM_WORLD);
          });
    }
  }
}

TEST_F(Conformance, SendsAndReceivesAtEveryDistanceOverTheTransportAskedFor) {
  const char* const asked = std::getenv("XFER_TRANSPORT");
  for (int distance = 0; distance < size; ++distance) {
    const int to = (rank + distance) % size;
    const int from = (rank + size - distance) % size;
    for (const int count : kCounts) {
      const auto wide = static_cast<uint64_t>(count);
      compare(
          XFER_FP32, count, count, std::nullopt,
          [&](void* s, void* r) {
            const std::array<xfer_transfer, 2> both = {
                {{XFER_SEND, s, wide, XFER_FP32, to, count},
                 {XFER_RECV, r, wide, XFER_FP32, from, count}}};
            return xfer_send_recv_batch(both.data(), both.size(), c, nullptr);
          },
          [&](void* s, void* r) {
            MPI_Sendrecv(s, count, MPI_FLOAT, to, 0, r, count, MPI_FLOAT, from, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
          });
    }
    const bool is_near = std::string_view(comm.peer(to).host) == comm.peer(rank).host;
    const char* const usual = is_near ? "shm" : "tcp";
    EXPECT_STREQ(comm.peer(to).transport, asked == nullptr || to == rank ? usual : asked);
  }
}

}  // namespace
}  // namespace xfer::test

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  try {
    // Small chunks, so that modest counts take many.
    xfer::Config config{{"chunk_size", "8K"}, {"timeout", "60"}};
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    config.set("host_copy", std::array{"direct", "auto", "streamed"}[rank % 3]);
    if (argc > 1) config.set("host_id", std::string(argv[1]).substr(rank, 1));
    xfer::test::world = xfer::init_mpi(MPI_COMM_WORLD, config);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  const int failed = RUN_ALL_TESTS();
  xfer::test::world.reset();
  MPI_Finalize();
  return failed;
}
