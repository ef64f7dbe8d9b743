// The life of a routing: its order among other calls, its errors, and failures.

#include <csignal>
#include <thread>

#include "device/program_stream.h"
#include "experts/mixture.h"
#include "support/labels.h"

namespace xfer::test {
namespace {

using Handle = detail::Owner<xfer_routing, xfer_routing_destroy>;

Handle create(Communicator& comm, const Mixture& mixture, void* counts = nullptr) {
  xfer_routing_options options = XFER_ROUTING_OPTIONS_INIT;
  options.num_experts = mixture.experts;
  options.top_k = mixture.top_k;
  options.capacity = mixture.options.capacity;
  options.counts = static_cast<int64_t*>(counts);
  return Handle(detail::made_by(xfer_routing_create, &options, comm.get()));
}

/// Every rank has 8 tokens, which is the capacity, so all arrays keep their sizes.
Mixture decoding_step(int ranks, uint64_t step) {
  Mixture mixture(ranks, 3 * ranks, 2, 16, step);
  for (auto& ids : mixture.ids) ids.resize(16);
  mixture.options.capacity = 8;
  return mixture;
}

/// The arrays of a decoder's expert layer, all on the device.
class Decoder {
 public:
  explicit Decoder(Communicator& comm)
      : comm_(comm),
        mixture_(decoding_step(comm.size(), 0)),
        ids_(16 * sizeof(int32_t), Where::kDevice, comm.device()),
        counts_(3 * sizeof(int64_t), Where::kDevice, comm.device()),
        routing_(create(comm, mixture_, counts_.data())),
        arrays_(comm, mixture_, layer_, size_t{16} * comm.size(), Where::kDevice, Where::kDevice) {}

  void change(uint64_t step) {
    mixture_ = decoding_step(comm_.size(), step);
    const std::vector<int64_t>& ids = mixture_.ids[comm_.rank()];
    copy(ids_.span(), std::vector<int32_t>(ids.begin(), ids.end()));
    arrays_.fill(mixture_);
  }
  void queue(xfer_stream* stream) const {
    check(xfer_route(ids_.data(), 8, XFER_INT32, routing_.get(), comm_.get(), stream));
    arrays_.dispatch(routing_.get(), stream);
    arrays_.combine(routing_.get(), stream);
  }
  void expect_right() const {
    arrays_.expect_as_in_one_process();
    std::array<int64_t, 3> counts{};
    copy(counts, counts_.span());
    for (int local = 0; local < 3; ++local) {
      int64_t expected = 0;
      for (const auto& ids : mixture_.ids)
        expected += std::ranges::count(ids, (3 * comm_.rank()) + local);
      EXPECT_EQ(counts[local], expected);
    }
  }

 private:
  Communicator& comm_;
  Mixture mixture_;
  Layer layer_{300};
  Placed ids_, counts_;
  Handle routing_;
  LayerArrays arrays_;
};

TEST(Routing, WithACapacityWaitsForNoPeerAndSendsItsTokensBeforeItHearsFromAny) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect();
    const Mixture mixture = decoding_step(2, 1);
    const Layer layer{500};
    if (rank.rank() == 1) rank.meet();
    const Routing routing = mixture.route(comm);
    EXPECT_THAT(routing.counts(), testing::IsEmpty());
    const LayerArrays arrays(comm, mixture, layer, routing.rows(), Where::kHeap, Where::kHeap);
    Request request;
    arrays.dispatch(routing.get(), StreamRef(request).get());
    if (rank.rank() == 0) {
      // The routes take under 1000 bytes, and a token takes that many.
      while (comm.peer(1).bytes_sent < 1000) ASSERT_FALSE(request.wait_for(0.001));
      rank.meet();
    }
    request.wait();
    arrays.combine(routing.get());
    arrays.expect_as_in_one_process();
  });
}

