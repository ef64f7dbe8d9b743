#pragma once

#include <memory>
#include <string>

#include "core/settings.h"
#include "net/acceptor.h"
#include "store/directory/directory_state.h"
#include "store/directory/journal_file.h"

namespace xfer::impl::store {

/// The store's directory, which is its metadata server. On the event loop, it authenticates
/// members and feeds their messages and the time to DirectoryStateMachine.
class DirectoryServer {
 public:
  /// Listens at `host_port`, whose port may be 0.
  DirectoryServer(const HostPort& host_port, const Settings& settings);
  DirectoryServer(const DirectoryServer&) = delete;
  DirectoryServer& operator=(const DirectoryServer&) = delete;
  ~DirectoryServer();

  /// The listening address, with the port that was bound.
  const HostPort& host_port() const { return host_port_; }
  proto::Stats stats();

 private:
  void on_connection(std::unique_ptr<MessageSocket> connection, const std::string& message);
  void on_message(MemberSession& session, const std::string& bytes);
  void tick();
  void step();

  HostPort host_port_;
  Duration lease_;
  EventLoop loop_;
  std::unique_ptr<JournalFile> journal_;
  std::unique_ptr<DirectoryStateMachine> state_;
  Timer ticker_{loop_};
  Timer next_step_{loop_};
  std::unique_ptr<Acceptor> acceptor_;
};

/// The credentials for a directory at `address`. Throws if they would let anyone connect.
Credentials credentials_for(const Address& address, const Settings& settings);

}  // namespace xfer::impl::store
