/* The C interface of xfer. These rules hold for every call:
 *
 * - Errors: A call that can fail returns an xfer_status, and xfer_last_error() describes the cause.
 * - Memory: Any buffer may be host or device memory, at any alignment. xfer detects the kind from
 *   the pointer. Peers on the same host read memory from xfer_alloc() in place. Other memory moves
 *   through a staging buffer or by cross-memory attach.
 * - Blocking calls: A call with a null `stream` first waits for the default streams of the devices
 *   that hold its buffers. It returns when the operation has completed.
 * - Queued calls: A call with a stream checks its arguments, queues the operation and returns. Its
 *   buffers are in use until the stream has run the operation. A failure is reported by a wait for
 *   the stream, or for an event recorded after the call. Until xfer_stream_synchronize() has
 *   returned that failure, later communicator calls on the stream fail too, and each fails its
 *   communicator.
 * - Posted calls: A call whose `stream` is xfer_post(&request) checks its arguments, starts the
 *   operation and returns. Its buffers are in use until the request has finished.
 * - Buffers: Once an operation has completed or failed, nothing writes to its buffers. After a
 *   failure the contents of the output are unspecified.
 * - Threads: Every function may be called from any thread. An object must not be destroyed while
 *   another thread is in a call on it.
 * - Timeouts: A `seconds` argument that limits a wait may be 0 to 1e9, and 0 polls without waiting.
 *   The `timeout` in xfer_request_options is different: there, 0 means no limit.
 * - Extensible structs: A struct whose first field is `size` may gain fields at its end in a later
 *   release. Initialize it with its _INIT macro, then set fields by name. A newer library treats
 *   the fields that the caller's struct lacks as zero. An older library fails with XFER_UNSUPPORTED
 *   if an input has a nonzero byte past the fields that it knows. A call that fills in such a
 *   struct sets `size` to the number of bytes filled, and leaves the rest untouched. All other
 *   structs never change.
 * - Settings: Names such as XFER_TIMEOUT are settings, which come from an xfer_config, the
 *   environment or a config file. `xfer info` lists them.
 */
#ifndef XFER_XFER_H
#define XFER_XFER_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

/* The major version of these headers. xfer_version() returns the version of the library. */
#define XFER_VERSION_MAJOR 0

/* The minor version of these headers. */
#define XFER_VERSION_MINOR 1

/* The patch level of these headers. */
#define XFER_VERSION_PATCH 0

/* Marks the functions that the library exports. Only xfer's headers use it. */
#define XFER_API __attribute__((visibility("default")))

