#include <cmath>
#include <numeric>
#include <random>

#include "support/labels.h"
#include "support/quantizer.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

/// A character for each rank: the name of its host.
using Hosts = std::string_view;

void run_on(Hosts hosts, const std::function<void(Communicator&)>& body) {
  run_ranks(static_cast<int>(hosts.size()), [&](Rank& rank) {
    Communicator comm = rank.connect(
        {{"host_id", {hosts[rank.rank()]}}, {"chunk_size", "2K"}, {"staging_size", "1M"}});
    body(comm);
  });
}

Floats part_of(const Floats& values, size_t first, size_t count) {
  const auto part = std::span(values).subspan(first, count);
  return {part.begin(), part.end()};
}

Floats reduced(const std::vector<Floats>& operands, xfer_op op) {
  std::vector<Input> inputs;
  inputs.reserve(operands.size());
  for (const Floats& each : operands) inputs.push_back({to_type(each, XFER_FP32)});
  return from_type(reference::all_reduce(inputs, operands[0].size(), XFER_FP32, op), XFER_FP32);
}

/// One random call's arguments, the same on all ranks, and its results as the manual defines them.
struct Trial {
  Trial(Hosts layout, uint64_t seed) : hosts(layout), random(seed), salt(seed) {}

  Floats input_of(size_t rank, size_t length) const {
    return normal_values(length, (salt * 100) + rank, type);
  }

  /// Of elements from `first` on, in inputs of `length`.
  Floats reduction(size_t length, size_t first, bool is_for_all) const {
    const bool by_host =
        std::set(hosts.begin(), hosts.end()).size() > 1 && op != XFER_MAX && op != XFER_MIN;
    const xfer_op partial_op = op == XFER_AVG ? XFER_SUM : op;
    std::vector<Floats> operands;
    for (size_t leader = 0; leader < hosts.size(); ++leader) {
      if (by_host && hosts.find(hosts[leader]) != leader) continue;
      std::vector<Floats> mates;
      for (size_t rank = 0; rank < hosts.size(); ++rank) {
        if (by_host ? hosts[rank] == hosts[leader] : rank == leader)
          mates.push_back(part_of(input_of(rank, length), first, count));
      }
      operands.push_back(compressed(reduced(mates, partial_op), how.format));
    }
    Floats result = reduced(operands, partial_op);
    for (float& value : result) value /= op == XFER_AVG ? static_cast<float>(hosts.size()) : 1;
    return is_for_all && operands.size() > 2 ? compressed(result, how.format) : result;
  }

  /// `in_place` is where in the longer array the shorter one may lie.
  template <class Call>
  void expect(const Floats& input, const Floats& expected, std::optional<size_t> in_place, int rank,
              Call call) {
    const Bytes sent = to_type(input, type);
    const Bytes right = to_type(expected, type);
    std::mt19937 own(random() + rank);
    if (in_place && own() % 3 == 0) {
      const size_t offset = reference::bytes(type, *in_place);
      const Placed both(std::max(sent.size(), right.size()), kEverywhere[own() % 3]);
      const auto send = both.span().subspan(sent.size() < right.size() ? offset : 0, sent.size());
      const size_t at = right.size() < sent.size() ? offset : 0;
      copy(send, sent);
      check(call(send.data(), both.data() + at));
      const Bytes found = both.read();
      EXPECT_TRUE(same_bits(std::span(found).subspan(at, right.size()), right, type)) << "in place";
      return;
    }
    const Placed send(sent, kEverywhere[own() % 3]);
    const Placed recv(right.size(), kEverywhere[own() % 3], 1);
    check(call(send.data(), recv.data()));
    EXPECT_TRUE(same_bits(recv.read(), right, type));
  }

  Hosts hosts;
  std::mt19937 random;
  uint64_t salt;
  size_t count = std::array{0, 1, 31, 33, 127, 129, 1000, 4099}[salt % 8];
  // NVFP4 is cut at other places than the rest, so it gets more than its share of trials.
  Compression how{salt % 5 == 2 || salt == 6 ? kNvfp4
                                             : all_formats()[random() % all_formats().size()]};
  xfer_dtype type = kOutputs[random() % 3];
  xfer_op op = std::array{XFER_SUM, XFER_SUM, XFER_AVG, XFER_MAX, XFER_MIN}[random() % 5];
};

