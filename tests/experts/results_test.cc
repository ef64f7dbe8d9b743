// What dispatch and combine compute, and what they send.

#include <fmt/format.h>

#include "experts/mixture.h"
#include "support/labels.h"

namespace xfer::test {
namespace {

constexpr std::array<std::pair<Where, Where>, 4> kSchemas = {{{Where::kHeap, Where::kXfer},
                                                              {Where::kXfer, Where::kDevice},
                                                              {Where::kDevice, Where::kHeap},
                                                              {Where::kDevice, Where::kDevice}}};

/// The cases that an ordinary draw would miss, in turn.
Mixture nth_mixture(int ranks, uint64_t index) {
  Mixture mixture(ranks, std::array{16, 7, 3, 64}[index % 4], std::array{4, 8, 1}[index % 3], 24,
                  index);
  switch (index % 7) {
    case 1: mixture.ids[index % ranks].clear(); break;
    case 2:  // All tokens go to one expert.
      for (auto& ids : mixture.ids) {
        for (int pair = 0; int64_t& id : ids) id = pair++ % mixture.top_k == 0 ? 2 : -1;
      }
      break;
    case 3:  // Rank 0 has no expert, unless it is alone, and some experts are nowhere.
      for (int expert = 0; expert < mixture.experts; ++expert) {
        mixture.options.placement.push_back(
            expert % 3 == 1 ? -1 : ranks - 1 - (expert * expert % std::max(1, ranks - 1)));
      }
      break;
    case 4: std::ranges::fill(mixture.ids[0], -1); break;
    case 5:
      for (auto& ids : mixture.ids) ids.clear();
      break;
    case 6:  // Each token has the same expert several times.
      for (auto& ids : mixture.ids) std::ranges::fill(ids, mixture.experts - 1);
      return mixture;
    default: break;
  }
  if (index % 2 == 1) mixture.options.capacity = 24 + (index % 4 * 100);
  return mixture;
}

class Experts : public testing::TestWithParam<Hosts> {};

INSTANTIATE_TEST_SUITE_P(On, Experts,
                         testing::Values("a", "aa", "aaa", "aaaaa", "aaaaaaaa", "abab", "abbcaac"),
                         [](const auto& each) { return std::string(each.param); });

LABEL("Experts.EqualOneProcessOnEverySchema", kAnyTransport);
LABEL("Experts.EqualOneProcessOnEverySchema/aaa", kAnyDevice);
LABEL("Experts.EqualOneProcessOnEverySchema/abab", kAnyDevice);
TEST_P(Experts, EqualOneProcessOnEverySchema) {
  run_on_hosts(GetParam(), "2K", [](Communicator& comm) {
    for (uint64_t index = 0; index < 14; ++index) {
      const Mixture mixture = nth_mixture(comm.size(), index);
      const Routing routing = mixture.route(comm);
      for (size_t schema = 0; schema < kSchemas.size(); ++schema) {
        const uint64_t turn = index + schema;
        const Layer layer{std::array<size_t, 5>{1, 33, 64, 7, 150}[turn % 5],
                          kOutputs[turn % 3],
                          kOutputs[turn / 2 % 3],
                          turn % 4 != 0,
                          std::nullopt,
                          turn};
        SCOPED_TRACE(fmt::format("mixture {}, schema {}", index, schema));
        // In every other mixture, the ranks' schemas differ.
        const auto [input, output] = kSchemas[(schema + (index / 2 % 2 * comm.rank())) % 4];
        expect_as_in_one_process(comm, mixture, routing, layer, input, output);
      }
    }
  });
}

LABEL("Experts.CompressEachRowOnceInEveryFormat/aaa", kAnyDevice);
TEST_P(Experts, CompressEachRowOnceInEveryFormat) {
  run_on_hosts(GetParam(), "1K", [](Communicator& comm) {
    for (uint64_t index = 0; const char* const name : kFormatNames) {
      Mixture mixture(comm.size(), 9, 3, 4, ++index);
      mixture.options.capacity = index % 2 * 4;
      const Routing routing = mixture.route(comm);
      // The longer rows are cut into bands.
      for (const size_t hidden : {45, index % 4 == 1 ? 2101 : 256}) {
        SCOPED_TRACE(fmt::format("{}, {} elements", name, hidden));
        const auto [input, output] = kSchemas[(index + hidden + comm.rank()) % 4];
        const xfer_dtype type = kOutputs[index % 3];
        expect_as_in_one_process(comm, mixture, routing,
                                 {hidden, type, type, true, Compression(name), index}, input,
                                 output);
      }
    }
  });
}

LABEL("Experts.DeliverQuantizedRowsAsTheyAre/aaa", kAnyDevice);
TEST_P(Experts, DeliverQuantizedRowsAsTheyAre) {
  run_on_hosts(GetParam(), "1K", [](Communicator& comm) {
    for (uint64_t index = 0; const xfer_quant format : all_formats()) {
      const Mixture mixture = nth_mixture(comm.size(), ++index % 4);
      const Routing routing = mixture.route(comm);
      const size_t hidden = format.scale == XFER_E4M3 || index % 2 == 0 ? 2203 : 77;
      const size_t lead = reference::tensor_scale_bytes(format, hidden);
      const QuantBytes row = quant_bytes(format, hidden);
      const auto input_of = [&](int rank) {
        const size_t tokens = mixture.tokens_on(rank);
        return Input{random_bytes(tokens * row.elements, index + rank),
                     random_bytes(tokens == 0 ? 0 : lead + (tokens * (row.scales - lead)), rank)};
      };
      Input expected{Bytes(routing.rows() * row.elements), Bytes(routing.rows() * row.scales)};
      const auto [input, output] = kSchemas[(index + comm.rank()) % 4];
      const Placed x(input_of(comm.rank()).elements, input, comm.device());
      const Placed scales(input_of(comm.rank()).scales, input, comm.device());
      const Placed rows(expected.elements, output, comm.device());
      const Placed row_scales(expected.scales, output, comm.device());
      comm.quant_dispatch(x.span(), scales.span(), rows.span(), row_scales.span(), hidden, format,
                          routing);

      std::vector<Input> inputs;
      inputs.reserve(comm.size());
      for (int rank = 0; rank < comm.size(); ++rank) inputs.push_back(input_of(rank));
      const size_t groups = row.scales - lead;
      for (size_t i = 0; const auto& [rank, token, slot] : mixture.sources_on(comm.rank())) {
        const Input& from = inputs[rank];
        std::copy_n(&from.elements[token * row.elements], row.elements,
                    &expected.elements[i * row.elements]);
        std::copy_n(from.scales.data(), lead, &expected.scales[i * lead]);
        std::copy_n(&from.scales[lead + (token * groups)], groups,
                    &expected.scales[(routing.rows() * lead) + (i++ * groups)]);
      }
      SCOPED_TRACE(describe(format, XFER_FP32, XFER_SUM, hidden));
      EXPECT_TRUE(same_bits(rows.read(), expected.elements, XFER_UINT8));
      EXPECT_TRUE(same_bits(row_scales.read(), expected.scales, XFER_UINT8));
    }
  });
}

LABEL("ExpertRows", kAnyDevice);

TEST(ExpertRows, HaveTheSameRandomRoundingAndRotationWhereverTheExpertsAndTheArraysAre) {
  run_on_hosts("aab", "2K", [](Communicator& comm) {
    for (const char* const name : {"int4", "mxfp8", "nvfp4"}) {
      const Layer layer{1100, XFER_BF16, XFER_FP32, true,
                        Compression(name).stochastic(5).rotated()};
      Mixture mixture(comm.size(), 4, 2, 6, 1);
      std::vector<Bytes> sums;
      for (int turn = 0; turn < 4; ++turn) {
        mixture.options.placement = {turn % 3, 2, turn / 2, turn % 2};
        const Routing routing = mixture.route(comm);
        const Placed tokens(layer.tokens_on(mixture, comm.rank()), kSchemas[turn].first,
                            comm.device());
        const Placed rows(2 * routing.rows() * layer.hidden, kSchemas[turn].second, comm.device());
        const Placed sum(4 * routing.tokens() * layer.hidden, kSchemas[turn].first, comm.device());
        check(xfer_dispatch(tokens.data(), rows.data(), layer.hidden, layer.type, &*layer.how,
                            routing.get(), comm.get(), nullptr));
        check(xfer_combine(rows.data(), nullptr, sum.data(), layer.hidden, layer.type, layer.output,
                           &*layer.how, routing.get(), comm.get(), nullptr));
        sums.push_back(sum.read());
        EXPECT_TRUE(same_bits(sums.back(), sums.front(), XFER_FP32)) << name << ", turn " << turn;
      }
      Floats exact;
      for (size_t token = 0; token < mixture.tokens_on(comm.rank()); ++token) {
        const auto ids = std::span(mixture.ids[comm.rank()]).subspan(2 * token, 2);
        for (const float value : layer.token(comm.rank(), token))
          exact.push_back(value * static_cast<float>(2 - std::ranges::count(ids, -1)));
      }
      EXPECT_LT(relative_error(from_type(sums[0], XFER_FP32), exact), 0.25) << name;
    }
  });
}

TEST(ExpertRows, AreSummedInTheOrderOfTheIdsWithTheRulesOfFloats) {
  run_on_hosts("aaa", "256K", [](Communicator& comm) {
    // Expert e is on rank e, and gives every token the same row.
    const std::array<Floats, 3> outputs = {Floats{1, -0.0F, NAN, INFINITY, 3e38},
                                           Floats{0x1p-24, -0.0F, 0, -INFINITY, 3e38},
                                           Floats{-1, -0.0F, 0, 0, -3e38}};
    const Routing routing = comm.route(std::array{0, 1, 2, 2, 0, 1, -1, -1, -1}, 3, 3);
    Floats rows;
    while (rows.size() < 5 * routing.rows())
      std::ranges::copy(outputs[comm.rank()], std::back_inserter(rows));
    const Floats expected = {0,   -0.0F, NAN, NAN, INFINITY, 0x1p-24, -0.0F, NAN,
                             NAN, 3e38,  0,   0,   0,        0,       0};
    for (const Where where : {Where::kHeap, Where::kDevice}) {
      const Placed send(to_type(rows, XFER_FP32), where, comm.device());
      const Placed sums(4 * expected.size(), where, comm.device());
      check(xfer_combine(send.data(), nullptr, sums.data(), 5, XFER_FP32, XFER_FP32, nullptr,
                         routing.get(), comm.get(), nullptr));
      EXPECT_TRUE(same_bits(sums.read(), to_type(expected, XFER_FP32), XFER_FP32));
    }
  });
}

TEST(ManyExperts, OnMoreRanksThanADevicesKernelTakesOrARelayPassesOnAtOnce) {
  for (const Hosts hosts : {"aaaaaaaaaaaaaaaaaa", "aabcdefghijklmnop"}) {
    run_on_hosts(hosts, "1K", [](Communicator& comm) {
      for (const uint64_t capacity : {0, 12}) {
        Mixture mixture(comm.size(), 40, 20, 12, capacity);
        mixture.options.capacity = capacity;
        expect_as_in_one_process(comm, mixture, mixture.route(comm), {200}, Where::kDevice,
                                 Where::kDevice);
      }
    });
  }
}

TEST(ManyExperts, WhoseTokensAllComeInOneOfTheRelaysTurns) {
  // Each of host b's two ranks relays six streams in a turn, and there are six turns.
  constexpr Hosts kHosts = "aaaaaaaaaaabbcdefghijkl";
  run_ranks(kHosts.size(), [&](Rank& rank) {
    Communicator comm = rank.connect({{"host_id", {kHosts[rank.rank()]}}});
    Mixture mixture(comm.size(), comm.size(), 1, 0, 1);
    for (int source = 0; source < 6; ++source) mixture.ids[source] = {11};
    expect_as_in_one_process(comm, mixture, mixture.route(comm), {25000, XFER_FP32});
  });
}

LABEL("ManyTokens", kAnyTransport | kThreads);
TEST(ManyTokens, GoThroughSmallStagingAndSeveralThreadsHoweverTheyAreSkewed) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm =
        rank.connect({{"staging_size", "2M"}, {"threads", "2"}, {"streaming_size", "64K"}});
    Mixture mixture(comm.size(), 6, 2, 500, 1);
    // Each rank's first half goes to the next rank alone, and its second half to all.
    for (int source = 0; auto& ids : mixture.ids) {
      const int first = 2 * (++source % comm.size());
      for (size_t pair = 0; pair < ids.size() / 4 * 2; ++pair)
        ids[pair] = first + static_cast<int>(pair % 2);
    }
    expect_as_in_one_process(comm, mixture, mixture.route(comm), {1024, XFER_FP32});
  });
}

