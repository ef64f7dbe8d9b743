#include "collectives/call.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/per_thread.h"
#include "memory/heap.h"

namespace xfer::impl {

std::string_view name_of(Operation operation) {
  switch (operation) {
    case Operation::kBarrier: return "barrier";
    case Operation::kAllReduce: return "all_reduce";
    case Operation::kQuantAllReduce: return "quant_all_reduce";
    case Operation::kQuantReduceScatter: return "quant_reduce_scatter";
  }
  return "an unknown operation";
}

void require_count(uint64_t count, int parts) {
  uint64_t total = 0;
  if (__builtin_mul_overflow(count, parts, &total) || total > kMaxCount) {
    fail(XFER_INVALID_ARGUMENT, "the count {} is too large; choose 0 to {}", count,
         kMaxCount / parts);
  }
}

void require_apart(std::string_view name, const Buffer& buffer, std::string_view other_name,
                   const Buffer& other, std::string_view instead) {
  if (buffer.overlaps(other)) {
    fail(XFER_INVALID_ARGUMENT, "{} ({}, {} bytes) overlaps {} ({}, {} bytes); pass {}", name,
         static_cast<const void*>(buffer.data), buffer.bytes, other_name,
         static_cast<const void*>(other.data), other.bytes, instead);
  }
}

Call all_reduce_call(const void* send, void* recv, uint64_t count, xfer_dtype type, xfer_op op) {
  require_one_of("type", type, kPlainTypes);
  require_one_of("op", op, ops_for(type));
  require_count(count);
  const size_t bytes = bytes_of(type, count);
  const Call call{{Operation::kAllReduce, {Encoding::plain(type), type, op}, count},
                  {locate("send", send, bytes)},
                  locate("recv", recv, bytes)};
  if (send != recv) {
    require_apart("recv", call.output, "send", call.input[0],
                  "the same pointer twice, or buffers that are apart");
  }
  return call;
}

Call quant_call(Operation operation, const void* x, const void* scales, void* recv, uint64_t count,
                int parts, xfer_quant format, xfer_dtype output, xfer_op op) {
  const Encoding input = Encoding::quantized(format);
  require_one_of("output type", output, kQuantOutputs);
  require_one_of("op", op, kQuantOps);
  require_count(count, parts);
  const Call call{{operation, {input, output, op}, count},
                  {locate("x", x, input.element_bytes(count * parts)),
                   locate("scales", scales, input.scale_bytes(count * parts))},
                  locate("recv", recv, bytes_of(output, count))};
  require_apart("recv", call.output, "x", call.input[0]);
  require_apart("recv", call.output, "scales", call.input[1]);
  return call;
}

Transfer checked_transfer(const xfer_transfer& transfer, int ranks) {
  const auto& [direction, buffer, count, type, peer, tag] = transfer;
  if (direction != XFER_SEND && direction != XFER_RECV) {
    fail(XFER_INVALID_ARGUMENT, "unknown direction {}; choose XFER_SEND or XFER_RECV",
         static_cast<int>(direction));
  }
  require_one_of("type", type, kAllTypes);
  require_count(count);
  if (peer < 0 || peer >= ranks) {
    fail(XFER_INVALID_ARGUMENT, "there is no peer {}; choose 0 to {}", peer, ranks - 1);
  }
  if (tag < 0) fail(XFER_INVALID_ARGUMENT, "the tag {} is negative; choose 0 or more", tag);
  return {direction, locate("buffer", buffer, bytes_of(type, count)), count, type, peer, tag};
}

void require_apart(std::span<const Transfer> batch) {
  const auto check = [&](const Transfer* a, const Transfer* b) {
    if (a == nullptr || !a->buffer.overlaps(b->buffer)) return;
    require_apart(fmt::format("transfer {}", a - batch.data()), a->buffer,
                  fmt::format("transfer {}", b - batch.data()), b->buffer,
                  "a buffer of its own to each receive");
  };
  auto& sorted = per_thread<std::vector<const Transfer*>>();
  sorted.clear();
  for (const Transfer& transfer : batch) {
    if (transfer.buffer.bytes > 0) sorted.push_back(&transfer);
  }
  std::ranges::sort(sorted, {}, [](const Transfer* transfer) { return transfer->buffer.data; });

  // In order of address, a buffer overlaps an earlier one only if it overlaps the one that
  // reaches furthest.
  const auto end = [](const Transfer* t) { return t->buffer.data + t->buffer.bytes; };
  const Transfer* last_receive = nullptr;
  const Transfer* furthest = nullptr;
  for (const Transfer* const transfer : sorted) {
    check(transfer->direction == XFER_RECV ? furthest : last_receive, transfer);
    if (transfer->direction == XFER_RECV) last_receive = transfer;
    if (furthest == nullptr || std::less()(end(furthest), end(transfer))) furthest = transfer;
  }
}

}  // namespace xfer::impl
