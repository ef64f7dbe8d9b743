#pragma once

#include <optional>
#include <span>

#include "store/member/results.h"

namespace xfer::impl::store {

/// The data for a reservation that the directory has made, and what came of it.
struct ReservedWrite {
  Result reservation;
  std::span<const BufferView> spans;
  std::optional<Error> failure;
  bool is_written = false;  ///< If so, the directory may have committed it despite a failure.
};

/// Writes all replicas, and then commits or releases each reservation. Throws if the caller
/// interrupts, or if the directory does not answer.
void write_and_commit(DirectoryClient& client, DirectoryClient::Term term,
                      std::span<ReservedWrite> writes);

}  // namespace xfer::impl::store
