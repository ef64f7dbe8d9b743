#include "store/directory/catalog.h"

#include <gtest/gtest.h>

#include <random>

#include "store/directory/placement.h"
#include "store/memory_journal.h"

namespace xfer::impl::store {
namespace {

constexpr int kKeys = 30;

using Shelves = std::map<SegmentRecord*, std::map<uint64_t, proto::Record>>;

struct Scene {
  SegmentRecord& add_holder(uint64_t capacity) {
    SegmentRecord& holder = catalog.add_holder(capacity);
    holder.takes_puts = true;
    return holder;
  }

  /// Returns in how many steps.
  int put(const std::string& key, uint64_t bytes, uint32_t replicas, SegmentRecord* preferred,
          size_t step) {
    for (int steps = 1;; ++steps) {
      size_t budget = step;
      auto [status, object] = placer.reserve({bytes, replicas, preferred}, budget);
      if (status == Placer::Reservation::kMade) catalog.commit(key, std::move(object), 1);
      if (status != Placer::Reservation::kEvicting) return steps;
    }
  }

  proto::Stats stats() const {
    proto::Stats stats;
    catalog.report(stats);
    return stats;
  }

  test::MemoryJournal storage;
  Journal journal{storage, 1, {}};
  Catalog catalog{journal};
  Placer placer{catalog};
};

void apply(Shelves& shelves) {
  for (auto& [holder, records] : shelves) {
    for (const SegmentRecord::Command& command : holder->commands) {
      records.erase(command.offset);
      if (command.hold) records[command.hold->offset()] = *command.hold;
    }
    holder->commands.clear();
    uint64_t end = 0;
    uint64_t used = 0;
    for (const auto& [offset, record] : records) {
      ASSERT_GE(offset, end);
      end = offset + footprint(record.bytes());
      used += footprint(record.bytes());
    }
    ASSERT_LE(end, holder->capacity);
    ASSERT_EQ(used, holder->used);
  }
}

void expect_same_when_rebuilt(Catalog& catalog, const Shelves& shelves) {
  Scene rebuilt;
  for (const auto& [holder, records] : shelves) {
    SegmentRecord& adopted = rebuilt.add_holder(holder->capacity);
    for (const auto& [offset, record] : records) rebuilt.catalog.adopt(adopted, record);
    EXPECT_EQ(adopted.commands_given(), 0);
  }
  const auto summary = [](const Object* object) {
    return object == nullptr ? std::array<uint64_t, 3>{}
                             : std::array<uint64_t, 3>{object->version, object->is_pinned ? 1U : 0U,
                                                       object->copies.size()};
  };
  for (int key = 0; key < kKeys; ++key) {
    EXPECT_EQ(summary(rebuilt.catalog.find(std::to_string(key))),
              summary(catalog.find(std::to_string(key))));
  }
}

TEST(Catalog, OrdersItsHoldersSoThatItCanBeRebuiltFromThem) {
  std::mt19937 random(1);
  Scene scene;
  Catalog& catalog = scene.catalog;
  Shelves shelves;
  std::vector<SegmentRecord*> holders;
  for (int turn = 0; turn < 3000; ++turn) {
    if (holders.size() < 3)
      shelves[holders.emplace_back(&scene.add_holder(3000 + (random() % 3000)))];
    const std::string key = std::to_string(random() % kKeys);
    const uint32_t choice = random() % 100;
    SegmentRecord* const some = holders[choice % holders.size()];
    if (choice < 2) {
      shelves.erase(some);
      std::erase(holders, some);
      catalog.set_state(*some, SegmentRecord::kGone);
      catalog.sweep(SIZE_MAX);
    } else if (choice < 15) {
      catalog.remove(key);
    } else if (choice < 30) {
      catalog.set_pinned(key, choice < 20);
    } else if (choice >= 50) {
      const uint64_t bytes = random() % 1500;
      scene.put(key, bytes, 1 + (random() % 3), some, 1);
    } else if (Object* const object = catalog.find(key)) {
      catalog.use(*object);
    }
    ASSERT_NO_FATAL_FAILURE(apply(shelves));
    if (turn % 20 == 0) expect_same_when_rebuilt(catalog, shelves);
  }
  EXPECT_GT(scene.stats().evictions(), 500);
}

TEST(Catalog, AdoptsNoValueThatHasChangedAndNothingThatOverlaps) {
  Scene earlier;
  earlier.journal.list(1, true);
  const uint64_t replaced_at = earlier.journal.record("key", 1);
  earlier.journal.sync();
  Journal journal(earlier.storage, 1, {});
  Catalog catalog(journal);
  SegmentRecord& holder = catalog.add_holder(1024);
  const auto adopt = [&](const std::string& key, uint64_t version, uint64_t offset,
                         uint64_t bytes) {
    proto::Record record;
    record.set_key(key);
    record.set_version(version);
    record.set_committed_at(version);
    record.set_offset(offset);
    record.set_bytes(bytes);
    catalog.adopt(holder, record);
  };
  adopt("key", replaced_at - 1, 0, 10);
  adopt("key", replaced_at, 128, 20);
  adopt("key", replaced_at - 2, 256, 30);
  adopt("overlaps", 4, 192, 10);
  adopt("too large", 5, 512, UINT64_MAX);
  ASSERT_NE(catalog.find("key"), nullptr);
  EXPECT_EQ(catalog.find("key")->bytes, 20);
  EXPECT_EQ(holder.used, 128);
  EXPECT_EQ(holder.commands_given(), 4);
}

TEST(Catalog, MakesRoomWhereOnlyAnObjectInConstantUseCanGiveIt) {
  constexpr uint64_t kUnmoved = SegmentRecord::kMaxMovedPin + 1;
  Scene scene;
  scene.add_holder((10 * (footprint(1) + footprint(kUnmoved))) + footprint(kGiB));
  for (int key = 0; key < 20; ++key) {
    scene.put(std::to_string(key), key % 2 == 1 ? kUnmoved : 1, 1, nullptr, 0);
    scene.catalog.set_pinned(std::to_string(key), key % 2 == 1);
  }
  scene.put("hot", kGiB, 1, nullptr, 0);
  for (int steps = 0; scene.catalog.find("hot") != nullptr; ++steps) {
    ASSERT_LT(steps, 100);
    scene.catalog.use(*scene.catalog.find("hot"));
    size_t budget = 2;
    scene.placer.reserve({kGiB}, budget);
  }
  EXPECT_EQ(scene.stats().evictions(), 1);
}

TEST(Catalog, EvictsNothingWhereLargePinnedObjectsLeaveNoWindow) {
  Scene scene;
  scene.add_holder(4 * footprint(8 * kMiB));
  for (int key = 0; key < 4; ++key) {
    scene.put(std::to_string(key), 8 * kMiB, 1, nullptr, 0);
    scene.catalog.set_pinned(std::to_string(key), key % 2 == 1);
  }
  scene.put("large", 12 * kMiB, 1, nullptr, 10);
  EXPECT_EQ(scene.catalog.find("large"), nullptr);
  EXPECT_EQ(scene.stats().evictions(), 0);
}

TEST(Catalog, EvictsNothingWhereSmallPinnedObjectsHaveNowhereToGo) {
  Scene scene;
  scene.add_holder(10 * kKiB);
  for (int key = 0; const uint64_t units : {1, 3, 2, 3, 1}) {
    scene.put(std::to_string(++key), (units * kKiB) - kHeaderBytes, 1, nullptr, 0);
    scene.catalog.set_pinned(std::to_string(key), units == 3);
  }
  scene.put("new", (3 * kKiB) - kHeaderBytes, 1, nullptr, 10);
  EXPECT_EQ(scene.stats().evictions(), 0);
}

TEST(Catalog, SparesALargeObjectThatLiesBesideTheOldest) {
  Scene scene;
  scene.add_holder(footprint(1) + footprint(100 * kMiB) + (100 * footprint(1)));
  scene.put("oldest", 1, 1, nullptr, 0);
  scene.put("large", 100 * kMiB, 1, nullptr, 0);
  for (int key = 0; key < 100; ++key) scene.put(std::to_string(key), 1, 1, nullptr, 0);
  scene.catalog.use(*scene.catalog.find("large"));
  scene.put("new", (32 * footprint(1)) - kHeaderBytes, 1, nullptr, 10);
  EXPECT_NE(scene.catalog.find("new"), nullptr);
  EXPECT_NE(scene.catalog.find("large"), nullptr);
  EXPECT_EQ(scene.stats().evictions(), 32);
}

TEST(Catalog, StaysNearlyFullUnderChurnOfMixedSizesAndPins) {
  std::mt19937 random(2);
  Scene scene;
  SegmentRecord& holder = scene.add_holder(64 * kMiB);
  uint64_t least_used = UINT64_MAX;
  for (int key = 0; key < 8000; ++key) {
    const uint64_t bytes = 1 + (random() % (uint64_t{64} << (random() % 15)));
    scene.put(std::to_string(key), bytes, 1, nullptr, 100);
    ASSERT_NE(scene.catalog.find(std::to_string(key)), nullptr) << bytes;
    if (bytes < 1000) scene.catalog.set_pinned(std::to_string(key), true);
    if (Object* const object = scene.catalog.find(std::to_string(random() % (key + 1)))) {
      scene.catalog.use(*object);
    }
    if (scene.stats().evictions() > 0) least_used = std::min(least_used, holder.used);
    holder.commands.clear();
  }
  EXPECT_GT(scene.stats().evictions(), 3000);
  EXPECT_GT(least_used, holder.capacity * 93 / 100);
}

TEST(Catalog, ListsEachKeyOnceWhileItsTablesGrow) {
  Scene scene;
  scene.add_holder(16 * kMiB);
  std::multiset<std::string> wanted;
  for (int key = 0; key < 3000; ++key) {
    scene.put(*wanted.insert("kept/" + std::to_string(key)), 1, 1, nullptr, 0);
  }
  proto::Query query;
  query.set_kind(proto::Query::LIST);
  query.set_prefix("kept/");
  std::multiset<std::string> listed;
  for (int others = 0;;) {
    proto::Response page;
    scene.catalog.list(query, page, {.step = 50, .listed_bytes = 40});
    ASSERT_LE(page.keys_size(), 5);
    listed.insert(page.keys().begin(), page.keys().end());
    if (!page.has_more()) break;
    *query.mutable_cursor() = page.cursor();
    for (int left = 10; left > 0; --left) scene.put(std::to_string(++others), 1, 1, nullptr, 0);
  }
  EXPECT_EQ(listed, wanted);
}

TEST(Catalog, EvictsAndLetsAHolderGoInBoundedSteps) {
  Scene scene;
  SegmentRecord& holder = scene.add_holder(1000 * footprint(1));
  for (int key = 0; key < 1000; ++key) scene.put(std::to_string(key), 1, 1, nullptr, 0);
  EXPECT_GE(scene.put("large", (500 * footprint(1)) - kHeaderBytes, 1, nullptr, 10), 50);
  EXPECT_EQ(scene.stats().evictions(), 500);

  scene.catalog.set_state(holder, SegmentRecord::kGone);
  EXPECT_FALSE(Catalog::is_readable(scene.catalog.find("999")));
  for (uint64_t steps = 1; !scene.catalog.is_swept(); ++steps) {
    scene.catalog.sweep(10);
    ASSERT_EQ(scene.stats().losses(), std::min<uint64_t>(10 * steps, 501));
  }
  EXPECT_EQ(scene.stats().objects(), 0);
}

}  // namespace
}  // namespace xfer::impl::store