LABEL("Routing.MayBeOneOfSeveralInUseAndBeDestroyedWithCallsPending", kThreads | kAnyTransport);
TEST(Routing, MayBeOneOfSeveralInUseAndBeDestroyedWithCallsPending) {
  run_connected(3, [](Communicator& comm) {
    const std::array mixtures = {Mixture(3, 5, 2, 30, 1), decoding_step(3, 2)};
    const Layer layer{100};
    std::vector<Routing> routings;
    std::vector<LayerArrays> arrays;
    arrays.reserve(2);
    for (const Mixture& mixture : mixtures) {
      routings.push_back(mixture.route(comm));
      arrays.emplace_back(comm, mixture, layer, routings.back().rows(), Where::kXfer, Where::kHeap);
    }
    std::array<Request, 5> requests;
    arrays[1].dispatch(routings[1].get(), StreamRef(requests[0]).get());
    arrays[0].dispatch(routings[0].get(), StreamRef(requests[1]).get());
    comm.barrier(requests[2]);
    arrays[0].combine(routings[0].get(), StreamRef(requests[3]).get());
    arrays[1].combine(routings[1].get(), StreamRef(requests[4]).get());
    routings.clear();
    for (Request& request : requests) request.wait();
    for (const LayerArrays& each : arrays) each.expect_as_in_one_process();
  });
}

LABEL("AsyncStreamOfExperts", kAnyDevice | kThreads);
TEST(AsyncStreamOfExperts, TakesAWholeDecodingStepWhileItIsHeld) {
  run_connected(3, [](Communicator& comm) {
    ProgramStream stream(comm.device());
    Decoder decoder(comm);
    for (uint64_t step = 0; step < 4; ++step) {
      decoder.change(step);
      if (step > 0) stream.hold();
      decoder.queue(stream.get());
      if (step > 0) stream.release();
      stream.wrapper().synchronize();
      decoder.expect_right();
    }
  });
}

using CudaGraphOfExperts = OnCuda;

LABEL("CudaGraphOfExperts", kAlsoOnGpu);
TEST_F(CudaGraphOfExperts, IsReplayedWithOtherIds) {
  run_on_hosts("aab", "256K", [](Communicator& comm) {
    ProgramStream stream(comm.device());
    Decoder decoder(comm);
    const Graph graph(stream, [&] { decoder.queue(stream.get()); });
    for (uint64_t step = 0; step < 30; ++step) {
      decoder.change(step);
      graph.launch(stream);
      stream.wrapper().synchronize();
      decoder.expect_right();
    }
  });
}

TEST(Routing, NamesWhatIsInvalidAndLeavesTheCommunicatorUsableIfAllRanksAgree) {
  run_connected(2, [](Communicator& comm) {
    const auto rejected = [](const char* text) { return is_error(XFER_INVALID_ARGUMENT, {text}); };
    const auto routing_error = [&](const std::vector<int64_t>& ids, int top_k, int experts,
                                   const RoutingOptions& options = {}) {
      return error_of([&] { comm.route(ids, top_k, experts, options); });
    };
    EXPECT_THAT(routing_error({0, 1, 4, 2}, 2, 4),
                rejected("expert_ids[1, 0] is 4; choose 0 to 3"));
    EXPECT_THAT(routing_error({0, -2}, 2, 4, {.capacity = 1}), rejected("expert_ids[0, 1] is -2"));
    EXPECT_THAT(routing_error({int64_t{1} << 32}, 1, 4), rejected("is 4294967296"));
    EXPECT_THAT(routing_error({0, 1, 2}, 1, 4, {.capacity = 2}),
                rejected("there are 3 tokens, and the capacity is 2"));
    EXPECT_THAT(routing_error({1, 1}, 2, 2, {.capacity = 1}), rejected("the same expert twice"));
    EXPECT_THAT(routing_error({0}, 1, 0), rejected("the number of experts is 0"));
    EXPECT_THAT(routing_error({}, 0, 4), rejected("each token has 0 experts"));
    EXPECT_THAT(routing_error({0, 1, 2}, 2, 4), rejected("expert_ids has 3 elements"));
    EXPECT_THAT(routing_error({0}, 1, 2, {{0, 2}}), rejected("puts expert 1 on rank 2"));
    EXPECT_THAT(routing_error({0}, 1, 2, {{0}}), rejected("the placement has 1 ranks"));
    EXPECT_THAT(routing_error({0}, 1, 2, {.capacity = UINT64_MAX}), rejected("the capacity is"));

    const Mixture mixture = decoding_step(2, 1);
    const Routing routing = mixture.route(comm);
    Floats tokens(8);
    Floats rows(routing.rows());
    EXPECT_THAT(error_of([&] { comm.combine(rows, tokens, 1, routing); }),
                rejected("has had none"));
    EXPECT_THAT(error_of([&] { routing.sources(); }), rejected("until a dispatch"));
    EXPECT_THAT(error_of([&] { comm.dispatch(tokens, tokens, 1, routing); }),
                rejected("recv has 8"));
    EXPECT_THAT(error_of([&] { comm.dispatch(std::span(rows).first(8), rows, 1, routing); }),
                rejected("overlaps"));
    EXPECT_THAT(error_of([&] {
                  comm.dispatch(tokens, rows, 1, routing,
                                Compression("int8").with_residual(tokens));
                }),
                rejected("a residual does not go with dispatch"));
    const Handle empty = create(comm, Mixture(2, 4, 1, 0, 0));
    const auto dispatch_error = [&](xfer_routing* given, uint64_t hidden, Communicator& on) {
      return error_of(xfer_dispatch(tokens.data(), rows.data(), hidden, XFER_FP32, nullptr, given,
                                    on.get(), nullptr));
    };
    EXPECT_THAT(dispatch_error(empty.get(), 1, comm), rejected("has no expert ids"));
    EXPECT_THAT(dispatch_error(nullptr, 1, comm), rejected("routing is null"));
    EXPECT_THAT(dispatch_error(routing.get(), 0, comm), rejected("a row has 0 elements"));
    Communicator other = comm.create_group({0, 1});
    EXPECT_THAT(dispatch_error(routing.get(), 1, other), rejected("another communicator"));

    expect_as_in_one_process(comm, mixture, routing, {10});
  });
}

