// Collectives on several hosts, which here are ranks that are told to share no memory.

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

/// A letter for each rank's host.
Communicator connect_on(std::string_view hosts, Rank& rank, Config config) {
  return rank.connect(
      config.set("host_id", std::string(1, hosts[rank.rank()])).set("staging_size", "2M"));
}

uint64_t bytes_to_other_hosts(const Communicator& comm) {
  uint64_t total = 0;
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (comm.peer(peer).transport != std::string_view("shm")) total += comm.peer(peer).bytes_sent;
  }
  return total;
}

Bytes all_reduced(Communicator& comm, const Bytes& input, xfer_dtype type, xfer_op op,
                  Where where = Where::kHeap) {
  const Placed data(input, where, comm.device());
  check(xfer_all_reduce(data.data(), data.data(), input.size() * 8 / reference::bits(type), type,
                        op, comm.get(), nullptr));
  return data.read();
}

Bytes quant_all_reduced(Communicator& comm, const Input& input, uint64_t count, xfer_dtype output,
                        Where where) {
  const Placed x(input.elements, where, comm.device());
  const Placed scales(input.scales, where, comm.device());
  const Placed y(reference::bytes(output, count), where, comm.device());
  check(xfer_quant_all_reduce(x.data(), scales.data(), y.data(), count, kInt8, output, XFER_SUM,
                              comm.get(), nullptr));
  return y.read();
}

/// The definition of a result with partial sums: each host's in rank order, then those in order.
Bytes summed_by_host(std::string_view hosts, const std::vector<Input>& inputs, uint64_t count) {
  std::vector<Input> partials;
  for (char host = 'a'; hosts.find(host) != std::string_view::npos; ++host) {
    std::vector<Input> own;
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      if (hosts[rank] == host) own.push_back(inputs[rank]);
    }
    partials.push_back({reference::quant_all_reduce(own, count, kInt8, XFER_FP32, XFER_SUM), {}});
  }
  return reference::all_reduce(partials, count, XFER_FP32, XFER_SUM);
}

