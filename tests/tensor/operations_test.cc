#include <cstring>
#include <numeric>

#include "support/labels.h"
#include "tensor/peers.h"

namespace xfer::test {
namespace {

using Tiles = OnTransport;
INSTANTIATE_TEST_SUITE_P(On, Tiles, testing::ValuesIn(kTransports), kNameOfTransport);

/// Values in some kind of memory.
template <class T>
class Values {
 public:
  Values(const std::vector<T>& values, Where where, Shape shape)
      : placed_(as_bytes(values), where), shape_(std::move(shape)) {}
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;
  /// The library's thread may still be in the system call that sent the last reply.
  ~Values() {
    if (endpoint_ != nullptr) xfer_endpoint_revoke(endpoint_->get(), &handle_, 10);
  }

  xfer_handle expose(Endpoint& endpoint) const {
    endpoint_ = &endpoint;
    return handle_ = endpoint.expose(tensor(), true);
  }

  Tensor tensor() const { return {placed_.data(), DtypeOf<T>::value, shape_}; }
  std::span<std::byte> span() const { return placed_.span(); }
  void write(const std::vector<T>& values) const { placed_.write(as_bytes(values)); }
  std::vector<T> read() const {
    const Bytes bytes = placed_.read();
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

 private:
  static Bytes as_bytes(const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    return {bytes.begin(), bytes.end()};
  }

  Placed placed_;
  Shape shape_;
  mutable Endpoint* endpoint_ = nullptr;
  mutable xfer_handle handle_{};
};

std::vector<float> counting(size_t count, float first = 0) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

/// Rank 0 owns, and rank 1 is its guest.
struct Scene {
  template <class T>
  Tensor share(const Values<T>& values) {
    return endpoint.attach(broadcast(rank, values.expose(endpoint)));
  }
  bool is_guest() const { return rank.rank() == 1; }