LABEL("Routing.TellsThePeersOfOneRanksInvalidId", kAnyTransport);
TEST(Routing, TellsThePeersOfOneRanksInvalidId) {
  for (int variant = 0; variant < 12; ++variant) {
    run_ranks(3, [&](Rank& rank) {
      Communicator comm = rank.connect();
      Mixture mixture = decoding_step(3, 1);
      mixture.options.capacity = variant % 2 * 8;
      mixture.ids[1][5] = 9;
      const Error error = error_of([&] {
        const Routing routing = mixture.route(comm);
        Floats rows(routing.rows());
        comm.dispatch(Floats(8), rows, 1, routing);
      });
      EXPECT_THAT(error, is_error(rank.rank() == 1 ? XFER_INVALID_ARGUMENT : XFER_PEER_FAILED,
                                  {"expert_ids[2, 1] is 9"}));
      if (variant < 2) rank.meet();  // Otherwise rank 1 leaves at once.
    });
  }
}

TEST(Routing, FailsIfTheRanksDisagree) {
  using Change = std::function<void(Mixture&, Layer&)>;
  const std::vector<std::pair<const char*, Change>> cases = {
      {"7 experts", [](Mixture& mixture, Layer&) { mixture.experts = 7; }},
      {"capacity 20", [](Mixture& mixture, Layer&) { mixture.options.capacity = 20; }},
      {"each token", [](Mixture& mixture, Layer&) { mixture.top_k = 4; }},
      {"different placements",
       [](Mixture& mixture, Layer&) { mixture.options.placement = {1, 0, 0, 0, 1, 1}; }},
      {"rows of 3 bf16", [](Mixture&, Layer& layer) { layer.hidden = 3; }},
      {"compressed to e4m3", [](Mixture&, Layer& layer) { layer.how = Compression("e4m3"); }}};
  for (const uint64_t capacity : {0, 8}) {
    for (const auto& each : cases) {
      run_connected(2, [&](Communicator& comm) {
        Mixture mixture = decoding_step(2, 1);
        mixture.options.capacity = capacity;
        Layer layer;
        if (comm.rank() == 1) each.second(mixture, layer);
        const Error error = error_of([&] {
          const Routing routing = mixture.route(comm);
          std::vector<Bf16> rows(routing.rows() * layer.hidden);
          comm.dispatch(std::vector<Bf16>(routing.tokens() * layer.hidden), rows, layer.hidden,
                        routing, layer.how);
        });
        EXPECT_THAT(error, is_error(XFER_MISMATCH, {each.first})) << "capacity " << capacity;
      });
    }
  }
}