LABEL("Hosts.QuantizedAnd16BitReductionsGoInRankOrderWhateverIsForced", kAnyDevice);
TEST(Hosts, QuantizedAnd16BitReductionsGoInRankOrderWhateverIsForced) {
  run_ranks(6, [](Rank& rank) {
    for (const char* algorithm : {"auto", "tree", "hierarchical"}) {
      Communicator comm =
          connect_on("abacba", rank, {{"algorithm", algorithm}, {"chunk_size", "16K"}});
      for (const uint64_t count : {1, 129, 20'001}) {
        const auto quantized = random_quantized(6, kInt8, count, count);
        const auto halves = random_plain(6, XFER_BF16, count, count);
        const Where where = kEverywhere[(rank.rank() + count) % 3];
        EXPECT_TRUE(same_bits(
            quant_all_reduced(comm, quantized[rank.rank()], count, XFER_BF16, where),
            reference::quant_all_reduce(quantized, count, kInt8, XFER_BF16, XFER_SUM), XFER_BF16));
        EXPECT_TRUE(
            same_bits(all_reduced(comm, halves[rank.rank()].elements, XFER_BF16, XFER_AVG, where),
                      reference::all_reduce(halves, count, XFER_BF16, XFER_AVG), XFER_BF16));
      }
    }
  });
}

LABEL("Hosts.AChainOfPartialSumsHasTheBitsOfRankOrder", kAnyDevice);
TEST(Hosts, AChainOfPartialSumsHasTheBitsOfRankOrder) {
  run_ranks(6, [](Rank& rank) {
    for (const char* hosts : {"aabbcc", "abbbbb"}) {
      Communicator comm = connect_on(hosts, rank, {{"algorithm", "chain"}});
      for (const uint64_t count : {1, 40'001}) {
        const Where where = kEverywhere[(rank.rank() + count) % 3];
        const auto quantized = random_quantized(6, kInt8, count, count);
        EXPECT_TRUE(same_bits(
            quant_all_reduced(comm, quantized[rank.rank()], count, XFER_BF16, where),
            reference::quant_all_reduce(quantized, count, kInt8, XFER_BF16, XFER_SUM), XFER_BF16));
        for (const auto& [type, op] : {std::pair{XFER_BF16, XFER_AVG},
                                       {XFER_FP16, XFER_PROD},
                                       {XFER_FP32, XFER_AVG},
                                       {XFER_FP64, XFER_AVG},
                                       {XFER_INT16, XFER_MAX}}) {
          const auto inputs = random_plain(6, type, count, count);
          EXPECT_TRUE(same_bits(all_reduced(comm, inputs[rank.rank()].elements, type, op, where),
                                reference::all_reduce(inputs, count, type, op), type))
              << "type " << type << ", count " << count << " on " << hosts;
        }
      }
    }
  });
}

TEST(Hosts, InRankOrderARowHasTheSameBitsInAnyBatchOnAnyTopology) {
  constexpr uint64_t kRow = 300;
  const auto rows = random_plain(4, XFER_FP32, kRow, 1);
  const Bytes expected = reference::all_reduce(rows, kRow, XFER_FP32, XFER_SUM);
  run_ranks(4, [&](Rank& rank) {
    for (const char* hosts : {"aaaa", "aabb", "abab", "abbc", "abcd"}) {
      Communicator comm = connect_on(hosts, rank, {{"reduction_order", "rank"}});
      for (const size_t batch : {1, 7, 500}) {
        Bytes input;
        for (size_t i = 0; i < batch; ++i)
          std::ranges::copy(rows[rank.rank()].elements, std::back_inserter(input));
        const Bytes result = all_reduced(comm, input, XFER_FP32, XFER_SUM);
        for (size_t i = 0; i < batch; ++i) {
          ASSERT_TRUE(same_bits(std::span(result).subspan(i * expected.size(), expected.size()),
                                expected, XFER_FP32))
              << "row " << i << " of " << batch << " on " << hosts;
        }
      }
    }
  });
}

TEST(Hosts, WithPartialSumsAllRanksGetTheSumOfTheHostsSums) {
  constexpr std::string_view kHosts = "aaaabbbb";
  constexpr uint64_t kCount = 300'001;
  const auto inputs = random_quantized(8, kInt8, kCount, 1);
  const Bytes expected = summed_by_host(kHosts, inputs, kCount);
  ASSERT_NE(expected, reference::quant_all_reduce(inputs, kCount, kInt8, XFER_FP32, XFER_SUM));
  run_ranks(8, [&](Rank& rank) {
    Communicator comm =
        connect_on(kHosts, rank, {{"reduction_order", "any"}, {"algorithm", "hierarchical"}});
    EXPECT_TRUE(same_bits(quant_all_reduced(comm, inputs[rank.rank()], kCount, XFER_FP32,
                                            kEverywhere[rank.rank() % 3]),
                          expected, XFER_FP32));
  });
}

TEST(Hosts, DataCrossesOnceForAHostAndNotOnceForEachOfItsRanks) {
  static constexpr size_t kBytes = 3 * kMiB;
  run_ranks(6, [](Rank& rank) {
    Communicator comm = connect_on("aaabbb", rank, {});
    Communicator tally = connect_on("aaaaaa", rank, {});
    const auto crossing = [&](const std::function<void()>& call) {
      std::array<uint64_t, 1> bytes = {bytes_to_other_hosts(comm)};
      call();
      bytes[0] = bytes_to_other_hosts(comm) - bytes[0];
      tally.all_reduce(bytes);
      return bytes[0];
    };
    std::vector<float> whole(kBytes / sizeof(float));
    std::vector<float> part(whole.size() / 6);
    EXPECT_EQ(crossing([&] { comm.all_reduce(whole); }), 2 * kBytes);
    // One array of fp32 partial sums goes one way, and the results go the other.
    std::vector<Bf16> halves(whole.size());
    EXPECT_EQ(crossing([&] { comm.all_reduce(halves); }), kBytes + (kBytes / 2));
    EXPECT_EQ(crossing([&] { comm.broadcast(whole, 1); }), kBytes);
    EXPECT_EQ(crossing([&] { comm.reduce(whole, whole, 4); }), kBytes);
    EXPECT_EQ(crossing([&] { comm.all_gather(part, whole); }), kBytes);
    EXPECT_EQ(crossing([&] { comm.reduce_scatter(whole, part); }), kBytes);
  });
}

TEST(Hosts, GroupsFindTheirOwnPathsAndDevices) {
  run_ranks(4, [](Rank& rank) {
    Communicator comm = connect_on("aabb", rank, {});
    EXPECT_EQ(comm.device(), rank.rank() % 2);
    for (const auto& [color, transport] :
         {std::pair{rank.rank() / 2, "shm"}, {rank.rank() % 2, "tcp"}}) {
      std::optional<Communicator> part = comm.split(color);
      if (!part) FAIL();
      part->barrier();
      EXPECT_STREQ(part->peer(1 - part->rank()).transport, transport);
    }
    EXPECT_STREQ(comm.peer(3).host, "b");
  });
}

TEST(Hosts, ThatShareNoMemoryCannotBeJoinedByShm) {
  run_ranks(3, [](Rank& rank) {
    EXPECT_THAT(error_of([&] { connect_on("aab", rank, {{"transport", "shm"}}); }),
                is_error(XFER_UNSUPPORTED, {"ranks 0 and 2", "host_id differs"}));
  });
}

}  // namespace
}  // namespace xfer::test
