/* Tensors, local or remote, and the requests that move their data. <xfer/endpoint.h> makes the
 * remote ones. The rules at the top of <xfer/xfer.h> hold here too.
 *
 * Requests. A call that moves data ends in `options` and `request`, and both may be null. With a
 *           null `request` it returns when it is done. Otherwise it checks its arguments, and its
 *           buffers are in use until the request has ended. The requests of one endpoint to one
 *           owner take effect in the order in which they were made. On a local tensor a request has
 *           ended when the call returns.
 * Devices.  A call first waits for the default streams of the devices that hold its local memory,
 *           as one with a null stream does. It cannot know of an owner's work on exposed memory.
 */
#ifndef XFER_TENSOR_H
#define XFER_TENSOR_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <xfer/xfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Requests -------------------------------------------------------------------------------- */

/* A move of data that goes on after its call has returned. */
typedef struct xfer_request xfer_request;

/* The most bytes that a notification has. */
#define XFER_MAX_NOTIFICATION 4096

/* What any call that moves data may be given. */
typedef struct xfer_request_options {
  size_t size; /* sizeof(xfer_request_options), set by the caller */
  /* Seconds after which the request is cancelled, and fails with XFER_TIMED_OUT. 0 for no limit. It
   * also fails so once its data has not moved for XFER_HEARTBEAT_TIMEOUT. */
  double timeout;
  /* Null, or up to XFER_MAX_NOTIFICATION bytes for the owner, who gets them once all the data has
   * been written or read. They are not needed after the call returns. */
  const void* notification;
  size_t notification_bytes; /* its length, which may be 0 */
} xfer_request_options;

/* No timeout, and no notification. */
#define XFER_REQUEST_OPTIONS_INIT {sizeof(xfer_request_options), 0, NULL, 0}

/* Waits for the request's end, and returns its failure, as often as it is called. Part of a failed
 * write may have been done, but nothing more will be, unless the failure is XFER_IN_DOUBT. That
 * doubt also ends when a later request through the same tensor has moved data. A request that fails
 * after all its data has moved may still have notified.
 *
 * XFER_ABORTED means that only the wait has ended, by xfer_set_interrupt(). The request goes on,
 * and its buffers are still in use. */
XFER_API xfer_status xfer_request_wait(xfer_request* request);

/* As xfer_request_wait() for up to `seconds`, and sets `*done` to whether the request has ended. */
XFER_API xfer_status xfer_request_wait_for(xfer_request* request, double seconds, int* done);

/* Ends the request with XFER_CANCELLED, unless it has ended. Its local buffer is then free,
 * whatever this returns. XFER_OK means that it writes nothing any more. XFER_IN_DOUBT means that
 * the owner has neither confirmed that within `seconds` nor is proven dead: the remote range must
 * not be reused until a later call of this succeeds, or its owner has revoked the handle. */
XFER_API xfer_status xfer_request_cancel(xfer_request* request, double seconds);

/* Cancels it, without waiting for the owner. Its local buffer is free on return, but the remote
 * range of a write that had not ended may still be written: xfer_request_cancel() tells when that
 * is over. Null is ignored. */
XFER_API void xfer_request_destroy(xfer_request* request);

/* ---- Tensors and views ----------------------------------------------------------------------- */

/* A type, a shape and strides over memory that it does not own. It never changes, and does not need
 * the tensor of which it is a view. Nor does a request or a batch. */
typedef struct xfer_tensor xfer_tensor;

/* The most axes that a tensor has. */
#define XFER_MAX_AXES 8

/* Describes host or device memory. `type` has 8 bits or more. `strides` count elements, and may be
 * negative or 0; null means row-major order. */
XFER_API xfer_status xfer_tensor_wrap(xfer_tensor** tensor, void* data, xfer_dtype type,
                                      size_t axes, const uint64_t* shape, const int64_t* strides);

/* Frees the description, and not the memory. Null is ignored. */
XFER_API void xfer_tensor_destroy(xfer_tensor* tensor);

/* What xfer_tensor_describe() tells of a tensor. */
typedef struct xfer_tensor_info {
  size_t size;                         /* sizeof(xfer_tensor_info), set by the caller */
  xfer_dtype type;                     /* of its elements */
  size_t axes;                         /* how many entries the two shapes have */
  uint64_t shape[XFER_MAX_AXES];       /* with any overhang */
  uint64_t valid_shape[XFER_MAX_AXES]; /* after a reshape, the same as `shape` */
  int writable;                        /* 0 if its handle is read-only */
  /* "local"; "mapped" if this process copies from and to the owner's memory itself; or else the
   * transport to the owner's thread that does: "shm", "tcp" or "fabric". It is never freed. */
  const char* path;
} xfer_tensor_info;

/* What an xfer_tensor_info starts as. */
#define XFER_TENSOR_INFO_INIT {sizeof(xfer_tensor_info), XFER_UINT8, 0, {0}, {0}, 0, NULL}

/* Fills in `info`. Does not wait. */
XFER_API xfer_status xfer_tensor_describe(const xfer_tensor* tensor, xfer_tensor_info* info);

