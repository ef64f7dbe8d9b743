#include <dlfcn.h>
#include <xfer/store.h>
#include <xfer/tensor.h>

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

xfer_status xfer_tensor_write(const xfer_tensor* tensor, const void* local, size_t local_bytes,
                              const xfer_piece* pieces, size_t count,
                              const xfer_request_options* options, xfer_request** request) {
  static const auto real =
      reinterpret_cast<decltype(&xfer_tensor_write)>(::dlsym(RTLD_NEXT, __func__));
  return real(tensor, local, local_bytes, pieces, count - 1, options, request);
}

xfer_status xfer_store_batch_get_into(xfer_store* store, xfer_object* objects, size_t count) {
  static const auto real =
      reinterpret_cast<decltype(&xfer_store_batch_get_into)>(::dlsym(RTLD_NEXT, __func__));
  const xfer_status status = real(store, objects, count);
  *static_cast<uint8_t*>(objects[count - 1].spans[0].data) ^= 1;
  return status;
}
