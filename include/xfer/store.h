/* A key-value store that keeps objects in the memory of its member processes. Its metadata server
 * is called the directory. The store is a cache: an object may be evicted, or lost with the members
 * that store it. A get returns either one complete value that was put, or an error.
 *
 * Unless its name ends in _async, a call blocks, and its buffers are free again when it returns.
 * The rules at the top of <xfer/xfer.h> apply here too.
 */
#ifndef XFER_STORE_H
#define XFER_STORE_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <xfer/xfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* This process's connection to a store, as one of its members. */
typedef struct xfer_store xfer_store;

/* The maximum length of a key in bytes. A longer key fails with XFER_KEY_TOO_LONG. A key has at
 * least 1 byte. The batch calls accept any bytes in a key; the others take a C string. */
#define XFER_MAX_KEY 1024

/* The options of xfer_store_open(). */
typedef struct xfer_store_options {
  size_t size;           /* sizeof(xfer_store_options), set by the caller */
  uint64_t segment_size; /* bytes of host memory contributed to the store; 0 for a pure client */
  uint64_t local_buffer; /* bytes of staging buffer, for device memory and small spans */
  int serve;             /* nonzero to run the directory too; port 0 then picks a free port */
  /* The address at which other members reach this member's segment, as for xfer_endpoint_create().
   * If it is null and the directory is reachable only on this host, so is the segment. If it is
   * null otherwise, the member listens on the address from which it reaches the directory. */
  const char* listen;
} xfer_store_options;

/* Initializes an xfer_store_options: a 1 GiB segment, a 20 MiB local buffer, and no directory. */
#define XFER_STORE_OPTIONS_INIT {sizeof(xfer_store_options), 1 << 30, 20 << 20, 0, NULL}

/* If `config` has loaded the config file of Mooncake's store, points `*address` at the directory
 * that it names, and overwrites the fields of `*options` that it gives. Otherwise it changes
 * neither. The strings stay valid until the config is destroyed or loads another file. */
XFER_API xfer_status xfer_config_get_store(const xfer_config* config, const char** address,
                                           xfer_store_options* options);

/* Sets `*bytes` to a size such as "4096", "64MB" or "1.5 GiB". K, M, G and T are powers of 1,024.
 */
XFER_API xfer_status xfer_parse_size(const char* text, uint64_t* bytes);

/* Joins the store whose directory listens at `address` (HOST:PORT), waiting up to XFER_TIMEOUT for
 * the directory. Members authenticate with XFER_TOKEN; on loopback, running as the same user is
 * enough. `options` and `config` may be null.
 *
 * If the directory becomes unreachable later, calls wait up to XFER_TIMEOUT for it to return.
 */
XFER_API xfer_status xfer_store_open(xfer_store** store, const char* address,
                                     const xfer_store_options* options, const xfer_config* config);

/* Waits for the member's asynchronous batches, leaves the store, and frees `store`. Null is
 * ignored.
 *
 * Objects with one replica in this member's segment are lost. An object with several replicas that
 * would be lost is first copied to another member, for at most the directory's lease in all.
 */
XFER_API void xfer_store_close(xfer_store* store);

/* Points `*address` at the directory's HOST:PORT. The string stays valid until the store is
 * closed. */
XFER_API xfer_status xfer_store_address(const xfer_store* store, const char** address);

/* The options of a put or an upsert. */
typedef struct xfer_put_options {
  size_t size;       /* sizeof(xfer_put_options), set by the caller */
  uint32_t replicas; /* the number of copies, 1 to 16, each on a different member */
  int pinned;        /* nonzero to protect the object from eviction */
} xfer_put_options;

/* Initializes an xfer_put_options: one copy, not pinned. */
#define XFER_PUT_OPTIONS_INIT {sizeof(xfer_put_options), 1, 0}

/* Stores `bytes` bytes of `data` under `key`. The object becomes visible only when it is complete.
 * The least recently used objects are evicted to make room. `options` may be null.
 *
 * - XFER_EXISTS: the key already exists, and keeps its value.
 * - XFER_STORE_FULL: too few members have room, even after eviction.
 * - XFER_IN_DOUBT: the directory's reply was lost, and the directory no longer knows whether the
 *   object was stored.
 */
XFER_API xfer_status xfer_store_put(xfer_store* store, const char* key, const void* data,
                                    size_t bytes, const xfer_put_options* options);

