#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/error.h"
#include "net/dialer.h"
#include "net/poller.h"
#include "transport/transport.pb.h"
#include "transport/worker/worker.h"

namespace xfer::impl {

/// The fabric that an owner of links uses, or why it has none.
struct FabricAccess {
  /// Throws if XFER_TRANSPORT is fabric and there is none. Warns if one was to be expected.
  static FabricAccess open(Worker& worker, const FabricRequest& request);

  std::shared_ptr<FabricEndpoint> endpoint;
  std::string why_none;
};

/// What the control link and the lanes to one peer have in common.
struct LinkSetup {
  struct End {
    int64_t id = 0;
    std::string name;  ///< Such as "rank 3".
  };

  /// An error whose text starts with the peer's name, and that blames the peer if it is a rank.
  Error peer_error(std::string_view what) const;
  Error error_blaming(const End& end, xfer_status status, const std::string& text) const;
  /// If the round failed because this process could not open a socket, an error that blames it.
  std::optional<Error> lack_of_socket(const Dialer::Round& round) const;
  wire::Hello hello() const;

  EventLoop& loop;
  Poller& poller;
  Worker& worker;
  const Settings& settings;
  Credentials credentials;
  End own;
  End peer;
  int ranks = 0;             ///< 0 unless the ids are ranks.
  Duration connect_timeout;  ///< For a link that is not up.
  FabricAccess fabric;
  std::string_view why_not_mapped;
};

/// The acceptor's reply to a Hello.
std::string hello_reply(bool accepted, uint32_t incarnation = 0);
/// The reply of an acceptor that will take no connection.
std::string hello_reply(const Error& reason);
/// A malformed reply counts as declining.
wire::HelloReply read_hello_reply(const std::string& bytes);

}  // namespace xfer::impl