#ifdef __cplusplus
/* In C++ only an enum with a fixed type may hold every int, as it can in C. */
#define XFER_ENUM(name) enum name : int
extern "C" {
#else
#define XFER_ENUM(name) enum name
#endif

/* ---- Errors ---------------------------------------------------------------------------------- */

/* clang-format off */
/* The result of a call. A later release may add error codes. Codes 12 to 17 belong to one-sided
 * access (<xfer/endpoint.h>), and codes 18 to 22 mainly to the object store (<xfer/store.h>). */
typedef XFER_ENUM(xfer_status) {
  XFER_OK = 0,                /* success */
  XFER_INVALID_ARGUMENT = 1,  /* an argument or a setting of this rank is invalid */
  XFER_OUT_OF_MEMORY = 2,     /* out of host or device memory, or over XFER_MEMORY_LIMIT */
  XFER_UNSUPPORTED = 3,       /* valid, but not possible in this build or on this machine */
  XFER_TIMED_OUT = 4,         /* no progress for XFER_TIMEOUT seconds */
  XFER_ABORTED = 5,           /* a rank called xfer_comm_abort(), or a wait was interrupted */
  XFER_MISMATCH = 6,          /* ranks disagree on a call or on a setting */
  XFER_PEER_FAILED = 7,       /* another rank died, stopped responding, left, or failed */
  XFER_SYSTEM_ERROR = 8,      /* a system call or a callback failed */
  XFER_INTERNAL_ERROR = 9,    /* a bug in xfer */
  XFER_EXCLUDED = 10,         /* the other ranks have continued without this rank */
  XFER_NO_QUORUM = 11,        /* too few ranks are reachable to continue; the others may */
  XFER_CANCELLED = 12,        /* xfer_request_cancel() has ended the request */
  XFER_IN_DOUBT = 13,         /* a peer is unresponsive but not proven dead, and may still write */
  XFER_BAD_HANDLE = 14,       /* the handle is damaged, or is not a handle */
  XFER_REVOKED = 15,          /* the target has revoked the handle */
  XFER_READ_ONLY = 16,        /* the handle does not allow writing */
  XFER_OUT_OF_RANGE = 17,     /* an offset or an index lies outside the exposed tensor */
  XFER_NOT_FOUND = 18,        /* no object has this key, or no communicator has this name */
  XFER_EXISTS = 19,           /* the key already exists, and keeps its old value */
  XFER_STORE_FULL = 20,       /* too few members have room, even after eviction */
  XFER_BUFFER_TOO_SMALL = 21, /* an object or a tensor is larger than the buffer for it */
  XFER_KEY_TOO_LONG = 22      /* the key is longer than XFER_MAX_KEY bytes */
} xfer_status;
/* clang-format on */

/* Returns the message of the calling thread's most recent failure. The string is never null, and
 * stays valid until the thread's next failure. */
XFER_API const char* xfer_last_error(void);

/* Returns the number of ranks that caused the calling thread's most recent failure, at most 256,
 * and points `*ranks` at them. The array stays valid until the thread's next failure. */
XFER_API int xfer_last_error_ranks(const int** ranks);

/* Returns a short name for a status, such as "timed out". The string is never null. */
XFER_API const char* xfer_status_name(xfer_status status);

/* A callback that returns nonzero to interrupt a wait. See xfer_set_interrupt(). */
typedef int (*xfer_interrupt_fn)(void* context);

/* Installs a callback that can interrupt the calling thread's waits, for example on Ctrl-C. A null
 * `check` removes the callback.
 *
 * While the thread waits for other ranks, a request, an endpoint or the store, xfer calls `check`
 * on that thread about five times a second. If `check` returns nonzero, the waiting call fails with
 * XFER_ABORTED, and `check` must keep returning nonzero from then on. `check` must not make a
 * blocking call or destroy an object that is in use. Waits for streams and events do not call it.
 *
 * The effect of an interrupt depends on what was waiting:
 *
 * - A call on a communicator fails the communicator.
 * - An endpoint or a store remains usable, and a request that was waited for keeps running.
 * - A blocking tensor call (one with a null `request`) is cancelled, and may fail with
 *   XFER_IN_DOUBT instead of XFER_ABORTED.
 */
XFER_API void xfer_set_interrupt(xfer_interrupt_fn check, void* context);

/* Returns the version of the loaded library, as "major.minor.patch". */
XFER_API const char* xfer_version(void);

/* ---- Types and formats ----------------------------------------------------------------------- */

/* clang-format off */
/* The element type of an array. */
typedef XFER_ENUM(xfer_dtype) {
  XFER_INT8 = 0,   /* int8_t */
  XFER_UINT8 = 1,  /* uint8_t */
  XFER_INT16 = 2,  /* int16_t */
  XFER_UINT16 = 3, /* uint16_t */
  XFER_INT32 = 4,  /* int32_t */
  XFER_UINT32 = 5, /* uint32_t */
  XFER_INT64 = 6,  /* int64_t */
  XFER_UINT64 = 7, /* uint64_t */
  XFER_FP16 = 8,   /* IEEE half precision */
  XFER_BF16 = 9,   /* bfloat16 */
  XFER_FP32 = 10,  /* float */
  XFER_FP64 = 11,  /* double */
  XFER_INT4 = 12,  /* 4-bit integer; two per byte, low nibble first */
  XFER_E2M1 = 13,  /* FP4; two per byte, low nibble first */
  XFER_E4M3 = 14,  /* FP8 without infinities ("fn") */
  XFER_E5M2 = 15,  /* FP8 with infinities */
  XFER_HIF8 = 16,  /* HiFloat8 */
  XFER_E8M0 = 17   /* the MX scale: 2^(code - 127) */
} xfer_dtype;

/* The operator of a reduction. */
typedef XFER_ENUM(xfer_op) {
  XFER_SUM = 0,  /* sum */
  XFER_PROD = 1, /* product */
  XFER_MAX = 2,  /* maximum */
  XFER_MIN = 3,  /* minimum */
  XFER_AVG = 4,  /* sum divided by the number of ranks; integers round toward zero */
  XFER_BAND = 5, /* bitwise and; integers only */
  XFER_BOR = 6,  /* bitwise or; integers only */
  XFER_BXOR = 7  /* bitwise exclusive or; integers only */
} xfer_op;
/* clang-format on */

/* A quantized format, in which each group of `group_size` consecutive elements shares one scale.
 * Every combination of the values below is valid. The last group of an array may be shorter.
 *
 * NVFP4 is {XFER_E2M1, XFER_E4M3, 16}. Its scale array begins with one float, the tensor scale,
 * which multiplies the scales of all groups. Those follow it. */
typedef struct xfer_quant {
  xfer_dtype element;  /* XFER_INT8, XFER_INT4, XFER_E2M1, XFER_E4M3, XFER_E5M2 or XFER_HIF8 */
  xfer_dtype scale;    /* XFER_FP32 or XFER_E8M0 */
  uint32_t group_size; /* 128 or 32 */
} xfer_quant;

/* Sets `*format` to a named format: int8, int4, e4m3, e5m2, hif8, mxfp8, mxfp8_e5m2, mxfp4 or
 * nvfp4. */
XFER_API xfer_status xfer_quant_from_name(xfer_quant* format, const char* name);

/* Computes the sizes in bytes of the element array and the scale array for `count` elements. */
XFER_API xfer_status xfer_quant_bytes(xfer_quant format, uint64_t count, size_t* element_bytes,
                                      size_t* scale_bytes);

/* clang-format off */
/* How quantization rounds a value that lies between two codes. */
typedef XFER_ENUM(xfer_rounding) {
  XFER_NEAREST = 0,   /* to the nearest code */
  XFER_STOCHASTIC = 1 /* up or down at random, without bias */
} xfer_rounding;

/* How quantization chooses the power of two for an XFER_E8M0 scale. */
typedef XFER_ENUM(xfer_scale_rule) {
  XFER_SCALE_UP = 0, /* the smallest scale that clips no value */
  XFER_SCALE_OCP = 1 /* the OCP Microscaling rule, which may clip a group's largest values */
} xfer_scale_rule;

/* A transform that is applied to each group before quantization, and inverted after decoding. */
typedef XFER_ENUM(xfer_rotation) {
  XFER_NO_ROTATION = 0, /* no transform */
  XFER_HADAMARD = 1     /* spreads an outlier over its group; only for data that xfer decodes */
} xfer_rotation;
/* clang-format on */

/* The options for quantizing floating-point data. */
typedef struct xfer_compression {
  size_t size;                /* sizeof(xfer_compression), set by the caller */
  xfer_quant format;          /* the format of the elements and the scales */
  xfer_rounding rounding;     /* how the elements are rounded */
  xfer_scale_rule scale_rule; /* only for XFER_E8M0 scales */
  xfer_rotation rotation;     /* the transform applied to each group */
  /* The seed of stochastic rounding. Change it on every step. Collectives mix in the rank. */
  uint64_t seed;
  /* The error-feedback buffer, or null for none. It holds the quantization error of earlier calls,
   * which this call adds to its input. It has one float per input element, starts as zeros, and
   * must be on the same device as the input, or on the host with it. Use one buffer only for calls
   * of the same kind and count on the same communicator. */
  float* residual;
  uint64_t residual_count; /* the number of floats in `residual`, or 0 without one */
} xfer_compression;

/* clang-format off */
/* Initializes an xfer_compression to int8, rounded to nearest. */
#define XFER_COMPRESSION_INIT \
  {sizeof(xfer_compression), {XFER_INT8, XFER_FP32, 128}, XFER_NEAREST, XFER_SCALE_UP, \
   XFER_NO_ROTATION, 0, NULL, 0}
/* clang-format on */

/* ---- Settings -------------------------------------------------------------------------------- */

/* A set of settings that override the environment. `xfer info` lists the keys. */
typedef struct xfer_config xfer_config;

/* Creates an empty config. Free it with xfer_config_destroy(). */
XFER_API xfer_status xfer_config_create(xfer_config** config);

/* Sets the setting `key` to `value`. On an unknown key or a malformed value, the call fails and
 * leaves the config unchanged. */
XFER_API xfer_status xfer_config_set(xfer_config* config, const char* key, const char* value);

/* Loads a config file (YAML or JSON) or an HCCL rank table, replacing any file loaded before. The
 * environment overrides the file's settings. On failure the config is unchanged, and the error
 * message names the line. */
XFER_API xfer_status xfer_config_load(xfer_config* config, const char* path);

/* Frees a config. Communicators that were created with it no longer need it. Null is ignored. */
XFER_API void xfer_config_destroy(xfer_config* config);

/* ---- Devices and memory ---------------------------------------------------------------------- */

/* The device id of host memory. It is accepted wherever a device id is expected. */
#define XFER_HOST (-1)

/* Sets `*count` to the number of devices. A process uses one type of device, which XFER_DEVICE_TYPE
 * selects when devices are first used. If that type is not available, the call fails with
 * XFER_UNSUPPORTED, and the message says what is missing. */
XFER_API xfer_status xfer_device_count(int* count);

/* Points `*name` at a description of the device, such as "emulated device 3" or "CUDA device 0
 * (NVIDIA H200)". The string stays valid until the process exits. */
XFER_API xfer_status xfer_device_name(const char** name, int device);

/* Allocates memory that peers can read without a copy, on `device` or on XFER_HOST. The buffer is
 * aligned to 2 MiB. Its pages are committed at once, so a shortage fails this call instead of
 * causing a fault later. If `bytes` is 0, `*ptr` is set to null. */
XFER_API xfer_status xfer_alloc(void** ptr, size_t bytes, int device);

/* Like xfer_alloc(), but the buffer is only sure to be aligned to `alignment`, which is a power of
 * two up to 2 MiB. Host buffers under 1 MiB with an alignment of up to 4 KiB then share huge-page
 * blocks, so each takes only its own pages of address space. */
XFER_API xfer_status xfer_alloc_aligned(void** ptr, size_t bytes, size_t alignment, int device);

/* Frees a buffer from xfer_alloc() and returns its pages to the system. No operation may still be
 * using the buffer. If a forked child shares a host buffer, the pages stay until the child has
 * gone. Null is ignored. A double free, or a pointer that xfer_alloc() did not return, fails with
 * XFER_INVALID_ARGUMENT. */
XFER_API xfer_status xfer_free(void* ptr);

/* Registers long-lived memory that the program allocated itself, to speed up transfers. The memory
 * must stay allocated until xfer_deregister(), and registered ranges must not overlap.
 *
 * - Memory from cudaMalloc() is then read in place by peers.
 * - Host memory is pinned for the GPU's copy engines.
 * - An RDMA fabric reads and writes the memory in place.
 * - On one host, other memory is still staged.
 *
 * Fails with XFER_INVALID_ARGUMENT if `bytes` is 0 or the memory comes from xfer_alloc().
 */
XFER_API xfer_status xfer_register(void* ptr, size_t bytes);

/* Deregisters a range. No operation may still be using it. `ptr` must be the pointer that was
 * passed to xfer_register(), or the call fails with XFER_INVALID_ARGUMENT.
 *
 * The call waits up to one second for the peers to release their mappings of the range. Peers in a
 * communicator that has failed or been destroyed release theirs only when they destroy their own
 * communicator.
 */
XFER_API xfer_status xfer_deregister(void* ptr);

/* ---- Streams and events ---------------------------------------------------------------------- */

/* A queue of operations that run in order, in the background. */
typedef struct xfer_stream xfer_stream;

/* A marker in a stream, which completes when the stream has run everything before it. */
typedef struct xfer_event xfer_event;

/* Creates a stream on `device` or on XFER_HOST. Any stream accepts buffers in any kind of
 * memory. */
XFER_API xfer_status xfer_stream_create(xfer_stream** stream, int device);

/* Wraps a cudaStream_t or a cl_command_queue of `device`. The native stream must outlive the
 * wrapper. A null `native` means the default stream.
 *
 * Calls on a wrapped stream block. Each waits for the native stream's earlier work and has
 * completed when it returns, so later native work sees its result. xfer_stream_wait_event() blocks
 * too, but xfer_event_record() does not. To overlap communication with computation, record an event
 * on the wrapped stream, and make a stream from xfer_stream_create() wait for that event.
 */
XFER_API xfer_status xfer_stream_wrap(xfer_stream** stream, int device, void* native);

/* Wraps a native stream like xfer_stream_wrap(), but calls on it do not block. Each is queued on
 * the native stream and returns at once, as in NCCL: it starts after the native stream's earlier
 * work, and later native work waits for it. With CUDA, calls can be captured in a graph. On an
 * emulated device, `native` is a stream from xfer_stream_create(), or null for a stream of the
 * wrapper's own.
 *
 * - A call's buffers must be on `device` or on the host. They are in use until the native stream
 * has passed the call.
 * - Every rank must make a given collective on such a stream, or none. These collectives run in the
 *   order in which they were called, or their graphs launched, even on different streams. They are
 *   independent of the communicator's other collectives, and all use the same `device`.
 * - A communicator's first such collective blocks until every rank has made it, and sets up memory.
 *   With CUDA that may wait for all work on the GPU.
 * - A call's timeout starts when the stream reaches it. A call that fails sets every bit of its
 *   output, which makes floats NaN, and lets the stream go on. The error is returned by the next
 *   call on the communicator, by xfer_stream_query() and by xfer_stream_synchronize().
 * - The wrapper may be destroyed while graphs that were captured through it exist. Once their
 *   communicator has been destroyed, their calls fail.
 */
XFER_API xfer_status xfer_stream_wrap_async(xfer_stream** stream, int device, void* native);

/* Sets the native stream of `device` that the calling thread's blocking calls wait for, such as a
 * framework's current stream. `native` must stay valid until the thread sets another stream or has
 * made its last call. Null restores the device's default stream. */
XFER_API xfer_status xfer_set_default_stream(int device, void* native);

/* Sets `*done` to whether all queued operations have run. Does not block. If one of them has
 * failed, the call returns its error and does not clear it. */
XFER_API xfer_status xfer_stream_query(xfer_stream* stream, int* done);

/* Blocks until all queued operations have run. Returns the first error among them, and clears
 * it. */
XFER_API xfer_status xfer_stream_synchronize(xfer_stream* stream);

/* Makes the stream's later operations wait until the most recent record of `event` has
 * completed. */
XFER_API xfer_status xfer_stream_wait_event(xfer_stream* stream, xfer_event* event);

/* Synchronizes the stream, frees it even if that fails, and returns the result of synchronizing.
 * Null is ignored. */
XFER_API xfer_status xfer_stream_destroy(xfer_stream* stream);

/* Creates an event. An event that has never been recorded counts as complete. */
XFER_API xfer_status xfer_event_create(xfer_event** event);

/* Records the event after the operations that are queued on `stream` so far, replacing any earlier
 * record. Does not block. */
XFER_API xfer_status xfer_event_record(xfer_event* event, xfer_stream* stream);

/* Sets `*done` to whether the event has completed. Does not block. Fails if an operation before the
 * event failed. */
XFER_API xfer_status xfer_event_query(xfer_event* event, int* done);

/* Like xfer_event_query(), but first waits up to `seconds` for the event. Use it to wait for a
 * stream with a timeout. */
XFER_API xfer_status xfer_event_wait_for(xfer_event* event, double seconds, int* done);

/* Blocks until the event has completed. Fails if an operation before the event failed. */
XFER_API xfer_status xfer_event_synchronize(xfer_event* event);

/* Frees an event without waiting for it. Null is ignored. */
XFER_API void xfer_event_destroy(xfer_event* event);

/* Copies `bytes` bytes between any two kinds of memory. The ranges must not overlap. */
XFER_API xfer_status xfer_memcpy(void* dst, const void* src, size_t bytes, xfer_stream* stream);

/* ---- Requests -----------------------------------------------------------------------------------
 *
 * A request is an operation that goes on in the background. Unlike a stream, it takes no thread of
 * its own. A thread that waits for a request does the work itself. Otherwise one library thread
 * serves all the requests of the process.
 */

/* An operation that has been posted. Free it with xfer_request_destroy(). */
typedef struct xfer_request xfer_request;

/* Pass the result as the `stream` of any call that takes one, to post that call:
 * `xfer_barrier(comm, xfer_post(&request))`. If the call succeeds it sets `*request`, and otherwise
 * `*request` is null.
 *
 * The operation starts after the work that is on the default streams of the devices that hold its
 * buffers. A communicator runs posted collectives in order with all its other collectives. */
XFER_API xfer_stream* xfer_post(xfer_request** request);

/* Blocks until the request has finished, and returns its status. It may be called repeatedly, and
 * reports a failure each time.
 *
 * If the callback of xfer_set_interrupt() ends the wait, the call fails with XFER_ABORTED. The
 * request then keeps running, and its buffers are still in use.
 */
XFER_API xfer_status xfer_request_wait(xfer_request* request);

/* Like xfer_request_wait(), but waits at most `seconds`, and sets `*done` to whether the request
 * has finished. Running out of time is not an error. */
XFER_API xfer_status xfer_request_wait_for(xfer_request* request, double seconds, int* done);

/* Sets `*done` to whether the request has finished, and returns its failure if it has one. Does not
 * block. */
XFER_API xfer_status xfer_request_test(xfer_request* request, int* done);

/* Cancels the request if that is still possible, and waits at most `seconds` for it to finish. A
 * cancelled request fails with XFER_CANCELLED, and its communicator stays usable.
 *
 * A send or a receive is cancelled at once, without the peer's help, unless its data has begun to
 * move. No message is lost: the next receive gets what a cancelled one would have got. A collective
 * cannot be cancelled. If the request is still running after `seconds`, the call fails with
 * XFER_TIMED_OUT. Such a receive still ends as cancelled if its sender cancels too. <xfer/tensor.h>
 * describes the cancelling of one-sided requests.
 */
XFER_API xfer_status xfer_request_cancel(xfer_request* request, double seconds);

/* Starts the timeout of a posted send or receive, as xfer_request_wait() does. Until then, such a
 * request may stay pending for any time. Use this if you poll the request, or rely on a callback.
 * It does nothing for other requests. */
XFER_API xfer_status xfer_request_start_timeout(xfer_request* request);

/* A function that the library calls with the `context` that was passed along with it. It may block,
 * and may call xfer. It must not throw. */
typedef void (*xfer_callback_fn)(void* context);

/* Has `callback` called once when the request has finished. If it already has, the callback runs
 * before this call returns. Otherwise it runs on a library thread, after the request's earlier
 * callbacks. It runs even if the request is destroyed first, and may itself destroy the request. */
XFER_API xfer_status xfer_request_on_done(xfer_request* request, xfer_callback_fn callback,
                                          void* context);

/* Frees a request. An unfinished request is cancelled or, if it is too late for that, waited for.
 * Its buffers are free when the call returns. Null is ignored. */
XFER_API void xfer_request_destroy(xfer_request* request);

/* ---- Quantization ---------------------------------------------------------------------------- */

/* Quantizes `count` elements of `src` into the elements `x` and their `scales`. `type` is the type
 * of `src`: XFER_FP32, XFER_FP16 or XFER_BF16. xfer_quant_bytes() gives the sizes of the outputs.
 * The arrays must not overlap, and must all be on the host or all on one device.
 *
 * A NaN or an infinity turns its whole group into NaN. If `how` has no rotation, the outputs can be
 * passed directly to xfer_quant_all_reduce().
 */
XFER_API xfer_status xfer_quantize(const void* src, void* x, void* scales, uint64_t count,
                                   xfer_dtype type, const xfer_compression* how,
                                   xfer_stream* stream);

/* Decodes the output of xfer_quantize() into `dst`, whose `type` is XFER_FP32, XFER_FP16 or
 * XFER_BF16. Only the format and the rotation in `how` affect the result. */
XFER_API xfer_status xfer_dequantize(const void* x, const void* scales, void* dst, uint64_t count,
                                     xfer_dtype type, const xfer_compression* how,
                                     xfer_stream* stream);

/* ---- Communicators ------------------------------------------------------------------------------
 *
 * There are three ways to create a communicator: xfer_comm_init(), xfer_comm_init_root_info() and
 * xfer_comm_init_all_gather(). All ranks call the same function, in any order. `config` may be
 * null. If one rank sets XFER_TOKEN, all ranks must set the same token. If a rank fails to start,
 * or does not arrive within XFER_TIMEOUT, the call fails on every rank and the error names that
 * rank.
 */

/* A group of processes, called its ranks. The first failure of a communicator is propagated to
 * every rank and is permanent: every later call returns it. See xfer_comm_shrink() for recovery. */
typedef struct xfer_comm xfer_comm;

/* Creates a communicator. The rank, the number of ranks and the rendezvous address come from
 * `config` and its file, from RANK_TABLE_FILE, or from the environment of torchrun, mpirun or
 * Slurm. If there is no such source, the communicator has a single rank.
 *
 * A job of several ranks must be distinguishable from other jobs, by a launcher, a file,
 * XFER_RENDEZVOUS or XFER_TOKEN. Otherwise the call fails with XFER_INVALID_ARGUMENT. Ranks on
 * several hosts need the same XFER_TOKEN. A process may be in only one xfer_comm_init() at a time.
 */
XFER_API xfer_status xfer_comm_init(xfer_comm** comm, const xfer_config* config);

/* The rendezvous address of one communicator and the secret that authenticates its ranks, like
 * NCCL's ncclUniqueId. It can be copied as plain bytes. */
typedef struct xfer_root_info {
  char bytes[1024]; /* opaque */
} xfer_root_info;

/* Starts a rendezvous server in this process and fills in `info`. One process calls this, and
 * distributes `info` to all ranks. That process must stay alive until all ranks have started. The
 * first rank must connect within XFER_TIMEOUT. */
XFER_API xfer_status xfer_root_info_create(xfer_root_info* info, const xfer_config* config);

/* Creates a communicator of `size` ranks, in which this process is `rank`. All ranks pass the same
 * `info`, from xfer_root_info_create(). */
XFER_API xfer_status xfer_comm_init_root_info(xfer_comm** comm, int rank, int size,
                                              const xfer_root_info* info,
                                              const xfer_config* config);

/* A caller-supplied all-gather, for xfer_comm_init_all_gather(). It gathers `bytes` bytes from each
 * rank's `send` into every rank's `recv`, in rank order. It returns XFER_OK, XFER_TIMED_OUT after
 * `timeout` seconds, or another error. It must not access `send` or `recv` after it returns. */
typedef xfer_status (*xfer_all_gather_fn)(const void* send, void* recv, size_t bytes,
                                          double timeout, void* context);

/* Creates a communicator of `size` ranks, in which this process is `rank`, bootstrapping through
 * the caller's `all_gather`. The callback is not used after this call returns. It carries only the
 * public keys of a key exchange. If a rank never arrives, only the callback can know which.
 * <xfer/mpi.h> provides this for MPI. */
XFER_API xfer_status xfer_comm_init_all_gather(xfer_comm** comm, int rank, int size,
                                               xfer_all_gather_fn all_gather, void* context,
                                               const xfer_config* config);

/* The `color` of a rank that joins none of the communicators of xfer_comm_split(). */
#define XFER_NO_COLOR (-1)

/* Splits `comm`, like MPI_Comm_split(). This is a collective. Ranks that pass the same `color` (0
 * or more) form a new communicator, ordered by `key` and then by their rank in `comm`. A rank that
 * passes XFER_NO_COLOR gets a null `*part`.
 *
 * The new communicator inherits the settings of `comm`, except those set in `config`, which may be
 * null. It is independent of `comm`: it may outlive `comm`, and the two fail separately.
 */
XFER_API xfer_status xfer_comm_split(xfer_comm* comm, int color, int key, xfer_comm** part,
                                     const xfer_config* config);

/* Creates a communicator of the `count` listed ranks of `comm`. Only those ranks call it, all with
 * the same list, whose order gives their new ranks. Otherwise it behaves like xfer_comm_split(). An
 * invalid list fails `comm`, because the other listed ranks may be waiting. */
XFER_API xfer_status xfer_comm_create_group(xfer_comm* comm, const int* ranks, size_t count,
                                            xfer_comm** group, const xfer_config* config);

/* Names the communicator within this process, for xfer_comm_find(), replacing any earlier name. The
 * name lasts until the communicator is destroyed, or until a shrink or a grow passes it to the new
 * communicator. Fails with XFER_INVALID_ARGUMENT if another communicator has the name. */
XFER_API xfer_status xfer_comm_set_name(xfer_comm* comm, const char* name);

/* Looks up a communicator by name, or fails with XFER_NOT_FOUND. Ownership stays with the code that
 * created the communicator. */
XFER_API xfer_status xfer_comm_find(xfer_comm** comm, const char* name);

/* Sets `*rank` to the rank of this process, from 0 to size - 1. */
XFER_API xfer_status xfer_comm_rank(const xfer_comm* comm, int* rank);

/* Sets `*size` to the number of ranks. */
XFER_API xfer_status xfer_comm_size(const xfer_comm* comm, int* size);

/* Sets `*device` to this rank's device: XFER_DEVICE_ID if that is set, and otherwise the local rank
 * modulo the number of devices. */
XFER_API xfer_status xfer_comm_device(const xfer_comm* comm, int* device);

/* Sets `*seconds` to this rank's XFER_TIMEOUT. */
XFER_API xfer_status xfer_comm_timeout(const xfer_comm* comm, double* seconds);

/* Sets this rank's XFER_TIMEOUT, from 0.001 to 1e9 seconds, for calls that start afterwards. */
XFER_API xfer_status xfer_comm_set_timeout(xfer_comm* comm, double seconds);

/* The connection from this rank to a peer. The strings stay valid until the communicator is
 * destroyed. */
typedef struct xfer_peer {
  size_t size;           /* sizeof(xfer_peer), set by the caller */
  const char* host;      /* the peer's XFER_HOST_ID if set, or else its host name */
  const char* transport; /* "shm", "tcp" or "fabric"; "none" until the two have exchanged data */
  uint64_t bytes_sent;   /* bytes of elements and scales sent to the peer */
} xfer_peer;

/* Initializes an xfer_peer. */
#define XFER_PEER_INIT {sizeof(xfer_peer), NULL, NULL, 0}

/* Describes the connection to `rank` in `*peer`. Does not block. */
XFER_API xfer_status xfer_comm_peer(const xfer_comm* comm, int rank, xfer_peer* peer);

/* The failure of a communicator. The pointers stay valid until the communicator is destroyed. */
typedef struct xfer_error {
  size_t size;        /* sizeof(xfer_error), set by the caller */
  xfer_status status; /* the error code, or XFER_OK if there is no failure */
  int rank_count;     /* the length of `ranks` */
  const int* ranks;   /* the ranks that caused the failure */
  const char* text;   /* the error message, or "" if there is no failure */
} xfer_error;

/* Initializes an xfer_error. */
#define XFER_ERROR_INIT {sizeof(xfer_error), XFER_OK, 0, NULL, NULL}

/* Describes the communicator's failure in `*error`. If the communicator has not failed but a rank
 * has died, it reports that death, which fails every call that needs the dead rank. Does not block.
 * The failure is in `error->status`; the call itself returns XFER_OK. */
XFER_API xfer_status xfer_comm_error(xfer_comm* comm, xfer_error* error);

/* Fails the communicator on every rank with XFER_ABORTED, which ends the operations in progress.
 * Does not block. The communicator must still be destroyed. */
XFER_API xfer_status xfer_comm_abort(xfer_comm* comm);

/* Posts `function`, which then runs in order with the communicator's collectives, on a library
 * thread or on a thread that waits for `*request`. The collectives that it calls run at once, ahead
 * of those that were called after this, and cannot be queued on a stream. It runs even if the
 * communicator has failed. */
XFER_API xfer_status xfer_comm_submit(xfer_comm* comm, xfer_callback_fn function, void* context,
                                      xfer_request** request);

/* For xfer_comm_drain(): collectives, and functions from xfer_comm_submit(). */
#define XFER_COLLECTIVES 1

/* For xfer_comm_drain(): sends. */
#define XFER_SENDS 2

/* For xfer_comm_drain(): receives. */
#define XFER_RECEIVES 4

/* Waits at most `seconds` for this rank's pending calls of the given `kinds`, combined with `|`,
 * and sets `*done` to whether they have all finished. It does not report their failures. Waiting
 * starts the timeouts of posted sends and receives. A send or receive that is queued on a stream
 * counts only once the stream has begun it. */
XFER_API xfer_status xfer_comm_drain(xfer_comm* comm, unsigned kinds, double seconds, int* done);

/* Frees the communicator. The call first waits for this rank's queued and posted operations, and
 * for the data that it has sent to reach the other hosts. A process that exits without this call
 * may lose that data. Posted receives that have no message by then are cancelled. The call does not
 * wait for other ranks to destroy theirs. Requests may outlive it. Null is ignored. */
XFER_API xfer_status xfer_comm_destroy(xfer_comm* comm);

/* ---- Shrinking and growing ----------------------------------------------------------------------
 *
 * A shrink or a grow replaces a communicator with a new one, the next epoch. A communicator is
 * replaced at most once, and all members agree on the new membership. Existing ranks keep their
 * order and their settings, and new ranks are numbered after them. The old communicator must still
 * be destroyed. xfer_comm_abort() from another thread ends a shrink or a grow on this rank.
 */

/* Creates a new communicator of the ranks of `comm` that make this call, and fails `comm` if it has
 * not failed yet. First synchronize every stream that has operations of `comm` queued.
 *
 * The time that the call waits for another rank is:
 *
 * - none, if that rank is dead or has stopped sending heartbeats;
 * - half a second, if a timeout has named that rank or its own shrink has failed;
 * - XFER_TIMEOUT otherwise.
 *
 * Fails with XFER_EXCLUDED if the new communicator was formed without this rank. The process can
 * rejoin with xfer_comm_join().
 *
 * Fails with XFER_NO_QUORUM if this rank's side of a partition has no quorum. The call may be
 * retried. A quorum is more than half of the ranks that are not proven dead, or exactly half
 * including the lowest of them. A rank is proven dead only when another rank on its host sees it
 * exit, or when it calls xfer_comm_destroy(). A closed connection is not proof.
 */
XFER_API xfer_status xfer_comm_shrink(xfer_comm* comm, xfer_comm** survivors);

/* Like xfer_comm_shrink(), but excludes `count` ranks that the caller knows to be gone, for example
 * from its scheduler. The call does not wait for them. A side needs no majority once every rank
 * missing from it is excluded or proven dead. An exclusion by one caller applies to all ranks, and
 * to later retries.
 *
 * An excluded rank that is alive and reachable gets XFER_EXCLUDED. An excluded rank that is alive
 * but partitioned may continue as a second job, so never exclude a rank only because it does not
 * respond.
 */
XFER_API xfer_status xfer_comm_shrink_exclude(xfer_comm* comm, const int* ranks, size_t count,
                                              xfer_comm** survivors);

/* Adds up to `count` processes that are waiting in xfer_comm_join(). This is a collective. Rank 0
 * waits up to `wait` seconds for `count` processes to arrive; `wait` must be less than
 * XFER_TIMEOUT. If none arrives, `*grown` is null and `comm` stays usable. Otherwise `*grown`
 * replaces `comm`, and leaves out any process that failed in the meantime.
 *
 * Rank 0 listens on the rendezvous address of xfer_comm_init() from the first call of this function
 * until `comm` ends. A `wait` of 0 therefore picks up the processes that have arrived since an
 * earlier call. `config` may be null, or may give another address and token.
 *
 * If this call fails and `comm` has failed too, recover with xfer_comm_shrink() on `comm`.
 */
XFER_API xfer_status xfer_comm_grow(xfer_comm* comm, int count, double wait, xfer_comm** grown,
                                    const xfer_config* config);

/* Joins a running job. The call locates the job as xfer_comm_init() locates rank 0, and waits up to
 * XFER_TIMEOUT for the job's xfer_comm_grow(). The job assigns this process its rank, and the
 * settings that all ranks must share. Fails with XFER_INVALID_ARGUMENT if nothing identifies the
 * job. */
XFER_API xfer_status xfer_comm_join(xfer_comm** comm, const xfer_config* config);

/* The entry in xfer_origin's `former_ranks` for a process that came from xfer_comm_join(). */
#define XFER_NEWCOMER (-1)

/* How a communicator relates to the old one that it replaced in a shrink or a grow. All fields
 * after `size` are zero if it replaced none. */
typedef struct xfer_origin {
  size_t size;               /* sizeof(xfer_origin), set by the caller */
  uint32_t epoch;            /* the number of shrinks and grows that led to this communicator */
  int former_size;           /* the number of ranks in the old communicator */
  const int* former_ranks;   /* each rank's old rank; valid until the communicator is destroyed */
  uint64_t last_common_call; /* the last old collective that all surviving ranks completed */
  uint64_t last_own_call;    /* the last old collective that this rank completed */
} xfer_origin;

/* Initializes an xfer_origin. */
#define XFER_ORIGIN_INIT {sizeof(xfer_origin), 0, 0, NULL, 0, 0}

/* Describes the communicator's origin in `*origin`. Does not block. */
XFER_API xfer_status xfer_comm_origin(const xfer_comm* comm, xfer_origin* origin);

/* Sets `*number` to the sequence number of the last collective that this rank has completed, or to
 * 0 if there is none. Each communicator numbers its collectives from 1, including rejected calls. A
 * split or a grow counts as one collective. */
XFER_API xfer_status xfer_comm_last_call(const xfer_comm* comm, uint64_t* number);

/* ---- Collectives --------------------------------------------------------------------------------
 *
 * All ranks must make the same collective calls in the same order. If they disagree, the call fails
 * with XFER_MISMATCH. Collectives run in the order in which they were called, even on different
 * streams. A rank that need not wait for all others, such as the root of a broadcast, may succeed
 * and learn of their failure only in a later call.
 *
 * Counts are in elements. A buffer may be null if its count is 0, and is ignored on a rank that
 * does not use it. Buffers must not overlap, except in the in-place form that a call describes.
 * They are free again when the operation has completed or failed.
 *
 * A call with an invalid argument is rejected at once with XFER_INVALID_ARGUMENT, but still takes
 * its place in the sequence of collectives. If all ranks reject the call, the communicator stays
 * usable. Otherwise the ranks that made a valid call get XFER_PEER_FAILED with the rejecting rank's
 * reason, and the communicator fails.
 *
 * Collectives that only move data accept any type of 8 bits or more. Reductions follow these rules:
 *
 * - The result is bitwise identical on all ranks and from run to run.
 * - Operands are combined in rank order, except for fp32 and fp64 across hosts.
 *   XFER_REDUCTION_ORDER controls this.
 * - fp16 and bf16 are accumulated in fp32 and rounded once.
 * - NaN propagates through every operator, and comes out as the canonical NaN.
 * - Maximum and minimum treat -0 as less than +0.
 * - Integers wrap on overflow.
 */

/* Completes once every rank has called it. */
XFER_API xfer_status xfer_barrier(xfer_comm* comm, xfer_stream* stream);

/* Reduces `send` over all ranks and gives every rank the result: `recv[i] = send_0[i] op send_1[i]
 * op ...`. `type` is an integer type of 8 to 64 bits, XFER_FP16, XFER_BF16, XFER_FP32 or XFER_FP64.
 * The call is in place if `send == recv`. */
XFER_API xfer_status xfer_all_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                     xfer_op op, xfer_comm* comm, xfer_stream* stream);

