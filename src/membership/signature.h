#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "core/error.h"
#include "core/operation.h"
#include "transport/channel/control_block.h"

namespace xfer::impl {

/// A collective's number and arguments, sent as the header of each of its messages. A rank consumes
/// only messages that carry its own signature, so ranks that disagree get an error and never a
/// result. It is not a hash, so that the error can show both sides.
struct Signature {
  uint64_t call = 0;  ///< The communicator's collectives are numbered from 1.
  uint64_t count = 0;
  uint32_t epoch = 0;  ///< The communicator's membership epoch.
  /// For a route, the capacity. For a dispatch or a combine, the number of the route call.
  int32_t root = 0;
  Operation operation{};
  uint8_t element = 0;
  uint8_t scale = 0;
  uint8_t output = 0;
  uint16_t group = 0;
  uint8_t op = 0;
  uint8_t flags = 0;

  enum Flag : uint8_t {
    // For a compressed call, whose `element`, `scale` and `group` describe the wire format.
    kCompressed = 1,
    kStochastic = 2,
    kOcp = 4,
    kRotated = 8,
    kFedBack = 16,
    kRoutedApart = 32,  ///< Only one of this call and its route is on an asynchronous stream.
  };

  static Signature from(const MessageHeader& header) { return std::bit_cast<Signature>(header); }
  /// The same bytes. Reading them as whole words would stall behind the stores of the fields.
  MessageHeader header() const {
    const auto at = [](uint64_t field, int byte) { return field << (8 * byte); };
    return {call, count, epoch | at(static_cast<uint32_t>(root), 4),
            static_cast<uint8_t>(operation) | at(element, 1) | at(scale, 2) | at(output, 3) |
                at(group, 4) | at(op, 6) | at(flags, 7)};
  }
};
static_assert(std::has_unique_object_representations_v<Signature> &&
              std::endian::native == std::endian::little);

/// For example, "all_reduce #412".
std::string call_name(Operation operation, uint64_t call);

/// The error for a message from `peer` whose signature differs from this rank's.
Error mismatch(int rank, const Signature& mine, int peer, const Signature& theirs);

}  // namespace xfer::impl
