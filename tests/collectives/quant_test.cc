#include <random>

#include "quant/kernels.h"
#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

struct Case {
  xfer_quant format;
  xfer_dtype output;
  xfer_op op;
  uint64_t count;  ///< Of the output.
  bool scatter = false;
};

struct Places {
  Where x, scales, output;
};

xfer_status call(Communicator& comm, const Case& c, const Placed& x, const Placed& scales,
                 const Placed& output) {
  return (c.scatter ? xfer_quant_reduce_scatter : xfer_quant_all_reduce)(
      x.data(), scales.data(), output.data(), c.count, c.format, c.output, c.op, comm.get(),
      nullptr);
}

void check_random(Communicator& comm, const Case& c, Places locations, uint64_t seed) {
  const uint64_t total = c.count * (c.scatter ? comm.size() : 1);
  const auto inputs = random_quantized(comm.size(), c.format, total, seed);
  const Bytes whole = reference::quant_all_reduce(inputs, total, c.format, c.output, c.op);
  const size_t bytes = reference::bytes(c.output, c.count);

  const Input& mine = inputs[comm.rank()];
  const Placed x(mine.elements, locations.x, comm.device());
  const Placed scales(mine.scales, locations.scales, comm.device());
  const Placed output(bytes, locations.output, comm.device());
  check(call(comm, c, x, scales, output));
  EXPECT_EQ(x.read(), mine.elements);
  // The input is the caller's again: overwriting it must not reach a slower rank's result.
  x.write(Bytes(mine.elements.size()));
  EXPECT_TRUE(same_bits(output.read(),
                        std::span(whole).subspan(c.scatter ? comm.rank() * bytes : 0, bytes),
                        c.output))
      << describe(c.format, c.output, c.op, c.count) << (c.scatter ? ", scatter" : "");
}

/// One format's inputs and an output, on the host and on the device.
class EveryCode {
 public:
  EveryCode(xfer_quant format, const Communicator& comm)
      : format_(format), inputs_(every_code(comm.size(), format)) {
    for (const Where where : {Where::kXfer, Where::kDevice}) {
      x_.emplace_back(inputs_[comm.rank()].elements, where, comm.device());
      scales_.emplace_back(inputs_[comm.rank()].scales, where, comm.device());
      output_.emplace_back(kEveryCodeCount * 4, where, comm.device());
    }
  }

  void check_all_schemas(std::vector<Communicator>& comms, xfer_dtype type, xfer_op op) const {
    const Bytes expected = reference::quant_all_reduce(inputs_, kEveryCodeCount, format_, type, op);
    const Bytes stale(kEveryCodeCount * 4, std::byte{1});
    Bytes found(expected.size());
    for (Communicator& comm : comms) {
      for (int schema = 0; schema < 4; ++schema) {
        const Placed& output = output_[schema % 2];
        output.write(stale);
        check(call(comm, {format_, type, op, kEveryCodeCount}, x_[schema / 2], scales_[schema / 2],
                   output));
        copy(found, output.span().first(found.size()));
        EXPECT_TRUE(same_bits(found, expected, type))
            << describe(format_, type, op, kEveryCodeCount) << ", schema " << schema
            << ", SIMD level " << &comm - comms.data();
      }
    }
  }

 private:
  xfer_quant format_;
  std::vector<Input> inputs_;
  std::vector<Placed> x_, scales_, output_;
};

class QuantCollectives : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(Ranks, QuantCollectives, testing::Values(1, 2, 3, 5, 8),
                         testing::PrintToStringParamName());

LABEL("QuantCollectives.AreExactForEveryCodeOnEverySimdLevelAndSchema/2", kAlsoOnGpu);
LABEL("QuantCollectives.AreExactForEveryCodeOnEverySimdLevelAndSchema", kLong);
TEST_P(QuantCollectives, AreExactForEveryCodeOnEverySimdLevelAndSchema) {
  run_ranks(GetParam(), [](Rank& rank) {
    std::vector<Communicator> comms;
    for (const impl::Simd level : impl::Kernels::supported()) {
      comms.push_back(rank.connect({{"simd", std::string(name_of(level))}}));
    }
    size_t turn = 0;
    for (const xfer_quant format : all_formats()) {
      const EveryCode arrays(format, comms.front());
      // Each format gets every op and every output, and over three formats every pair of them.
      for (size_t i = 0; i < 3; ++i) {
        arrays.check_all_schemas(comms, kOutputs[(i + turn) % 3], kQuantOps[i]);
      }
      ++turn;
    }
  });
}

