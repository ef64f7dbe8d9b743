#include "collectives/recovery/successor.h"

#include "bootstrap/doors.h"
#include "bootstrap/meeting.h"

namespace xfer::impl {

std::unique_ptr<Communicator> start_successor(const wire::Seat& seat, const std::string& secret,
                                              const JobConfig& config,
                                              const StartOptions& options) {
  require_membership(seat.rank(), seat.size());
  Meeting::Venue venue{find_doors(seat.meeting()), {secret}, 0};
  venue.interrupt = options.interrupt;
  auto meeting = std::make_unique<Meeting>(seat.rank(), seat.size(), std::move(venue));
  return start_communicator({seat.rank(), seat.size(), std::move(meeting), secret}, config,
                            options);
}

bool is_own_failure(const Error& error) {
  return error.ranks().empty() && error.status() != XFER_PEER_FAILED &&
         error.status() != XFER_TIMED_OUT;
}

void discard(std::unique_ptr<Communicator> successor) {
  // So that destroying it waits for nobody.
  if (successor) successor->abort();
}

}  // namespace xfer::impl
