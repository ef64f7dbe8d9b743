#pragma once

#include <array>
#include <string>
#include <xfer/store.hpp>

#include "tensor/peers.h"

namespace xfer::test {

/// Rank 0 serves the directory. Returns once all have joined.
inline Store join_store(Rank& rank, uint64_t segment_size, const Config& config = {}) {
  std::optional<Store> store;
  std::array<char, 64> address{};
  if (rank.rank() == 0) {
    store.emplace("127.0.0.1:0", StoreOptions{.segment_size = segment_size, .serve = true}, config)
        .address()
        .copy(address.data(), address.size());
  }
  address = broadcast(rank, address);
  if (!store) store.emplace(address.data(), StoreOptions{.segment_size = segment_size}, config);
  rank.meet();
  return std::move(*store);
}

inline std::optional<Bytes> get(Store& store, const std::string& key, size_t room = 2 * kMiB) {
  Bytes bytes(room);
  const std::optional<uint64_t> size = store.get_into(key, bytes);
  if (size) bytes.resize(*size);
  return size ? std::optional(bytes) : std::nullopt;
}

/// The size of which `count` objects just fill a segment of `capacity`.
constexpr size_t share_of(size_t capacity, size_t count) { return (capacity / count) - 64; }

}  // namespace xfer::test
