// Structs that begin with their size, from programs of this release, an earlier and a later one.

#include <sys/mman.h>
#include <unistd.h>
#include <xfer/endpoint.h>
#include <xfer/store.h>

#include <cstring>
#include <xfer/tensor.hpp>

#include "support/ranks.h"

namespace xfer::test {
namespace {

/// `size` bytes of a struct, with zeros past its own end. Any access beyond them faults.
template <class Struct>
class Resized {
 public:
  Resized(const Struct& start, size_t size)
      : pages_(static_cast<std::byte*>(::mmap(nullptr, 2 * kRoom, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        bytes_(pages_ + kRoom - size, size) {
    ::mprotect(pages_ + kRoom, kRoom, PROT_NONE);
    std::memcpy(bytes_.data(), &start, std::min(size, sizeof start));
    std::memcpy(bytes_.data(), &size, sizeof size);
  }
  Resized(const Resized&) = delete;
  Resized& operator=(const Resized&) = delete;
  ~Resized() { ::munmap(pages_, 2 * kRoom); }

  Struct* get() const { return reinterpret_cast<Struct*>(bytes_.data()); }
  std::span<std::byte> bytes() const { return bytes_; }

 private:
  static constexpr size_t kRoom = 65536;

  std::byte* pages_;
  std::span<std::byte> bytes_;
};

/// `sizes` are shorter ones that `call` must take too.
template <class Struct, class Call>
void expect_input(const Struct& start, std::initializer_list<size_t> sizes, Call call) {
  for (const size_t size : sizes) {
    EXPECT_THAT(error_of(call(Resized(start, size).get())), is_error(XFER_OK)) << size;
  }
  const Resized longer(start, sizeof start + 8);
  EXPECT_THAT(error_of(call(longer.get())), is_error(XFER_OK));
  longer.bytes().back() = std::byte{0x80};
  EXPECT_THAT(error_of(call(longer.get())), is_error(XFER_UNSUPPORTED, {"sets a field"}));
  // Never set, or cut within a field.
  for (const size_t size : {size_t{0}, sizeof(size_t), sizeof start - 1, SIZE_MAX}) {
    Struct wrong = start;
    wrong.size = size;
    EXPECT_THAT(error_of(call(&wrong)), is_error(XFER_INVALID_ARGUMENT, {"_INIT"})) << size;
  }
}

/// Likewise. `holds` is asked of what was filled in, and may look at the first two fields.
template <class Struct, class Call, class Holds>
void expect_output(const Struct& start, std::initializer_list<size_t> sizes, Call call,
                   Holds holds) {
  const auto expect_filled = [&](const Resized<Struct>& output) {
    ASSERT_THAT(error_of(call(output.get())), is_error(XFER_OK));
    Struct filled{};
    const size_t common = std::min(output.bytes().size(), sizeof filled);
    std::memcpy(&filled, output.get(), common);
    EXPECT_EQ(filled.size, common);
    EXPECT_TRUE(holds(filled)) << common;
  };
  for (const size_t size : sizes) expect_filled({start, size});
  const Resized longer(start, sizeof start + 8);
  std::ranges::fill(longer.bytes().last(8), std::byte{7});
  expect_filled(longer);
  EXPECT_THAT(longer.bytes().last(8), testing::Each(std::byte{7}));
  Struct unset{};
  EXPECT_THAT(error_of(call(&unset)), is_error(XFER_INVALID_ARGUMENT, {"_INIT"}));
}

// In each list of sizes below, the last is that of release 0.1, and must stay as a number: it is
// what programs go on passing once the struct has grown. A release that grows it adds its own.

TEST(SizedStructs, OfCommunicatorsAndCompression) {
  run_connected(1, [](Communicator& comm) {
    std::vector<float> values(128, 127);
    std::vector<int8_t> codes(128);
    float scale = 0;
    const xfer_compression how = XFER_COMPRESSION_INIT;
    expect_input(how, {24, 40, 56}, [&](const xfer_compression* given) {
      return xfer_quantize(values.data(), codes.data(), &scale, 128, XFER_FP32, given, nullptr);
    });
    expect_input(how, {24, 40, 56}, [&](const xfer_compression* given) {
      return xfer_dequantize(codes.data(), &scale, values.data(), 128, XFER_FP32, given, nullptr);
    });
    expect_input(how, {24, 40, 56}, [&](const xfer_compression* given) {
      return xfer_compressed_all_reduce(values.data(), values.data(), 128, XFER_FP32, XFER_SUM,
                                        given, comm.get(), nullptr);
    });
    EXPECT_THAT(codes, testing::Each(127));
    EXPECT_THAT(values, testing::Each(127));

    expect_output(
        xfer_peer XFER_PEER_INIT, {16, 32},
        [&](xfer_peer* peer) { return xfer_comm_peer(comm.get(), 0, peer); },
        [](const xfer_peer& peer) { return peer.host != nullptr; });
    Communicator successor = comm.shrink();
    expect_output(
        xfer_error XFER_ERROR_INIT, {16, 32},
        [&](xfer_error* error) { return xfer_comm_error(comm.get(), error); },
        [](const xfer_error& error) { return error.status == XFER_ABORTED; });
    expect_output(
        xfer_origin XFER_ORIGIN_INIT, {16, 40},
        [&](xfer_origin* origin) { return xfer_comm_origin(successor.get(), origin); },
        [](const xfer_origin& origin) { return origin.epoch == 1; });
  });
}

TEST(SizedStructs, OfTheStore) {
  run_ranks(1, [](Rank&) {
    xfer_store_options options = XFER_STORE_OPTIONS_INIT;
    options.segment_size = options.local_buffer = 2 << 20;
    options.serve = 1;
    expect_input(options, {32, 40}, [](const xfer_store_options* given) {
      xfer_store* store = nullptr;
      const xfer_status status = xfer_store_open(&store, "127.0.0.1:0", given, nullptr);
      xfer_store_close(store);
      return status;
    });
    xfer_store* store = nullptr;
    check(xfer_store_open(&store, "127.0.0.1:0", &options, nullptr));
    expect_input(xfer_put_options XFER_PUT_OPTIONS_INIT, {16}, [&](const xfer_put_options* given) {
      return xfer_store_upsert(store, "key", "value", 5, given);
    });
    expect_output(
        xfer_store_stats XFER_STORE_STATS_INIT, {16, 88, 104},
        [&](xfer_store_stats* stats) { return xfer_store_get_stats(store, stats); },
        [](const xfer_store_stats& stats) { return stats.members == 1; });
    xfer_store_close(store);
  });
}

TEST(SizedStructs, OfOneSidedAccess) {
  run_ranks(1, [](Rank&) {
    Endpoint owner("127.0.0.1:0");
    Endpoint guest;
    std::vector<int> exposed = {7};
    const Tensor remote = guest.attach(owner.expose(Tensor(exposed)));
    expect_output(
        xfer_tensor_info XFER_TENSOR_INFO_INIT, {16, 168},
        [&](xfer_tensor_info* info) { return xfer_tensor_describe(remote.get(), info); },
        [](const xfer_tensor_info& info) { return info.type == XFER_INT32; });
    int copy = 0;
    expect_input(xfer_request_options XFER_REQUEST_OPTIONS_INIT, {16, 32},
                 [&](const xfer_request_options* given) {
                   return xfer_tensor_clone(remote.get(), &copy, sizeof copy, given, nullptr);
                 });
    EXPECT_EQ(copy, 7);

    const auto take = [&](xfer_notification* notification) {
      int found = 0;
      remote.clone(std::span(&copy, 1), {.notification = "done"});
      return xfer_endpoint_notification(owner.get(), 60, notification, &found);
    };
    const xfer_notification empty = XFER_NOTIFICATION_INIT;
    expect_output(empty, {4112}, take,
                  [](const xfer_notification& taken) { return taken.bytes == 4; });
    EXPECT_THAT(error_of(take(Resized(empty, 16).get())), is_error(XFER_INVALID_ARGUMENT));
  });
}

}  // namespace
}  // namespace xfer::test