/* Like xfer_store_put(), but replaces the key's value if it has one. Readers see the old value
 * until the new one is complete, unless the old value is evicted to make room. They never see the
 * old value after this call returns, so the call waits as xfer_store_remove() does. */
XFER_API xfer_status xfer_store_upsert(xfer_store* store, const char* key, const void* data,
                                       size_t bytes, const xfer_put_options* options);

/* Reads an object into the start of `data`, and sets `*bytes` to its size. `bytes` may be null.
 * Fails with XFER_NOT_FOUND if the key does not exist. Fails with XFER_BUFFER_TOO_SMALL if the
 * object is larger than `capacity`, and still sets `*bytes`. */
XFER_API xfer_status xfer_store_get_into(xfer_store* store, const char* key, void* data,
                                         size_t capacity, uint64_t* bytes);

/* Sets `*exists` to whether the key exists. This does not count as a use for eviction. */
XFER_API xfer_status xfer_store_exists(xfer_store* store, const char* key, int* exists);

/* Sets `*bytes` to the size of an object, or fails with XFER_NOT_FOUND. This does not count as a
 * use for eviction. */
XFER_API xfer_status xfer_store_object_size(xfer_store* store, const char* key, uint64_t* bytes);

/* Removes an object. The call waits until every member that stores the object has dropped it or is
 * unreachable. Fails with XFER_NOT_FOUND if the key does not exist. In both cases the removal is
 * permanent: neither a member that reconnects nor a restarted directory brings the object back. */
XFER_API xfer_status xfer_store_remove(xfer_store* store, const char* key);

/* Pins an object, which protects it from eviction, or unpins it if `pinned` is 0. Fails with
 * XFER_NOT_FOUND if the key does not exist. */
XFER_API xfer_status xfer_store_set_pinned(xfer_store* store, const char* key, int pinned);

/* ---- Keys by prefix ----------------------------------------------------------------------------
 *
 * These calls go through all the store's keys, while other calls continue. A key that is put or
 * removed meanwhile may or may not be included.
 */

/* Receives one key, which has no terminating zero and is valid only during the call. */
typedef void (*xfer_key_fn)(const char* key, size_t key_bytes, void* context);

/* Calls `visit` once for each key that starts with `prefix`, in no particular order. An empty
 * prefix matches all keys. `visit` runs on the calling thread, and may use the store. */
XFER_API xfer_status xfer_store_list(xfer_store* store, const char* prefix, size_t prefix_bytes,
                                     xfer_key_fn visit, void* context);

/* Runs xfer_store_remove() for each key that starts with `prefix`, which must not be empty. It also
 * removes pinned objects, and those whose holders are unreachable. Sets `*removed` to the number of
 * objects that could be read before. `removed` may be null. */
XFER_API xfer_status xfer_store_remove_prefix(xfer_store* store, const char* prefix,
                                              size_t prefix_bytes, uint64_t* removed);

/* Like xfer_store_remove_prefix(), for all keys. */
XFER_API xfer_status xfer_store_clear(xfer_store* store, uint64_t* removed);

/* ---- Batches ------------------------------------------------------------------------------------
 *
 * A batch call reports the result for each object in that object's `status` and `bytes`. The call
 * itself fails only if an argument is invalid or the directory is unreachable, and
 * xfer_last_error() then describes that failure. If the call returns XFER_OK and some objects
 * failed, xfer_last_error() describes the first of them.
 */

/* A buffer that holds part of an object. */
typedef struct xfer_span {
  void* data;   /* the start of the buffer, which a put only reads */
  size_t bytes; /* the length of the buffer */
} xfer_span;

/* One entry of a batch. The object's value is the concatenation of its spans, which may be in any
 * kinds of memory. */
typedef struct xfer_object {
  const char* key;        /* the key, which needs no terminating zero */
  size_t key_bytes;       /* the length of the key */
  const xfer_span* spans; /* the source of a put, or the destination of a get */
  size_t span_count;      /* the number of spans */
  xfer_status status;     /* output: the result for this object */
  uint64_t bytes;         /* output: the size of the object */
} xfer_object;

/* Runs xfer_store_put() for each object, gathering the value from its spans. */
XFER_API xfer_status xfer_store_batch_put_from(xfer_store* store, xfer_object* objects,
                                               size_t count, const xfer_put_options* options);