/* Like xfer_all_reduce(), but only `root` receives the result. */
XFER_API xfer_status xfer_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                 xfer_op op, int root, xfer_comm* comm, xfer_stream* stream);

/* Reduces like xfer_all_reduce(), and gives rank r the r-th block of the result. `send` has `size *
 * recv_count` elements. The call is in place if `recv` points to this rank's block of `send`. */
XFER_API xfer_status xfer_reduce_scatter(const void* send, void* recv, uint64_t recv_count,
                                         xfer_dtype type, xfer_op op, xfer_comm* comm,
                                         xfer_stream* stream);

/* Like xfer_reduce_scatter(), but the blocks of `send` may differ in length.
 *
 * Rank r's block has `counts[r]` elements and starts at element `displacements[r]`. If
 * `displacements` is null, the blocks are packed in rank order. The two arrays are not used after
 * the call returns. The other calls whose names end in v follow the same rules, and blocks that
 * they write must not overlap.
 */
XFER_API xfer_status xfer_reduce_scatterv(const void* send, const uint64_t* counts,
                                          const uint64_t* displacements, void* recv,
                                          xfer_dtype type, xfer_op op, xfer_comm* comm,
                                          xfer_stream* stream);

/* Copies the root's `send` to `recv` on every rank. The call is in place if `send == recv`. */
XFER_API xfer_status xfer_broadcast(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                    int root, xfer_comm* comm, xfer_stream* stream);

