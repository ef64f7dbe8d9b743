// The store keeps what it was given through pauses, cuts and its own load.

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <numeric>
#include <random>

#include "store/directory_process.h"
#include "store/members.h"
#include "support/labels.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

constexpr int kObjects = 100;
/// Longer than the lease of these tests.
constexpr int kOutageMs = 1500;

std::string key_of(int index) { return "object " + std::to_string(index); }

void put_all(Store& store, uint32_t replicas) {
  for (int index = 0; index < kObjects; ++index) {
    store.put(key_of(index), random_bytes(1000, index), {.replicas = replicas, .pinned = true});
  }
}

/// Those from `first` on, once that many members have joined.
void expect_all(Store& store, uint64_t members, int first = 0) {
  wait_until([&] { return store.stats().members == members; });
  int kept = 0;
  for (int index = first; index < kObjects; ++index) {
    kept += get(store, key_of(index), 1000) == random_bytes(1000, index) ? 1 : 0;
  }
  EXPECT_EQ(kept, kObjects - first);
  EXPECT_EQ(store.stats().losses, 0);
}

/// While one lives, this network namespace applies `rule` to what it sends to 127.0.0.2.
class Firewall {
 public:
  explicit Firewall(const std::string& rule) {
    nft("add table ip cut; add chain ip cut out { type filter hook output priority 0; };"
        "add rule ip cut out ip daddr 127.0.0.2 " +
        rule);
  }
  Firewall(const Firewall&) = delete;
  Firewall& operator=(const Firewall&) = delete;
  ~Firewall() { nft("delete table ip cut"); }

 private:
  static void nft(const std::string& script) {
    // NOLINTNEXTLINE(bugprone-command-processor)
    EXPECT_EQ(std::system(("PATH=$PATH:/usr/sbin:/sbin nft '" + script + "'").c_str()), 0);
  }
};

constexpr const char* kRefuse = "ip protocol tcp reject with tcp reset";

Store join_at(const std::string& address, uint64_t segment_size) {
  return Store(address, {.segment_size = segment_size, .listen = "127.0.0.1"}, {{"token", "t"}});
}

LABEL("StoreOutage", kWaits);

TEST(StoreOutage, OfItsDirectoryLosesNothing) {
  const std::string address = "127.0.0.1:" + std::to_string(free_port());
  run_ranks(1, [&](Rank&) {
    const DirectoryProcess directory(address, "1", "t");
    Store first = join_at(address, kMiB);
    const Store second = join_at(address, kMiB);
    put_all(first, 2);
    stop_process(directory.pid());
    sleep_for_ms(kOutageMs);
    ::kill(directory.pid(), SIGCONT);
    expect_all(first, 2);
  });
}

TEST(StoreOutage, OfAWholeOneProcessStoreLosesNothing) {
  run_ranks(2, [](Rank& rank) {
    if (rank.rank() == 1) {
      wait_until_stopped(rank.pid_of(0));
      sleep_for_ms(kOutageMs);
      ::kill(rank.pid_of(0), SIGCONT);
      return;
    }
    Store store("127.0.0.1:0", {.segment_size = kMiB, .serve = true}, {{"heartbeat_timeout", "1"}});
    put_all(store, 1);
    ::raise(SIGSTOP);
    sleep_for_ms(200);
    expect_all(store, 1);
  });
}

TEST(StoreOutage, OfThePathToItsDirectoryLosesNothing) {
  if (::geteuid() != 0) GTEST_SKIP() << "network namespaces need root";
  run_ranks(1, [](Rank&) {
    ASSERT_TRUE(enter_own_network());
    const DirectoryProcess directory("127.0.0.2:50051", "1", "t");
    Store first = join_at("127.0.0.2:50051", kMiB);
    const Store second = join_at("127.0.0.2:50051", kMiB);
    for (const char* const rule : {"drop", kRefuse}) {
      put_all(first, 2);
      std::optional<Firewall> firewall(rule);
      sleep_for_ms(kOutageMs);
      firewall.reset();
      expect_all(first, 2);
    }
  });
}

TEST(StoreOutage, OfThePathToManyHoldersFailsACallInTimeAndEndsWithTheCut) {
  if (::geteuid() != 0) GTEST_SKIP() << "network namespaces need root";
  run_ranks(1, [](Rank&) {
    ASSERT_TRUE(enter_own_network());
    const Config config = {{"token", "t"}, {"heartbeat_timeout", "2"}, {"transport", "tcp"}};
    Store reader("127.0.0.1:0", {.segment_size = 0, .serve = true}, config);
    std::vector<Store> holders;
    std::vector<Object> batch;
    Bytes value(10);
    for (int index = 0; index < 10; ++index) {
      holders
          .emplace_back(reader.address(), StoreOptions{.segment_size = kMiB, .listen = "127.0.0.2"},
                        config)
          .put(key_of(index), value);
      batch.push_back({key_of(index), {span_of(value)}});
    }
    std::optional<Firewall> firewall("drop");
    const auto start = std::chrono::steady_clock::now();
    reader.batch_get_into(batch);
    // Waiting for each in turn would take four leases, for each attempt.
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(8));
    EXPECT_THAT(batch, testing::Each(testing::Field(&Object::status, XFER_TIMED_OUT)));
    firewall.reset();
    for (const Object& object : batch) EXPECT_EQ(get(reader, object.key), value);
  });
}