TEST(ExpertTraffic, TakesATokenToARankOnceAndToAnotherHostOnce) {
  run_on_hosts("aabbb", "256K", [](Communicator& comm) {
    constexpr size_t kHidden = 1000;
    const Mixture mixture(comm.size(), 20, 8, 30, 1);
    const Routing routing = mixture.route(comm);
    const auto sent_to = [&](std::initializer_list<int> peers) {
      uint64_t bytes = 0;
      for (const int peer : peers) bytes += comm.peer(peer).bytes_sent;
      return bytes;
    };
    const auto tokens_for = [&](int source, int first, int last) {
      uint64_t tokens = 0;
      for (size_t token = 0; token < mixture.tokens_on(source); ++token) {
        const auto ids = std::span(mixture.ids[source]).subspan(token * 8, 8);
        tokens += std::ranges::any_of(ids,
                                      [&](int64_t id) {
                                        return mixture.rank_of(id) >= first &&
                                               mixture.rank_of(id) <= last;
                                      })
                      ? 1
                      : 0;
      }
      return tokens;
    };
    const std::array before = {sent_to({0, 1}), sent_to({2, 3, 4})};
    std::vector<uint8_t> rows(routing.rows() * kHidden);
    comm.dispatch(std::vector<uint8_t>(routing.tokens() * kHidden), rows, kHidden, routing);
    if (comm.rank() >= 2) {
      EXPECT_EQ(sent_to({0, 1}) - before[0], tokens_for(comm.rank(), 0, 1) * kHidden);
    } else {
      EXPECT_EQ(sent_to({2, 3, 4}) - before[1], tokens_for(comm.rank(), 2, 4) * kHidden);
    }
    // Rank 1 gets rank 0's own tokens, and what rank 0 relays for ranks 2 and 4.
    if (comm.rank() == 0) {
      EXPECT_EQ(sent_to({1}) - before[0],
                (tokens_for(0, 1, 1) + tokens_for(2, 0, 1) + tokens_for(4, 0, 1)) * kHidden);
    }
  });
}

}  // namespace
}  // namespace xfer::test
