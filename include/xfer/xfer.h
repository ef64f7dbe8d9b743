/* The C interface of xfer.
 *
 * Errors.   A call that can fail returns an xfer_status, and xfer_last_error() gives the cause.
 * Pointers. Any buffer may be host or device memory, at any alignment: xfer tells which from the
 *           pointer. Memory from xfer_alloc() is read in place by peers; the rest is staged.
 * Streams.  With a null stream, a call first waits for the default streams of the devices that hold
 *           its buffers, and returns when it is done. With a stream, it checks its arguments and is
 *           queued; its buffers are in use until the stream has run it, and a failure shows when
 *           the stream, or an event recorded after the call, is waited for.
 *           Until then it also fails the communicators of the stream's later calls.
 * Buffers.  Once a call has completed or failed, nothing writes to its buffers any more. After a
 *           failure the output's contents are unspecified.
 * Threads.  Every function may be called from any thread. An object must not be destroyed while
 *           another thread is in a call on it.
 * Waits.    A call that waits up to `seconds` takes 0 to 1e9, and with 0 does not wait. That is
 *           unlike the `timeout` of a request's options, where 0 means no limit.
 * Structs.  One that begins with `size` may gain fields at its end in a later release. Start from
 *           its _INIT macro, and then set fields by name. A later library takes the fields that a
 *           shorter struct lacks as zero. An earlier one fails with XFER_UNSUPPORTED if an input
 *           has a nonzero byte past the fields that it knows. A call that fills in an output sets
 *           `size` to the bytes that it has filled, and leaves the rest alone. No other struct ever
 *           changes.
 */
#ifndef XFER_XFER_H
#define XFER_XFER_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

/* The major version of these headers. xfer_version() has the library's. */
#define XFER_VERSION_MAJOR 0

/* Their minor version. */
#define XFER_VERSION_MINOR 1

/* Their patch level. */
#define XFER_VERSION_PATCH 0

/* Marks what the library exports. It is for these headers alone. */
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
/* How a call has ended. A later release may add kinds of failure. */
typedef XFER_ENUM(xfer_status) {
  XFER_OK = 0,                /* success */
  XFER_INVALID_ARGUMENT = 1,  /* an argument or a setting of this rank is wrong */
  XFER_OUT_OF_MEMORY = 2,     /* of the host or of a device, or over XFER_MEMORY_LIMIT */
  XFER_UNSUPPORTED = 3,       /* valid, but not possible in this build or on this machine */
  XFER_TIMED_OUT = 4,         /* nothing moved for XFER_TIMEOUT seconds */
  XFER_ABORTED = 5,           /* some rank called xfer_comm_abort(), or a wait was interrupted */
  XFER_MISMATCH = 6,          /* ranks disagree on a call or on a setting */
  XFER_PEER_FAILED = 7,       /* another rank died, fell silent, left, or had an error of its own */
  XFER_SYSTEM_ERROR = 8,      /* the operating system or a callback refused */
  XFER_INTERNAL_ERROR = 9,    /* a bug in xfer */
  XFER_EXCLUDED = 10,         /* the other ranks have gone on without this one */
  XFER_NO_QUORUM = 11,        /* too few ranks are in reach to go on; the others may */
  /* Of one-sided access: see <xfer/endpoint.h>. */
  XFER_CANCELLED = 12,        /* by xfer_request_cancel() */
  XFER_IN_DOUBT = 13,         /* a peer has neither answered nor died, and may still write */
  XFER_BAD_HANDLE = 14,       /* damaged, or no handle at all */
  XFER_REVOKED = 15,          /* the owner has withdrawn the handle */
  XFER_READ_ONLY = 16,        /* the handle does not allow writing */
  XFER_OUT_OF_RANGE = 17,     /* an offset or an index lies outside what was exposed */
  /* Of the store: see <xfer/store.h>. */
  XFER_NOT_FOUND = 18,        /* no object has the key, or no communicator the name */
  XFER_EXISTS = 19,           /* a put has kept the key's old value */
  XFER_STORE_FULL = 20,       /* too few members have room, even after evicting */
  XFER_BUFFER_TOO_SMALL = 21, /* an object or a tensor is larger than the buffer for it */
  XFER_KEY_TOO_LONG = 22      /* it has over XFER_MAX_KEY bytes */
} xfer_status;
/* clang-format on */

/* This thread's last failure in words, valid until its next one. Never null. */
XFER_API const char* xfer_last_error(void);

/* How many ranks that failure blames, up to 256. Points `*ranks` at them, valid as long. */
XFER_API int xfer_last_error_ranks(const int** ranks);

/* A short name, such as "timed out". Never null. */
XFER_API const char* xfer_status_name(xfer_status status);