/* Gathers `send` from all ranks on every rank: block r of `recv` is rank r's `send`. `recv` has
 * `size * send_count` elements. The call is in place if `send` points to this rank's block of
 * `recv`. */
XFER_API xfer_status xfer_all_gather(const void* send, void* recv, uint64_t send_count,
                                     xfer_dtype type, xfer_comm* comm, xfer_stream* stream);

/* Like xfer_all_gather(), but the blocks of `recv` may differ in length. See xfer_reduce_scatterv()
 * for `counts` and `displacements`. */
XFER_API xfer_status xfer_all_gatherv(const void* send, void* recv, const uint64_t* counts,
                                      const uint64_t* displacements, xfer_dtype type,
                                      xfer_comm* comm, xfer_stream* stream);

/* Like xfer_all_gather(), but only `root` receives the result. */
XFER_API xfer_status xfer_gather(const void* send, void* recv, uint64_t send_count, xfer_dtype type,
                                 int root, xfer_comm* comm, xfer_stream* stream);

/* Sends block r of the root's `send` to `recv` on rank r. `send` has `size * recv_count` elements.
 * The call is in place if the root's `recv` points to its own block of `send`. */
XFER_API xfer_status xfer_scatter(const void* send, void* recv, uint64_t recv_count,
                                  xfer_dtype type, int root, xfer_comm* comm, xfer_stream* stream);