LABEL("QuantCollectives.TakeAnyCountWithEitherAlgorithm/3", kAnyDevice);
LABEL("QuantCollectives.TakeAnyCountWithEitherAlgorithm/8", kLong);
TEST_P(QuantCollectives, TakeAnyCountWithEitherAlgorithm) {
  run_ranks(GetParam(), [](Rank& rank) {
    const auto formats = all_formats();
    uint64_t seed = 0;
    for (const char* algorithm : {"one_shot", "two_shot"}) {
      Communicator comm = rank.connect({{"algorithm", algorithm}, {"chunk_size", "4K"}});
      for (const uint64_t count : {0, 1, 2, 31, 32, 33, 127, 128, 129, 255, 1023, 4097, 20011}) {
        for (int i = 0; i < 8; ++i, ++seed) {
          const Where input = kEverywhere[seed % 3];
          check_random(comm,
                       {formats[seed * 7 % formats.size()], kOutputs[seed / 2 % 3],
                        kQuantOps[seed / 5 % 3], count, i % 2 == 1},
                       {input, input, kEverywhere[seed / 3 % 3]}, seed);
        }
      }
    }
  });
}

LABEL("QuantCollectives.LetEachRankKeepEachArrayInAnyKindOfMemory/5", kAlsoOnGpu);
LABEL("QuantCollectives.LetEachRankKeepEachArrayInAnyKindOfMemory/2", kAnyDevice);
LABEL("QuantCollectives.LetEachRankKeepEachArrayInAnyKindOfMemory/8", kLong);
TEST_P(QuantCollectives, LetEachRankKeepEachArrayInAnyKindOfMemory) {
  run_ranks(GetParam(), [](Rank& rank) {
    std::mt19937 own(rank.rank());
    const auto anywhere = [&] { return kEverywhere[own() % 3]; };
    for (const char* algorithm : {"one_shot", "two_shot"}) {
      Communicator comm = rank.connect({{"algorithm", algorithm},
                                        {"staging_size", "1M"},
                                        {"device_ipc", rank.rank() % 3 == 1 ? "false" : "true"},
                                        {"streaming_size", rank.rank() % 2 == 0 ? "0" : "1G"}});
      for (uint64_t seed = 0; seed < 16; ++seed) {
        const bool scatter = seed % 4 == 3;
        check_random(comm,
                     {quant(seed % 2 == 0 ? "int8" : "mxfp4"), kOutputs[seed % 3], XFER_SUM,
                      (100003 + seed) / (scatter ? rank.size() : 1), scatter},
                     {anywhere(), anywhere(), anywhere()}, seed);
      }
    }
  });
}

LABEL("QuantAllReduce.MovesMessagesManyTimesTheStagingBuffer", kAlsoOnGpu);
TEST(QuantAllReduce, MovesMessagesManyTimesTheStagingBuffer) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm = rank.connect({{"staging_size", "1M"}, {"device_ipc", "false"}});
    for (const Where where : {Where::kHeap, Where::kDevice}) {
      check_random(comm, {kInt8, XFER_FP32, XFER_SUM, 5'000'001}, {where, where, where}, 1);
    }
  });
}

TEST(QuantAllReduce, GivesARowTheSameBitsInAnyBatch) {
  run_connected(8, [](Communicator& comm) {
    constexpr uint64_t kRow = 1024;
    const Input row = random_quantized(8, kInt8, kRow, 5)[comm.rank()];
    std::vector<Bf16> alone(kRow);
    comm.quant_all_reduce(row.elements, row.scales, alone, kInt8);
    for (const uint64_t rows : {3, 64, 300}) {
      Input batch = random_quantized(8, kInt8, rows * kRow, rows)[comm.rank()];
      const uint64_t at = (rows - 2) * kRow;
      std::ranges::copy(row.elements, &batch.elements[at]);
      std::ranges::copy(row.scales, &batch.scales[at / 128 * 4]);
      std::vector<Bf16> found(rows * kRow);
      comm.quant_all_reduce(batch.elements, batch.scales, found, kInt8);
      EXPECT_TRUE(same_bits(std::as_bytes(std::span(found).subspan(at, kRow)),
                            std::as_bytes(std::span(alone)), XFER_BF16));
    }
  });
}

LABEL("QuantAllReduce.SurvivesChangingSizesAndRandomDelays", kAlsoOnGpu);
TEST(QuantAllReduce, SurvivesChangingSizesAndRandomDelays) {
  run_ranks(4, [](Rank& rank) {
    Communicator comm = rank.connect({{"chunk_size", "2K"}});
    std::mt19937 shared(7);
    std::mt19937 own(rank.rank());
    for (uint64_t seed = 0; seed < 600; ++seed) {
      if (own() % 20 == 0) sleep_for_ms(1);
      const Where where = kEverywhere[own() % 3];
      check_random(comm, {kInt8, XFER_FP32, XFER_SUM, shared() % (seed % 2 == 0 ? 200 : 12000)},
                   {where, where, Where::kHeap}, seed);
    }
  });
}

}  // namespace
}  // namespace xfer::test