class Compressed : public testing::TestWithParam<Hosts> {};

INSTANTIATE_TEST_SUITE_P(On, Compressed,
                         testing::Values("a", "aa", "aaa", "aaaaaaaa", "ab", "abab", "abcaac",
                                         "abcdefg"),
                         [](const auto& each) { return std::string(each.param); });

LABEL("Compressed.ReductionsGiveTheDefinedBitsForAnyCountTypeAndSchema/aaa", kAnyDevice);
TEST_P(Compressed, ReductionsGiveTheDefinedBitsForAnyCountTypeAndSchema) {
  run_on(GetParam(), [](Communicator& comm) {
    const int rank = comm.rank();
    for (uint64_t seed = 0; seed < 24; ++seed) {
      Trial t(GetParam(), seed);
      SCOPED_TRACE(describe(t.how.format, t.type, t.op, t.count));
      t.expect(t.input_of(rank, t.count), t.reduction(t.count, 0, true), 0, rank,
               [&](void* send, void* recv) {
                 return xfer_compressed_all_reduce(send, recv, t.count, t.type, t.op, &t.how,
                                                   comm.get(), nullptr);
               });
      t.count = std::min<size_t>(t.count, 1500);
      const size_t length = t.count * comm.size();
      t.expect(t.input_of(rank, length), t.reduction(length, rank * t.count, false), rank * t.count,
               rank, [&](void* send, void* recv) {
                 return xfer_compressed_reduce_scatter(send, recv, t.count, t.type, t.op, &t.how,
                                                       comm.get(), nullptr);
               });
    }
  });
}

LABEL("Compressed.MovesGiveEveryRankEachPartQuantizedOnce/abab", kAnyDevice);
TEST_P(Compressed, MovesGiveEveryRankEachPartQuantizedOnce) {
  run_on(GetParam(), [](Communicator& comm) {
    const size_t rank = comm.rank();
    const size_t size = comm.size();
    for (uint64_t seed = 0; seed < 16; ++seed) {
      Trial t(GetParam(), seed);
      SCOPED_TRACE(describe(t.how.format, t.type, t.op, t.count));
      const auto joined = [&](const std::function<Floats(size_t)>& part) {
        Floats all;
        for (size_t peer = 0; peer < size; ++peer)
          std::ranges::copy(compressed(part(peer), t.how.format), std::back_inserter(all));
        return all;
      };
      const auto root = static_cast<int>(t.random() % size);
      t.expect(t.input_of(rank, t.count), compressed(t.input_of(root, t.count), t.how.format), 0,
               comm.rank(), [&](void* send, void* recv) {
                 return xfer_compressed_broadcast(send, recv, t.count, t.type, root, &t.how,
                                                  comm.get(), nullptr);
               });
      t.expect(t.input_of(rank, t.count),
               joined([&](size_t peer) { return t.input_of(peer, t.count); }), rank * t.count,
               comm.rank(), [&](void* send, void* recv) {
                 return xfer_compressed_all_gather(send, recv, t.count, t.type, &t.how, comm.get(),
                                                   nullptr);
               });
      const size_t each = std::min<size_t>(t.count, 1100);
      t.expect(t.input_of(rank, size * each), joined([&](size_t peer) {
                 return part_of(t.input_of(peer, size * each), rank * each, each);
               }),
               0, comm.rank(), [&](void* send, void* recv) {
                 return xfer_compressed_all_to_all(send, recv, each, t.type, &t.how, comm.get(),
                                                   nullptr);
               });
      // Every part is taken from the start of the input.
      std::vector<uint64_t> sent;
      std::vector<uint64_t> received;
      const std::vector<uint64_t> starts(size);
      for (size_t peer = 0; peer < size; ++peer) {
        sent.push_back(t.count * ((rank + (2 * peer)) % 4) / 3);
        received.push_back(t.count * ((peer + (2 * rank)) % 4) / 3);
      }
      t.expect(t.input_of(rank, t.count),
               joined([&](size_t peer) { return t.input_of(peer, received[peer]); }), std::nullopt,
               comm.rank(), [&](void* send, void* recv) {
                 return xfer_compressed_all_to_allv(send, sent.data(), starts.data(), recv,
                                                    received.data(), nullptr, t.type, &t.how,
                                                    comm.get(), nullptr);
               });
    }
  });
}