/* Sends block r of `send` to rank r, and receives block r of `recv` from rank r. `count` is the
 * length of one block. The call is in place if `send == recv` and both have the same blocks. */
XFER_API xfer_status xfer_all_to_all(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                     xfer_comm* comm, xfer_stream* stream);

/* Like xfer_all_to_all(), but the blocks may differ in length. See xfer_reduce_scatterv() for the
 * counts and displacements. The count that a rank sends to a peer must equal the count that the
 * peer expects from it. */
XFER_API xfer_status xfer_all_to_allv(const void* send, const uint64_t* send_counts,
                                      const uint64_t* send_displacements, void* recv,
                                      const uint64_t* recv_counts,
                                      const uint64_t* recv_displacements, xfer_dtype type,
                                      xfer_comm* comm, xfer_stream* stream);

/* All-reduces data that is already quantized. Each rank's element i is decoded in fp32, as `x[i] *
 * scales[i / group_size]`. The decoded values are reduced with `op`: XFER_SUM, XFER_MAX or
 * XFER_MIN. The result is rounded once to the type `output`: XFER_FP32, XFER_FP16 or XFER_BF16.
 * `recv` must not overlap `x` or `scales`. */
XFER_API xfer_status xfer_quant_all_reduce(const void* x, const void* scales, void* recv,
                                           uint64_t count, xfer_quant format, xfer_dtype output,
                                           xfer_op op, xfer_comm* comm, xfer_stream* stream);

