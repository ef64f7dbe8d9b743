#pragma once

#include <boost/intrusive/list_hook.hpp>
#include <boost/intrusive/set_hook.hpp>
#include <cstdint>

#include "transport/send_recv_args.h"

namespace xfer::impl {

class Request;

/// One send or receive, and its progress. PointToPoint links it into its queues, and so allocates
/// nothing for it.
struct SendRecvRequest {
  enum class State : uint8_t {
    kNew,
    kWaiting,   ///< A send waits to be accepted; a receive waits for its message.
    kAccepted,  ///< A receive has accepted an offer that may still be retracted.
    kMoving,
    kZcopy,  ///< Its last message is still being read, or has yet to leave this host.
    kDone,
  };

  using Unchecked = boost::intrusive::link_mode<boost::intrusive::normal_link>;
  using QueueHook = boost::intrusive::list_member_hook<Unchecked>;
  using IndexHook = boost::intrusive::set_member_hook<Unchecked>;

  /// Changes whenever the request makes progress.
  uint64_t distance() const { return static_cast<uint64_t>(state) + moved; }
  uint64_t tag_key() const { return static_cast<uint32_t>(transfer.tag); }
  uint64_t id_key() const { return id; }

  SendRecvArgs transfer;
  Request* batch = nullptr;  ///< The posted request that it is part of. Null in a blocking call.
  State state = State::kNew;
  bool is_withdrawn = false;  ///< It ends as cancelled, unless its data begins to move after all.
  uint64_t order = 0;         ///< Of a receive, among all that were posted.
  uint64_t id = 0;            ///< The sender's identifier for a transfer that is offered.
  size_t moved = 0;
  uint64_t last_zero_copy = 0;

  QueueHook queue_hook{};
  IndexHook tag_hook{};
  IndexHook id_hook{};
};

}  // namespace xfer::impl
