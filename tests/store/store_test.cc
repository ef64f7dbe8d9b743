#include "store/directory/directory_server.h"
#include "store/members.h"
#include "support/labels.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

using Objects = OnTransport;
INSTANTIATE_TEST_SUITE_P(On, Objects, testing::ValuesIn(kTransports), kNameOfTransport);

std::vector<xfer_status> statuses(const std::vector<Object>& objects) {
  std::vector<xfer_status> all;
  all.reserve(objects.size());
  for (const Object& object : objects) all.push_back(object.status);
  return all;
}

LABEL("Objects.AreGatheredAndScatteredInAllKindsOfMemory", kAnyDevice);
LABEL("Objects/fabric", kLong);

TEST_P(Objects, AreGatheredAndScatteredInAllKindsOfMemory) {
  run_ranks(3, [](Rank& rank) {
    Store store = join_store(rank, rank.rank() == 2 ? 0 : 32 * kMiB, config());
    const auto key = [](int owner, Where where) {
      return std::to_string(owner) + static_cast<char>('a' + static_cast<int>(where));
    };
    const auto value = [](int owner, Where where) {
      return random_bytes(kMiB + 77, (10 * owner) + static_cast<int>(where));
    };
    for (const Where where : kEverywhere) {
      const Bytes bytes = value(rank.rank(), where);
      const Placed most(Bytes(bytes.begin() + 100, bytes.end()), where);
      std::vector<Object> batch = {{key(rank.rank(), where),
                                    {span_of(std::span(bytes).first(100)),
                                     span_of(most.span().first(5)),
                                     {nullptr, 0},
                                     span_of(most.span().subspan(5))}}};
      store.batch_put_from(batch);
      EXPECT_EQ(batch[0].status, XFER_OK);
    }
    rank.meet();
    for (const Where where : kEverywhere) {
      const int owner = (rank.rank() + 1) % 3;
      std::vector<Object> batch;
      std::vector<Placed> buffers;
      for (const Where origin : kEverywhere) {
        const auto span = buffers.emplace_back(Bytes(kMiB + 100), where).span();
        batch.push_back({key(owner, origin),
                         {span_of(span.subspan(1000, kMiB - 900)), span_of(span.first(1000))}});
      }
      store.batch_get_into(batch);
      for (size_t at = 0; at < batch.size(); ++at) {
        EXPECT_EQ(batch[at].bytes, kMiB + 77);
        Bytes expected = value(owner, kEverywhere[at]);
        expected.resize(kMiB + 100);
        std::ranges::rotate(expected, expected.end() - 1000);
        EXPECT_TRUE(buffers[at].read() == expected) << static_cast<int>(where) << " from " << at;
      }
    }
    rank.meet();
  });
}

LABEL("Objects.WithAReplicaOutliveTheirHolder", kWaits);
TEST_P(Objects, WithAReplicaOutliveTheirHolder) {
  run_ranks(3,
            [](Rank& rank) {
              Store store = join_store(rank, 4 * kMiB, config());
              const Bytes value = random_bytes(kMiB, 1);
              if (rank.rank() == 2) {
                store.put("single", value);
                store.put("double", value, {.replicas = 2});
                EXPECT_THAT(error_of([&] { store.put("too many", value, {.replicas = 4}); }),
                            is_error(XFER_STORE_FULL, {"fewer than 4 members"}));
              }
              rank.meet();
              EXPECT_EQ(get(store, "single"), value);
              rank.meet();
              if (rank.rank() == 2) sleep_for_ms(100'000);
              if (rank.rank() == 0) kill_process(rank.pid_of(2));
              wait_until([&] {
                EXPECT_TRUE(get(store, "double") == value);
                return !get(store, "single");
              });
              wait_until([&] { return store.stats().losses == 1; });
              if (rank.rank() == 0) wait_until([&] { return store.stats().members == 1; });
            },
            {2});
}

LABEL("Store.KeepsReplacesAndRemovesValues", kThreads);
TEST(Store, KeepsReplacesAndRemovesValues) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    const Bytes first = random_bytes(1000, 1);
    const Bytes second = random_bytes(10, 2);
    EXPECT_EQ(get(store, "key"), std::nullopt);
    EXPECT_TRUE(store.put("key", first));
    EXPECT_FALSE(store.put("key", second));
    EXPECT_EQ(get(store, "key"), first);
    store.upsert("key", second);
    EXPECT_EQ(store.object_size("key"), 10);
    EXPECT_EQ(get(store, "key"), second);
    store.upsert("empty", Bytes());
    EXPECT_EQ(get(store, "empty", 0), Bytes());
    EXPECT_TRUE(store.remove("key"));
    EXPECT_FALSE(store.remove("key"));
    int exists = 1;
    check(xfer_store_exists(store.get(), "key", &exists));
    EXPECT_EQ(exists, 0);
    const xfer_store_stats stats = store.stats();
    EXPECT_THAT((std::array{stats.objects, stats.used_bytes, stats.hits, stats.misses, stats.puts}),
                testing::ElementsAre(1, 64, 3, 1, 3));
  });
}

