#include "comm/recovery/successor.h"

#include "bootstrap/rendezvous/client.h"
#include "bootstrap/rendezvous/listen_sockets.h"

namespace xfer::impl {

std::unique_ptr<Communicator> start_successor(const wire::RankAssignment& assignment,
                                              const std::string& secret, const JobConfig& config,
                                              const StartOptions& options) {
  require_valid_rank(assignment.rank(), assignment.size());
  RendezvousClient::Options client_options{
      server_addresses(assignment.rendezvous()), {secret, process_settings().encryption}, 0};
  client_options.interrupt = options.interrupt;
  auto client = std::make_unique<RendezvousClient>(assignment.rank(), assignment.size(),
                                                   std::move(client_options));
  return start_communicator({assignment.rank(), assignment.size(), std::move(client), secret},
                            config, options);
}

bool is_own_failure(const Error& error) {
  return error.ranks().empty() && error.status() != XFER_PEER_FAILED &&
         error.status() != XFER_TIMED_OUT;
}

void discard(std::unique_ptr<Communicator> successor) {
  // Abort first, so that the destructor waits for no peer.
  if (successor) successor->abort();
}

}  // namespace xfer::impl
