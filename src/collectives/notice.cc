#include "collectives/notice.h"

#include <algorithm>
#include <cstring>

#include "transport/transport.h"

namespace xfer::impl {
namespace {

/// The ranks follow it, and then the text.
struct Header {
  uint64_t call;
  Notice::Kind kind;
  uint16_t status;
  uint16_t rank_count;
};

constexpr size_t kMaxNamed = 256;

}  // namespace

std::string Notice::encode() const {
  const size_t rank_count = std::min(error.ranks().size(), kMaxNamed);
  const Header header{call, kind, static_cast<uint16_t>(error.status()),
                      static_cast<uint16_t>(rank_count)};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  bytes.append(reinterpret_cast<const char*>(error.ranks().data()), rank_count * sizeof(int));
  bytes += error.what();
  bytes.resize(std::min(bytes.size(), Transport::kMaxNotice));
  return bytes;
}

std::optional<Notice> Notice::decode(std::string_view bytes, int ranks) {
  Header header{};
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes.remove_prefix(sizeof header);
  if (header.kind > kLeaving || (header.kind != kLeaving && header.status == XFER_OK) ||
      bytes.size() < header.rank_count * sizeof(int)) {
    return std::nullopt;
  }
  std::vector<int> at_fault(header.rank_count);
  for (int& rank : at_fault) {
    std::memcpy(&rank, bytes.data(), sizeof rank);
    bytes.remove_prefix(sizeof rank);
    if (rank < 0 || rank >= ranks) return std::nullopt;
  }
  return Notice{header.kind, header.call,
                Error(xfer_status{header.status}, std::string(bytes), std::move(at_fault))};
}

}  // namespace xfer::impl
