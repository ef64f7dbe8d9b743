/* Local and remote tensors, and the requests that move their data. Remote tensors come from
 * <xfer/endpoint.h>. The target is the process that owns a remote tensor's memory. The rules at the
 * top of <xfer/xfer.h> apply here too, and so do these:
 *
 * - Requests: The last two arguments of a call that moves data are `options` and `request`, and
 *   both may be null. With a null `request`, the call blocks until the transfer has completed.
 *   Otherwise it checks its arguments, starts the transfer and sets `*request`, which the caller
 *   frees with xfer_request_destroy(). The buffers are in use until the request has completed or
 *   failed. On a local tensor, the request has finished when the call returns.
 * - Failed writes: A failed write may have been partly done, but writes nothing more unless the
 *   status is XFER_IN_DOUBT. xfer_request_cancel() resolves that doubt, and so does a later request
 *   that moves data through the same tensor. A request that fails after all its data has moved may
 *   still have delivered its notification.
 * - Cancelling: xfer_request_cancel() ends a request at any stage, and the local buffer is free
 * when it returns, whatever the result. XFER_OK means that the request writes nothing more.
 *   XFER_IN_DOUBT means that the target has not confirmed this within `seconds`, and is not proven
 *   dead. In that case, do not reuse the remote range until a repeated call succeeds or the target
 *   has revoked the handle. xfer_request_destroy() cancels without waiting for the target, so an
 *   unfinished write may still reach the remote range.
 * - Ordering: Requests from one endpoint to one target take effect in the order of the calls.
 * - Errors: A write through a read-only handle fails with XFER_READ_ONLY. Any access through a
 *   revoked handle fails with XFER_REVOKED.
 * - Devices: A call first waits for the default streams of the devices that hold its local memory,
 *   like a call with a null stream. It cannot wait for the target's device work on exposed memory.
 */
#ifndef XFER_TENSOR_H
#define XFER_TENSOR_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <xfer/xfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Request options ------------------------------------------------------------------------ */

/* The maximum length of a notification in bytes. */
#define XFER_MAX_NOTIFICATION 4096

/* The options of a call that moves data. */
typedef struct xfer_request_options {
  size_t size; /* sizeof(xfer_request_options), set by the caller */
  /* The number of seconds after which the request is cancelled and fails with XFER_TIMED_OUT, or 0
   * for no limit. A request also times out if its data stalls for XFER_HEARTBEAT_TIMEOUT. */
  double timeout;
  /* A message of up to XFER_MAX_NOTIFICATION bytes, or null for none. The target receives it after
   * all the data has been written or read. The buffer is not used after the call returns. */
  const void* notification;
  size_t notification_bytes; /* the length of `notification`, which may be 0 */
} xfer_request_options;

/* Initializes an xfer_request_options: no timeout and no notification. */
#define XFER_REQUEST_OPTIONS_INIT {sizeof(xfer_request_options), 0, NULL, 0}

/* ---- Tensors and views ----------------------------------------------------------------------- */

/* An immutable descriptor of a strided array: an element type, a shape and strides. It does not own
 * the memory. A tensor may be destroyed while views, requests or batches made from it are still in
 * use. */
typedef struct xfer_tensor xfer_tensor;

/* The maximum number of axes of a tensor. */
#define XFER_MAX_AXES 8

/* Creates a local tensor over host or device memory. `type` must have 8 bits or more. `strides` are
 * in elements, and may be negative or 0. Null `strides` mean row-major order. */
XFER_API xfer_status xfer_tensor_wrap(xfer_tensor** tensor, void* data, xfer_dtype type,
                                      size_t axes, const uint64_t* shape, const int64_t* strides);

/* Frees the descriptor, but not the memory that it describes. Null is ignored. */
XFER_API void xfer_tensor_destroy(xfer_tensor* tensor);

/* The properties of a tensor, from xfer_tensor_describe(). */
typedef struct xfer_tensor_info {
  size_t size;                         /* sizeof(xfer_tensor_info), set by the caller */
  xfer_dtype type;                     /* the element type */
  size_t axes;                         /* the number of entries in the two shapes */
  uint64_t shape[XFER_MAX_AXES];       /* the full shape, including any overhang */
  uint64_t valid_shape[XFER_MAX_AXES]; /* the valid part; equal to `shape` after a reshape */
  int writable;                        /* 0 if the tensor's handle is read-only */
  /* How the data moves. "local" is a local tensor. "mapped" means that this process has mapped the
   * target's memory and copies directly. "shm", "tcp" and "fabric" name the transport to the
   * target. The string is never freed. */
  const char* path;
} xfer_tensor_info;

/* Initializes an xfer_tensor_info. */
#define XFER_TENSOR_INFO_INIT {sizeof(xfer_tensor_info), XFER_UINT8, 0, {0}, {0}, 0, NULL}

/* Describes the tensor in `*info`. Does not block. */
XFER_API xfer_status xfer_tensor_describe(const xfer_tensor* tensor, xfer_tensor_info* info);

/* Creates a view of the tile that starts at `offsets` and has the given `shape`. `axes` must be the
 * tensor's number of axes.
 *
 * The tile may overhang the edge of the tensor. Only its valid part is ever read or written, and
 * the rest reads as zeros. `valid_shape` gives the valid part; if it is null, the valid part is all
 * of the tile that lies within the tensor's own valid part. Fails with XFER_OUT_OF_RANGE if
 * `offsets` or `valid_shape` reach past the edge.
 */
