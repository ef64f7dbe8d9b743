#pragma once

// How a member reads the directory's responses.

#include <optional>
#include <vector>

#include "store/member/transfer_batch.h"

namespace xfer::impl::store {

/// One key's part of a response.
struct Result {
  xfer_status status = XFER_OK;
  uint64_t bytes = 0;
  uint64_t version = 0;
  std::vector<TransferBatch::Location> locations;
};

/// Throws if the response is malformed.
std::vector<Result> results_of(const proto::Response& response, size_t keys);

std::optional<Error> failure_for(xfer_status status);

/// Hides revoked handles and writes in doubt, which are internal to the store.
Error as_store_error(const Error& error);

}  // namespace xfer::impl::store