TEST(Store, GivesEachFailureItsOwnError) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    const std::string longest(XFER_MAX_KEY, 'k');
    Bytes bytes(100);
    Bytes huge(kMiB);
    std::vector<Object> batch = {{longest, {span_of(bytes)}},
                                 {longest + 'k', {span_of(bytes)}},
                                 {"", {span_of(bytes)}},
                                 {"huge", {span_of(huge)}},
                                 {longest, {span_of(bytes)}}};
    store.batch_put_from(batch);
    EXPECT_THAT(xfer_last_error(), testing::HasSubstr("longer than 1024 bytes"));
    EXPECT_EQ(statuses(batch), (std::vector{XFER_OK, XFER_KEY_TOO_LONG, XFER_INVALID_ARGUMENT,
                                            XFER_STORE_FULL, XFER_EXISTS}));
    batch[4].spans[0].bytes = 99;
    store.batch_get_into(batch);
    EXPECT_EQ(statuses(batch), (std::vector{XFER_OK, XFER_KEY_TOO_LONG, XFER_INVALID_ARGUMENT,
                                            XFER_NOT_FOUND, XFER_BUFFER_TOO_SMALL}));
    EXPECT_EQ(batch[4].bytes, 100);
    EXPECT_THAT(error_of([&] { store.put("huge", huge); }),
                is_error(XFER_STORE_FULL, {"'huge'", "1 MiB"}));
    EXPECT_THAT(error_of([&] { store.put("a", bytes, {.replicas = 0}); }),
                is_error(XFER_INVALID_ARGUMENT, {"1 to 16"}));
    EXPECT_THAT(error_of([&] { store.put(std::string("a\0b", 3), huge); }),
                is_error(XFER_STORE_FULL, {"'a\\x00b'"}));
    EXPECT_EQ(store.stats().used_bytes, 192);
  });
}

LABEL("Store.EvictsTheLeastRecentlyUsedThatIsNotPinned", kThreads);
TEST(Store, EvictsTheLeastRecentlyUsedThatIsNotPinned) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    const Bytes value(share_of(kMiB, 4));
    const auto present = [&] {
      std::string keys;
      for (const char key : std::string("abcdefg"))
        keys += store.exists({key}) ? std::string{key} : "";
      return keys;
    };
    store.put("a", value, {.pinned = true});
    for (const char* const key : {"b", "c", "d"}) store.put(key, value);
    get(store, "b");
    store.put("e", value);
    EXPECT_EQ(present(), "abde");
    EXPECT_TRUE(store.set_pinned("d", true));
    // The two pinned ones leave too little, so nothing is evicted in vain.
    EXPECT_THAT(error_of([&] { store.put("f", Bytes(kMiB / 2)); }), is_error(XFER_STORE_FULL));
    EXPECT_EQ(present(), "abde");
    store.put("f", Bytes(share_of(kMiB, 2)), {.pinned = true});
    EXPECT_THAT(error_of([&] { store.put("g", value); }), is_error(XFER_STORE_FULL));
    store.set_pinned("a", false);
    store.put("g", value);
    EXPECT_EQ(present(), "dfg");
    EXPECT_EQ(store.stats().evictions, 4);
    EXPECT_EQ(store.stats().pinned_bytes, 3 * kMiB / 4);
  });
}

LABEL("Store.EvictsLittleMoreThanALargeObjectNeeds", kThreads);
TEST(Store, EvictsLittleMoreThanALargeObjectNeeds) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    Bytes small(share_of(kMiB, 256));
    for (int key = 0; key < 256; ++key) store.put(std::to_string(key), small);
    for (int turn = 0; turn < 256; ++turn) store.get_into(std::to_string(turn * 101 % 256), small);
    store.put("large", Bytes(share_of(kMiB, 16)));
    EXPECT_EQ(store.stats().evictions, 16);
    for (int turn = 0; turn < 256; ++turn) {
      EXPECT_EQ(store.exists(std::to_string(turn * 101 % 256)), turn >= 16) << turn;
    }
  });
}