XFER_API xfer_status xfer_tensor_view(xfer_tensor** view, const xfer_tensor* tensor, size_t axes,
                                      const uint64_t* shape, const uint64_t* offsets,
                                      const uint64_t* valid_shape);

/* Creates a view of the same elements, in row-major order, with another shape. Nothing is copied.
 * If the new shape cannot be expressed with strides, or the tensor overhangs, the result can only
 * be cloned or passed as a `tile` or `values` argument. */
XFER_API xfer_status xfer_tensor_reshape(xfer_tensor** reshaped, const xfer_tensor* tensor,
                                         size_t axes, const uint64_t* shape);

/* ---- Moving tiles and rows ------------------------------------------------------------------- */

/* Copies all elements of the tensor into `dst`, in row-major order. `bytes` must be exactly their
 * total size. */
XFER_API xfer_status xfer_tensor_clone(const xfer_tensor* tensor, void* dst, size_t bytes,
                                       const xfer_request_options* options, xfer_request** request);

/* Writes `tile` into `tensor` at `offsets`. Only elements that are valid in both are written. The
 * two must have the same type and number of axes. A remote `tile` is fetched before the call
 * returns. */
XFER_API xfer_status xfer_tensor_assemble(const xfer_tensor* tensor, const xfer_tensor* tile,
                                          const uint64_t* offsets,
                                          const xfer_request_options* options,
                                          xfer_request** request);

/* Computes `tensor[indices[0], ..., indices[count - 1]] = values`, like PyTorch's index_put_.
 *
 * The indices are XFER_INT32 or XFER_INT64 tensors. They are broadcast together, and are read
 * before the call returns. Negative indices count from the end. If any index is out of range, the
 * call fails with XFER_OUT_OF_RANGE and writes nothing. `values` has the type of `tensor`, and is
 * broadcast to the shape of the indices followed by the remaining axes.
 *
 * If an index is repeated, the last value wins. With a nonzero `accumulate`, the values are added
 * instead, in order and with rounding after each addition. No addition is lost when several
 * processes or threads accumulate through this call at once. Accumulation supports the types of
 * xfer_all_reduce().
 */
XFER_API xfer_status xfer_tensor_index_put(const xfer_tensor* tensor,
                                           const xfer_tensor* const* indices, size_t count,
                                           const xfer_tensor* values, int accumulate,
                                           const xfer_request_options* options,
                                           xfer_request** request);

/* Computes `dst = tensor[indices[0], ..., indices[count - 1]]` in row-major order, the inverse of
 * xfer_tensor_index_put(). `bytes` must be exactly the size of the result. */
XFER_API xfer_status xfer_tensor_index_select(const xfer_tensor* tensor,
                                              const xfer_tensor* const* indices, size_t count,
                                              void* dst, size_t bytes,
                                              const xfer_request_options* options,
                                              xfer_request** request);

/* ---- Moving bytes ---------------------------------------------------------------------------- */

/* A byte range of a local buffer, paired with a range of the same length in a contiguous tensor. */
typedef struct xfer_piece {
  uint64_t local_offset;  /* in bytes, from the buffer's start */
  uint64_t remote_offset; /* in bytes, from the tensor's start */
  uint64_t bytes;         /* the length of both ranges */
} xfer_piece;

/* Copies `count` pieces of a contiguous tensor into `local`. If any piece is out of range, the call
 * fails with XFER_OUT_OF_RANGE and moves nothing. Where destination ranges overlap, either piece
 * may win. The `pieces` array is not used after the call returns. */
XFER_API xfer_status xfer_tensor_read(const xfer_tensor* tensor, void* local, size_t local_bytes,
                                      const xfer_piece* pieces, size_t count,
                                      const xfer_request_options* options, xfer_request** request);

/* Like xfer_tensor_read(), but copies from `local` into the tensor. */
XFER_API xfer_status xfer_tensor_write(const xfer_tensor* tensor, const void* local,
                                       size_t local_bytes, const xfer_piece* pieces, size_t count,
                                       const xfer_request_options* options, xfer_request** request);

/* A prepared read or write, which is validated once and can be posted any number of times. */
typedef struct xfer_batch xfer_batch;

/* Prepares an xfer_tensor_read(): validates the arguments, but moves no data. Every post writes to
 * `local`, which must stay valid for as long as the batch is posted. */
XFER_API xfer_status xfer_batch_prepare_read(xfer_batch** batch, const xfer_tensor* tensor,
                                             void* local, size_t local_bytes,
                                             const xfer_piece* pieces, size_t count);

/* Prepares an xfer_tensor_write(): validates the arguments, but moves no data. Every post reads
 * from `local`, which must stay valid for as long as the batch is posted. */
XFER_API xfer_status xfer_batch_prepare_write(xfer_batch** batch, const xfer_tensor* tensor,
                                              const void* local, size_t local_bytes,
                                              const xfer_piece* pieces, size_t count);

/* Runs the prepared read or write once. */
XFER_API xfer_status xfer_batch_post(const xfer_batch* batch, const xfer_request_options* options,
                                     xfer_request** request);

/* Frees a batch. Requests that were posted from it keep running. Null is ignored. */
XFER_API void xfer_batch_destroy(xfer_batch* batch);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