TEST(Routing, FailsIfARankThatIsNoNeighbourHasAnotherCapacity) {
  for (const size_t tokens : {8, 20000}) {
    run_ranks(4, [&](Rank& rank) {
      Communicator comm = rank.connect();
      const size_t own = comm.rank() == 2 ? tokens : 4;
      const Error error = error_of([&] {
        const Routing routing = comm.route(std::vector(own, 1), 1, 4, {.capacity = own});
        Floats rows(routing.rows());
        comm.dispatch(Floats(own), rows, 1, routing);
      });
      EXPECT_THAT(error,
                  is_error(XFER_MISMATCH, {"capacity 4", "capacity " + std::to_string(tokens)}));
      rank.meet();
    });
  }
}

// Calls on asynchronous streams are numbered apart from the others.
TEST(AsyncStreamOfExperts, IsNotFailedByARejectionWithTheNumberOfItsRoute) {
  run_connected(2, [](Communicator& comm) {
    ProgramStream stream(comm.device());
    const Mixture mixture(2, 2, 1, 4, 1);
    const Layer layer;
    for (int call = 0; call < 12; ++call) check(xfer_barrier(comm.get(), stream.get()));
    stream.wrapper().synchronize();
    EXPECT_EQ(xfer_route(nullptr, 0, XFER_INT32, nullptr, comm.get(), nullptr),
              XFER_INVALID_ARGUMENT);
    // One of these routes has the number that the rejection has on the stream.
    for (int call = 0; call < 14; ++call) {
      const Routing routing = mixture.route(comm);
      const LayerArrays arrays(comm, mixture, layer, routing.rows(), Where::kDevice,
                               Where::kDevice);
      if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(30));
      arrays.dispatch(routing.get(), stream.get());
      arrays.combine(routing.get(), stream.get());
      stream.wrapper().synchronize();
      arrays.expect_as_in_one_process();
    }
  });
}

TEST(Routing, IsNotTakenForAnotherWithTheSameCounts) {
  run_connected(2, [](Communicator& comm) {
    const std::array routings = {comm.route(std::array{0, 1}, 1, 2),
                                 comm.route(std::array{1, 0}, 1, 2)};
    Floats rows(2);
    EXPECT_THAT(error_of([&] { comm.dispatch(Floats(2), rows, 1, routings[comm.rank()]); }),
                is_error(XFER_MISMATCH, {"the routing of route #1", "the routing of route #2"}));
  });
}

class ExpertFailure : public testing::TestWithParam<Hosts> {};

INSTANTIATE_TEST_SUITE_P(On, ExpertFailure, testing::Values("aaaa", "aabb"),
                         [](const auto& each) { return std::string(each.param); });

TEST_P(ExpertFailure, NamesTheDeadRankAndTheOthersGoOnWithoutItsExperts) {
  for (const int calls_before_death : {0, 1, 2}) {
    const auto body = [&](Rank& rank) {
      Communicator comm =
          rank.connect({{"host_id", {GetParam()[rank.rank()]}}, {"chunk_size", "1K"}});
      const auto reach = [&](int call) {
        if (rank.rank() == 2 && call == calls_before_death) ::raise(SIGKILL);
      };
      const Layer layer{300};
      const Error error = error_of([&] {
        const Mixture mixture(4, 8, 3, 40, 1);
        reach(0);
        const Routing routing = mixture.route(comm);
        const LayerArrays arrays(comm, mixture, layer, routing.rows(), Where::kHeap, Where::kXfer);
        reach(1);
        arrays.dispatch(routing.get());
        reach(2);
        arrays.combine(routing.get());
      });
      EXPECT_THAT(error, is_error(XFER_PEER_FAILED, {"rank 2"}));

      Communicator survivors = comm.shrink();
      Mixture mixture(3, 8, 3, 40, 2);
      mixture.options.placement = {0, 0, 1, 1, -1, 1, 2, 2};
      const Routing routing = mixture.route(survivors);
      EXPECT_GT(routing.missing(), 0);
      expect_as_in_one_process(survivors, mixture, routing, layer);
    };
    run_ranks(4, body, {2});
  }
}

}  // namespace
}  // namespace xfer::test
