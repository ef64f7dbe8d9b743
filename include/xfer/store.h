/* An object store in the memory of its members. It is a cache: an object may be evicted, or lost
 * with the members that hold it. A get gives all the bytes of one value that was put, or an error.
 * The rules at the top of <xfer/xfer.h> hold here too.
 */
#ifndef XFER_STORE_H
#define XFER_STORE_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <xfer/xfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One member's access to a store. */
typedef struct xfer_store xfer_store;

/* A key has 1 to this many bytes, which in a batch may be any. More is XFER_KEY_TOO_LONG. */
#define XFER_MAX_KEY 1024

/* What a member brings to the store. */
typedef struct xfer_store_options {
  size_t size;           /* sizeof(xfer_store_options), set by the caller */
  uint64_t segment_size; /* the host memory that it lends; 0 for a pure client */
  uint64_t local_buffer; /* the staging that it keeps, for device memory and small pieces */
  int serve;             /* whether it also runs the directory; port 0 then takes any */
  /* Where other members reach its segment, as for xfer_endpoint_create(). With null, that is this
   * host alone if the directory is, and otherwise the address from which it reaches that. */
  const char* listen;
} xfer_store_options;

/* A segment of 1 GiB, a local buffer of 20 MiB, and no directory of its own. */
#define XFER_STORE_OPTIONS_INIT {sizeof(xfer_store_options), 1 << 30, 20 << 20, 0, NULL}

/* Joins the store whose directory is at HOST:PORT, waiting up to XFER_TIMEOUT for it. XFER_TOKEN
 * admits to it; on loopback, being the same user is enough. `options` and `config` may be null.
 * While the directory is away, calls wait as long for its return. */
XFER_API xfer_status xfer_store_open(xfer_store** store, const char* address,
                                     const xfer_store_options* options, const xfer_config* config);

/* Leaves the store, with the objects in its segment. Null is ignored. */
XFER_API void xfer_store_close(xfer_store* store);

/* The directory's HOST:PORT, valid until the store is closed. */
XFER_API xfer_status xfer_store_address(const xfer_store* store, const char** address);

/* How an object is kept. */
typedef struct xfer_put_options {
  size_t size;       /* sizeof(xfer_put_options), set by the caller */
  uint32_t replicas; /* 1 to 16, each on another member */
  int pinned;        /* it is never evicted */
} xfer_put_options;

/* One copy, which may be evicted. */
#define XFER_PUT_OPTIONS_INIT {sizeof(xfer_put_options), 1, 0}

/* Stores an object, which is seen only once it is whole. To make room, the least recently used are
 * evicted. XFER_EXISTS: the key keeps the value that it had. XFER_STORE_FULL: too few members have
 * room even so. XFER_IN_DOUBT: the directory's answer was lost, and it no longer knows whether the
 * object was stored. `options` may be null. */
XFER_API xfer_status xfer_store_put(xfer_store* store, const char* key, const void* data,
                                    size_t bytes, const xfer_put_options* options);

/* As xfer_store_put(), in place of any value that the key has. Unless that is evicted to make room,
 * it stays until the new one is whole. It is never seen again once this has returned. So it waits
 * as xfer_store_remove() does. */
XFER_API xfer_status xfer_store_upsert(xfer_store* store, const char* key, const void* data,
                                       size_t bytes, const xfer_put_options* options);

/* Reads an object into the start of `data`, and sets `*bytes` to its size, also with
 * XFER_BUFFER_TOO_SMALL. XFER_NOT_FOUND if there is none. `bytes` may be null. */
XFER_API xfer_status xfer_store_get_into(xfer_store* store, const char* key, void* data,
                                         size_t capacity, uint64_t* bytes);

/* Sets `*exists` to whether an object has the key. That does not count as a use of it. */
XFER_API xfer_status xfer_store_exists(xfer_store* store, const char* key, int* exists);

