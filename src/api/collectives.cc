#include "api/entry.h"

using namespace xfer::impl;

namespace {

/// `make_call` checks the arguments, given the number of ranks.
template <class MakeCall>
xfer_status collective(Operation operation, xfer_comm* comm, xfer_stream* stream,
                       MakeCall make_call) {
  return enter({}, [&] {
    Communicator& communicator = open(comm);
    const Call call = [&] {
      try {
        return make_call(communicator.size());
      } catch (const Error& error) {
        communicator.refuse_collective(error);
        throw error.within(name_of(operation));
      }
    }();
    communicator.collective(call, stream);
  });
}

}  // namespace

xfer_status xfer_barrier(xfer_comm* comm, xfer_stream* stream) {
  return collective(Operation::kBarrier, comm, stream, [](int) { return Call{}; });
}

xfer_status xfer_all_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                            xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  return collective(Operation::kAllReduce, comm, stream,
                    [&](int) { return all_reduce_call(send, recv, count, type, op); });
}

xfer_status xfer_quant_all_reduce(const void* x, const void* scales, void* recv, uint64_t count,
                                  xfer_quant format, xfer_dtype output, xfer_op op, xfer_comm* comm,
                                  xfer_stream* stream) {
  constexpr Operation kOperation = Operation::kQuantAllReduce;
  return collective(kOperation, comm, stream, [&](int) {
    return quant_call(kOperation, x, scales, recv, count, 1, format, output, op);
  });
}

xfer_status xfer_quant_reduce_scatter(const void* x, const void* scales, void* recv,
                                      uint64_t recv_count, xfer_quant format, xfer_dtype output,
                                      xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  constexpr Operation kOperation = Operation::kQuantReduceScatter;
  return collective(kOperation, comm, stream, [&](int ranks) {
    return quant_call(kOperation, x, scales, recv, recv_count, ranks, format, output, op);
  });
}

xfer_status xfer_comm_refuse(xfer_comm* comm, const char* reason) {
  return enter({}, [&] {
    const std::string text = reason != nullptr ? reason : "no reason was given";
    if (comm != nullptr) open(comm).refuse_collective({XFER_INVALID_ARGUMENT, text});
    throw Error(XFER_INVALID_ARGUMENT, text);
  });
}