/* Reduces like xfer_quant_all_reduce(), and gives rank r the r-th block of the result. `x` has
 * `size * recv_count` elements. Quantization groups run through the whole of `x`, so a block may
 * start in the middle of a group or of a byte. */
XFER_API xfer_status xfer_quant_reduce_scatter(const void* x, const void* scales, void* recv,
                                               uint64_t recv_count, xfer_quant format,
                                               xfer_dtype output, xfer_op op, xfer_comm* comm,
                                               xfer_stream* stream);

/* Like xfer_all_reduce(), but quantizes the data for transfer as `how` specifies. These rules hold
 * for all the compressed collectives:
 *
 * - `type` is XFER_FP32, XFER_FP16 or XFER_BF16.
 * - `op` is XFER_SUM or XFER_AVG. XFER_MAX and XFER_MIN are allowed if `how` has neither a rotation
 *   nor a residual.
 * - A value is quantized at most twice, and sums are computed in fp32. Quantization groups restart
 *   at each rank's block.
 * - All ranks get bitwise identical results, because a rank also reads its own data in quantized
 *   form.
 * - All ranks must pass the same `how`, except for the seed and the residual. In a reduction,
 *   either all ranks or none must have a residual.
 * - `*how` is not used after the call returns.
 * - After a failure the contents of the residual are unspecified, so zero it before reuse.
 */