/* Returns nonzero to interrupt a wait: see xfer_set_interrupt(). */
typedef int (*xfer_interrupt_fn)(void* context);

/* Lets the calling thread's waits be interrupted, as by Ctrl-C. While one of its calls waits for
 * other ranks, a request, an endpoint or the store, xfer calls `check` on that thread about five
 * times a second. If that returns nonzero, which it must then go on doing, the call fails with
 * XFER_ABORTED. `check` must make no call that waits, and destroy nothing that is in use. Waits for
 * streams and events do not ask it. A null `check` ends this.
 *
 * A communicator fails with its call. An endpoint, a store and a request that was waited for go on.
 * A tensor's call without a request is cancelled, and may fail with XFER_IN_DOUBT instead. */
XFER_API void xfer_set_interrupt(xfer_interrupt_fn check, void* context);

/* The version of the loaded library, as "major.minor.patch". */
XFER_API const char* xfer_version(void);

/* ---- Types and formats ----------------------------------------------------------------------- */

/* clang-format off */
/* The type of an array's elements. */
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
  XFER_INT4 = 12,  /* two a byte, low nibble first */
  XFER_E2M1 = 13,  /* FP4; two a byte, low nibble first */
  XFER_E4M3 = 14,  /* FP8 without infinities ("fn") */
  XFER_E5M2 = 15,  /* FP8 with infinities */
  XFER_HIF8 = 16,  /* HiFloat8 */
  XFER_E8M0 = 17   /* the MX scale: 2^(code - 127) */
} xfer_dtype;

/* How a reduction combines the ranks' elements. */
typedef XFER_ENUM(xfer_op) {
  XFER_SUM = 0,  /* the sum */
  XFER_PROD = 1, /* the product */
  XFER_MAX = 2,  /* the largest */
  XFER_MIN = 3,  /* the smallest */
  XFER_AVG = 4,  /* the sum divided by the number of ranks; toward zero for integers */
  XFER_BAND = 5, /* bitwise and, for integers alone */
  XFER_BOR = 6,  /* bitwise or, likewise */
  XFER_BXOR = 7  /* bitwise exclusive or, likewise */
} xfer_op;
/* clang-format on */

/* A quantized format: one scale for each `group_size` consecutive elements. Any combination of
 * the values below is valid, and an array's last group may be short. */
typedef struct xfer_quant {
  xfer_dtype element;  /* XFER_INT8, _INT4, _E2M1, _E4M3, _E5M2 or _HIF8 */
  xfer_dtype scale;    /* XFER_FP32 or XFER_E8M0 */
  uint32_t group_size; /* 128 or 32 */
} xfer_quant;

/* Looks up int8, int4, e4m3, e5m2, hif8, mxfp8, mxfp8_e5m2 or mxfp4. */
XFER_API xfer_status xfer_quant_from_name(xfer_quant* format, const char* name);

/* The sizes of the two arrays that hold `count` elements. */
XFER_API xfer_status xfer_quant_bytes(xfer_quant format, uint64_t count, size_t* element_bytes,
                                      size_t* scale_bytes);

/* clang-format off */
/* How a value that lies between two codes is rounded. */
typedef XFER_ENUM(xfer_rounding) {
  XFER_NEAREST = 0,   /* to the nearest code */
  XFER_STOCHASTIC = 1 /* up or down at random, so that the mean is right */
} xfer_rounding;

/* Which power of two an XFER_E8M0 scale is. */
typedef XFER_ENUM(xfer_scale_rule) {
  XFER_SCALE_UP = 0, /* the smallest that clips nothing */
  XFER_SCALE_OCP = 1 /* that of OCP Microscaling, which may clip a group's largest values */
} xfer_scale_rule;

/* What is done to each group before it is quantized, and undone when it is decoded. */
typedef XFER_ENUM(xfer_rotation) {
  XFER_NO_ROTATION = 0, /* nothing */
  XFER_HADAMARD = 1     /* spreads an outlier over its group; only for what xfer also decodes */
} xfer_rotation;
/* clang-format on */

/* How floats are quantized. */
typedef struct xfer_compression {
  size_t size;                /* sizeof(xfer_compression), set by the caller */
  xfer_quant format;          /* of the elements and the scales */
  xfer_rounding rounding;     /* of the elements */
  xfer_scale_rule scale_rule; /* ignored for XFER_FP32 scales */
  xfer_rotation rotation;     /* of each group */
  /* Of stochastic rounding; change it with each step. Collectives mix in the rank. */
  uint64_t seed;
  /* Null, or error feedback: what earlier calls have lost, which this one adds to its input. It
   * starts as zeros, has a float for each element of the input, and lives where that does. Keep it
   * for calls of one kind and count on one communicator. */
  float* residual;
  uint64_t residual_count; /* its elements, or 0 without one */
} xfer_compression;

