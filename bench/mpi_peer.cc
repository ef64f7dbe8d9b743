#include "mpi_peer.h"

#include <mpi.h>

#include <climits>

#include "core/error.h"

namespace xfer::bench {
namespace {

MPI_Datatype to_mpi(xfer_dtype type) {
  switch (type) {
    case XFER_INT8: return MPI_INT8_T;
    case XFER_UINT8: return MPI_UINT8_T;
    case XFER_INT16: return MPI_INT16_T;
    case XFER_UINT16: return MPI_UINT16_T;
    case XFER_INT32: return MPI_INT32_T;
    case XFER_UINT32: return MPI_UINT32_T;
    case XFER_INT64: return MPI_INT64_T;
    case XFER_UINT64: return MPI_UINT64_T;
    case XFER_FP64: return MPI_DOUBLE;
    default: return MPI_FLOAT;
  }
}

/// MPI has no average. It gets the sum, and is spared the division.
MPI_Op to_mpi(xfer_op op) {
  switch (op) {
    case XFER_PROD: return MPI_PROD;
    case XFER_MAX: return MPI_MAX;
    case XFER_MIN: return MPI_MIN;
    case XFER_BAND: return MPI_BAND;
    case XFER_BOR: return MPI_BOR;
    case XFER_BXOR: return MPI_BXOR;
    default: return MPI_SUM;
  }
}

xfer_dtype wire_type_of(const Workload& workload) {
  const xfer_dtype type = workload.reduction().output;
  const bool is_half = type == XFER_FP16 || type == XFER_BF16;
  return is_half && workload.operation() != Operation::kSendRecv ? XFER_FP32 : type;
}

Storage host_copy_of(const Storage& array, Placement placement) {
  return {array.on_device() ? array.size() : 0, placement};
}

}  // namespace

MpiPeer::MpiPeer(Workload& workload, Placement placement)
    : workload_(workload),
      kernels_(impl::process_settings().simd),
      streaming_size_(impl::process_settings().streaming_size),
      wire_type_(wire_type_of(workload)),
      elements_(host_copy_of(workload.elements(), placement)),
      scales_(host_copy_of(workload.scales(), placement)),
      output_(host_copy_of(workload.output(), placement)) {
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  const bool in_bytes = workload.operation() == Operation::kSendRecv;
  if ((in_bytes ? workload.bytes() : workload.input_count()) > INT_MAX) {
    impl::fail(XFER_UNSUPPORTED, "--vs mpi: MPI takes counts up to {}; lower -e", INT_MAX);
  }
  if (workload.operation() == Operation::kQuantReduceScatter) {
    widened_input_ = Storage(impl::bytes_of(wire_type_, workload.input_count()), placement);
  }
  if (wire_type_ != workload.reduction().output) {
    widened_output_ = Storage(impl::bytes_of(wire_type_, workload.output_count()), placement);
  }
}

std::string MpiPeer::describe(Operation operation) {
  switch (operation) {
    case Operation::kQuantAllReduce: return "xfer's dequantize, then MPI_Allreduce in place";
    case Operation::kQuantReduceScatter: return "xfer's dequantize, then MPI_Reduce_scatter_block";
    case Operation::kAllReduce: return "MPI_Allreduce, in fp32 for the 16-bit floats";
    case Operation::kSendRecv: return "MPI_Sendrecv";
    case Operation::kBarrier: return "MPI_Barrier";
  }
  return {};
}

void MpiPeer::run(bool in_place) {
  const auto& [input, type, op] = workload_.reduction();
  Storage& output = workload_.output();
  std::byte* const result = output.on_device() ? output_.data() : output.data();
  std::byte* const recv = widened_output_.size() > 0 ? widened_output_.data() : result;

  const std::byte* send =
      in_place ? on_host(output, output_) : on_host(workload_.elements(), elements_);
  if (input != impl::Encoding::plain(wire_type_)) {
    std::byte* const widened = widened_input_.size() > 0 ? widened_input_.data() : recv;
    convert(input, wire_type_, {send, on_host(workload_.scales(), scales_)}, widened,
            workload_.input_count());
    send = widened;
  }
  communicate(send, recv);
  if (recv != result) {
    convert(impl::Encoding::plain(wire_type_), type, {recv}, result, workload_.output_count());
  }
  if (output.on_device()) copy(output.span(), output_.span());
}

std::byte* MpiPeer::on_host(Storage& array, Storage& copy) {
  if (!array.on_device()) return array.data();
  xfer::copy(copy.span(), array.span());
  return copy.data();
}

void MpiPeer::convert(const impl::Encoding& from, xfer_dtype to, impl::Source source,
                      std::byte* output, uint64_t count) const {
  const bool stream = impl::bytes_of(to, count) >= streaming_size_;
  kernels_.reduce({{from, to, XFER_SUM},
                   {&source, 1},
                   0,
                   count,
                   output,
                   stream ? impl::Stores::kStreaming : impl::Stores::kCached});
}

void MpiPeer::communicate(const std::byte* send, std::byte* recv) const {
  const auto count = static_cast<int>(workload_.output_count());
  MPI_Datatype type = to_mpi(wire_type_);
  MPI_Op op = to_mpi(workload_.reduction().op);
  switch (workload_.operation()) {
    case Operation::kQuantAllReduce:
    case Operation::kAllReduce:
      MPI_Allreduce(send == recv ? MPI_IN_PLACE : send, recv, count, type, op, MPI_COMM_WORLD);
      break;
    case Operation::kQuantReduceScatter:
      MPI_Reduce_scatter_block(send, recv, count, type, op, MPI_COMM_WORLD);
      break;
    case Operation::kSendRecv: {
      const auto bytes = static_cast<int>(workload_.bytes());
      MPI_Sendrecv(send, bytes, MPI_BYTE, (rank_ + 1) % ranks_, 0, recv, bytes, MPI_BYTE,
                   (rank_ + ranks_ - 1) % ranks_, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      break;
    }
    case Operation::kBarrier: MPI_Barrier(MPI_COMM_WORLD); break;
  }
}

}  // namespace xfer::bench
