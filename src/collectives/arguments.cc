#include "collectives/arguments.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/pointers.h"
#include "memory/heap.h"

namespace xfer::impl {
namespace {

CollectiveDesc plain_desc(Operation operation, const Arguments& arguments, int root = kNoRoot) {
  const xfer_dtype type = arguments.type;
  if (takes_op(operation)) {
    require_one_of("type", type, kPlainTypes);
    require_one_of("op", arguments.op, ops_for(type));
  } else {
    require_one_of("type", type, kMovableTypes);
  }
  return {operation, {Encoding::plain(type), type, arguments.op}, arguments.count, root};
}

/// Locates the buffers. In place, the shorter buffer must be this rank's part of the longer one,
/// starting at element `own_part`. Buffers of equal length must then be the same buffer.
void attach_buffers(Call& call, const Arguments& arguments, uint64_t send_count,
                    uint64_t recv_count, uint64_t own_part = 0) {
  const xfer_dtype type = arguments.type;
  const BufferView& send = call.input[0] =
      locate("send", arguments.send, bytes_of(type, send_count));
  const BufferView& recv = call.output = locate("recv", arguments.recv, bytes_of(type, recv_count));
  if (!send.overlaps(recv)) return;
  const bool send_is_part = send_count < recv_count;
  const BufferView& whole = send_is_part ? recv : send;
  if ((send_is_part ? send : recv).data == whole.data + bytes_of(type, own_part)) return;
  const std::string in_place =
      own_part == 0 ? "the same pointer twice"
                    : fmt::format("{} + {} elements as {}", send_is_part ? "recv" : "send",
                                  own_part, send_is_part ? "send" : "recv");
  require_apart("recv", recv, "send", send, in_place + ", or buffers that are apart");
}

Partition checked_partition(std::string_view name, Counts given, int ranks) {
  if (given.counts == nullptr) {
    fail(XFER_INVALID_ARGUMENT, "{} is null; pass a count for each of the {} ranks", name, ranks);
  }
  std::vector<Extent> parts(ranks);
  uint64_t next = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const uint64_t first = given.displacements != nullptr ? given.displacements[rank] : next;
    const uint64_t count = given.counts[rank];
    if (count == 0) continue;
    if (count > kMaxCount || first > kMaxCount - count) {
      fail(XFER_INVALID_ARGUMENT, "{}[{}] is {}, from element {}; a part must end by {}", name,
           rank, count, first, kMaxCount);
    }
    parts[rank] = {first, count};
    next = first + count;
  }
  return Partition(std::move(parts));
}

/// Throws if parts of `array` overlap, saying what to do `instead`.
void require_parts_apart(std::string_view array, const Partition& parts, int ranks,
                         std::string_view instead) {
  std::vector<int> order;
  for (int rank = 0; rank < ranks; ++rank) {
    if (parts[rank].count > 0) order.push_back(rank);
  }
  std::ranges::sort(order, {}, [&](int rank) { return std::pair(parts[rank].first, rank); });
  const auto clash = std::ranges::adjacent_find(
      order, [&](int a, int b) { return parts[a].first + parts[a].count > parts[b].first; });
  if (clash != order.end()) {
    fail(XFER_INVALID_ARGUMENT,
         "in {}, rank {}'s {} elements from {} overlap rank {}'s from {}; {}", array, clash[0],
         parts[clash[0]].count, parts[clash[0]].first, clash[1], parts[clash[1]].first, instead);
  }
}

/// checked_partition() for parts that are written, and so must not overlap.
Partition checked_output_partition(std::string_view name, Counts given, int ranks) {
  Partition parts = checked_partition(name, given, ranks);
  if (given.displacements != nullptr) require_parts_apart("recv", parts, ranks, "move them apart");
  return parts;
}

}  // namespace

void require_count(uint64_t count, int parts) {
  uint64_t total = 0;
  if (__builtin_mul_overflow(count, parts, &total) || total > kMaxCount) {
    fail(XFER_INVALID_ARGUMENT, "the count {} is too large; choose 0 to {}", count,
         kMaxCount / parts);
  }
}

void require_rank(std::string_view name, int rank, int ranks) {
  if (rank < 0 || rank >= ranks) {
    fail(XFER_INVALID_ARGUMENT, "there is no {} {}; choose 0 to {}", name, rank, ranks - 1);
  }
}

void require_apart(std::string_view name, const BufferView& buffer, std::string_view other_name,
                   const BufferView& other, std::string_view instead) {
  if (buffer.overlaps(other)) {
    fail(XFER_INVALID_ARGUMENT, "{} ({}, {} bytes) overlaps {} ({}, {} bytes); pass {}", name,
         static_cast<const void*>(buffer.data), buffer.bytes, other_name,
         static_cast<const void*>(other.data), other.bytes, instead);
  }
}

Call plain_call(Operation operation, const Topology& ranks, const Arguments& arguments) {
  const uint64_t count = arguments.count;
  const bool all_to_all = operation == Operation::kAllToAll;
  const int send_parts = all_to_all || operation == Operation::kReduceScatter ? ranks.size() : 1;
  const int recv_parts = all_to_all || operation == Operation::kAllGather ? ranks.size() : 1;
  Call call{plain_desc(operation, arguments), {}, {}, Partition(count), Partition(count)};
  require_count(count, std::max(send_parts, recv_parts));
  attach_buffers(call, arguments, send_parts * count, recv_parts * count,
                 send_parts == recv_parts ? 0 : ranks.rank() * count);
  return call;
}