/* clang-format off */
/* int8, rounded to nearest. */
#define XFER_COMPRESSION_INIT \
  {sizeof(xfer_compression), {XFER_INT8, XFER_FP32, 128}, XFER_NEAREST, XFER_SCALE_UP, \
   XFER_NO_ROTATION, 0, NULL, 0}
/* clang-format on */

/* ---- Settings -------------------------------------------------------------------------------- */

/* Settings that override the environment. `xfer info` lists the keys. */
typedef struct xfer_config xfer_config;

/* Makes a config that sets nothing. */
XFER_API xfer_status xfer_config_create(xfer_config** config);

/* Sets one setting. Fails, changing nothing, on an unknown key or a malformed value. */
XFER_API xfer_status xfer_config_set(xfer_config* config, const char* key, const char* value);

/* Reads a config file, in YAML or JSON, or an HCCL rank table, in place of any earlier one. The
 * environment beats its settings. Fails, changing nothing, with an error that names the line. */
XFER_API xfer_status xfer_config_load(xfer_config* config, const char* path);

/* A communicator does not need its config once it is made. Null is ignored. */
XFER_API void xfer_config_destroy(xfer_config* config);

/* ---- Devices and memory ---------------------------------------------------------------------- */

/* Stands for the host wherever a device id is expected. */
#define XFER_HOST (-1)

/* A process has devices of one type, which XFER_DEVICE_TYPE chooses at their first use. If that
 * type is missing, this fails with XFER_UNSUPPORTED and says what was not found. */
XFER_API xfer_status xfer_device_count(int* count);

/* What a device is, such as "emulated device 3" or "CUDA device 0 (NVIDIA H200)". The text lives as
 * long as the process. */
XFER_API xfer_status xfer_device_name(const char** name, int device);

/* Allocates memory that peers read without a copy, aligned to 2 MiB. Its pages are taken now, so
 * running out is an error here and not a fault later. Zero bytes give a null pointer. */
XFER_API xfer_status xfer_alloc(void** ptr, size_t bytes, int device);

/* Returns a buffer's pages to the system; no call may still be using it. Null is ignored. A second
 * free, or a pointer that xfer_alloc() did not return, is XFER_INVALID_ARGUMENT. A host buffer that
 * a forked child shares keeps its pages until the child has gone. */
XFER_API xfer_status xfer_free(void* ptr);

/* Speeds up a program's own long-lived memory, which must stay allocated until it is deregistered.
 * Peers then read CUDA memory in place, if it is from cudaMalloc(); host memory is pinned for the
 * card's copy engines. Other memory is staged as before. Ranges must not overlap. Zero bytes, or
 * memory from xfer_alloc(), are XFER_INVALID_ARGUMENT. */
XFER_API xfer_status xfer_register(void* ptr, size_t bytes);

/* Takes the pointer that was registered, once no call is using the range. Peers have let go of it
 * on return, unless they do not answer within a second. Those of a communicator that has failed or
 * is destroyed let go when they destroy theirs. */
XFER_API xfer_status xfer_deregister(void* ptr);

/* ---- Streams and events ---------------------------------------------------------------------- */

/* Runs calls one after another, in the background. */
typedef struct xfer_stream xfer_stream;

/* A point in a stream. */
typedef struct xfer_event xfer_event;

/* A stream of any device, or of XFER_HOST, takes buffers of every kind. */
XFER_API xfer_status xfer_stream_create(xfer_stream** stream, int device);

/* Stands for a cudaStream_t or a cl_command_queue of `device`, which must outlive it. Null is the
 * default stream. Each call on it comes after the native stream's earlier work, and has run when it
 * returns, so that later work finds its result; so has xfer_stream_wait_event(). To compute
 * meanwhile, record an event on it, which does not wait, for a stream from xfer_stream_create(). */
XFER_API xfer_status xfer_stream_wrap(xfer_stream** stream, int device, void* native);

/* Makes `native` the stream of `device` that the calling thread's calls without a stream wait for,
 * such as a framework's current one. It must live until the thread sets another, or makes its last
 * call. Null gives the default stream back. */
XFER_API xfer_status xfer_set_default_stream(int device, void* native);

/* Sets *done to whether all queued calls have run. Fails if one of them failed. */
XFER_API xfer_status xfer_stream_query(xfer_stream* stream, int* done);

/* Waits for all queued calls. Returns the first failure among them, and forgets it. */
XFER_API xfer_status xfer_stream_synchronize(xfer_stream* stream);

/* Holds back the stream's later calls until the event's latest record is reached. */
XFER_API xfer_status xfer_stream_wait_event(xfer_stream* stream, xfer_event* event);

