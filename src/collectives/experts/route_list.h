#pragma once

// A pair is a token and one of its experts. It is one row of dispatch's output, and of combine's
// input.
//
// Dispatch sends a host one stream of the tokens that any of its ranks needs, and each rank picks
// its own from it. Combine goes through a rank's tokens in windows: runs of tokens that have at
// most a fixed number of pairs on any one rank. Its messages are therefore bounded however the load
// is skewed, and a token's rows all arrive in the same pipeline step.

#include <cstdint>
#include <vector>

namespace xfer::impl {

/// What the tokens' rank tells the rank of some of their experts. It is sent as it is.
struct RouteList {
  struct Header {
    uint64_t placement = 0;  ///< Its digest.
    uint64_t capacity = 0;
    uint32_t top_k = 0;
    uint32_t streamed = 0;  ///< The tokens in the stream from which the receiver picks.
    uint32_t windows = 0;
    uint32_t pairs = 0;

    bool operator==(const Header&) const = default;
  };

  struct Pair {
    uint32_t token = 0;
    uint32_t position = 0;  ///< In the stream.
    uint32_t window = 0;
    uint16_t slot = 0;    ///< The expert's index among the token's.
    uint16_t expert = 0;  ///< Its index among the receiver's.
  };

  Header header;
  std::vector<Pair> pairs;  ///< By token, and then by slot.
};

}  // namespace xfer::impl