void expect_same_on_all_ranks(Communicator& comm, const Floats& values) {
  const Bytes own = to_type(values, XFER_FP32);
  Bytes first = own;
  comm.broadcast(first, 0);
  EXPECT_TRUE(same_bits(own, first, XFER_FP32));
}

TEST_P(Compressed, Int8IsWithinOnePercentAndAllRanksAgreeUnderEveryOption) {
  run_on(GetParam(), [](Communicator& comm) {
    const Floats input = normal_values(30000, comm.rank());
    Floats exact(input.size());
    Floats found(input.size());
    comm.all_reduce(input, exact);
    const Compression how("int8");
    for (const Compression& each :
         {how, how.rotated(), how.stochastic(3), how.stochastic(comm.rank()).rotated()}) {
      comm.compressed_all_reduce(input, found, each);
      EXPECT_LT(relative_error(found, exact), each.rounding == XFER_NEAREST ? 0.01 : 0.015);
      expect_same_on_all_ranks(comm, found);
    }
  });
}

TEST(Compression, RelaysAsMuchAsAChannelHoldsOnUnevenHostsAndGoesDirectBeyondThat) {
  for (const Hosts hosts : {"aaaaaaaaaaaaaaaaaaaaaaaab", "aaaaaaaaaaaaaaaaaaaaaaabbc"}) {
    run_on(hosts, [](Communicator& comm) {
      constexpr size_t kPart = 2100;
      const Floats own(kPart, static_cast<float>(comm.rank() + 1));
      Floats all(kPart * comm.size());
      Floats mean(kPart);
      comm.compressed_all_gather(own, all, Compression("int8"));
      comm.compressed_reduce_scatter(all, mean, Compression("int8"), XFER_AVG);
      EXPECT_LT(relative_error(mean, own), 1e-5);
    });
  }
}

TEST_P(Compressed, ANonFiniteValueReachesAllRanksInItsOwnGroupAlone) {
  run_on(GetParam(), [](Communicator& comm) {
    for (const char* const name : {"int8", "mxfp4", "nvfp4"}) {
      Floats values = normal_values(2000, comm.rank());
      Floats residual(values.size());
      if (comm.rank() == comm.size() - 1) values[700] = INFINITY;
      const Compression how = Compression(name).with_residual(residual);
      comm.compressed_all_reduce(values, values, how);
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_EQ(std::isfinite(values[i]),
                  i / how.format.group_size != 700 / how.format.group_size)
            << i;
        ASSERT_TRUE(std::isfinite(residual[i])) << i;
      }
    }
  });
}

class ErrorFeedback : public testing::TestWithParam<Hosts> {
 protected:
  static constexpr size_t kCount = 1100;  // Several chunks.

  /// The largest summed error of any element after any of the steps, in units of one step's result.
  static double drift(Communicator& comm, Compression how, xfer_dtype type, xfer_op op,
                      bool is_constant, bool scatters) {
    const size_t length = kCount * (scatters ? comm.size() : 1);
    std::vector<Bytes> inputs;
    std::vector<Floats> exact;
    for (uint64_t i = 0; i < (is_constant ? 1U : 13U); ++i) {
      const Floats input = normal_values(length, (i * 100) + comm.rank(), type);
      inputs.push_back(to_type(input, type));
      Floats& result = exact.emplace_back(kCount);
      scatters ? comm.reduce_scatter(input, result, op) : comm.all_reduce(input, result, op);
    }
    Bytes output(reference::bytes(type, kCount));
    std::vector<double> summed(kCount);
    double worst = 0;
    for (size_t step = 0; step < 1000; ++step) {
      how.seed = step;
      check((scatters ? xfer_compressed_reduce_scatter : xfer_compressed_all_reduce)(
          inputs[step % inputs.size()].data(), output.data(), kCount, type, op, &how, comm.get(),
          nullptr));
      const Floats found = from_type(output, type);
      const float* const right = exact[step % exact.size()].data();
      for (size_t i = 0; i < kCount; i += 7)
        worst = std::max(worst, std::abs(summed[i] += found[i] - right[i]));
    }
    if (!std::isfinite(std::accumulate(summed.begin(), summed.end(), 0.0))) return INFINITY;
    return worst / (op == XFER_AVG ? 1 / std::sqrt(comm.size()) : std::sqrt(comm.size()));
  }