/* Synchronizes, then frees the stream whatever the result. Null is ignored. */
XFER_API xfer_status xfer_stream_destroy(xfer_stream* stream);

/* An event that was never recorded counts as reached. */
XFER_API xfer_status xfer_event_create(xfer_event** event);

/* Moves the event to the present end of the stream. */
XFER_API xfer_status xfer_event_record(xfer_event* event, xfer_stream* stream);

/* Sets *done to whether the event is reached. Fails if a call before it failed. */
XFER_API xfer_status xfer_event_query(xfer_event* event, int* done);

/* As xfer_event_query(), after waiting up to `seconds`. With it, a wait for a stream can be given
 * up. */
XFER_API xfer_status xfer_event_wait_for(xfer_event* event, double seconds, int* done);

/* Waits until the event is reached. Fails if a call before it failed. */
XFER_API xfer_status xfer_event_synchronize(xfer_event* event);

/* Frees an event without waiting for it. Null is ignored. */
XFER_API void xfer_event_destroy(xfer_event* event);

/* Copies between any two kinds of memory. The ranges must not overlap. */
XFER_API xfer_status xfer_memcpy(void* dst, const void* src, size_t bytes, xfer_stream* stream);

/* ---- Quantizing ------------------------------------------------------------------------------ */

/* From XFER_FP32, _FP16 or _BF16, into arrays of the sizes that xfer_quant_bytes() gives. Without a
 * rotation, xfer_quant_all_reduce() takes them as they are. All arrays must be apart, and all on
 * the host or all on one device. A NaN or an infinity makes its whole group NaN. */
XFER_API xfer_status xfer_quantize(const void* src, void* x, void* scales, uint64_t count,
                                   xfer_dtype type, const xfer_compression* how,
                                   xfer_stream* stream);

/* The inverse of xfer_quantize(), to any of its three types. Of `how` it reads the format and the
 * rotation. */
XFER_API xfer_status xfer_dequantize(const void* x, const void* scales, void* dst, uint64_t count,
                                     xfer_dtype type, const xfer_compression* how,
                                     xfer_stream* stream);

/* ---- Communicators --------------------------------------------------------------------------- */

/* A group of processes, its ranks. Its first failure reaches every rank, and is final: each later
 * call returns it. */
typedef struct xfer_comm xfer_comm;

/* The ways to make one follow. All its processes call the same one, in any order. `config` may be
 * null. If one rank cannot start, or does not arrive within XFER_TIMEOUT, all fail and name it.
 * If one rank has an XFER_TOKEN, all need the same. */

/* Takes this rank, the number of ranks and the place to meet from `config` and its file, from
 * RANK_TABLE_FILE, or from the environment of torchrun, mpirun or Slurm. With none of them, it
 * makes a communicator of one. Ranks on several hosts need the same XFER_TOKEN. Several ranks that
 * no launcher, file, XFER_RENDEZVOUS or XFER_TOKEN tells from another job's are refused. A process
 * makes one such call at a time. */
XFER_API xfer_status xfer_comm_init(xfer_comm** comm, const xfer_config* config);

/* Where the ranks of one communicator meet, and the secret that admits them. Copy it as bytes. */
typedef struct xfer_root_info {
  char bytes[1024]; /* opaque */
} xfer_root_info;

/* One process calls this, and hands the result to all ranks. It serves their meeting, so it must
 * live until they have started. The first must come within XFER_TIMEOUT. */
XFER_API xfer_status xfer_root_info_create(xfer_root_info* info, const xfer_config* config);

/* Makes this process `rank` of the `size` that pass the same `info`. */
XFER_API xfer_status xfer_comm_init_root_info(xfer_comm** comm, int rank, int size,
                                              const xfer_root_info* info,
                                              const xfer_config* config);

/* Gathers `bytes` from each rank into `recv`, in rank order, on every rank. Returns XFER_OK, or
 * XFER_TIMED_OUT after `timeout` seconds, or another status. It must not touch `send` or `recv`
 * after returning. */
typedef xfer_status (*xfer_all_gather_fn)(const void* send, void* recv, size_t bytes,
                                          double timeout, void* context);

/* `all_gather` is used only until this returns. It carries only the public halves of a key
 * exchange, and alone can know who has not arrived. <xfer/mpi.h> has this for MPI. */
XFER_API xfer_status xfer_comm_init_all_gather(xfer_comm** comm, int rank, int size,
                                               xfer_all_gather_fn all_gather, void* context,
                                               const xfer_config* config);

/* The color of a rank that joins no part of a split. */
#define XFER_NO_COLOR (-1)