XFER_API xfer_status xfer_compressed_all_reduce(const void* send, void* recv, uint64_t count,
                                                xfer_dtype type, xfer_op op,
                                                const xfer_compression* how, xfer_comm* comm,
                                                xfer_stream* stream);

/* Like xfer_reduce_scatter(), with compression. See xfer_compressed_all_reduce() for the rules. */
XFER_API xfer_status xfer_compressed_reduce_scatter(const void* send, void* recv,
                                                    uint64_t recv_count, xfer_dtype type,
                                                    xfer_op op, const xfer_compression* how,
                                                    xfer_comm* comm, xfer_stream* stream);

/* Like xfer_broadcast(), with compression. See xfer_compressed_all_reduce() for the rules. */
XFER_API xfer_status xfer_compressed_broadcast(const void* send, void* recv, uint64_t count,
                                               xfer_dtype type, int root,
                                               const xfer_compression* how, xfer_comm* comm,
                                               xfer_stream* stream);

/* Like xfer_all_gather(), with compression. See xfer_compressed_all_reduce() for the rules. */
XFER_API xfer_status xfer_compressed_all_gather(const void* send, void* recv, uint64_t send_count,
                                                xfer_dtype type, const xfer_compression* how,
                                                xfer_comm* comm, xfer_stream* stream);

/* Like xfer_all_to_all(), with compression. See xfer_compressed_all_reduce() for the rules. */
XFER_API xfer_status xfer_compressed_all_to_all(const void* send, void* recv, uint64_t count,
                                                xfer_dtype type, const xfer_compression* how,
                                                xfer_comm* comm, xfer_stream* stream);

/* Like xfer_all_to_allv(), with compression. See xfer_compressed_all_reduce() for the rules. */
XFER_API xfer_status xfer_compressed_all_to_allv(const void* send, const uint64_t* send_counts,
                                                 const uint64_t* send_displacements, void* recv,
                                                 const uint64_t* recv_counts,
                                                 const uint64_t* recv_displacements,
                                                 xfer_dtype type, const xfer_compression* how,
                                                 xfer_comm* comm, xfer_stream* stream);

/* Rejects this rank's next collective, as if it had been called with an invalid argument. Language
 * bindings use this for errors that the library cannot detect, such as a wrong shape. Returns
 * XFER_INVALID_ARGUMENT, with `reason` as the error message. If `comm` is null, the call only sets
 * the message. */
XFER_API xfer_status xfer_comm_refuse(xfer_comm* comm, const char* reason);

/* ---- Mixture of experts -------------------------------------------------------------------------
 *
 * Each rank has tokens, and holds some of the experts. xfer_route() says which experts each token
 * goes to, xfer_dispatch() gives each expert its tokens as rows, and xfer_combine() brings the
 * experts' outputs back and sums them. The results do not depend on which ranks hold the experts.
 *
 * These three are collectives, with the rules above. Whatever depends on the ids or on the state of
 * the routing is checked when the call runs, and is rejected then. A route, and with a capacity the
 * next dispatch, change the routing. Let them complete before you use it on another stream.
 */

/* One rank's part of a routing of tokens to experts. It serves any number of calls, and can be
 * given new ids. */
typedef struct xfer_routing xfer_routing;

/* The options of a routing. All but `counts` must be the same on all ranks. */
typedef struct xfer_routing_options {
  size_t size;     /* sizeof(xfer_routing_options), set by the caller */
  int num_experts; /* 1 to 65536 */
  int top_k;       /* the number of ids for each token, 1 to 256 */
  /* For each expert, the rank that holds it, or -1 to leave it out. If it is null, rank r holds the
   * r-th run of experts. The runs are equal, or else the first ones are longer by one. */
  const int* placement;
  /* The most tokens on any rank, or 0 for no limit. With a capacity, the number of rows is fixed
   * and xfer_route() waits for no peer: the ids travel with the next xfer_dispatch(). */
  uint64_t capacity;
  /* Null, or an array in any memory that receives xfer_load's `counts` whenever they change. It
   * must stay valid while the routing is in use. */
  int64_t* counts;
} xfer_routing_options;

/* Initializes an xfer_routing_options. */
#define XFER_ROUTING_OPTIONS_INIT {sizeof(xfer_routing_options), 0, 0, NULL, 0, NULL}

/* Creates a routing for `comm`, without ids. It does not communicate. Free it with
 * xfer_routing_destroy(). After a shrink or a grow, create a new one. */
XFER_API xfer_status xfer_routing_create(xfer_routing** routing,
                                         const xfer_routing_options* options, xfer_comm* comm);

/* Frees the routing. Its pending calls go on. It may outlive its communicator. Null is ignored. */
XFER_API xfer_status xfer_routing_destroy(xfer_routing* routing);

/* Gives the routing `tokens * top_k` expert ids of XFER_INT32 or XFER_INT64, token by token. An id
 * of -1 means no expert. Ranks may have different numbers of tokens. An id out of range, or more
 * tokens than the capacity, is an invalid argument.
 *
 * Without a capacity, let the call complete before you make other calls on the routing, because it
 * determines their number of rows. */
