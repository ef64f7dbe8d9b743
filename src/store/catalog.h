#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "memory/range_allocator.h"
#include "store/rules.h"
#include "store/store.pb.h"

namespace xfer::impl::store {

/// Which objects there are, where their copies lie, and which to evict. It does no I/O: what
/// holders must do piles up in their `orders`.
class Catalog {
 public:
  struct Holder;
  struct Object;
  using Entry = std::pair<const std::string, Object>;

  struct Copy {
    Holder* holder = nullptr;
    uint64_t offset = 0;
    std::list<Entry*>::iterator use;  ///< In one of its holder's lists, once it is committed.
  };

  struct Object {
    uint64_t version = 0;
    uint64_t bytes = 0;
    bool is_pinned = false;
    uint64_t used_at = 0;
    std::vector<Copy> copies;
  };

  /// A range that no eviction frees.
  struct Fixed {
    uint64_t length = 0;
    bool is_passing = false;  ///< A put is under way there, or in doubt.
  };

  /// A member's segment.
  struct Holder {
    explicit Holder(uint64_t bytes) : capacity(round_down(bytes, kLead)), free(capacity) {}

    uint64_t capacity;
    bool takes_puts = false;

    proto::ToMember::Orders orders;  ///< Not yet sent.
    uint64_t orders_given = 0;
    uint64_t orders_obeyed = 0;
    uint64_t last_drop = 0;  ///< Counted as orders are.
    /// The keys that it has been ordered to drop, until it has.
    std::unordered_map<std::string, uint64_t> dropping;

    RangeAllocator free;
    uint64_t used = 0;
    std::list<Entry*> evictable;  ///< The least recently used first.
    std::list<Entry*> pinned;
    // By offset, every range that is not free is in one of these.
    std::map<uint64_t, Entry*> loose;
    std::map<uint64_t, Fixed> fixed;
    uint64_t pinned_bytes = 0;
  };

  Holder& add_holder(uint64_t capacity) { return holders_.emplace_back(capacity); }
  /// No reservation has a copy there any more.
  void remove_holder(Holder& holder);
  std::list<Holder>& holders() { return holders_; }

  /// Starts to fetch what finding them will touch, so that a batch waits for memory once, not for
  /// each.
  void prefetch(const google::protobuf::RepeatedPtrField<std::string>& keys) const;
  const Object* find(const std::string& key) const;
  const Object* use(const std::string& key);

  /// Room for each replica on another holder, `preferred` first, evicting what it must. Nothing,
  /// with nothing evicted, if too few can have it.
  std::optional<Object> reserve(uint64_t bytes, uint32_t replicas, Holder* preferred);
  /// Whether it could once the puts under way have ended.
  bool will_fit(uint64_t bytes, uint32_t replicas) const;
  static void release(const Copy& copy, uint64_t bytes);
  /// Makes a reservation the key's value, in place of any other.
  void commit(const std::string& key, Object object);

  bool remove(const std::string& key);
  bool set_pinned(const std::string& key, bool is_pinned);

  /// Takes a copy that a holder has brought from an earlier directory, or orders it dropped.
  void adopt(Holder& holder, const proto::Record& record);
  static void order_drop(Holder& holder, const std::string& key, uint64_t offset);

  /// Fills in what it knows.
  void report(proto::Stats& stats) const;

 private:
  std::vector<Holder*> choose(uint64_t length, uint32_t replicas, Holder* preferred);
  uint64_t make_room(Holder& holder, uint64_t length);
  static void list(Entry& entry, Copy& copy);
  static void unlist(const Object& object, const Copy& copy);
  static void order_hold(const Entry& entry, const Copy& copy);
  void erase(Entry& entry);

  std::unordered_map<std::string, Object> objects_;
  std::list<Holder> holders_;
  /// From the time of day, so that a later directory's are higher even if it adopts nothing.
  uint64_t last_version_ = std::chrono::system_clock::now().time_since_epoch().count();
  uint64_t uses_ = 0;
  uint64_t evictions_ = 0;
  uint64_t losses_ = 0;
};

}  // namespace xfer::impl::store