/* A collective: makes a communicator of the ranks that pass each `color` (0 or more), ordered by
 * `key` and then by their rank in `comm`. XFER_NO_COLOR gives a null `*part`. Settings that
 * `config` does not give are those of `comm`, and it may be null. The new communicator is
 * independent: it may outlive `comm`, and fails by itself. */
XFER_API xfer_status xfer_comm_split(xfer_comm* comm, int color, int key, xfer_comm** part,
                                     const xfer_config* config);

/* As xfer_comm_split() for the listed ranks of `comm`, which alone call it, with the same list. Its
 * order gives their new ranks. A wrong list fails `comm`, since the other members may be
 * waiting. */
XFER_API xfer_status xfer_comm_create_group(xfer_comm* comm, const int* ranks, size_t count,
                                            xfer_comm** group, const xfer_config* config);

/* Gives a communicator a name within this process, in place of any earlier one, until it is
 * destroyed or its successor takes the name over. Two cannot have the same name. */
XFER_API xfer_status xfer_comm_set_name(xfer_comm* comm, const char* name);

/* Finds a communicator by name, or fails with XFER_NOT_FOUND. It still belongs to its maker. */
XFER_API xfer_status xfer_comm_find(xfer_comm** comm, const char* name);

/* This process's rank, from 0 to the size less 1. */
XFER_API xfer_status xfer_comm_rank(const xfer_comm* comm, int* rank);

/* The number of ranks. */
XFER_API xfer_status xfer_comm_size(const xfer_comm* comm, int* size);

/* This rank's device: XFER_DEVICE_ID, or else its local rank modulo the number of devices. */
XFER_API xfer_status xfer_comm_device(const xfer_comm* comm, int* device);

/* This rank's XFER_TIMEOUT. */
XFER_API xfer_status xfer_comm_timeout(const xfer_comm* comm, double* seconds);

/* Changes this rank's XFER_TIMEOUT, for the calls that begin from then on. */
XFER_API xfer_status xfer_comm_set_timeout(xfer_comm* comm, double seconds);

/* How this rank reaches another. The pointers are valid until the communicator is destroyed. */
typedef struct xfer_peer {
  size_t size;           /* sizeof(xfer_peer), set by the caller */
  const char* host;      /* its XFER_HOST_ID, or else its host's name */
  const char* transport; /* "shm", "tcp" or "fabric"; "none" until the two have exchanged data */
  uint64_t bytes_sent;   /* the elements and scales that this rank has sent it */
} xfer_peer;

/* What an xfer_peer starts as. */
#define XFER_PEER_INIT {sizeof(xfer_peer), NULL, NULL, 0}

/* Fills in `peer` for one rank. Does not wait. */
XFER_API xfer_status xfer_comm_peer(const xfer_comm* comm, int rank, xfer_peer* peer);

/* Why a communicator failed. The pointers are valid until it is destroyed. */
typedef struct xfer_error {
  size_t size;        /* sizeof(xfer_error), set by the caller */
  xfer_status status; /* XFER_OK while the communicator works */
  int rank_count;     /* the length of `ranks` */
  const int* ranks;   /* the ranks at fault */
  const char* text;   /* the cause in words, or "" while it works */
} xfer_error;

/* What an xfer_error starts as. */
#define XFER_ERROR_INIT {sizeof(xfer_error), XFER_OK, 0, NULL, NULL}

/* Fills in `error` with the communicator's failure, or else with the death of a rank, which fails
 * each call that needs that rank. Does not wait, and returns XFER_OK whatever it finds. */
XFER_API xfer_status xfer_comm_error(xfer_comm* comm, xfer_error* error);

/* Fails the communicator on every rank with XFER_ABORTED, ending calls under way. Returns at once.
 * The communicator must still be destroyed. */
XFER_API xfer_status xfer_comm_abort(xfer_comm* comm);

/* Waits for this rank's queued calls, and for what it has sent to reach the other hosts, which a
 * process that just exits may cut short. It does not wait for other ranks. Null is ignored. */
XFER_API xfer_status xfer_comm_destroy(xfer_comm* comm);

/* ---- Going on with other members ---------------------------------------------------------------
 *
 * A communicator has at most one successor, with the same members on all of them. Old ranks keep
 * their order and their settings, and newcomers follow them. The predecessor must still be
 * destroyed. xfer_comm_abort() from another thread ends a shrink or a grow, on this rank.
 */

/* Fails `comm` if it has not failed yet, and makes its successor of the ranks that call this. It
 * waits for no rank that is dead or silent, half a second for one that a timeout has named or whose
 * own shrink has failed, and XFER_TIMEOUT for any other. Synchronize the streams that have calls of
 * `comm` first.
 *
 * XFER_EXCLUDED: the successor was made without this rank, which can come back by xfer_comm_join().
 * XFER_NO_QUORUM: this rank's side has neither over half of the ranks that are not proven dead, nor
 * half with the lowest of them. It may try again. A rank is proven dead by another rank on its
 * host, or by its own xfer_comm_destroy(), and never by a connection that closes. */
