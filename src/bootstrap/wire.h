#pragma once

// Between the library's own types and its protobuf messages.

#include <string>

#include "bootstrap/messages.pb.h"
#include "core/error.h"

namespace xfer::impl {

inline wire::Failure to_wire(const Error& error) {
  // Cut, so that a report fits its slot in an all-gather.
  constexpr size_t kMaxText = 1024;
  constexpr int kMaxNamed = 128;
  wire::Failure failure;
  failure.set_status(error.status());
  failure.set_text(std::string(error.what()).substr(0, kMaxText));
  for (const int rank : error.ranks()) {
    if (failure.ranks_size() < kMaxNamed) failure.add_ranks(rank);
  }
  return failure;
}

inline Error from_wire(const wire::Failure& failure) {
  return {failure.status() == XFER_OK ? XFER_PEER_FAILED : xfer_status{failure.status()},
          failure.text(),
          {failure.ranks().begin(), failure.ranks().end()}};
}

/// Throws if `rank` sent something else.
template <class Message>
Message parse_from_rank(const std::string& bytes, int rank) {
  Message message;
  if (message.ParseFromString(bytes)) return message;
  throw Error(XFER_PEER_FAILED, fmt::format("rank {} sent a malformed message", rank), {rank});
}

}  // namespace xfer::impl
