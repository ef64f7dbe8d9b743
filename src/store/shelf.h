#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "store/rules.h"
#include "store/store.pb.h"
#include "tensor/endpoint.h"

namespace xfer::impl::store {

/// The segment that a member lends, and its record of the objects in it.
class Shelf {
 public:
  explicit Shelf(uint64_t capacity);

  uint64_t capacity() const { return memory_.memory().bytes; }
  const std::map<uint64_t, proto::Record>& records() const { return records_; }

  void obey(const proto::Order& order);
  void drop_all();

  /// Revokes the handle, and returns a new one.
  const std::string& rekey(tensor::Endpoint& endpoint);
  /// Whether nobody writes any more by an earlier handle.
  bool is_fenced(tensor::Endpoint& endpoint);

 private:
  void clear_stamp(uint64_t offset) const;

  tensor::Tensor memory_;
  std::map<uint64_t, proto::Record> records_;  ///< By offset.
  std::string handle_;
  std::vector<std::string> doubted_;  ///< Earlier handles.
};

}  // namespace xfer::impl::store