XFER_API xfer_status xfer_comm_shrink(xfer_comm* comm, xfer_comm** survivors);

/* The same, where the caller knows that these `count` ranks are gone: from its scheduler, say. They
 * are left out and not waited for, and a side needs no majority once every rank that it lacks is
 * excluded or proven dead. One caller's word holds for all ranks, and for later tries.
 *
 * An excluded rank that is alive and in reach gets XFER_EXCLUDED. One that is alive and cut off may
 * go on as a second job, so never exclude a rank only because it does not answer. */
XFER_API xfer_status xfer_comm_shrink_exclude(xfer_comm* comm, const int* ranks, size_t count,
                                              xfer_comm** survivors);

/* A collective: takes in up to `count` processes that are in xfer_comm_join(). Rank 0 waits up to
 * `wait` seconds, less than XFER_TIMEOUT, for so many. If none has come, `*grown` is null and
 * `comm` goes on. Otherwise `*grown` succeeds it, without any process that has failed meanwhile.
 *
 * From its first call until `comm` ends, rank 0 listens where xfer_comm_init() would meet, so a
 * `wait` of 0 finds those who have come since. `config`, which may be null, can name another place
 * and token. If this call fails and so has `comm`, shrink that. */
XFER_API xfer_status xfer_comm_grow(xfer_comm* comm, int count, double wait, xfer_comm** grown,
                                    const xfer_config* config);

/* Finds a running job as xfer_comm_init() would find its rank 0, and waits up to XFER_TIMEOUT to be
 * taken in. The job gives this process its rank, and the settings on which all ranks agree. It is
 * refused if nothing names the job. */
XFER_API xfer_status xfer_comm_join(xfer_comm** comm, const xfer_config* config);

/* The former rank of a process that has joined. */
#define XFER_NEWCOMER (-1)

/* What a communicator's ranks were in its predecessor. All zeros if it has none. */
typedef struct xfer_origin {
  size_t size;               /* sizeof(xfer_origin), set by the caller */
  uint32_t epoch;            /* how many predecessors it has */
  int former_size;           /* the predecessor's number of ranks */
  const int* former_ranks;   /* one for each rank; valid until the communicator is destroyed */
  uint64_t last_common_call; /* the predecessor's last collective that all old ranks completed */
  uint64_t last_own_call;    /* and the last that this one did */
} xfer_origin;

/* What an xfer_origin starts as. */
#define XFER_ORIGIN_INIT {sizeof(xfer_origin), 0, 0, NULL, 0, 0}

/* Fills in `origin`. Does not wait. */
XFER_API xfer_status xfer_comm_origin(const xfer_comm* comm, xfer_origin* origin);

/* The number of the last collective that this rank has completed, or 0. Each communicator numbers
 * its collectives from 1, refused ones too. A split and a grow count as one. */
XFER_API xfer_status xfer_comm_last_call(const xfer_comm* comm, uint64_t* number);

/* ---- Collectives -------------------------------------------------------------------------------
 *
 * All ranks make the same collective calls in the same order; a disagreement is XFER_MISMATCH.
 * Calls run in the order in which they were made, also when they are on different streams. A
 * buffer may be null when its count is 0, and is ignored on a rank that has no use for it. Buffers
 * may overlap only as each call says, which is called in place. A rank that does not wait for all
 * others, such as a broadcast's root, may succeed and hear of their failure in a later call.
 *
 * A call with a wrong argument is refused at once with XFER_INVALID_ARGUMENT, and counts as made.
 * If all ranks refuse it, the communicator goes on. A rank that does make it gets
 * XFER_PEER_FAILED with the refusing rank's reason, which fails the communicator.
 *
 * Reductions give all ranks the same bits, run after run. They go in rank order, but for fp32 and
 * fp64 across hosts; see XFER_REDUCTION_ORDER. fp16 and bf16 accumulate in fp32 and round once. NaN
 * passes through every op and comes out canonical; for max and min, -0 < +0. Integers wrap. The
 * calls that only move data take any type of 8 bits or more.
 */

/* Returns once every rank has called it. */
XFER_API xfer_status xfer_barrier(xfer_comm* comm, xfer_stream* stream);

/* recv[i] = send_0[i] op send_1[i] op ..., for the integer types of 8 to 64 bits and XFER_FP16,
 * _BF16, _FP32 and _FP64. In place when send == recv. */
XFER_API xfer_status xfer_all_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                     xfer_op op, xfer_comm* comm, xfer_stream* stream);

