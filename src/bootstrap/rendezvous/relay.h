#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "bootstrap/bootstrap.pb.h"
#include "core/settings.h"
#include "net/acceptor.h"

namespace xfer::impl {

/// A rank's node in the tree that broadcasts the items of a large rendezvous. It fetches the items
/// from its parent and caches them for its children. The RendezvousServer has them too, so no
/// failure here is an error. Use it on its loop's thread.
class RendezvousRelay {
 public:
  /// Each fetch() ends in one of these callbacks.
  struct Events {
    std::function<void(const std::string&)> on_items;
    std::function<void()> on_miss;
    size_t max_message = 0;
  };

  RendezvousRelay(EventLoop& loop, const Credentials& credentials, Events events);

  /// Listens at `own`, the address from which this rank reached the server. Returns the listening
  /// address, or an empty string on failure.
  std::string listen(const Address& own, PortRange ports);
  void stop_listening() { acceptor_.close(); }

  /// Fetches the items from the parent. A parent that once misses `timeout` is not used again.
  void fetch(const wire::Redirect& redirect, Duration timeout);
  bool is_fetching() const { return is_fetching_; }

  /// Caches the items of the last fetch(), whether the parent or the server sent them.
  void cache(const std::string& items);
  /// Whether some children have yet to receive the cached items.
  bool is_needed() const;

  uint64_t bytes_sent() const;

 private:
  struct Child {
    std::unique_ptr<MessageSocket> connection;
    std::string wanted;  ///< The digest of the items that it has requested.
  };

  void request_from_parent();
  void on_parent_reply(const std::string& items);
  void drop_parent(std::string_view why);
  void on_accept(std::unique_ptr<MessageSocket> connection, const std::string& digest);
  void serve(Child& child);

  EventLoop& loop_;
  Credentials credentials_;
  Events events_;
  wire::Redirect redirect_;

  std::unique_ptr<MessageSocket> parent_;
  Timer fetch_timer_;
  bool is_fetching_ = false;
  bool has_lost_parent_ = false;

  Acceptor acceptor_;
  std::list<Child> children_;
  std::shared_ptr<const std::string> items_;
  uint32_t served_ = 0;
};

/// The digest that identifies the items in a Redirect. A relay serves only those who know it.
std::string digest_of(std::string_view items);

/// Parses an address from RendezvousRelay::listen(). Returns nullopt if it is malformed.
std::optional<Address> relay_address(const std::string& text);

}  // namespace xfer::impl
