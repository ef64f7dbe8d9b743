#include "collectives/experts/arguments.h"

#include "collectives/experts/row_layout.h"
#include "core/error.h"
#include "core/pointers.h"
#include "memory/heap.h"

namespace xfer::impl {
namespace {

constexpr std::array kIdTypes = {XFER_INT32, XFER_INT64};

/// Keeps the size of any number of rows within 64 bits.
constexpr uint64_t kMaxHidden = uint64_t{1} << 24;

RoutedCall with_sizes_of(const std::shared_ptr<Routing>& routing, uint64_t hidden) {
  if (hidden < 1 || hidden > kMaxHidden)
    fail(XFER_INVALID_ARGUMENT, "a row has {} elements; choose 1 to {}", hidden, kMaxHidden);
  return {routing, routing->tokens, routing->rows};
}

/// A call on plain rows, of which `send` has `send_rows` and `recv` has `recv_rows`.
Call call_on_rows(Operation operation, const Arguments& arguments, uint64_t send_rows,
                  uint64_t recv_rows, xfer_dtype output, const xfer_compression* given) {
  const auto& [send, recv, hidden, type, op] = arguments;
  Call call{{operation, {Encoding::plain(type), type, XFER_SUM}, hidden},
            {locate("send", send, bytes_of(type, send_rows * hidden))},
            locate("recv", recv, bytes_of(output, recv_rows * hidden))};
  require_apart("recv", call.output, "send", call.input[0]);
  if (given == nullptr) return call;
  const xfer_compression how = read_sized("how", given, "XFER_COMPRESSION_INIT");
  call.desc.compression = Compression::checked(&how).on_wire();
  call.seed = how.seed;
  require_one_of("type for compression", type, kQuantOutputs);
  if (how.residual != nullptr) {
    fail(XFER_INVALID_ARGUMENT,
         "a residual does not go with {}, whose rows are other tokens in each call",
         name_of(operation));
  }
  return call;
}

}  // namespace

std::shared_ptr<Routing> make_routing(const xfer_routing_options* given, uint64_t communicator,
                                      const Topology& ranks, const StagingLayout& staging) {
  const auto options = read_sized("options", given, "XFER_ROUTING_OPTIONS_INIT");
  if (options.top_k < 1 || options.top_k > RoutingShape::kMaxTopK) {
    fail(XFER_INVALID_ARGUMENT, "each token has {} experts; choose 1 to {}", options.top_k,
         RoutingShape::kMaxTopK);
  }
  if (const uint64_t most = RoutingShape::kMaxPairs / options.top_k / ranks.size();
      options.capacity > most) {
    fail(XFER_INVALID_ARGUMENT, "the capacity is {}; choose at most {}", options.capacity, most);
  }
  RoutingShape shape{{options.num_experts, options.placement, ranks.size(), ranks.rank()},
                     options.top_k,
                     options.capacity,
                     RowLayout::window_pairs(options.top_k, ranks.size(), staging)};
  const size_t counts = options.counts != nullptr ? shape.placement.own_experts().size() : 0;
  const uint64_t rows = ranks.size() * shape.max_pairs_to(ranks.rank());
  return std::make_shared<Routing>(communicator, std::move(shape),
                                   locate("counts", options.counts, counts * sizeof(int64_t)), 0,
                                   rows);
}

Call route_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments) {
  const RoutingShape& shape = routing->shape;
  const uint64_t tokens = arguments.count;
  require_one_of("type for expert ids", arguments.type, kIdTypes);
  if (routing->has_capacity() && tokens > shape.capacity) {
    fail(XFER_INVALID_ARGUMENT, "there are {} tokens, and the capacity is {}", tokens,
         shape.capacity);
  }
  if (const uint64_t most = RoutingShape::kMaxPairs / shape.top_k; tokens > most)
    fail(XFER_INVALID_ARGUMENT, "there are {} tokens; pass at most {}", tokens, most);
  Call call{{Operation::kRoute,
             {},
             static_cast<uint64_t>(shape.placement.experts()),
             routing->has_capacity() ? static_cast<int>(shape.capacity) : kNoRoot},
            {locate("expert_ids", arguments.send, bytes_of(arguments.type, tokens * shape.top_k))}};
  call.routed = std::make_shared<RoutedCall>(RoutedCall{routing, tokens, 0, arguments.type});
  routing->tokens = tokens;
  return call;
}

Call dispatch_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments,
                   const xfer_compression* how) {
  require_one_of("type", arguments.type, kMovableTypes);
  const RoutedCall routed = with_sizes_of(routing, arguments.count);
  Call call = call_on_rows(Operation::kDispatch, arguments, routed.tokens, routed.rows,
                           arguments.type, how);
  call.routed = std::make_shared<RoutedCall>(routed);
  return call;
}

Call quant_dispatch_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments,
                         const void* scales, void* recv_scales, xfer_quant format) {
  const Encoding input = Encoding::quantized(format);
  const uint64_t hidden = arguments.count;
  RoutedCall routed = with_sizes_of(routing, hidden);
  const uint64_t padded = round_up(hidden, input.group);
  Call call{{Operation::kDispatch, {input, XFER_UINT8, XFER_SUM}, hidden},
            {locate("x", arguments.send, routed.tokens * input.element_bytes(hidden)),
             locate("scales", scales, input.scale_bytes(routed.tokens * padded))},
            locate("recv", arguments.recv, routed.rows * input.element_bytes(hidden))};
  routed.output_scales =
      locate("recv_scales", recv_scales, routed.rows * input.scale_bytes(hidden));
  require_together("x", call.input[0], "scales", call.input[1]);
  require_together("recv", call.output, "recv_scales", routed.output_scales);
  require_apart("recv", call.output, "recv_scales", routed.output_scales);
  for (const auto& [name, output] :
       {std::pair("recv", call.output), std::pair("recv_scales", routed.output_scales)}) {
    require_apart(name, output, "x", call.input[0]);
    require_apart(name, output, "scales", call.input[1]);
  }
  call.routed = std::make_shared<RoutedCall>(routed);
  return call;
}

Call combine_call(const std::shared_ptr<Routing>& routing, const Arguments& arguments,
                  const float* weights, xfer_dtype output, const xfer_compression* how) {
  require_one_of("type", arguments.type, kQuantOutputs);
  require_one_of("output type", output, kQuantOutputs);
  RoutedCall routed = with_sizes_of(routing, arguments.count);
  Call call = call_on_rows(Operation::kCombine, arguments, routed.rows, routed.tokens, output, how);
  routed.output_type = output;
  if (weights != nullptr) {
    routed.weights =
        locate("weights", weights, routed.tokens * routing->shape.top_k * sizeof(float));
    require_together("recv", call.output, "weights", routed.weights);
    require_apart("recv", call.output, "weights", routed.weights);
  }
  call.routed = std::make_shared<RoutedCall>(routed);
  return call;
}

}  // namespace xfer::impl