  Rank& rank;
  Endpoint& endpoint;
  Where near;
  Where far;
};

void on_each_schema(const Config& config, const std::function<void(Scene)>& body) {
  run_ranks(2, [&](Rank& rank) {
    Endpoint endpoint("", config);
    for (const Where near : kEverywhere) {
      for (const Where far : kEverywhere) {
        SCOPED_TRACE(testing::Message()
                     << "from " << static_cast<int>(near) << " to " << static_cast<int>(far));
        body({rank, endpoint, near, far});
      }
    }
    rank.meet();
  });
}

LABEL("Tiles", kAnyDevice);
LABEL("Tiles/fabric", kLong);

TEST_P(Tiles, IndexPutSetsRows) {
  on_each_schema(config(), [](Scene scene) {
    const Values<int32_t> target(std::vector(16, -1), scene.far, {8, 2});
    const Tensor remote = scene.share(target);
    if (scene.is_guest()) {
      const Values<int32_t> ones(std::vector(8, 1), scene.near, {4, 2});
      const Values<int32_t> rows({6, 0, -5, 4}, scene.near, {4});
      const Values<int64_t> wrong({1, 2, 8, 5}, scene.near, {4});
      remote.index_put({rows.tensor()}, ones.tensor());
      EXPECT_THAT(error_of([&] { remote.index_put({wrong.tensor()}, ones.tensor()); }),
                  is_error(XFER_OUT_OF_RANGE, {"index 8", "length 8"}));
      const Values<int64_t> asked({3, 1, 3, -1}, scene.near, {4});
      remote.index_select({asked.tensor()}, ones.span());
      EXPECT_EQ(ones.read(), (std::vector{1, 1, -1, -1, 1, 1, -1, -1}));
    }
    scene.rank.meet();
    if (scene.is_guest()) return;
    EXPECT_EQ(target.read(), (std::vector{1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, 1, 1, -1, -1}));
  });
}

TEST_P(Tiles, AreViewedReshapedClonedAndAssembled) {
  on_each_schema(config(), [](Scene scene) {
    constexpr size_t kTile = size_t{64} * 64;
    const Values<float> input(counting(12 * kTile), scene.far, {3, 4, 64, 64});
    const Values<float> output(std::vector<float>(12 * kTile), scene.far, {3, 4, kTile});
    const Tensor from = scene.share(input);
    const Tensor to = scene.share(output);
    const Values<float> tile(counting(kTile), scene.near, {1, 1, 64, 64});
    const Values<float> flat(counting(kTile), scene.near, {1, 1, kTile});
    for (uint64_t index = 0; index < 12 && scene.is_guest(); ++index) {
      from.view({1, 1, 64, 64}, {index / 4, index % 4, 0, 0}).clone(tile.span());
      std::vector<float> values = tile.read();
      for (float& value : values) value += 1;
      tile.write(values);
      tile.tensor().reshape({1, 1, kTile}).clone(flat.span());
      to.assemble(flat.tensor(), {index / 4, index % 4, 0});
    }
    scene.rank.meet();
    EXPECT_TRUE(scene.is_guest() || output.read() == counting(12 * kTile, 1));
  });
}

TEST_P(Tiles, ThatOverhangReadZerosAndWriteTheirValidPartAlone) {
  on_each_schema(config(), [](Scene scene) {
    const Values<float> matrix(counting(12, 1), scene.far, {3, 4});
    const Tensor remote = scene.share(matrix);
    if (scene.is_guest()) {
      const Values<float> tile(counting(6, 100), scene.near, {2, 3});
      remote.assemble(tile.tensor(), {2, 2});
      remote.assemble(tile.tensor().view({2, 3}, {0, 0}, Shape{1, 1}), {0, 0});
      remote.view({2, 3}, {1, 2}).clone(tile.span());
      EXPECT_EQ(tile.read(), (std::vector<float>{7, 8, 0, 100, 101, 0}));
      remote.view({2, 3}, {0, 0}, Shape{1, 2}).reshape({6}).clone(tile.span());
      EXPECT_EQ(tile.read(), (std::vector<float>{100, 2, 0, 0, 0, 0}));
      EXPECT_THAT(error_of([&] { remote.view({2, 3}, {1, 2}, Shape{2, 3}); }),
                  is_error(XFER_OUT_OF_RANGE));
      EXPECT_THAT(error_of([&] { remote.assemble(tile.tensor(), {4, 0}); }),
                  is_error(XFER_OUT_OF_RANGE));
    }
    scene.rank.meet();
    if (scene.is_guest()) return;
    EXPECT_EQ(matrix.read(), (std::vector<float>{100, 2, 3, 4, 5, 6, 7, 8, 9, 10, 100, 101}));
  });
}

TEST_P(Tiles, OfManyStepsAreTransposedOnTheWay) {
  on_each_schema(config(), [](Scene scene) {
    constexpr int64_t kSide = 600;
    const Values<float> matrix(counting(kSide * kSide), scene.far, {kSide, kSide});
    const Tensor remote = scene.share(matrix);
    if (scene.is_guest()) {
      const Values<float> copy(std::vector<float>(kSide * kSide), scene.near, {kSide, kSide});
      const Tensor transposed(copy.span().data(), XFER_FP32, {kSide, kSide}, {1, kSide});
      transposed.assemble(remote, {0, 0});
      remote.assemble(copy.tensor(), {0, 0});
    }
    scene.rank.meet();
    const std::vector<float> values = matrix.read();
    for (int64_t at = 0; at < kSide * kSide && !scene.is_guest(); ++at) {
      ASSERT_EQ(values[at], (at % kSide * kSide) + (at / kSide));
    }
  });
}

TEST_P(Tiles, AccumulateFromSeveralWritersAtOnce) {
  run_ranks(3, [](Rank& rank) {
    constexpr int kTurns = 100;
    constexpr size_t kWidth = 2000;
    Endpoint endpoint("", config());
    for (const Where where : kEverywhere) {
      const Values<int64_t> sums(std::vector<int64_t>(2 * kWidth), where, {2, kWidth});
      const xfer_handle handle = broadcast(rank, endpoint.expose(sums.tensor(), true));
      const Tensor target = rank.rank() == 0 ? sums.tensor() : endpoint.attach(handle);
      const std::vector rows = {0, 1, 0, 0};
      const Values<int64_t> amount({1 + rank.rank()}, kEverywhere[rank.rank()], {});
      rank.meet();
      for (int turn = 0; turn < kTurns; ++turn)
        target.index_put({Tensor(rows)}, amount.tensor(), true);
      rank.meet();
      std::vector<int64_t> expected(kWidth, int64_t{3} * 6 * kTurns);
      expected.resize(2 * kWidth, int64_t{6} * kTurns);
      EXPECT_TRUE(rank.rank() != 0 || sums.read() == expected);
    }
  });
}

TEST(Tensors, WithGapsExposeNothingInThem) {
  run_ranks(1, [](Rank&) {
    Endpoint endpoint;
    std::vector<int> matrix = {1, 2, 3, 4, 5, 6};
    const Tensor column =
        endpoint.attach(endpoint.expose(Tensor(matrix, {3, 2}).view({4, 1}, {0, 1}), true));
    std::vector<int> values = {7, 8, 9, 10};
    EXPECT_THAT(error_of([&] { column.write(values, std::array{xfer_piece{0, 4, 4}}); }),
                is_error(XFER_INVALID_ARGUMENT, {"contiguous"}));
    EXPECT_EQ(column.valid_shape(), (Shape{3, 1}));
    column.assemble(Tensor(values, {2, 2}), {2, 0});
    EXPECT_EQ(matrix, (std::vector{1, 2, 3, 4, 5, 7}));
  });
}

TEST(Tensors, RefuseWhatIsWrongOrTooLarge) {
  run_ranks(1, [](Rank&) {
    std::vector<int> values(6);
    std::vector<float> floats(6);
    const Tensor matrix(values, {2, 3});
    const auto is_refused = [](const std::function<void()>& call, const std::string& text) {
      EXPECT_THAT(error_of(call), is_error(XFER_INVALID_ARGUMENT, {text}));
    };
    is_refused([&] { Tensor(values.data(), XFER_INT32, Shape(9, 1)); }, "at most 8 axes");
    is_refused([&] { Tensor(values.data(), XFER_INT32, {1U << 30, 1U << 30}); }, "2^56");
    is_refused([&] { Tensor(values.data(), XFER_INT32, {2}, {INT64_MIN}); }, "2^56");
    is_refused([&] { Tensor(values.data(), XFER_INT4, {2}); }, "8 bits");
    is_refused([&] { Tensor(nullptr, XFER_INT32, {2}); }, "null");
    is_refused([&] { matrix.reshape({5}); }, "has 5 elements");
    is_refused([&] { matrix.view({2}, {0}); }, "2 axes");
    is_refused([&] { matrix.view({2, 2}, {0, 0}).reshape({4}).view({1}, {0}); }, "clone it first");
    is_refused([&] { matrix.assemble(Tensor(floats, {2, 3}), {0, 0}); }, "fp32");
    is_refused([&] { matrix.index_put({Tensor(floats)}, matrix); }, "type of index");
    is_refused([&] { matrix.index_put({Tensor(values)}, matrix); }, "does not broadcast");
    is_refused([&] { matrix.clone(values); }, "overlaps");
    is_refused([&] { Tensor(values.data(), XFER_INT32, {2, 3}, {0, 1}).assemble(matrix, {0, 0}); },
               "share memory");
    floats.pop_back();
    EXPECT_THAT(error_of([&] { matrix.clone(floats); }), is_error(XFER_BUFFER_TOO_SMALL));
    const Tensor zeros(values.data(), XFER_INT32, {1 << 25, 1}, {0, 0});
    EXPECT_THAT(error_of([&] { matrix.index_select({zeros, zeros.reshape({1 << 25})}, floats); }),
                is_error(XFER_OUT_OF_MEMORY));
  });
}

}  // namespace
}  // namespace xfer::test
