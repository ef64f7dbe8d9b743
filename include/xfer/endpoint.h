/* One-sided access. A process, the owner, exposes memory and gets a handle. Whoever holds the
 * handle attaches it, and has a remote tensor for the calls of <xfer/tensor.h>. No communicator is
 * needed, and none of the owner's own threads takes part.
 */
#ifndef XFER_ENDPOINT_H
#define XFER_ENDPOINT_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <xfer/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What exposes a process's memory, and attaches that of others. */
typedef struct xfer_endpoint xfer_endpoint;

/* Where an exposure is, and the secret that admits to it. Copy it as bytes; zeros at its end may be
 * dropped and put back. */
typedef struct xfer_handle {
  char bytes[1024]; /* opaque */
} xfer_handle;

/* With a null `listen`, its handles work on this host alone. Otherwise that is HOST or HOST:PORT,
 * at which other hosts reach it; 0.0.0.0 stands for the interfaces of XFER_INTERFACE. Any endpoint
 * can attach. `config` may be null. */
XFER_API xfer_status xfer_endpoint_create(xfer_endpoint** endpoint, const char* listen,
                                          const xfer_config* config);

/* Revokes its handles, waiting up to a second, and frees it whatever the result. Tensors that it
 * has attached go on working. Null is ignored.
 *
 * XFER_IN_DOUBT is as for xfer_endpoint_revoke(), but no later call can end the doubt. */
XFER_API xfer_status xfer_endpoint_destroy(xfer_endpoint* endpoint);

/* Exposes the valid elements of a local tensor, whose memory must last until the handle is revoked.
 * Memory from xfer_alloc() does: freeing it takes effect then. Each call gives another handle. */
XFER_API xfer_status xfer_endpoint_expose(xfer_endpoint* endpoint, const xfer_tensor* tensor,
                                          int writable, xfer_handle* handle);

/* Fails all access by the handle with XFER_REVOKED, also what is under way. XFER_OK means that
 * nobody writes the memory any more, and that no later change to it is read.
 *
 * XFER_IN_DOUBT means that a process on this host was copying into memory from xfer_alloc(), and
 * has neither gone on nor died within `seconds`. Do not use that memory until a later call
 * succeeds. It may be freed, and is kept out of use for as long as the doubt lasts. */
XFER_API xfer_status xfer_endpoint_revoke(xfer_endpoint* endpoint, const xfer_handle* handle,
                                          double seconds);

/* Makes the remote tensor of a handle. Fails with XFER_BAD_HANDLE, XFER_REVOKED, or
 * XFER_PEER_FAILED if the owner has gone. Once a connection to the owner has broken, its tensors
 * fail for good: attach the handle again. That also replaces a connection whose data has stopped
 * moving, unless a write is still in doubt. */
XFER_API xfer_status xfer_endpoint_attach(xfer_endpoint* endpoint, const xfer_handle* handle,
                                          xfer_tensor** remote);

/* What a guest's request has brought the owner: see xfer_request_options. */
typedef struct xfer_notification {
  size_t size;                      /* sizeof(xfer_notification), set by the caller */
  size_t bytes;                     /* how much of `data` is filled */
  char data[XFER_MAX_NOTIFICATION]; /* not terminated */
} xfer_notification;

/* What an xfer_notification starts as. */
#define XFER_NOTIFICATION_INIT {sizeof(xfer_notification), 0, {0}}

/* Takes the oldest notification, waiting up to `seconds` for one, and sets `*found`. While 16,384
 * are waiting, a request that brings another fails. */
XFER_API xfer_status xfer_endpoint_notification(xfer_endpoint* endpoint, double seconds,
                                                xfer_notification* notification, int* found);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
