#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "bootstrap/bootstrap.pb.h"
#include "bootstrap/rendezvous/address.h"
#include "core/interrupt.h"
#include "net/acceptor.h"

namespace xfer::impl {

/// The server at which newcomers wait to join a running job. It listens at the job's rendezvous
/// address, on its own thread. Destroying it disconnects the newcomers, and they retry. JoinClient
/// is the other end.
class JoinServer {
 public:
  static constexpr size_t kMaxWaiting = 4096;

  explicit JoinServer(const RendezvousAddress& rendezvous_address);
  JoinServer(const JoinServer&) = delete;
  JoinServer& operator=(const JoinServer&) = delete;
  ~JoinServer();

  /// The newcomers that have been selected to join.
  struct Joiners {
    int size = 0;
    bool has_other_hosts = false;
  };

  /// Waits for `count` newcomers or the deadline, and selects up to `count`, the oldest first.
  Joiners select_joiners(int count, Time deadline, const InterruptCheck& interrupt);
  bool are_joiners_connected() const { return are_joiners_connected_; }

  /// Assigns the highest ranks to the joiners, and sends them `reply` with the rendezvous's secret.
  void send_replies(wire::JoinReply reply, std::string_view secret);
  void confirm();

 private:
  struct Client {
    std::unique_ptr<MessageSocket> connection;
    bool is_on_other_host = false;
    bool is_selected = false;
  };

  // On the loop's thread.
  void on_accept(std::unique_ptr<MessageSocket> connection, const std::string& message);
  void remove(std::list<Client>::iterator client);
  void count_clients();

  std::string token_;
  EventLoop loop_;
  Acceptor acceptor_;
  std::list<Client> clients_;
  Joiners joiners_;
  std::atomic<bool> are_joiners_connected_{true};

  std::mutex mutex_;
  std::condition_variable changed_;
  int waiting_ = 0;
};

/// Masks a rendezvous's secret with a pad derived from the token. A second call unmasks it. Each
/// rendezvous has a different name, so no pad is used twice.
std::string mask_secret(std::string_view secret, std::string_view token,
                        const wire::RootInfo& rendezvous);

}  // namespace xfer::impl