XFER_API xfer_status xfer_route(const void* expert_ids, uint64_t tokens, xfer_dtype type,
                                xfer_routing* routing, xfer_comm* comm, xfer_stream* stream);

/* What a routing gives this rank's experts. */
typedef struct xfer_load {
  size_t size;       /* sizeof(xfer_load), set by the caller */
  int local_experts; /* the length of `experts` and of `counts` */
  /* Whether `counts` is known. It is after xfer_route(), or with a capacity after the
   * xfer_dispatch() that follows it. */
  int has_counts;
  const int* experts;    /* this rank's experts in ascending order; valid while the routing is */
  const int64_t* counts; /* the rows of each; valid until the next xfer_route() on the routing */
  /* The rows in the arrays of xfer_dispatch() and xfer_combine(). It is the sum of `counts`. With a
   * capacity it is `size * capacity * min(top_k, local_experts)`, and the rest are not used. */
  uint64_t rows;
  uint64_t missing; /* how many of this rank's ids name an expert that the placement leaves out */
} xfer_load;

/* Initializes an xfer_load. */
#define XFER_LOAD_INIT {sizeof(xfer_load), 0, 0, NULL, NULL, 0, 0}

/* Describes the routing in `*load`. No call on the routing may be pending. Does not block. */
XFER_API xfer_status xfer_routing_load(const xfer_routing* routing, xfer_load* load);

/* Where a row comes from. All three fields are -1 for a row that is not used. */
typedef struct xfer_row_source {
  int32_t rank;  /* the rank of the token */
  int32_t token; /* the token's index on that rank */
  int32_t slot;  /* the index of the row's expert among the token's ids */
} xfer_row_source;

/* Sets the source of each of xfer_load's `rows`, in host memory. The counts must be known, and no
 * call on the routing may be pending. Does not block. */
XFER_API xfer_status xfer_routing_sources(const xfer_routing* routing, xfer_row_source* sources);

/* Sends each token to its experts. `send` has a row of `hidden` elements for each token. `recv`
 * gets a row for each id that names an expert of this rank, ordered by expert, then by the token's
 * rank, then by token. A token crosses to a rank once, and to another host once.
 *
 * Unless `how` is null, each row is quantized by itself and decoded again, even if it stays on its
 * rank. `type` is then XFER_FP32, XFER_FP16 or XFER_BF16, and `how` has no residual. */
XFER_API xfer_status xfer_dispatch(const void* send, void* recv, uint64_t hidden, xfer_dtype type,
                                   const xfer_compression* how, xfer_routing* routing,
                                   xfer_comm* comm, xfer_stream* stream);

/* Like xfer_dispatch(), for rows that are quantized already and stay so. Each row begins a byte and
 * a group, so its last byte or group may be short.
 *
 * With NVFP4, `scales` begins with one tensor scale, as from xfer_quantize(). The rows come from
 * several tensors, so `recv_scales` begins with a tensor scale for each of xfer_load's `rows`. */
XFER_API xfer_status xfer_quant_dispatch(const void* x, const void* scales, void* recv,
                                         void* recv_scales, uint64_t hidden, xfer_quant format,
                                         xfer_routing* routing, xfer_comm* comm,
                                         xfer_stream* stream);

/* Brings the rows of `send`, which are ordered as xfer_dispatch() delivers them, back to their
 * tokens. With out(t, j) as the row of token t's j-th expert:
 *
 *     recv[t] = weights[t, 0] * out(t, 0) + weights[t, 1] * out(t, 1) + ...
 *
 * The products and the sums are rounded to fp32, in that order, and the result to `output`. An id
 * of -1 or of an expert that is left out adds nothing, and a token with no expert gets zeros.
 * `weights` has `top_k` floats for each token, in the same kind of memory as `recv`. If it is null,
 * all weights are 1. Both types are XFER_FP32, XFER_FP16 or XFER_BF16. `how` is as for
 * xfer_dispatch(). */
XFER_API xfer_status xfer_combine(const void* send, const float* weights, void* recv,
                                  uint64_t hidden, xfer_dtype type, xfer_dtype output,
                                  const xfer_compression* how, xfer_routing* routing,
                                  xfer_comm* comm, xfer_stream* stream);

/* ---- Send and receive ---------------------------------------------------------------------------
 *
 * A receive matches the oldest message from `peer` that has the same `tag` (0 or more). The count
 * and type of the message must equal those of the receive. A small send may be eager, and complete
 * before the receive is posted. Every other send waits for its receive.
 *
 * Sends and receives are not ordered with collectives, and those on different threads or streams
 * run concurrently. So do posted ones, which are matched in the order in which they were posted.
 * The timeout of a posted one runs only from xfer_request_wait() or xfer_request_start_timeout().
 * An invalid argument fails the communicator, because a peer may be waiting.
 */

/* Sends `count` elements to `peer`. The buffer may be reused once the operation has completed. */
XFER_API xfer_status xfer_send(const void* buffer, uint64_t count, xfer_dtype type, int peer,
                               int tag, xfer_comm* comm, xfer_stream* stream);

/* Receives the oldest message from `peer` that has `tag` into `buffer`. */
XFER_API xfer_status xfer_recv(void* buffer, uint64_t count, xfer_dtype type, int peer, int tag,
                               xfer_comm* comm, xfer_stream* stream);

/* Posts a send. The same as xfer_send() with xfer_post(request). */
XFER_API xfer_status xfer_isend(const void* buffer, uint64_t count, xfer_dtype type, int peer,
                                int tag, xfer_comm* comm, xfer_request** request);

/* Posts a receive. The same as xfer_recv() with xfer_post(request). */
XFER_API xfer_status xfer_irecv(void* buffer, uint64_t count, xfer_dtype type, int peer, int tag,
                                xfer_comm* comm, xfer_request** request);

/* Receives a message that has `tag` from any rank, and sets `*peer` to the sender. If the call is
 * queued or posted, `*peer` must stay valid for as long as the buffer. If any rank dies while the
 * call is waiting, the call fails. */
XFER_API xfer_status xfer_recv_any(void* buffer, uint64_t count, xfer_dtype type, int* peer,
                                   int tag, xfer_comm* comm, xfer_stream* stream);

/* clang-format off */
/* The direction of an xfer_transfer. */
typedef XFER_ENUM(xfer_direction) {
  XFER_SEND = 0, /* a send, like xfer_send() */
  XFER_RECV = 1  /* a receive, like xfer_recv() */
} xfer_direction;
/* clang-format on */

/* One send or receive of xfer_send_recv_batch(). */
typedef struct xfer_transfer {
  xfer_direction direction; /* whether `buffer` is sent or received */
  void* buffer;             /* the data, which a send only reads */
  uint64_t count;           /* the number of elements */
  xfer_dtype type;          /* the element type */
  int peer;                 /* the destination or source rank */
  int tag;                  /* the message's tag, 0 or more */
} xfer_transfer;

/* Runs `count` sends and receives concurrently, so that their order cannot cause a deadlock, like
 * an NCCL group. A receive buffer must not overlap any other buffer in the batch. The `transfers`
 * array is not used after the call returns. */
XFER_API xfer_status xfer_send_recv_batch(const xfer_transfer* transfers, size_t count,
                                          xfer_comm* comm, xfer_stream* stream);

#undef XFER_ENUM

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