/* Runs xfer_store_upsert() for each object, gathering the value from its spans. */
XFER_API xfer_status xfer_store_batch_upsert_from(xfer_store* store, xfer_object* objects,
                                                  size_t count, const xfer_put_options* options);

/* Runs xfer_store_get_into() for each object, scattering the value into its spans. */
XFER_API xfer_status xfer_store_batch_get_into(xfer_store* store, xfer_object* objects,
                                               size_t count);

/* Returns a buffer of `bytes` bytes for the object at `index` of a batch, or null to fail that
 * object with XFER_OUT_OF_MEMORY. If a read has to be repeated, the function is called again for
 * the same index, and the earlier buffer is no longer in use. */
typedef void* (*xfer_allocate_fn)(size_t index, uint64_t bytes, void* context);

/* Gets objects of unknown sizes in one round trip, into the buffers that `allocate` returns on the
 * calling thread. Spans are ignored. */
XFER_API xfer_status xfer_store_batch_get(xfer_store* store, xfer_object* objects, size_t count,
                                          xfer_allocate_fn allocate, void* context);

/* Runs xfer_store_object_size() for each object. Spans are ignored. */
XFER_API xfer_status xfer_store_batch_object_size(xfer_store* store, xfer_object* objects,
                                                  size_t count);

/* Runs xfer_store_remove() for each object. Spans are ignored. */
XFER_API xfer_status xfer_store_batch_remove(xfer_store* store, xfer_object* objects, size_t count);

/* Runs xfer_store_set_pinned() for each object. Spans are ignored. */
XFER_API xfer_status xfer_store_batch_set_pinned(xfer_store* store, xfer_object* objects,
                                                 size_t count, int pinned);

/* ---- Asynchronous batches ----------------------------------------------------------------------
 *
 * These calls start a batch and set `*request`, which the caller frees with xfer_request_destroy().
 * The keys and the lists of spans are copied. `objects` and the buffers are in use until the
 * request has finished, and the results are then in `objects`. The request fails only if the whole
 * batch does. xfer_request_cancel() withdraws a batch that has not begun.
 *
 * A member's asynchronous puts and upserts run in the order in which they were started, and so do
 * its asynchronous gets. There is no order between the two kinds, or with the calls that block.
 */

/* Starts xfer_store_batch_put_from(). */
XFER_API xfer_status xfer_store_batch_put_from_async(xfer_store* store, xfer_object* objects,
                                                     size_t count, const xfer_put_options* options,
                                                     xfer_request** request);

/* Starts xfer_store_batch_upsert_from(). */
XFER_API xfer_status xfer_store_batch_upsert_from_async(xfer_store* store, xfer_object* objects,
                                                        size_t count,
                                                        const xfer_put_options* options,
                                                        xfer_request** request);

/* Starts xfer_store_batch_get_into(). */
XFER_API xfer_status xfer_store_batch_get_into_async(xfer_store* store, xfer_object* objects,
                                                     size_t count, xfer_request** request);

/* ---- Statistics ------------------------------------------------------------------------------ */

/* Statistics of the whole store. `hits`, `misses`, `puts`, `evictions`, `losses` and
 * `replications` count from the start of the directory. */
typedef struct xfer_store_stats {
  size_t size;               /* sizeof(xfer_store_stats), set by the caller */
  uint64_t members;          /* members, including pure clients */
  uint64_t objects;          /* objects that can be read */
  uint64_t capacity_bytes;   /* memory that the members contribute */
  uint64_t used_bytes;       /* memory in use, with replicas and 64 to 127 bytes of overhead each */
  uint64_t pinned_bytes;     /* memory that pinned objects use */
  uint64_t hits;             /* gets that found their key */
  uint64_t misses;           /* gets that did not find their key */
  uint64_t puts;             /* objects stored */
  uint64_t evictions;        /* objects evicted to make room */
  uint64_t losses;           /* objects whose last replica holder has gone and not returned */
  uint64_t under_replicated; /* objects that have fewer replicas than their put asked for */
  uint64_t replications;     /* replicas made in the place of lost ones */
} xfer_store_stats;

/* Initializes an xfer_store_stats. */
#define XFER_STORE_STATS_INIT {sizeof(xfer_store_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

/* Queries the directory and fills in `*stats`. */
XFER_API xfer_status xfer_store_get_stats(xfer_store* store, xfer_store_stats* stats);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