TEST_P(Objects, ThatAreSmallAndPinnedAreMovedForALargeOne) {
  run_ranks(2, [](Rank& rank) {
    constexpr int kPins = 64;
    Store store = join_store(rank, rank.rank() == 0 ? kPins * (256 * kKiB) : 0, config());
    if (rank.rank() == 1) {
      for (int key = 0; key < kPins; ++key) {
        const std::string name = std::to_string(key);
        store.put("pin " + name, random_bytes(64, key), {.pinned = key % 2 == 0});
        store.set_pinned("pin " + name, true);
        store.put("filler " + name, random_bytes(255 * kKiB, key));
      }
      for (const size_t bytes : {512 * kKiB, 2 * kMiB, 15 * kMiB}) {
        const Bytes value = random_bytes(bytes, 1);
        store.upsert("large", value);
        EXPECT_TRUE(get(store, "large", bytes) == value);
        EXPECT_GT(store.stats().used_bytes, store.stats().capacity_bytes * 9 / 10);
      }
    }
    rank.meet();
    for (int key = 0; key < kPins; ++key) {
      EXPECT_EQ(get(store, "pin " + std::to_string(key), 64), random_bytes(64, key));
      const std::optional<Bytes> filler = get(store, "filler " + std::to_string(key));
      EXPECT_TRUE(!filler || filler == random_bytes(255 * kKiB, key));
    }
    rank.meet();
  });
}

TEST(Store, ListsAndRemovesByPrefix) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, 4 * kMiB);
    const std::string odd("a\0\xff", 3);
    for (const char* const key : {"b/2", "a", "b/1", "b"}) store.put(key, odd, {.pinned = true});
    store.put(odd, odd);
    EXPECT_THAT(store.keys(), testing::ElementsAre("a", odd, "b", "b/1", "b/2"));
    EXPECT_THAT(store.keys(odd.substr(0, 2)), testing::ElementsAre(odd));
    EXPECT_EQ(store.remove_prefix("b/"), 2);
    EXPECT_EQ(store.remove_prefix("b/"), 0);
    EXPECT_THAT(error_of([&] { store.remove_prefix(""); }),
                is_error(XFER_INVALID_ARGUMENT, {"empty"}));
    EXPECT_THAT(error_of([&] { store.keys(std::string(2000, 'k')); }), is_error(XFER_KEY_TOO_LONG));

    // Together they are longer than any message.
    std::vector<Object> batch;
    batch.reserve(5000);
    for (int key = 0; key < 5000; ++key)
      batch.push_back({std::string(1000, 'k') + std::to_string(key)});
    store.batch_put_from(batch);
    EXPECT_EQ(store.keys("k").size(), batch.size());
    EXPECT_EQ(store.clear(), batch.size() + 3);
    EXPECT_EQ(store.stats().used_bytes, 0);
  });
}

LABEL("Store.RunsAsynchronousBatchesInOrderAndEndsThemBeforeItCloses", kThreads);
TEST(Store, RunsAsynchronousBatchesInOrderAndEndsThemBeforeItCloses) {
  run_ranks(1, [](Rank& rank) {
    Store holder = join_store(rank, kMiB);
    std::vector<std::array<int, 1>> values(100);
    std::vector<std::vector<Object>> batches;
    std::vector<BatchRequest> requests;
    {
      Store store(holder.address(), {.segment_size = 0});
      for (int turn = 0; auto& value : values) {
        value[0] = turn++;
        batches.push_back({{"key", {span_of(value)}}, {"", {}}});
        requests.push_back(store.batch_upsert_from_async(batches.back()));
      }
      EXPECT_THAT(error_of([&] { store.batch_put_from_async(batches[0], {.replicas = 0}).wait(); }),
                  is_error(XFER_INVALID_ARGUMENT));
    }
    EXPECT_TRUE(requests.back().wait_for(0));
    EXPECT_EQ(statuses(batches.back()), (std::vector{XFER_OK, XFER_INVALID_ARGUMENT}));

    std::array<int, 1> got{};
    std::vector<Object> batch = {{"key", {span_of(got)}}, {"other", {span_of(got)}}};
    holder.batch_get_into_async(batch).wait();
    EXPECT_EQ(statuses(batch), (std::vector{XFER_OK, XFER_NOT_FOUND}));
    EXPECT_EQ(got, values.back());
    holder.batch_put_from_async(batch).wait();
    EXPECT_EQ(statuses(batch), (std::vector{XFER_EXISTS, XFER_OK}));
  });
}

TEST(Store, IsNotFullOfPutsThatAreUnderWay) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    const Bytes value(300 * kKiB);
    std::vector<Object> batch;
    for (const char* const key : {"a", "b", "c", "d", "e"})
      batch.push_back({key, {span_of(value)}});
    store.batch_put_from(batch);
    EXPECT_THAT(statuses(batch), testing::Each(XFER_OK));
    EXPECT_TRUE(store.exists("e"));
  });
}