  /// Some times one call's error. Without feedback the drift on constant input is hundreds of
  /// times.
  static double allowance(const Compression& how) {
    const xfer_dtype element = how.format.element;
    if (element == XFER_INT8) return 0.12;
    return reference::bits(element) == 8 ? 1.5 : 3.5;
  }
};

INSTANTIATE_TEST_SUITE_P(On, ErrorFeedback, testing::Values("aa", "aaa", "abca"),
                         [](const auto& each) { return std::string(each.param); });

LABEL("ErrorFeedback", kLong);

TEST_P(ErrorFeedback, KeepsTheSummedErrorOfAThousandStepsBoundedInEveryFormat) {
  run_on(GetParam(), [](Communicator& comm) {
    for (int i = 0; const char* const name : kFormatNames) {
      for (const bool is_constant : {true, false}) {
        const bool scatters = ++i % 5 == 0;
        Floats residual(kCount * (scatters ? comm.size() : 1));
        Compression how = Compression(name).with_residual(residual);
        if (i % 7 == 0) how = how.rotated();
        if (i % 6 == 2) how = how.stochastic(0);
        EXPECT_LT(drift(comm, how, kOutputs[i % 3], i % 4 < 2 ? XFER_AVG : XFER_SUM, is_constant,
                        scatters),
                  allowance(how))
            << name << ", case " << i;
      }
    }
    const Compression without("int8");
    EXPECT_GT(drift(comm, without, XFER_FP32, XFER_SUM, true, false), 20 * allowance(without));
  });
}

TEST(Compression, OfAMoveLeavesInTheResidualWhatTheOutputLacks) {
  run_on("ab", [](Communicator& comm) {
    const Floats values = normal_values(700, comm.rank(), XFER_BF16);
    const Placed send(to_type(values, XFER_BF16), Where::kDevice);
    const Placed residual(Bytes(4 * values.size()), Where::kDevice);
    Bytes recv(2 * send.span().size());
    const Compression how = Compression("int4").rotated().with_residual(
        {reinterpret_cast<float*>(residual.data()), values.size()});
    check(xfer_compressed_all_gather(send.data(), recv.data(), values.size(), XFER_BF16, &how,
                                     comm.get(), nullptr));
    const Floats found =
        part_of(from_type(recv, XFER_BF16), comm.rank() * values.size(), values.size());
    const Floats left = from_type(residual.read(), XFER_FP32);
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(left[i], values[i] - found[i]) << i;
    EXPECT_LT(relative_error(found, values), 0.15);
  });
}

TEST(Compression, LetsSumsOverflowButNotWhatOnlyRoundsUp) {
  run_on("aaa", [](Communicator& comm) {
    Floats values(64, 30000);
    std::fill_n(values.begin(), 32, std::array{60000, 4096, 6144}[comm.rank()]);
    Bytes data = to_type(values, XFER_FP16);
    const Compression how("mxfp4");
    check(xfer_compressed_all_reduce(data.data(), data.data(), 64, XFER_FP16, XFER_SUM, &how,
                                     comm.get(), nullptr));
    // 60000 would round to 65536, and so would 49152 + 4096 + 6144.
    EXPECT_EQ(from_type(data, XFER_FP16).front(), 49152);
    EXPECT_EQ(from_type(data, XFER_FP16).back(), INFINITY);
  });
}

