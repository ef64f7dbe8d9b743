#include "store/catalog.h"

#include <gtest/gtest.h>

#include <random>

namespace xfer::impl::store {
namespace {

constexpr int kKeys = 30;

using Shelves = std::map<Catalog::Holder*, std::map<uint64_t, proto::Record>>;

void obey(Shelves& shelves) {
  for (auto& [holder, records] : shelves) {
    for (const proto::Order& order : holder->orders.orders()) {
      if (order.has_hold()) records[order.hold().offset()] = order.hold();
      if (order.has_drop()) records.erase(order.drop());
    }
    holder->orders.Clear();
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

void expect_same_when_rebuilt(const Catalog& catalog, const Shelves& shelves) {
  Catalog rebuilt;
  for (const auto& [holder, records] : shelves) {
    Catalog::Holder& adopted = rebuilt.add_holder(holder->capacity);
    for (const auto& [offset, record] : records) rebuilt.adopt(adopted, record);
    EXPECT_EQ(adopted.orders_given, 0);
  }
  const auto summary = [](const Catalog::Object* object) {
    return object == nullptr ? std::array<uint64_t, 3>{}
                             : std::array<uint64_t, 3>{object->version, object->is_pinned ? 1U : 0U,
                                                       object->copies.size()};
  };
  for (int key = 0; key < kKeys; ++key) {
    EXPECT_EQ(summary(rebuilt.find(std::to_string(key))),
              summary(catalog.find(std::to_string(key))));
  }
}

TEST(Catalog, OrdersItsHoldersSoThatItCanBeRebuiltFromThem) {
  std::mt19937 random(1);
  Catalog catalog;
  Shelves shelves;
  for (int turn = 0; turn < 3000; ++turn) {
    if (shelves.size() < 3) {
      Catalog::Holder& holder = catalog.add_holder(3000 + (random() % 3000));
      holder.takes_puts = true;
      shelves[&holder];
    }
    const std::string key = std::to_string(random() % kKeys);
    const uint32_t choice = random() % 100;
    Catalog::Holder& some = *std::next(catalog.holders().begin(), choice % 3);
    if (choice < 2) {
      shelves.erase(&some);
      catalog.remove_holder(some);
    } else if (choice < 15) {
      catalog.remove(key);
    } else if (choice < 30) {
      catalog.set_pinned(key, choice < 20);
    } else if (choice < 50) {
      catalog.use(key);
    } else if (auto object = catalog.reserve(random() % 1500, 1 + (random() % 3), &some)) {
      catalog.commit(key, std::move(*object));
    }
    ASSERT_NO_FATAL_FAILURE(obey(shelves));
    if (turn % 20 == 0) expect_same_when_rebuilt(catalog, shelves);
  }
  proto::Stats stats;
  catalog.report(stats);
  EXPECT_GT(stats.evictions(), 500);
}

TEST(Catalog, AdoptsTheNewerValueAndNothingThatOverlaps) {
  Catalog catalog;
  Catalog::Holder& holder = catalog.add_holder(1024);
  const auto adopt = [&](const std::string& key, uint64_t version, uint64_t offset,
                         uint64_t bytes) {
    proto::Record record;
    record.set_key(key);
    record.set_version(version);
    record.set_offset(offset);
    record.set_bytes(bytes);
    catalog.adopt(holder, record);
  };
  adopt("key", 2, 0, 10);
  adopt("key", 3, 128, 20);
  adopt("key", 1, 256, 30);
  adopt("overlaps", 4, 192, 10);
  adopt("too large", 5, 512, UINT64_MAX);
  ASSERT_NE(catalog.find("key"), nullptr);
  EXPECT_EQ(catalog.find("key")->bytes, 20);
  EXPECT_EQ(holder.used, 128);
  EXPECT_EQ(holder.orders_given, 4);
}

}  // namespace
}  // namespace xfer::impl::store