TEST(Store, HasCallsOnOneObjectInC) {
  run_ranks(1, [](Rank& rank) {
    const Store owner = join_store(rank, kMiB);
    xfer_store* const store = owner.get();
    std::string got = "....";
    uint64_t bytes = 0;
    EXPECT_EQ(xfer_store_put(store, "key", "one", 3, nullptr), XFER_OK);
    EXPECT_EQ(xfer_store_put(store, "key", "two", 3, nullptr), XFER_EXISTS);
    EXPECT_EQ(xfer_store_get_into(store, "key", got.data(), 4, &bytes), XFER_OK);
    EXPECT_EQ(got, "one.");
    EXPECT_EQ(xfer_store_upsert(store, "key", "three", 5, nullptr), XFER_OK);
    EXPECT_EQ(xfer_store_set_pinned(store, "key", 1), XFER_OK);
    EXPECT_EQ(xfer_store_object_size(store, "key", &bytes), XFER_OK);
    EXPECT_EQ(bytes, 5);
    EXPECT_EQ(xfer_store_remove(store, "key"), XFER_OK);
    EXPECT_EQ(xfer_store_get_into(store, "key", nullptr, 0, nullptr), XFER_NOT_FOUND);
    EXPECT_EQ(xfer_store_remove(store, std::string(5000, 'k').c_str()), XFER_KEY_TOO_LONG);
    EXPECT_EQ(xfer_store_remove(store, nullptr), XFER_INVALID_ARGUMENT);
  });
}

TEST(Store, GetsObjectsOfUnknownSizesIntoAllocatedBuffers) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    store.put("a", std::string("first"));
    store.put("c", std::string("refused"));
    std::array<xfer_object, 3> objects = {{{"a", 1}, {"b", 1}, {"c", 1}}};
    std::string value;
    const auto allocate = [](size_t index, uint64_t bytes, void* into) -> void* {
      return index == 0 ? static_cast<std::string*>(into)->assign(bytes, '.').data() : nullptr;
    };
    check(xfer_store_batch_get(store.get(), objects.data(), objects.size(), allocate, &value));
    EXPECT_EQ(value, "first");
    EXPECT_THAT((std::array{objects[0].status, objects[1].status, objects[2].status}),
                testing::ElementsAre(XFER_OK, XFER_NOT_FOUND, XFER_OUT_OF_MEMORY));
  });
}

TEST(Store, TakesBatchesOfAnyLength) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    std::vector<int> values(3000);
    std::vector<Object> batch;
    for (int index = 0; int& value : values) {
      value = index++;
      batch.push_back({std::to_string(value), {{&value, sizeof value}}});
    }
    store.batch_put_from(batch);
    const std::vector<int> expected = values;
    std::ranges::fill(values, -1);
    store.batch_get_into(batch);
    EXPECT_EQ(values, expected);
    store.batch_remove(batch);
    EXPECT_THAT(statuses(batch), testing::Each(XFER_OK));
    EXPECT_EQ(store.stats().used_bytes, 0);
  });
}

TEST(Store, OnLoopbackWithoutATokenAdmitsOnlyTheSameUser) {
  const impl::Address loopback = impl::resolve({"127.0.0.1", 1}).front();
  impl::Settings settings;
  for (const bool is_required : {true, false}) {
    settings.require_token = is_required;
    EXPECT_TRUE(impl::store::credentials_for(loopback, settings).same_user) << is_required;
  }
  settings.token = "right";
  EXPECT_FALSE(impl::store::credentials_for(loopback, settings).same_user);
}

TEST(Store, AdmitsByItsTokenAlone) {
  run_ranks(1, [](Rank& rank) {
    const Store store = join_store(rank, kMiB, {{"token", "right"}});
    EXPECT_THAT(listening_addresses(), testing::Each(testing::StartsWith("127.0.0.1:")));
    const auto join = [](const std::string& address, const Config& config, bool serve = false) {
      return error_of([&] { Store(address, {.segment_size = 0, .serve = serve}, config); });
    };
    EXPECT_THAT(join(store.address(), {{"token", "right"}}), is_error(XFER_OK));
    EXPECT_THAT(join(store.address(), {{"token", "wrong"}}),
                is_error(XFER_MISMATCH, {"XFER_TOKEN"}));
    EXPECT_THAT(join(store.address(), {}), is_error(XFER_MISMATCH, {"XFER_TOKEN"}));
    EXPECT_THAT(join("0.0.0.0:0", {}, true), is_error(XFER_INVALID_ARGUMENT, {"Set XFER_TOKEN"}));
    EXPECT_THAT(join("127.0.0.1:" + std::to_string(free_port()), {{"timeout", "0.1"}}),
                is_error(XFER_TIMED_OUT, {"out of reach"}));
  });
}

}  // namespace
}  // namespace xfer::test
