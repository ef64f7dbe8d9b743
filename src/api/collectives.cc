#include "api/collective_entry.h"
#include "collectives/arguments.h"

using namespace xfer::impl;

namespace {

xfer_status plain(Operation operation, const Arguments& arguments, xfer_comm* comm,
                  xfer_stream* stream) {
  return collective(operation, comm, stream,
                    [&](const Topology& ranks) { return plain_call(operation, ranks, arguments); });
}

xfer_status rooted(Operation operation, const Arguments& arguments, int root, xfer_comm* comm,
                   xfer_stream* stream) {
  return collective(operation, comm, stream, [&](const Topology& ranks) {
    return rooted_call(operation, ranks, arguments, root);
  });
}

xfer_status compressing(Operation operation, const Arguments& arguments,
                        const xfer_compression* how, xfer_comm* comm, xfer_stream* stream) {
  return collective(operation, comm, stream, [&](const Topology& ranks) {
    return compressed(plain_call(operation, ranks, arguments), ranks, how);
  });
}

xfer_status quantized(Operation operation, const Arguments& arguments, const void* scales,
                      xfer_quant format, xfer_comm* comm, xfer_stream* stream) {
  return collective(operation, comm, stream, [&](const Topology& ranks) {
    return quant_call(operation, ranks, arguments, scales, format);
  });
}

}  // namespace

xfer_status xfer_barrier(xfer_comm* comm, xfer_stream* stream) {
  return collective(Operation::kBarrier, comm, stream, [](const Topology&) { return Call{}; });
}

xfer_status xfer_all_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                            xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  return plain(Operation::kAllReduce, {send, recv, count, type, op}, comm, stream);
}

xfer_status xfer_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type, xfer_op op,
                        int root, xfer_comm* comm, xfer_stream* stream) {
  return rooted(Operation::kReduce, {send, recv, count, type, op}, root, comm, stream);
}

xfer_status xfer_reduce_scatter(const void* send, void* recv, uint64_t recv_count, xfer_dtype type,
                                xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  return plain(Operation::kReduceScatter, {send, recv, recv_count, type, op}, comm, stream);
}

xfer_status xfer_reduce_scatterv(const void* send, const uint64_t* counts,
                                 const uint64_t* displacements, void* recv, xfer_dtype type,
                                 xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  return collective(Operation::kReduceScatterV, comm, stream, [&](const Topology& ranks) {
    return reduce_scatterv_call(ranks, {send, recv, 0, type, op}, {counts, displacements});
  });
}

xfer_status xfer_broadcast(const void* send, void* recv, uint64_t count, xfer_dtype type, int root,
                           xfer_comm* comm, xfer_stream* stream) {
  return rooted(Operation::kBroadcast, {send, recv, count, type}, root, comm, stream);
}

xfer_status xfer_all_gather(const void* send, void* recv, uint64_t send_count, xfer_dtype type,
                            xfer_comm* comm, xfer_stream* stream) {
  return plain(Operation::kAllGather, {send, recv, send_count, type}, comm, stream);
}

xfer_status xfer_all_gatherv(const void* send, void* recv, const uint64_t* counts,
                             const uint64_t* displacements, xfer_dtype type, xfer_comm* comm,
                             xfer_stream* stream) {
  return collective(Operation::kAllGatherV, comm, stream, [&](const Topology& ranks) {
    return all_gatherv_call(ranks, {send, recv, 0, type}, {counts, displacements});
  });
}

xfer_status xfer_all_to_all(const void* send, void* recv, uint64_t count, xfer_dtype type,
                            xfer_comm* comm, xfer_stream* stream) {
  return plain(Operation::kAllToAll, {send, recv, count, type}, comm, stream);
}

xfer_status xfer_all_to_allv(const void* send, const uint64_t* send_counts,
                             const uint64_t* send_displacements, void* recv,
                             const uint64_t* recv_counts, const uint64_t* recv_displacements,
                             xfer_dtype type, xfer_comm* comm, xfer_stream* stream) {
  return collective(Operation::kAllToAllV, comm, stream, [&](const Topology& ranks) {
    return all_to_allv_call(ranks, {send, recv, 0, type}, {send_counts, send_displacements},
                            {recv_counts, recv_displacements});
  });
}