/* The tile of `shape` that starts at `offsets`; `axes` is the tensor's. It may overhang the edge.
 * Its valid part is `valid_shape`, or with null all that lies within the tensor's own valid part.
 * Only that is ever read or written, and the rest reads as zeros. Offsets past the edge, or a
 * `valid_shape` that reaches past it, are XFER_OUT_OF_RANGE. */
XFER_API xfer_status xfer_tensor_view(xfer_tensor** view, const xfer_tensor* tensor, size_t axes,
                                      const uint64_t* shape, const uint64_t* offsets,
                                      const uint64_t* valid_shape);

/* The same elements in row-major order, in another shape. Nothing is copied. If no strides give
 * that shape, or the tensor overhangs, the result can be cloned and passed as a tile or as values,
 * and nothing else. */
XFER_API xfer_status xfer_tensor_reshape(xfer_tensor** reshaped, const xfer_tensor* tensor,
                                         size_t axes, const uint64_t* shape);

/* ---- Moving tiles and rows ------------------------------------------------------------------- */

/* Fetches all elements, in row-major order, into `dst`, which has exactly their size. */
XFER_API xfer_status xfer_tensor_clone(const xfer_tensor* tensor, void* dst, size_t bytes,
                                       const xfer_request_options* options, xfer_request** request);

/* Writes `tile` at `offsets`, as far as both are valid, and leaves the rest alone. Both have the
 * same type and number of axes. A remote `tile` is fetched before the call returns. */
XFER_API xfer_status xfer_tensor_assemble(const xfer_tensor* tensor, const xfer_tensor* tile,
                                          const uint64_t* offsets,
                                          const xfer_request_options* options,
                                          xfer_request** request);

/* tensor[indices[0], ..., indices[count - 1]] = values, as PyTorch's index_put_. The indices are of
 * XFER_INT32 or _INT64, are broadcast together, and are read before the call returns. Negative ones
 * wrap. If one is XFER_OUT_OF_RANGE, nothing is written. `values` has the tensor's type, and is
 * broadcast to the indices' shape followed by that of the other axes.
 *
 * Of repeated indices the last wins. With `accumulate` they all add, in order and rounding each
 * time, and no addition through this call is lost to another process or thread. That takes the
 * types of xfer_all_reduce(). */
XFER_API xfer_status xfer_tensor_index_put(const xfer_tensor* tensor,
                                           const xfer_tensor* const* indices, size_t count,
                                           const xfer_tensor* values, int accumulate,
                                           const xfer_request_options* options,
                                           xfer_request** request);

/* The inverse of xfer_tensor_index_put(): dst = tensor[indices[0], ...], in row-major order. `dst`
 * has exactly its size. */
XFER_API xfer_status xfer_tensor_index_select(const xfer_tensor* tensor,
                                              const xfer_tensor* const* indices, size_t count,
                                              void* dst, size_t bytes,
                                              const xfer_request_options* options,
                                              xfer_request** request);

/* ---- Moving bytes ---------------------------------------------------------------------------- */

/* Some bytes of a local buffer, and as many of a contiguous tensor. */
typedef struct xfer_piece {
  uint64_t local_offset;  /* in bytes, from the buffer's start */
  uint64_t remote_offset; /* in bytes, from the tensor's start */
  uint64_t bytes;         /* its length */
} xfer_piece;

/* Copies pieces of a contiguous tensor into `local`. If one is XFER_OUT_OF_RANGE, nothing is moved.
 * Where pieces that are written overlap, either may win. The array of pieces is not needed after
 * the call returns. */
XFER_API xfer_status xfer_tensor_read(const xfer_tensor* tensor, void* local, size_t local_bytes,
                                      const xfer_piece* pieces, size_t count,
                                      const xfer_request_options* options, xfer_request** request);

/* As xfer_tensor_read(), from `local` into the tensor. */
XFER_API xfer_status xfer_tensor_write(const xfer_tensor* tensor, const void* local,
                                       size_t local_bytes, const xfer_piece* pieces, size_t count,
                                       const xfer_request_options* options, xfer_request** request);

/* A read or a write of pieces, checked once, to be posted any number of times. */
typedef struct xfer_batch xfer_batch;

/* Checks the arguments of xfer_tensor_read(), and moves nothing. Each post uses `local`. */
XFER_API xfer_status xfer_batch_prepare_read(xfer_batch** batch, const xfer_tensor* tensor,
                                             void* local, size_t local_bytes,
                                             const xfer_piece* pieces, size_t count);

/* Checks the arguments of xfer_tensor_write(), and moves nothing. Each post uses `local`. */
XFER_API xfer_status xfer_batch_prepare_write(xfer_batch** batch, const xfer_tensor* tensor,
                                              const void* local, size_t local_bytes,
                                              const xfer_piece* pieces, size_t count);

/* Does the batch's read or write once more. */
XFER_API xfer_status xfer_batch_post(const xfer_batch* batch, const xfer_request_options* options,
                                     xfer_request** request);

/* Its requests go on. Null is ignored. */
XFER_API void xfer_batch_destroy(xfer_batch* batch);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