Call rooted_call(Operation operation, const Topology& ranks, const Arguments& arguments, int root) {
  const uint64_t count = arguments.count;
  const bool divides = operation == Operation::kGather || operation == Operation::kScatter;
  const int parts = divides ? ranks.size() : 1;
  Call call{plain_desc(operation, arguments, root), {}, {}, Partition(count), Partition(count)};
  require_rank("root", root, ranks.size());
  require_count(count, parts);
  const uint64_t at_root = ranks.rank() == root ? parts * count : 0;
  const uint64_t own_part = divides ? root * count : 0;
  if (operation == Operation::kBroadcast || operation == Operation::kScatter) {
    attach_buffers(call, arguments, at_root, count, own_part);
  } else {
    attach_buffers(call, arguments, count, at_root, own_part);
  }
  return call;
}

Call reduce_scatterv_call(const Topology& ranks, const Arguments& arguments, Counts sent) {
  Call call{plain_desc(Operation::kReduceScatterV, arguments)};
  call.input_parts = checked_partition("counts", sent, ranks.size());
  const Extent own = call.input_parts[ranks.rank()];
  attach_buffers(call, arguments, call.input_parts.end(ranks.size()), own.count, own.first);
  // In place, the result must not overwrite data that peers have yet to read.
  if (call.output.overlaps(call.input[0])) checked_output_partition("counts", sent, ranks.size());
  return call;
}

Call all_gatherv_call(const Topology& ranks, const Arguments& arguments, Counts received) {
  Call call{plain_desc(Operation::kAllGatherV, arguments)};
  call.output_parts = checked_output_partition("counts", received, ranks.size());
  const Extent own = call.output_parts[ranks.rank()];
  attach_buffers(call, arguments, own.count, call.output_parts.end(ranks.size()), own.first);
  return call;
}

Call all_to_allv_call(const Topology& ranks, const Arguments& arguments, Counts sent,
                      Counts received) {
  const int rank = ranks.rank();
  Call call{plain_desc(Operation::kAllToAllV, arguments),
            {},
            {},
            checked_partition("send_counts", sent, ranks.size()),
            checked_output_partition("recv_counts", received, ranks.size())};
  if (sent.counts[rank] != received.counts[rank]) {
    fail(XFER_INVALID_ARGUMENT, "rank {} sends itself {} elements, and expects {}", rank,
         sent.counts[rank], received.counts[rank]);
  }
  attach_buffers(call, arguments, call.input_parts.end(ranks.size()),
                 call.output_parts.end(ranks.size()));
  if (call.input_parts != call.output_parts) {
    require_apart("recv", call.output, "send", call.input[0],
                  "the same counts and displacements twice, or buffers that are apart");
  }
  return call;
}

void require_together(std::string_view name, const BufferView& buffer, std::string_view other_name,
                      const BufferView& other) {
  if (buffer.bytes == 0 || other.bytes == 0 || buffer.device() == other.device()) return;
  fail(XFER_INVALID_ARGUMENT, "{} is on {}, and {} on {}; keep them together", name,
       find_device(buffer.device()).name(), other_name, find_device(other.device()).name());
}

BufferView locate_residual(const xfer_compression& how, const BufferView& input, uint64_t count) {
  if ((how.residual == nullptr && how.residual_count == 0) || count == 0) return {};
  if (how.residual_count != count) {
    fail(XFER_INVALID_ARGUMENT, "the residual has {} elements, and the input {}",
         how.residual_count, count);
  }
  const BufferView residual = locate("the residual", how.residual, count * sizeof(float));
  require_together("the residual", residual, "the input", input);
  require_apart("the residual", residual, "the input", input);
  return residual;
}

Call compressed(Call call, const Topology& ranks, const xfer_compression* given) {
  const xfer_compression how = read_sized("how", given, "XFER_COMPRESSION_INIT");
  CollectiveDesc& desc = call.desc;
  const auto& [input, type, op] = desc.reduction;
  desc.compression = Compression::checked(&how).on_wire();
  require_one_of("type for compression", type, kQuantOutputs);
  require_one_of("op for compression", op, kCompressedOps);
  call.seed = how.seed;
  call.residual = locate_residual(how, call.input[0], call.input[0].bytes / bytes_of(type, 1));
  require_apart("the residual", call.residual, "recv", call.output);
  if (desc.operation == Operation::kAllToAllV && call.residual.bytes > 0) {
    require_parts_apart("send", call.input_parts, ranks.size(), "they cannot share a residual");
  }
  desc.feeds_back = takes_op(desc.operation) && call.residual.bytes > 0;
  if ((op == XFER_MAX || op == XFER_MIN) && (desc.compression.rotates || desc.feeds_back)) {
    fail(XFER_INVALID_ARGUMENT, "{} does not go with {}, which needs sum or avg", name_of(op),
         desc.feeds_back ? "a residual" : "a rotation");
  }
  return call;
}

Call quant_call(Operation operation, const Topology& ranks, const Arguments& arguments,
                const void* scales, xfer_quant format) {
  const auto& [x, recv, count, output, op] = arguments;
  const int parts = operation == Operation::kQuantReduceScatter ? ranks.size() : 1;
  const Encoding input = Encoding::quantized(format);
  require_one_of("output type", output, kQuantOutputs);
  require_one_of("op", op, kQuantOps);
  require_count(count, parts);
  Call call{{operation, {input, output, op}, count},
            {locate("x", x, input.element_bytes(count * parts)),
             locate("scales", scales, input.scale_bytes(count * parts))},
            locate("recv", recv, bytes_of(output, count)),
            Partition(count)};
  require_apart("recv", call.output, "x", call.input[0]);
  require_apart("recv", call.output, "scales", call.input[1]);
  return call;
}

}  // namespace xfer::impl