xfer_status xfer_gather(const void* send, void* recv, uint64_t send_count, xfer_dtype type,
                        int root, xfer_comm* comm, xfer_stream* stream) {
  return rooted(Operation::kGather, {send, recv, send_count, type}, root, comm, stream);
}

xfer_status xfer_scatter(const void* send, void* recv, uint64_t recv_count, xfer_dtype type,
                         int root, xfer_comm* comm, xfer_stream* stream) {
  return rooted(Operation::kScatter, {send, recv, recv_count, type}, root, comm, stream);
}

xfer_status xfer_quant_all_reduce(const void* x, const void* scales, void* recv, uint64_t count,
                                  xfer_quant format, xfer_dtype output, xfer_op op, xfer_comm* comm,
                                  xfer_stream* stream) {
  return quantized(Operation::kQuantAllReduce, {x, recv, count, output, op}, scales, format, comm,
                   stream);
}

xfer_status xfer_quant_reduce_scatter(const void* x, const void* scales, void* recv,
                                      uint64_t recv_count, xfer_quant format, xfer_dtype output,
                                      xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  return quantized(Operation::kQuantReduceScatter, {x, recv, recv_count, output, op}, scales,
                   format, comm, stream);
}

xfer_status xfer_compressed_all_reduce(const void* send, void* recv, uint64_t count,
                                       xfer_dtype type, xfer_op op, const xfer_compression* how,
                                       xfer_comm* comm, xfer_stream* stream) {
  return compressing(Operation::kAllReduce, {send, recv, count, type, op}, how, comm, stream);
}

xfer_status xfer_compressed_reduce_scatter(const void* send, void* recv, uint64_t recv_count,
                                           xfer_dtype type, xfer_op op, const xfer_compression* how,
                                           xfer_comm* comm, xfer_stream* stream) {
  return compressing(Operation::kReduceScatter, {send, recv, recv_count, type, op}, how, comm,
                     stream);
}

xfer_status xfer_compressed_broadcast(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                      int root, const xfer_compression* how, xfer_comm* comm,
                                      xfer_stream* stream) {
  return collective(Operation::kBroadcast, comm, stream, [&](const Topology& ranks) {
    return compressed(rooted_call(Operation::kBroadcast, ranks, {send, recv, count, type}, root),
                      ranks, how);
  });
}

xfer_status xfer_compressed_all_gather(const void* send, void* recv, uint64_t send_count,
                                       xfer_dtype type, const xfer_compression* how,
                                       xfer_comm* comm, xfer_stream* stream) {
  return compressing(Operation::kAllGather, {send, recv, send_count, type}, how, comm, stream);
}

xfer_status xfer_compressed_all_to_all(const void* send, void* recv, uint64_t count,
                                       xfer_dtype type, const xfer_compression* how,
                                       xfer_comm* comm, xfer_stream* stream) {
  return compressing(Operation::kAllToAll, {send, recv, count, type}, how, comm, stream);
}

xfer_status xfer_compressed_all_to_allv(const void* send, const uint64_t* send_counts,
                                        const uint64_t* send_displacements, void* recv,
                                        const uint64_t* recv_counts,
                                        const uint64_t* recv_displacements, xfer_dtype type,
                                        const xfer_compression* how, xfer_comm* comm,
                                        xfer_stream* stream) {
  return collective(Operation::kAllToAllV, comm, stream, [&](const Topology& ranks) {
    return compressed(
        all_to_allv_call(ranks, {send, recv, 0, type}, {send_counts, send_displacements},
                         {recv_counts, recv_displacements}),
        ranks, how);
  });
}

xfer_status xfer_comm_refuse(xfer_comm* comm, const char* reason) {
  return enter({}, [&] {
    const std::string text = reason != nullptr ? reason : "no reason was given";
    if (comm != nullptr) open(comm).reject_collective({XFER_INVALID_ARGUMENT, text});
    throw Error(XFER_INVALID_ARGUMENT, text);
  });
}