TEST_P(Compressed, KeepsResultsFiniteThatFitTheirType) {
  run_on(GetParam(), [](Communicator& comm) {
    for (int variant = 0; variant < 12; ++variant) {
      const xfer_op op = std::array{XFER_AVG, XFER_SUM, XFER_MAX}[variant % 3];
      Floats residual(300);
      Compression how("mxfp4");
      if (variant / 3 % 2 == 1 && op == XFER_AVG) how = how.rotated();
      if (variant >= 6 && op != XFER_MAX) how = how.with_residual(residual);
      Bytes data = to_type(Floats(300, comm.rank() == 0 || op == XFER_AVG ? 62000 : 0), XFER_FP16);
      check(xfer_compressed_all_reduce(data.data(), data.data(), 300, XFER_FP16, op, &how,
                                       comm.get(), nullptr));
      EXPECT_LT(relative_error(from_type(data, XFER_FP16), Floats(300, 62000)), 0.3) << variant;
    }
    Floats values(32, comm.rank() == 0 ? -INFINITY : 1);
    comm.compressed_all_reduce(values, values, Compression("int8"), XFER_MAX);
    EXPECT_TRUE(std::isnan(values[0]));
  });
}

/// The bits of `variant` choose the type, the format, the collective and the options.
void check_average_of_large_values(Communicator& comm, int variant) {
  constexpr size_t kCount = 300;
  const xfer_dtype type = (variant & 1) != 0 ? XFER_BF16 : XFER_FP32;
  const bool is_int8 = (variant & 2) != 0;
  const bool scatters = (variant & 4) != 0;
  const size_t length = kCount * (scatters ? comm.size() : 1);
  // mxfp4 rounds the hosts' sums of this value up.
  const float value = is_int8 ? 2e38F : -3.38e38F;
  Floats residual(length);
  Compression how(is_int8 ? "int8" : "mxfp4");
  if ((variant & 8) != 0) how = how.rotated();
  if ((variant & 16) != 0) how = how.with_residual(residual);
  const Bytes send = to_type(Floats(length, value), type);
  Bytes recv(reference::bytes(type, kCount));
  for (int step = 0; step < 3; ++step) {
    check((scatters ? xfer_compressed_reduce_scatter : xfer_compressed_all_reduce)(
        send.data(), recv.data(), kCount, type, XFER_AVG, &how, comm.get(), nullptr));
    EXPECT_LT(relative_error(from_type(recv, type), Floats(kCount, value)), is_int8 ? 0.02 : 0.35)
        << "variant " << variant << ", step " << step;
  }
}

TEST_P(Compressed, KeepsAnAverageFiniteWhoseSumWouldOverflow) {
  run_on(GetParam(), [](Communicator& comm) {
    for (int variant = 0; variant < 32; ++variant) check_average_of_large_values(comm, variant);
  });
}

TEST(Compression, ByHostLeavesInTheResidualsWhatAnAverageHasLost) {
  run_on("aabbb", [](Communicator& comm) {
    const Floats input = normal_values(700, comm.rank());
    Floats residual(input.size());
    Floats exact(input.size());
    Floats found(input.size());
    comm.all_reduce(input, exact, XFER_AVG);
    comm.compressed_all_reduce(input, found, Compression("int4").with_residual(residual), XFER_AVG);
    comm.all_reduce(residual, XFER_AVG);
    EXPECT_GT(relative_error(found, exact), 0.05);
    for (size_t i = 0; i < input.size(); ++i) ASSERT_NEAR(residual[i], exact[i] - found[i], 1e-6);
  });
}

LABEL("Compression.FeedsBackOnADeviceOnSeveralRailsAndBeyondTheRangeOfFp16", kAnyDevice);
TEST(Compression, FeedsBackOnADeviceOnSeveralRailsAndBeyondTheRangeOfFp16) {
  for (const int ranks : {1, 6, 16}) {
    run_ranks(ranks, [&](Rank& rank) {
      Communicator comm = rank.connect(
          {{"host_id", std::to_string(ranks == 6 ? rank.rank() / 2 : 0)}, {"staging_size", "1M"}});
      constexpr size_t kCount = 60000;
      constexpr int kSteps = 20;
      const Placed send(to_type(Floats(kCount, 20000), XFER_FP16), Where::kDevice);
      const Placed residual(Bytes(4 * kCount), Where::kDevice);
      const Compression how =
          Compression("mxfp4").with_residual({reinterpret_cast<float*>(residual.data()), kCount});
      Bytes recv(2 * kCount);
      std::array<double, 30> means{};
      for (int step = 0; step < kSteps; ++step) {
        check(xfer_compressed_all_reduce(send.data(), recv.data(), kCount, XFER_FP16, XFER_AVG,
                                         &how, comm.get(), nullptr));
        for (size_t i = 0; i < means.size(); ++i) {
          means[i] +=
              reference::decode(XFER_FP16, reference::code_at(recv, XFER_FP16, i * 2003)) / kSteps;
        }
      }
      // Each step alone gives 16384 or 24576.
      EXPECT_THAT(means, testing::Each(testing::DoubleNear(20000, 600)));
    });
  }
}

