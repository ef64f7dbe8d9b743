#include "api/collective_entry.h"
#include "collectives/experts/arguments.h"

using namespace xfer::impl;

/// Calls that are queued or posted share the routing with it.
struct xfer_routing {  // NOLINT(readability-identifier-naming): the C interface names it.
  std::shared_ptr<Routing> value;
};

namespace {

/// `make_call` takes the routing.
template <class MakeCall>
xfer_status routed(Operation operation, xfer_routing* routing, xfer_comm* comm, xfer_stream* stream,
                   MakeCall make_call) {
  return collective(operation, comm, stream, [&](const Topology& /*ranks*/) {
    const std::shared_ptr<Routing>& value = require("routing", routing)->value;
    if (value->communicator != comm->communicator->serial()) {
      fail(XFER_INVALID_ARGUMENT,
           "the routing belongs to another communicator; after a shrink or a grow, make a new one");
    }
    return make_call(value);
  });
}

}  // namespace

xfer_status xfer_routing_create(xfer_routing** routing, const xfer_routing_options* options,
                                xfer_comm* comm) {
  return enter(__func__, [&] {
    require("routing", routing);
    const Communicator& communicator = open(comm);
    *routing = new xfer_routing{make_routing(options, communicator.serial(), communicator.ranks(),
                                             communicator.setup().layout)};
  });
}

xfer_status xfer_routing_destroy(xfer_routing* routing) {
  return enter(__func__, [&] { delete routing; });
}

xfer_status xfer_routing_load(const xfer_routing* routing, xfer_load* load) {
  return enter(__func__, [&] {
    const Routing& value = *require("routing", routing)->value;
    const SizedOutput output("load", load, "XFER_LOAD_INIT");
    const std::span<const int> experts = value.shape.placement.own_experts();
    const bool has_counts = value.state == Routing::State::kExchanged;
    output.fill({0, static_cast<int>(experts.size()), has_counts ? 1 : 0, experts.data(),
                 has_counts ? value.incoming.counts().data() : nullptr, value.rows,
                 value.state != Routing::State::kEmpty ? value.outgoing.missing() : 0});
  });
}

xfer_status xfer_routing_sources(const xfer_routing* routing, xfer_row_source* sources) {
  return enter(__func__, [&] {
    const Routing& value = *require("routing", routing)->value;
    if (value.state != Routing::State::kExchanged) {
      fail(XFER_INVALID_ARGUMENT, "the routing has no rows until a {} has succeeded on it",
           value.has_capacity() ? "dispatch" : "route");
    }
    if (value.rows == 0) return;
    const std::span all(require("sources", sources), value.rows);
    std::ranges::fill(all.subspan(value.incoming.rows()), xfer_row_source{-1, -1, -1});
    for (int rank = 0; rank < value.incoming.ranks(); ++rank) {
      const std::span<const uint32_t> rows = value.incoming.rows_from(rank);
      for (size_t i = 0; const RouteList::Pair& pair : value.incoming.list_from(rank).pairs)
        all[rows[i++]] = {rank, static_cast<int32_t>(pair.token), pair.slot};
    }
  });
}

xfer_status xfer_route(const void* expert_ids, uint64_t tokens, xfer_dtype type,
                       xfer_routing* routing, xfer_comm* comm, xfer_stream* stream) {
  return routed(Operation::kRoute, routing, comm, stream, [&](const auto& value) {
    return route_call(value, {expert_ids, nullptr, tokens, type});
  });
}

xfer_status xfer_dispatch(const void* send, void* recv, uint64_t hidden, xfer_dtype type,
                          const xfer_compression* how, xfer_routing* routing, xfer_comm* comm,
                          xfer_stream* stream) {
  return routed(Operation::kDispatch, routing, comm, stream, [&](const auto& value) {
    return dispatch_call(value, {send, recv, hidden, type}, how);
  });
}

xfer_status xfer_quant_dispatch(const void* x, const void* scales, void* recv, void* recv_scales,
                                uint64_t hidden, xfer_quant format, xfer_routing* routing,
                                xfer_comm* comm, xfer_stream* stream) {
  return routed(Operation::kDispatch, routing, comm, stream, [&](const auto& value) {
    return quant_dispatch_call(value, {x, recv, hidden}, scales, recv_scales, format);
  });
}

xfer_status xfer_combine(const void* send, const float* weights, void* recv, uint64_t hidden,
                         xfer_dtype type, xfer_dtype output, const xfer_compression* how,
                         xfer_routing* routing, xfer_comm* comm, xfer_stream* stream) {
  return routed(Operation::kCombine, routing, comm, stream, [&](const auto& value) {
    return combine_call(value, {send, recv, hidden, type}, weights, output, how);
  });
}
