#pragma once

#include <list>
#include <memory>
#include <string>

#include "bootstrap/acceptor.h"
#include "core/settings.h"
#include "store/desk.h"

namespace xfer::impl::store {

/// A store's directory: it admits members, keeps their leases, and passes their questions to the
/// desk. It runs on a thread of its own.
class Directory {
 public:
  /// Listens at `place`, which may have port 0.
  Directory(const HostPort& place, const Settings& settings);
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  ~Directory();

  /// Where it listens, with the port that it got.
  const HostPort& place() const { return place_; }

 private:
  struct Seat {
    std::unique_ptr<Connection> connection;
    Time heard_at;
    Client* client = nullptr;  ///< Once it has joined.
    bool is_ready = false;
    bool brings_objects = false;
  };

  void arrive(std::unique_ptr<Connection> connection, const std::string& message);
  void hear(Seat& seat, const std::string& bytes);
  void join(Seat& seat, const proto::ToDirectory::Join& join);
  void dismiss(Seat& seat);
  void tick();
  void flush();

  HostPort place_;
  Duration lease_;
  proto::ToMember greeting_;
  EventLoop loop_;
  Desk desk_;
  std::list<Seat> seats_;
  Time handover_end_;
  Time ticked_at_ = Clock::now();
  Timer timer_{loop_};
  std::unique_ptr<Acceptor> acceptor_;
};

/// What admits to a directory at `address`. Throws if anyone could get in.
Credentials credentials_for(const Address& address, const Settings& settings);

}  // namespace xfer::impl::store
