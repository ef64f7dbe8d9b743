#include "api/entry.h"
#include "collectives/arguments.h"

using namespace xfer::impl;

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

xfer_status xfer_comm_timeout(const xfer_comm* comm, double* seconds) {
  return enter(__func__, [&] { *require("seconds", seconds) = to_seconds(open(comm).timeout()); });
}

xfer_status xfer_comm_set_timeout(xfer_comm* comm, double seconds) {
  return enter(__func__,
               [&] { open(comm).set_timeout(require_seconds(seconds, kShortestTimeout)); });
}

xfer_status xfer_comm_peer(const xfer_comm* comm, int rank, xfer_peer* peer) {
  return enter(__func__, [&] {
    const Communicator& communicator = open(comm);
    const SizedOutput output("peer", peer, "XFER_PEER_INIT");
    require_rank("rank", rank, communicator.size());
    const TransportKind path = communicator.path_to(rank);
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
    const char* const transport = path == TransportKind::kAuto ? "none" : name_of(path).data();
    output.fill({0, communicator.setup().host_names[rank].c_str(), transport,
                 communicator.bytes_sent_to(rank)});
  });
}

xfer_status xfer_comm_error(xfer_comm* comm, xfer_error* error) {
  return enter(__func__, [&] {
    const SizedOutput output("error", error, "XFER_ERROR_INIT");
    output.fill({0, XFER_OK, 0, nullptr, ""});
    if (const Error* const failure = open(comm).failure()) {
      output.fill({0, failure->status(), static_cast<int>(failure->ranks().size()),
                   failure->ranks().data(), failure->what()});
    }
  });
}

xfer_status xfer_comm_abort(xfer_comm* comm) {
  return enter(__func__, [&] { open(comm).abort(); });
}

xfer_status xfer_comm_destroy(xfer_comm* comm) {
  const xfer_status status = enter(__func__, [&] { forget_name(comm); });
  // A forked child has no thread to join, and must not disconnect on its parent's behalf.
  if (comm == nullptr || comm->communicator->fork_guard().inherited()) return status;
  // A submitted function cannot wait for its own end.
  if (const std::shared_ptr<Request> function =
          comm->communicator->collectives().current_function()) {
    function->on_done([comm] { delete comm; });
  } else {
    delete comm;
  }
  return status;
}