/// The first object is removed and the second replaced, by a member that then leaves.
void change_two(const std::string& address) {
  Store passing = join_at(address, kMiB);
  passing.remove(key_of(0));
  passing.upsert(key_of(1), Bytes(10));
  passing.remove(key_of(1));
}

void expect_all_but_two(Store& holder) {
  expect_all(holder, 1, 2);
  EXPECT_FALSE(holder.exists(key_of(0)));
  EXPECT_FALSE(holder.exists(key_of(1)));
  EXPECT_EQ(holder.stats().objects, kObjects - 2);
}

TEST(StoreOutage, OfAMemberEndsWithItsDroppingWhatHasChangedAndNoMore) {
  for (const bool restarts : {false, true}) {
    const std::string address = "127.0.0.1:" + std::to_string(free_port());
    run_ranks(2, [&](Rank& rank) {
      std::optional<DirectoryProcess> directory;
      if (rank.rank() == 0) {
        Store holder = join_at(address, kMiB);
        put_all(holder, 1);
        ::raise(SIGSTOP);
        expect_all_but_two(holder);
      } else {
        directory.emplace(address, "1", "t");
        wait_until_stopped(rank.pid_of(0));
        change_two(address);
        if (restarts) directory.emplace(address, "1", "t");
        EXPECT_FALSE(join_at(address, 0).exists(key_of(2)));
        EXPECT_TRUE(restarts || join_at(address, 0).stats().losses >= kObjects - 1);
        ::kill(rank.pid_of(0), SIGCONT);
      }
      rank.meet();
    });
  }
}

TEST(StoreOutage, ThatLooksLikeItsDirectorysDeathBringsNothingBack) {
  if (::geteuid() != 0) GTEST_SKIP() << "network namespaces need root";
  run_ranks(1, [](Rank&) {
    ASSERT_TRUE(enter_own_network());
    std::optional<DirectoryProcess> directory(std::in_place, "0.0.0.0:50051", "3", "t");
    Store holder = join_at("127.0.0.2:50051", kMiB);
    put_all(holder, 1);
    std::optional<Firewall> firewall(kRefuse);
    change_two("127.0.0.1:50051");
    directory.emplace("0.0.0.0:50051", "3", "t");
    firewall.reset();
    expect_all_but_two(holder);
  });
}

TEST(StoreOutage, LeavesNoJournalOnceItsLendersHaveLeft) {
  run_ranks(1, [](Rank&) {
    const Store serving("127.0.0.1:0", {.segment_size = kMiB, .serve = true});
    const std::string end = "-" + serving.address().substr(10) + "-127.0.0.1";
    const auto journals = [&] {
      return std::ranges::count_if(
          std::filesystem::directory_iterator("/dev/shm"),
          [&](const auto& file) { return file.path().string().ends_with(end); });
    };
    // A directory that was killed in another network namespace may have had the same port.
    const auto of_others = journals();
    std::optional<Store> lender(std::in_place, serving.address(), StoreOptions{kMiB});
    EXPECT_EQ(journals(), of_others + 1);
    lender.reset();
    wait_until([&] { return journals() == of_others; });
  });
}

/// Gives `use` these keys, a thousand at a time.
void in_batches(std::span<const int> keys, std::span<std::byte> value,
                const std::function<void(std::vector<Object>&)>& use) {
  for (size_t first = 0; first < keys.size(); first += 1000) {
    std::vector<Object> batch;
    for (const int key : keys.subspan(first, std::min<size_t>(1000, keys.size() - first))) {
      batch.push_back({std::to_string(key), {span_of(value)}});
    }
    use(batch);
  }
}

TEST(StoreLoad, OfALargePutAmongSmallObjectsEvictsWhatItNeedsAndLosesNothing) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  constexpr size_t kShrink = 32;
#else
  constexpr size_t kShrink = 1;
#endif
  constexpr size_t kSmall = 1'000'000 / kShrink;
  constexpr size_t kLarge = 64 * kMiB / kShrink;
  constexpr size_t kFootprint = 192;
  run_ranks(1, [&](Rank& rank) {
    Store store =
        join_store(rank, (kSmall * kFootprint) + (kObjects * 1088), {{"heartbeat_timeout", "3"}});
    put_all(store, 1);
    std::vector<int> keys(kSmall);
    std::iota(keys.begin(), keys.end(), 0);
    Bytes value(100);
    in_batches(keys, value, [&](auto& batch) { store.batch_put_from(batch); });
    std::vector<int> read;
    std::mt19937 random(1);
    std::generate_n(std::back_inserter(read), kSmall / 3, [&] { return random() % kSmall; });
    in_batches(read, value, [&](auto& batch) { store.batch_get_into(batch); });
    ASSERT_EQ(store.stats().used_bytes, store.stats().capacity_bytes);

    const Bytes large = random_bytes(kLarge, 1);
    EXPECT_TRUE(store.put("large", large));
    EXPECT_TRUE(get(store, "large", kLarge) == large);
    expect_all(store, 1);
    const xfer_store_stats stats = store.stats();
    EXPECT_LE(stats.evictions, (kLarge / kFootprint) + 2);
    EXPECT_EQ(stats.objects, kObjects + kSmall + 1 - stats.evictions);
    size_t existing = 0;
    in_batches(keys, value, [&](auto& batch) {
      store.batch_object_size(batch);
      existing += std::ranges::count(batch, XFER_OK, &Object::status);
    });
    EXPECT_EQ(existing, kSmall - stats.evictions);
  });
}

}  // namespace
}  // namespace xfer::test
