#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "bootstrap/oob_all_gather.h"
#include "bootstrap/rendezvous/relay.h"
#include "bootstrap/rendezvous/server.h"
#include "core/interrupt.h"
#include "net/dialer.h"

namespace xfer::impl {

/// A rank's connection to its job's RendezvousServer. It redials until the server is up, so ranks
/// may start in any order.
class RendezvousClient final : public OobAllGather {
 public:
  struct Options {
    std::vector<Address> addresses;
    Credentials credentials;
    std::optional<int> host_rank;              ///< The rank that runs the server, if known.
    std::unique_ptr<RendezvousServer> server;  ///< Set if this process runs the server.
    std::string_view hint;            ///< Appended to the error if the server never appears.
    std::string_view rejection_hint;  ///< Appended to the error if authentication fails.
    InterruptCheck interrupt = InterruptCheck::of_caller();
    /// In a job with more ranks than this, the rank offers a RendezvousRelay.
    int max_ranks_without_relays = 32;
    Duration relay_timeout =
        std::chrono::seconds(1);  ///< The timeout for each relay above this rank.
  };

  RendezvousClient(int rank, int size, Options options);
  /// If the last items were relayed, waits briefly for this rank's children to fetch them.
  ~RendezvousClient() override;

  std::vector<std::string> all_gather(const std::string& item, Duration timeout) override;
  void allow_ports(PortRange ports) override { ports_ = ports; }
  std::optional<Address> own_address() const override;

  /// Does not count the bytes sent by a server in this process.
  uint64_t bytes_sent();

 private:
  // On the loop's thread.
  void on_connected(std::unique_ptr<MessageSocket> connection);
  void on_dial_failed(const Dialer::Round& round);
  void send(wire::RendezvousRequest request);
  void send_item(const std::string& item, Duration timeout);
  void on_message(const std::string& message);
  void fetch_from_server();
  void on_closed(const CloseReason& reason);
  void update(const std::function<void()>& change);

  Error blame_host(xfer_status status, std::string_view what, std::string_view why) const;

  int rank_;
  int size_;
  Options options_;
  std::optional<PortRange> ports_;
  EventLoop loop_;
  std::optional<Dialer> dialer_;
  std::unique_ptr<MessageSocket> connection_;
  RendezvousRelay relay_;
  int rounds_ = 0;
  Duration relay_timeout_{};  ///< Options::relay_timeout, or less in a round with a short timeout.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Address> own_address_;  ///< Set once authenticated.
  std::string dial_failure_ = "no answer";
  bool was_redirected_ = false;  ///< In the latest round.
  bool is_fetching_ = false;     ///< The round is complete, and its items are being fetched.
  std::optional<std::vector<std::string>> items_;
  /// The first error. It does not fail a round that had already completed.
  std::optional<Error> error_;
};

}  // namespace xfer::impl
