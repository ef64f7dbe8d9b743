#include "support/arrays.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

struct Arguments {
  void* x;
  void* scales;
  void* recv;
  uint64_t count = 256;
  xfer_quant format = kInt8;
  xfer_dtype type = XFER_FP32;
  xfer_op op = XFER_SUM;
};

struct Mistake {
  const char* name;
  bool quantized;
  void (*make)(Arguments&);
  std::vector<std::string> named;
};

void* plus(void* pointer, size_t bytes) { return static_cast<char*>(pointer) + bytes; }

std::vector<Mistake> mistakes() {
  return {
      {"unknown_op", true, [](Arguments& a) { a.op = xfer_op{99}; }, {"op 99", "sum, max or min"}},
      {"unsuited_op", true, [](Arguments& a) { a.op = XFER_PROD; }, {"prod", "sum, max or min"}},
      {"unknown_element",
       true,
       [](Arguments& a) { a.format.element = xfer_dtype{-1}; },
       {"element type -1", "int8, int4, e2m1, e4m3, e5m2 or hif8"}},
      {"unsuited_scale",
       true,
       [](Arguments& a) { a.format.scale = XFER_BF16; },
       {"bf16", "fp32 or e8m0"}},
      {"group", true, [](Arguments& a) { a.format.group_size = 64; }, {"64", "128 or 32"}},
      {"no_group", true, [](Arguments& a) { a.format.group_size = 0; }, {"0 is not", "128 or 32"}},
      {"output", true, [](Arguments& a) { a.type = XFER_INT8; }, {"int8", "fp32, fp16 or bf16"}},
      {"count", true, [](Arguments& a) { a.count = UINT64_MAX; }, {"18446744073709551615", "0 to"}},
      {"null_x", true, [](Arguments& a) { a.x = nullptr; }, {"x is null", "256 bytes"}},
      {"null_scales", true, [](Arguments& a) { a.scales = nullptr; }, {"scales is null"}},
      {"null_recv", true, [](Arguments& a) { a.recv = nullptr; }, {"recv is null"}},
      {"in_place",
       true,
       [](Arguments& a) { a.recv = a.x; },
       {"recv (0x", "overlaps x (0x", "apart"}},
      {"scales_in_recv",
       true,
       [](Arguments& a) { a.scales = plus(a.recv, 1023); },
       {"overlaps scales"}},
      {"past_the_end",
       true,
       [](Arguments& a) { a.count = 4097; },
       {"x (0x", "4097 bytes", "after 4096"}},
      {"plain_type", false, [](Arguments& a) { a.type = XFER_E4M3; }, {"e4m3", "int8, uint8"}},
      {"plain_op", false, [](Arguments& a) { a.op = XFER_BXOR; }, {"bxor", "min or avg"}},
      {"plain_null", false, [](Arguments& a) { a.x = nullptr; }, {"send is null"}},
      {"plain_overlap",
       false,
       [](Arguments& a) { a.recv = plus(a.x, 4); },
       {"overlaps send", "the same pointer twice"}},
  };
}

class WrongArgument : public testing::TestWithParam<Mistake> {
 protected:
  static Error call(Communicator& comm, bool wrongly) {
    Buffer<std::byte> x(4096);
    Bytes scales(4096);
    Bytes recv(kMiB);
    Arguments a{x.data(), scales.data(), recv.data()};
    if (wrongly) GetParam().make(a);
    return error_of(GetParam().quantized
                        ? xfer_quant_all_reduce(a.x, a.scales, a.recv, a.count, a.format, a.type,
                                                a.op, comm.get(), nullptr)
                        : xfer_all_reduce(a.x, a.recv, a.count, a.type, a.op, comm.get(), nullptr));
  }
};

INSTANTIATE_TEST_SUITE_P(Of, WrongArgument, testing::ValuesIn(mistakes()),
                         [](const auto& each) { return each.param.name; });

TEST_P(WrongArgument, OnAllRanksIsNamedAndTheCommunicatorGoesOn) {
  run_connected(3, [](Communicator& comm) {
    for (int round = 0; round < 3; ++round) {
      EXPECT_THAT(call(comm, true), is_error(XFER_INVALID_ARGUMENT, GetParam().named));
      EXPECT_THAT(call(comm, false), is_error(XFER_OK));
    }
  });
}

TEST_P(WrongArgument, OnOneRankReachesTheOthers) {
  run_ranks(3, [](Rank& rank) {
    Communicator comm = rank.connect();
    const bool guilty = rank.rank() == 1;
    const Error error = call(comm, guilty);
    EXPECT_THAT(error,
                is_error(guilty ? XFER_INVALID_ARGUMENT : XFER_PEER_FAILED, GetParam().named));
    if (!guilty) {
      EXPECT_THAT(error.what(), testing::HasSubstr("rank 1 refused"));
    }
    rank.meet();
  });
}

TEST(Refusal, ARanksNextCallIsNeverPairedWithTheOneItRefused) {
  run_ranks(3, [](Rank& rank) {
    // Whichever rank notices first, all get the reason.
    for (int late = 0; late < 3; ++late) {
      Communicator comm = rank.connect();
      std::vector<float> values(100);
      if (rank.rank() == late) sleep_for_ms(20);
      if (rank.rank() == 0) {
        EXPECT_EQ(xfer_comm_refuse(comm.get(), "a wrong shape"), XFER_INVALID_ARGUMENT);
      }
      const Error error = error_of([&] { comm.all_reduce(values); });
      EXPECT_THAT(error, is_error(XFER_PEER_FAILED, {"rank 0 refused call #1: a wrong shape"}));
      EXPECT_THAT(error.ranks(), testing::ElementsAre(0));
    }
  });
}

