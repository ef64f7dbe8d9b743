#include "api/entry.h"
#include "collectives/start_up.h"

using namespace xfer::impl;

xfer_status xfer_comm_init_all_gather(xfer_comm** comm, int rank, int size,
                                      xfer_all_gather_fn all_gather, void* context,
                                      const xfer_config* config) {
  return enter("starting a communicator", [&] {
    if (comm != nullptr) *comm = nullptr;
    auto made = start_communicator({rank, size, all_gather, context}, config_or_default(config),
                                   [&] { require("comm", comm); });
    *require("comm", comm) = new xfer_comm{std::move(made)};
  });
}

xfer_status xfer_comm_rank(const xfer_comm* comm, int* rank) {
  return enter(__func__,
               [&] { *require("rank", rank) = require("comm", comm)->communicator->rank(); });
}

xfer_status xfer_comm_size(const xfer_comm* comm, int* size) {
  return enter(__func__,
               [&] { *require("size", size) = require("comm", comm)->communicator->size(); });
}

xfer_status xfer_comm_device(const xfer_comm* comm, int* device) {
  return enter(__func__,
               [&] { *require("device", device) = require("comm", comm)->communicator->device(); });
}

xfer_status xfer_comm_error(xfer_comm* comm, xfer_error* error) {
  return enter(__func__, [&] {
    if (require("error", error)->size < sizeof(xfer_error)) {
      fail(XFER_INVALID_ARGUMENT, "error->size is {}; start from XFER_ERROR_INIT, which sets {}",
           error->size, sizeof(xfer_error));
    }
    *error = {error->size, XFER_OK, 0, nullptr, ""};
    if (const Error* const failure = open(comm).failure()) {
      *error = {error->size, failure->status(), static_cast<int>(failure->ranks().size()),
                failure->ranks().data(), failure->what()};
    }
  });
}

xfer_status xfer_comm_abort(xfer_comm* comm) {
  return enter(__func__, [&] { open(comm).abort(); });
}

xfer_status xfer_comm_destroy(xfer_comm* comm) {
  const xfer_status status = enter(__func__, [&] { forget_name(comm); });
  // A forked child has no thread to join, and must not speak for its parent.
  if (comm != nullptr && !comm->communicator->birthplace().inherited()) delete comm;
  return status;
}
