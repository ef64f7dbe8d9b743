#pragma once

#include <cstdint>
#include <vector>

#include "store/directory/evictor.h"

namespace xfer::impl::store {

/// Chooses the holders of an object's replicas, and reserves room on them.
class Placer {
 public:
  struct Demand {
    uint64_t bytes = 0;
    uint32_t replicas = 1;
    SegmentRecord* preferred = nullptr;
    /// For a new replica of a stored object: the object, and a holder to take only if no other can.
    const Object* original = nullptr;
    const SegmentRecord* avoided = nullptr;
  };

  struct Reservation {
    enum Status : uint8_t {
      kMade,
      kEvicting,  ///< The budget is spent. Another reservation would take the room made so far.
      kBusy,      ///< There may be room once the puts in progress have ended.
      kFull,
    };
    Status status = kFull;
    Object object;
  };

  explicit Placer(Catalog& catalog) : catalog_(catalog) {}

  /// Reserves room for each replica on a different holder, and evicts as needed. Evicts nothing if
  /// too few holders could fit the object.
  Reservation reserve(const Demand& demand, size_t& budget);
  /// Must be called before a holder is destroyed.
  void forget(const SegmentRecord& holder);

 private:
  std::vector<Evictor> choose(const Demand& demand);
  Object allocate(const Demand& demand);

  Catalog& catalog_;
  /// Those of the reservation that is evicting, and its length.
  std::vector<Evictor> evictors_;
  uint64_t length_ = 0;
};

}  // namespace xfer::impl::store
