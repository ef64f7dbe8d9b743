#include <dlfcn.h>
#include <xfer/xfer.h>

xfer_status xfer_quant_all_reduce(const void* x, const void* scales, void* recv, uint64_t count,
                                  xfer_quant format, xfer_dtype output, xfer_op op, xfer_comm* comm,
                                  xfer_stream* stream) {
  static const auto real =
      reinterpret_cast<decltype(&xfer_quant_all_reduce)>(::dlsym(RTLD_NEXT, __func__));
  const xfer_status status = real(x, scales, recv, count, format, output, op, comm, stream);
  int rank = 0;
  xfer_comm_rank(comm, &rank);
  if (rank == 1) static_cast<uint32_t*>(recv)[count - 1] ^= 1;
  return status;
}

xfer_status xfer_compressed_all_reduce(const void* send, void* recv, uint64_t count,
                                       xfer_dtype type, xfer_op op, const xfer_compression* how,
                                       xfer_comm* comm, xfer_stream* stream) {
  static const auto real =
      reinterpret_cast<decltype(&xfer_compressed_all_reduce)>(::dlsym(RTLD_NEXT, __func__));
  const xfer_status status = real(send, recv, count, type, op, how, comm, stream);
  static_cast<float*>(recv)[count - 1] += 1;
  return status;
}