TEST(Refusal, TheCppInterfaceChecksSizesAndTellsThePeers) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    const std::vector<int8_t> x(300);
    const std::vector<float> scales(rank.rank() == 0 ? 3 : 2);
    std::vector<float> y(300);
    EXPECT_THAT(error_of([&] { comm.quant_all_reduce(x, scales, y, kInt8); }),
                is_error(rank.rank() == 0 ? XFER_PEER_FAILED : XFER_INVALID_ARGUMENT,
                         {"scales has 8 bytes", "need 12"}));
    rank.meet();
  });
}

TEST(WrongTransfer, IsNamedAndReleasesTheWaitingPeer) {
  Bytes buffer(100);
  const std::vector<std::pair<std::vector<xfer_transfer>, std::string>> wrong = {
      {{send_to(2, buffer)}, "no peer 2; choose 0 to 1"},
      {{send_to(1, buffer, -5)}, "tag -5"},
      {{{XFER_SEND, nullptr, 1, XFER_FP32, 1, 0}}, "buffer is null"},
      {{{XFER_SEND, buffer.data(), 1, xfer_dtype{77}, 1, 0}}, "unknown type 77"},
      {{{xfer_direction{2}, buffer.data(), 1, XFER_FP32, 1, 0}}, "XFER_SEND or XFER_RECV"},
      {{send_to(1, buffer), send_to(1, std::span(buffer).subspan(1, 1)),
        recv_from(1, std::span(buffer).last(1))},
       "overlaps transfer 2"},
  };
  for (const auto& [batch, named] : wrong) {
    run_connected(2, [&](Communicator& comm) {
      const bool guilty = comm.rank() == 0;
      EXPECT_THAT(error_of([&] { guilty ? comm.send_recv_batch(batch) : comm.recv(buffer, 0); }),
                  is_error(guilty ? XFER_INVALID_ARGUMENT : XFER_PEER_FAILED, {named}));
    });
  }
}

TEST(Arguments, NullBuffersAreFineWhenEmpty) {
  run_connected(2, [](Communicator& comm) {
    EXPECT_EQ(xfer_all_reduce(nullptr, nullptr, 0, XFER_FP32, XFER_SUM, comm.get(), nullptr),
              XFER_OK);
    EXPECT_EQ(xfer_quant_reduce_scatter(nullptr, nullptr, nullptr, 0, kInt8, XFER_FP32, XFER_SUM,
                                        comm.get(), nullptr),
              XFER_OK);
    EXPECT_EQ(xfer_send_recv_batch(nullptr, 0, comm.get(), nullptr), XFER_OK);
  });
}

TEST(Arguments, NullHandlesAreErrorsOrIgnored) {
  int number = 0;
  for (const xfer_status status :
       {xfer_barrier(nullptr, nullptr), xfer_comm_abort(nullptr), xfer_comm_rank(nullptr, &number),
        xfer_send(&number, 1, XFER_INT32, 0, 0, nullptr, nullptr),
        xfer_alloc(nullptr, 1, XFER_HOST), xfer_config_create(nullptr),
        xfer_config_set(nullptr, "log", "off"), xfer_device_count(nullptr),
        xfer_stream_synchronize(nullptr), xfer_event_record(nullptr, nullptr),
        xfer_quant_from_name(nullptr, "int8"), xfer_comm_error(nullptr, nullptr)}) {
    EXPECT_EQ(status, XFER_INVALID_ARGUMENT);
  }
  EXPECT_EQ(xfer_comm_destroy(nullptr), XFER_OK);
  EXPECT_EQ(xfer_stream_destroy(nullptr), XFER_OK);
  EXPECT_EQ(xfer_free(nullptr), XFER_OK);
}

TEST(Arguments, UnknownFormatsAndDevicesListTheChoices) {
  EXPECT_THAT(error_of([] { quant("fp8"); }),
              is_error(XFER_INVALID_ARGUMENT, {"'fp8'", "int8, int4, e4m3", "mxfp4"}));
  for (const int device : {16, -2}) {
    const auto named =
        is_error(XFER_INVALID_ARGUMENT, {"no device " + std::to_string(device), "0 to 15"});
    EXPECT_THAT(error_of([&] { const Buffer<int> buffer(1, device); }), named);
    EXPECT_THAT(error_of([&] { const Stream stream(device); }), named);
  }
}

TEST(Formats, HaveTheirDocumentedSizes) {
  for (const auto& [name, elements, scales] : {std::tuple{"int8", 257U, 12U},
                                               {"hif8", 257U, 12U},
                                               {"int4", 129U, 12U},
                                               {"mxfp8_e5m2", 257U, 9U},
                                               {"mxfp4", 129U, 9U},
                                               {"nvfp4", 129U, 21U}}) {
    EXPECT_EQ(quant_bytes(quant(name), 257).elements, elements) << name;
    EXPECT_EQ(quant_bytes(quant(name), 257).scales, scales) << name;
  }
}

static_assert(DtypeOf<int8_t>::value == XFER_INT8 && DtypeOf<uint16_t>::value == XFER_UINT16 &&
              DtypeOf<int>::value == XFER_INT32 && DtypeOf<uint64_t>::value == XFER_UINT64);

}  // namespace
}  // namespace xfer::test
