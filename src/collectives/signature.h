#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "collectives/call.h"
#include "core/error.h"

namespace xfer::impl {

/// The label on every message of a collective. A rank consumes only what carries its own, so
/// ranks that disagree get an error and never a result. It is not a hash, so that the error can
/// show both sides.
struct Signature {
  uint64_t call = 0;  ///< The communicator's collectives are numbered from 1.
  uint64_t count = 0;
  uint32_t epoch = 0;  ///< Of the communicator's membership.
  int32_t root = 0;
  Operation operation{};
  uint8_t element = 0;
  uint8_t scale = 0;
  uint8_t output = 0;
  uint16_t group = 0;
  uint8_t op = 0;
  uint8_t flags = 0;

  /// Of a compressed call, whose `element`, `scale` and `group` are those on the wire.
  enum Flag : uint8_t { kCompressed = 1, kStochastic = 2, kOcp = 4, kRotated = 8, kFedBack = 16 };

  static Signature of(const Shape& shape, uint64_t call, uint32_t epoch) {
    const auto& [plain, output, op] = shape.reduction;
    const Compression& how = shape.compression;
    const Encoding& input = how.is_on() ? how.format : plain;
    const int flags = !how.is_on()
                          ? 0
                          : kCompressed | (how.is_stochastic ? kStochastic : 0) |
                                (how.follows_ocp ? kOcp : 0) | (how.rotates ? kRotated : 0) |
                                (shape.feeds_back ? kFedBack : 0);
    return {call,
            shape.count,
            epoch,
            shape.root,
            shape.operation,
            static_cast<uint8_t>(input.element),
            static_cast<uint8_t>(input.scale),
            static_cast<uint8_t>(output),
            static_cast<uint16_t>(input.group),
            static_cast<uint8_t>(op),
            static_cast<uint8_t>(flags)};
  }

  static Signature from(const Label& label) { return std::bit_cast<Signature>(label); }
  Label label() const { return std::bit_cast<Label>(*this); }
};
static_assert(std::has_unique_object_representations_v<Signature>);

/// "all_reduce #412".
std::string call_name(Operation operation, uint64_t call);

/// The error for a message from `peer` that carries another signature than this rank's.
Error mismatch(int rank, const Signature& mine, int peer, const Signature& theirs);

}  // namespace xfer::impl