/* Sets `*bytes` to an object's size, or fails with XFER_NOT_FOUND. That does not count as a use. */
XFER_API xfer_status xfer_store_object_size(xfer_store* store, const char* key, uint64_t* bytes);

/* Removes an object for good, also with XFER_NOT_FOUND: neither a member that comes back nor a
 * restarted directory brings it back. Waits until each member that holds it has dropped it or is
 * out of touch. */
XFER_API xfer_status xfer_store_remove(xfer_store* store, const char* key);

/* Keeps an object from being evicted, or allows that again. XFER_NOT_FOUND if there is none. */
XFER_API xfer_status xfer_store_set_pinned(xfer_store* store, const char* key, int pinned);

/* ---- Batches ------------------------------------------------------------------------------------
 *
 * Each call fills in every object's `status` and `bytes`. It returns XFER_OK unless an argument is
 * wrong or the directory cannot be reached; xfer_last_error() then has the cause, and otherwise
 * that of the first object that failed.
 */

/* Some of an object's bytes. */
typedef struct xfer_span {
  void* data;   /* a put only reads it */
  size_t bytes; /* its length */
} xfer_span;

/* An object's bytes are those of its spans, one after another, in any kinds of memory. */
typedef struct xfer_object {
  const char* key;        /* it needs no terminator */
  size_t key_bytes;       /* its length */
  const xfer_span* spans; /* for a put or a get */
  size_t span_count;      /* how many they are */
  xfer_status status;     /* set by the call: what became of this object */
  uint64_t bytes;         /* set by the call: the object's size */
} xfer_object;

/* xfer_store_put() for each object, from its spans. */
XFER_API xfer_status xfer_store_batch_put_from(xfer_store* store, xfer_object* objects,
                                               size_t count, const xfer_put_options* options);

/* xfer_store_upsert() for each object, from its spans. */
XFER_API xfer_status xfer_store_batch_upsert_from(xfer_store* store, xfer_object* objects,
                                                  size_t count, const xfer_put_options* options);

/* xfer_store_get_into() for each object, into its spans. */
XFER_API xfer_status xfer_store_batch_get_into(xfer_store* store, xfer_object* objects,
                                               size_t count);

/* xfer_store_object_size() for each object. It takes no spans. */
XFER_API xfer_status xfer_store_batch_object_size(xfer_store* store, xfer_object* objects,
                                                  size_t count);

/* xfer_store_remove() for each object. It takes no spans. */
XFER_API xfer_status xfer_store_batch_remove(xfer_store* store, xfer_object* objects, size_t count);

/* xfer_store_set_pinned() for each object. It takes no spans. */
XFER_API xfer_status xfer_store_batch_set_pinned(xfer_store* store, xfer_object* objects,
                                                 size_t count, int pinned);

/* ---- Statistics ------------------------------------------------------------------------------ */

/* Of the whole store. The last five count from the directory's start. */
typedef struct xfer_store_stats {
  size_t size;             /* sizeof(xfer_store_stats), set by the caller */
  uint64_t members;        /* pure clients among them */
  uint64_t objects;        /* that can be got */
  uint64_t capacity_bytes; /* what the members lend */
  uint64_t used_bytes;     /* with replicas, and 64 to 127 bytes of overhead for each */
  uint64_t pinned_bytes;   /* what pinned objects take */
  uint64_t hits;           /* gets that found their key */
  uint64_t misses;         /* gets that did not */
  uint64_t puts;           /* objects stored */
  uint64_t evictions;      /* objects evicted to make room */
  uint64_t losses;         /* objects whose last holder has gone, and has not come back */
} xfer_store_stats;

/* What an xfer_store_stats starts as. */
#define XFER_STORE_STATS_INIT {sizeof(xfer_store_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

/* Asks the directory, and fills in `stats`. */
XFER_API xfer_status xfer_store_get_stats(xfer_store* store, xfer_store_stats* stats);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