TEST(Compression, SendsAQuarterOrAnEighthBetweenHostsAndBroadcastsDownAChain) {
  run_ranks(6, [](Rank& rank) {
    Communicator comm = rank.connect({{"host_id", std::to_string(rank.rank() / 2)}});
    const auto crossing = [&] {
      std::array<uint64_t, 1> bytes{};
      for (int peer = 0; peer < 6; ++peer)
        bytes[0] += peer / 2 == rank.rank() / 2 ? 0 : comm.peer(peer).bytes_sent;
      return bytes;
    };
    Floats values(3 << 19);
    for (const auto& [name, bits] : {std::pair("int8", 8.25), std::pair("mxfp4", 4.25)}) {
      const auto before = crossing();
      std::ranges::fill(values, rank.rank());
      comm.compressed_all_reduce(values, values, Compression(name));
      EXPECT_NEAR(values.back(), 15, 3);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = static_cast<float>(rank.rank() << (i / 128 % 11));
      comm.compressed_broadcast(values, values, 3, Compression(name));
      auto sent = crossing();
      sent[0] -= before[0];
      comm.all_reduce(sent);
      // The array crosses four times in the one call, and twice in the other.
      EXPECT_EQ(sent[0], 6 * static_cast<double>(values.size()) * bits / 8);
      for (size_t i = 0; i < values.size(); i += 97)
        ASSERT_NEAR(values[i], 3 << (i / 128 % 11), 1e-3);
    }
  });
}

TEST(Compression, ThatDoesNotSuitTheCallIsRefusedAndOneThatDiffersIsAMismatch) {
  run_on("aa", [](Communicator& comm) {
    Floats values(100);
    Floats residual(100);
    std::vector<int> integers(100);
    const Compression how("int8");
    const auto refusal = [&](const Compression& tried, xfer_op op) {
      return error_of([&] { comm.compressed_all_reduce(values, values, tried, op); });
    };
    const auto wrong = [](const std::string& text) {
      return is_error(XFER_INVALID_ARGUMENT, {text});
    };
    EXPECT_THAT(error_of([&] { comm.compressed_all_reduce(integers, integers, how); }),
                wrong("int32 is not a valid type for compression here; choose fp32, fp16 or bf16"));
    EXPECT_THAT(refusal(how, XFER_PROD), wrong("prod is not a valid op for compression"));
    EXPECT_THAT(refusal(how.rotated(), XFER_MAX), wrong("max does not go with a rotation"));
    EXPECT_THAT(refusal(how.with_residual(residual), XFER_MIN),
                wrong("min does not go with a residual"));
    EXPECT_THAT(refusal(how.with_residual(values), XFER_SUM), wrong("overlaps"));
    const std::array<uint64_t, 2> counts = {100, 100};
    const std::array<uint64_t, 2> starts{};
    const Compression fed = how.with_residual(residual);
    EXPECT_THAT(error_of(xfer_compressed_all_to_allv(values.data(), counts.data(), starts.data(),
                                                     Floats(200).data(), counts.data(), nullptr,
                                                     XFER_FP32, &fed, comm.get(), nullptr)),
                wrong("cannot share a residual"));
    Buffer<float> elsewhere(100, 0);
    EXPECT_THAT(refusal(how.with_residual(elsewhere), XFER_SUM), wrong("keep them together"));
    EXPECT_THAT(
        comm.rank() == 0 ? refusal(how.rotated(), XFER_SUM)
                         : error_of([&] { comm.all_reduce(values); }),
        is_error(XFER_MISMATCH, {"100 fp32 elements, op sum, compressed to int8, rotated"}));
  });
}

}  // namespace
}  // namespace xfer::test
