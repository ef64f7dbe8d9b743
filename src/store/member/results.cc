#include "store/member/results.h"

#include <numeric>

namespace xfer::impl::store {

std::vector<Result> results_of(const proto::Response& response, size_t keys) {
  const auto copies = std::reduce(response.copies().begin(), response.copies().end(), int64_t{0});
  for (const int size : {response.statuses_size(), response.sizes_size(), response.versions_size(),
                         response.copies_size()}) {
    if (std::cmp_not_equal(size, keys) || copies != response.segments_size() ||
        copies != response.offsets_size() || copies != response.generations_size()) {
      fail(XFER_PEER_FAILED, "the directory sent a malformed answer");
    }
  }
  std::vector<Result> results;
  for (int at = 0, copy = 0; std::cmp_less(at, keys); ++at) {
    Result& result = results.emplace_back(
        Result{xfer_status{response.statuses(at)}, response.sizes(at), response.versions(at), {}});
    for (; result.locations.size() < response.copies(at); ++copy) {
      result.locations.push_back(
          {response.segments(copy), response.offsets(copy), response.generations(copy)});
    }
  }
  return results;
}

std::optional<Error> failure_for(xfer_status status) {
  if (status == XFER_OK || status == kStoredBefore) return std::nullopt;
  if (status == kMayBeStored) {
    return Error(XFER_IN_DOUBT,
                 "the directory's answer was lost, and it no longer knows whether it was stored");
  }
  if (status == XFER_NOT_FOUND) return Error(status, "there is no such object");
  if (status == XFER_EXISTS) return Error(status, "it exists, and keeps its old value");
  return Error(XFER_PEER_FAILED, "a member that was to hold it, or the directory, is out of reach");
}

Error as_store_error(const Error& error) {
  if (error.status() == XFER_REVOKED) return {XFER_PEER_FAILED, error.what()};
  return error.status() == XFER_IN_DOUBT
             ? Error(XFER_TIMED_OUT, "the member that was to hold it is silent")
             : error;
}

}  // namespace xfer::impl::store