/* As xfer_all_reduce(), with the result on `root` alone. */
XFER_API xfer_status xfer_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                 xfer_op op, int root, xfer_comm* comm, xfer_stream* stream);

/* As xfer_all_reduce() for a `send` of size * recv_count elements, leaving rank r the r-th part of
 * the result. In place when `recv` is this rank's part of `send`. */
XFER_API xfer_status xfer_reduce_scatter(const void* send, void* recv, uint64_t recv_count,
                                         xfer_dtype type, xfer_op op, xfer_comm* comm,
                                         xfer_stream* stream);

/* As xfer_reduce_scatter(), for parts of any lengths. In the calls that end in v, rank r's part of
 * the array before `counts` has counts[r] elements and starts at element displacements[r]. With
 * null displacements the parts follow one another. Parts that are written must not overlap. The two
 * arrays are not needed after the call returns. */
XFER_API xfer_status xfer_reduce_scatterv(const void* send, const uint64_t* counts,
                                          const uint64_t* displacements, void* recv,
                                          xfer_dtype type, xfer_op op, xfer_comm* comm,
                                          xfer_stream* stream);

/* Every rank gets the root's `send`. In place when send == recv. */
XFER_API xfer_status xfer_broadcast(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                    int root, xfer_comm* comm, xfer_stream* stream);

/* Part r of `recv` is rank r's `send`. In place when `send` is this rank's part of `recv`. */
XFER_API xfer_status xfer_all_gather(const void* send, void* recv, uint64_t send_count,
                                     xfer_dtype type, xfer_comm* comm, xfer_stream* stream);

/* As xfer_all_gather(), for parts of `recv` as xfer_reduce_scatterv() describes them. */
XFER_API xfer_status xfer_all_gatherv(const void* send, void* recv, const uint64_t* counts,
                                      const uint64_t* displacements, xfer_dtype type,
                                      xfer_comm* comm, xfer_stream* stream);

/* As xfer_all_gather(), with the result on `root` alone. */
XFER_API xfer_status xfer_gather(const void* send, void* recv, uint64_t send_count, xfer_dtype type,
                                 int root, xfer_comm* comm, xfer_stream* stream);

/* Rank r gets part r of the root's `send`. In place when `recv` is the root's part of `send`. */
XFER_API xfer_status xfer_scatter(const void* send, void* recv, uint64_t recv_count,
                                  xfer_dtype type, int root, xfer_comm* comm, xfer_stream* stream);

/* Part r of `send` goes to rank r, and part r of `recv` comes from it; `count` is that of a part.
 * In place when send == recv and both have the same parts. */
XFER_API xfer_status xfer_all_to_all(const void* send, void* recv, uint64_t count, xfer_dtype type,
                                     xfer_comm* comm, xfer_stream* stream);

/* As xfer_all_to_all(), for parts as xfer_reduce_scatterv() describes them. What one rank sends to
 * another must have the count that the other expects. */
XFER_API xfer_status xfer_all_to_allv(const void* send, const uint64_t* send_counts,
                                      const uint64_t* send_displacements, void* recv,
                                      const uint64_t* recv_counts,
                                      const uint64_t* recv_displacements, xfer_dtype type,
                                      xfer_comm* comm, xfer_stream* stream);

/* recv[i] = term_0[i] op term_1[i] op ..., where term_r[i] is rank r's x[i] times
 * scales[i / group_size], in fp32. `op` is XFER_SUM, _MAX or _MIN, and the result is rounded once
 * to `output`: XFER_FP32, _FP16 or _BF16. `recv` must overlap neither input. */
XFER_API xfer_status xfer_quant_all_reduce(const void* x, const void* scales, void* recv,
                                           uint64_t count, xfer_quant format, xfer_dtype output,
                                           xfer_op op, xfer_comm* comm, xfer_stream* stream);

/* As xfer_quant_all_reduce() for an `x` of size * recv_count elements, leaving rank r the r-th part
 * of the result. Groups run through the whole of `x`, so a part may begin within a group or a
 * byte. */
XFER_API xfer_status xfer_quant_reduce_scatter(const void* x, const void* scales, void* recv,
                                               uint64_t recv_count, xfer_quant format,
                                               xfer_dtype output, xfer_op op, xfer_comm* comm,
                                               xfer_stream* stream);

/* The compressed collectives take XFER_FP32, _FP16 or _BF16, and are otherwise like the plain ones.
 * A value is quantized at most twice, sums are made in fp32, and all ranks get the same bits: a
 * rank reads even its own data as the others do. Groups start anew with each rank's part.
 *
 * `op` is XFER_SUM or _AVG; without rotation and residual, also _MAX or _MIN. Ranks must agree on
 * `how` but for the seed and the residual, and in a reduction on whether they have one. `*how` is
 * not needed after the call returns. After a failure the residual is unspecified: zero it. */
