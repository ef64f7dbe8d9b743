#include "collectives/p2p/transfer_arguments.h"

#include <algorithm>
#include <vector>

#include "collectives/arguments.h"
#include "core/error.h"
#include "core/os/per_thread.h"
#include "memory/heap.h"

namespace xfer::impl {

SendRecvArgs checked_transfer(const xfer_transfer& transfer, int ranks) {
  const auto& [direction, buffer, count, type, peer, tag] = transfer;
  if (direction != XFER_SEND && direction != XFER_RECV) {
    fail(XFER_INVALID_ARGUMENT, "unknown direction {}; choose XFER_SEND or XFER_RECV",
         static_cast<int>(direction));
  }
  require_one_of("type", type, kAllTypes);
  require_count(count);
  require_rank("peer", peer, ranks);
  if (tag < 0) fail(XFER_INVALID_ARGUMENT, "the tag {} is negative; choose 0 or more", tag);
  return {direction, locate("buffer", buffer, bytes_of(type, count)), count, type, peer, tag};
}

void require_apart(std::span<const SendRecvRequest> batch) {
  const auto check = [&](const SendRecvRequest* a, const SendRecvRequest* b) {
    if (a == nullptr || !a->transfer.buffer.overlaps(b->transfer.buffer)) return;
    require_apart(fmt::format("transfer {}", a - batch.data()), a->transfer.buffer,
                  fmt::format("transfer {}", b - batch.data()), b->transfer.buffer,
                  "a buffer of its own to each receive");
  };
  if (batch.size() == 2 && !batch[0].transfer.buffer.overlaps(batch[1].transfer.buffer)) return;
  auto& sorted = per_thread<std::vector<const SendRecvRequest*>>();
  sorted.clear();
  for (const SendRecvRequest& request : batch) {
    if (request.transfer.buffer.bytes > 0) sorted.push_back(&request);
  }
  const auto start = [](const SendRecvRequest* request) { return request->transfer.buffer.data; };
  const auto end = [&](const SendRecvRequest* request) {
    return start(request) + request->transfer.buffer.bytes;
  };
  std::ranges::sort(sorted, {}, start);

  // In order of address, a buffer overlaps an earlier one only if it overlaps the one that
  // reaches furthest.
  const SendRecvRequest* last_receive = nullptr;
  const SendRecvRequest* furthest = nullptr;
  for (const SendRecvRequest* const request : sorted) {
    const bool receives = request->transfer.direction == XFER_RECV;
    check(receives ? furthest : last_receive, request);
    if (receives) last_receive = request;
    if (furthest == nullptr || std::less()(end(furthest), end(request))) furthest = request;
  }
}

}  // namespace xfer::impl
