#pragma once

#include "api/entry.h"
#include "comm/rejected_call.h"

namespace xfer::impl {

/// Runs a collective. `make_call` takes the Topology, checks the arguments and returns the Call.
template <class MakeCall>
xfer_status collective(Operation operation, xfer_comm* comm, xfer_stream* stream,
                       MakeCall make_call) {
  return enter({}, [&] {
    Communicator& communicator = open(comm);
    const StreamArgument how(stream);
    const Call call = [&] {
      try {
        return check_or_reject(communicator, [&] {
          how.check();
          Call made = make_call(communicator.ranks());
          if (how.async() != nullptr) communicator.stream_calls().check(made, *how.async());
          return made;
        });
      } catch (...) {
        throw Error::current().within(name_of(operation));
      }
    }();
    if (how.is_post()) [[unlikely]] {
      how.hand_over([&] { return communicator.post(call); });
    } else if (how.async() != nullptr) {
      communicator.stream_calls().collective(call, *how.async());
    } else {
      communicator.collective(call, how.stream());
    }
  });
}

}  // namespace xfer::impl