XFER_API xfer_status xfer_compressed_all_reduce(const void* send, void* recv, uint64_t count,
                                                xfer_dtype type, xfer_op op,
                                                const xfer_compression* how, xfer_comm* comm,
                                                xfer_stream* stream);

/* xfer_reduce_scatter(), compressed as xfer_compressed_all_reduce() describes. */
XFER_API xfer_status xfer_compressed_reduce_scatter(const void* send, void* recv,
                                                    uint64_t recv_count, xfer_dtype type,
                                                    xfer_op op, const xfer_compression* how,
                                                    xfer_comm* comm, xfer_stream* stream);

/* xfer_broadcast(), compressed as xfer_compressed_all_reduce() describes. */
XFER_API xfer_status xfer_compressed_broadcast(const void* send, void* recv, uint64_t count,
                                               xfer_dtype type, int root,
                                               const xfer_compression* how, xfer_comm* comm,
                                               xfer_stream* stream);

/* xfer_all_gather(), compressed as xfer_compressed_all_reduce() describes. */
XFER_API xfer_status xfer_compressed_all_gather(const void* send, void* recv, uint64_t send_count,
                                                xfer_dtype type, const xfer_compression* how,
                                                xfer_comm* comm, xfer_stream* stream);

/* xfer_all_to_all(), compressed as xfer_compressed_all_reduce() describes. */
XFER_API xfer_status xfer_compressed_all_to_all(const void* send, void* recv, uint64_t count,
                                                xfer_dtype type, const xfer_compression* how,
                                                xfer_comm* comm, xfer_stream* stream);

/* xfer_all_to_allv(), compressed as xfer_compressed_all_reduce() describes. */
XFER_API xfer_status xfer_compressed_all_to_allv(const void* send, const uint64_t* send_counts,
                                                 const uint64_t* send_displacements, void* recv,
                                                 const uint64_t* recv_counts,
                                                 const uint64_t* recv_displacements,
                                                 xfer_dtype type, const xfer_compression* how,
                                                 xfer_comm* comm, xfer_stream* stream);

/* For language bindings: refuses the next collective for a reason that only the caller can see,
 * such as a wrong shape. Returns XFER_INVALID_ARGUMENT with `reason` as its text. With a null
 * `comm` it only sets the text. */
XFER_API xfer_status xfer_comm_refuse(xfer_comm* comm, const char* reason);

/* ---- Send and receive --------------------------------------------------------------------------
 *
 * A receive takes the oldest message from `peer` with its `tag` (0 or more), whose count and type
 * must equal its own. A small send may complete before its receive is made; any other waits for
 * it. Transfers are independent of collectives, and those on different threads or streams run
 * side by side. A wrong argument fails the communicator, since a peer may be waiting.
 */

/* Sends `count` elements to `peer`. The buffer is free again once the call has completed. */
XFER_API xfer_status xfer_send(const void* buffer, uint64_t count, xfer_dtype type, int peer,
                               int tag, xfer_comm* comm, xfer_stream* stream);

/* Receives the oldest message from `peer` with `tag`. */
XFER_API xfer_status xfer_recv(void* buffer, uint64_t count, xfer_dtype type, int peer, int tag,
                               xfer_comm* comm, xfer_stream* stream);

/* Receives from whichever rank has sent a message with `tag`, and sets `*peer` to it. With a
 * stream, `*peer` is in use as long as the buffer. The death of any rank fails a call that waits.
 */
XFER_API xfer_status xfer_recv_any(void* buffer, uint64_t count, xfer_dtype type, int* peer,
                                   int tag, xfer_comm* comm, xfer_stream* stream);

/* clang-format off */
/* Which way a transfer goes. */
typedef XFER_ENUM(xfer_direction) {
  XFER_SEND = 0, /* as xfer_send() */
  XFER_RECV = 1  /* as xfer_recv() */
} xfer_direction;
/* clang-format on */

/* One send or receive of xfer_send_recv_batch(). */
typedef struct xfer_transfer {
  xfer_direction direction; /* from or into `buffer` */
  void* buffer;             /* a send only reads it */
  uint64_t count;           /* in elements */
  xfer_dtype type;          /* of the elements */
  int peer;                 /* the other rank */
  int tag;                  /* 0 or more */
} xfer_transfer;

/* Runs sends and receives side by side, so that their order cannot deadlock. A receive's buffer
 * must overlap no other in the batch. The array itself is not needed after the call returns. */
XFER_API xfer_status xfer_send_recv_batch(const xfer_transfer* transfers, size_t count,
                                          xfer_comm* comm, xfer_stream* stream);

#undef XFER_ENUM

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
