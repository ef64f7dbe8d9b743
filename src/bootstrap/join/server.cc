#include "bootstrap/join/server.h"

#include <algorithm>

#include "core/crypto.h"
#include "net/interfaces.h"
#include "net/wire.h"

namespace xfer::impl {

std::string mask_secret(std::string_view secret, std::string_view token,
                        const wire::RootInfo& rendezvous) {
  std::string bytes = hmac(token, "xfer seal " + rendezvous.local_name());
  std::ranges::transform(bytes, secret, bytes.begin(), std::bit_xor<>());
  return bytes;
}

JoinServer::JoinServer(const RendezvousAddress& rendezvous_address)
    : token_(rendezvous_address.credentials().secret),
      acceptor_(loop_, rendezvous_address.credentials(),
                std::bind_front(&JoinServer::on_accept, this)) {
  acceptor_.listen(rendezvous_address.open().socket);
  loop_.start();
}

JoinServer::~JoinServer() { loop_.stop(); }

void JoinServer::on_accept(std::unique_ptr<MessageSocket> connection, const std::string& message) {
  wire::JoinRequest request;
  if (!request.ParseFromString(message) || clients_.size() == kMaxWaiting) return;
  if (request.network_stack().empty()) {
    wire::RendezvousReply reply;
    *reply.mutable_failure() =
        to_wire({XFER_MISMATCH, "the job is running already; xfer_comm_join enters such a job"});
    connection->send(reply.SerializeAsString());
    return;
  }
  const auto client = clients_.insert(
      clients_.end(), {std::move(connection), request.network_stack() != network_stack_id()});
  client->connection->set_events({nullptr, [this, client](const std::string&) { remove(client); },
                                  [this, client](const CloseReason&) { remove(client); }});
  count_clients();
}

void JoinServer::remove(std::list<Client>::iterator client) {
  if (client->is_selected) are_joiners_connected_ = false;
  clients_.erase(client);
  count_clients();
}

void JoinServer::count_clients() {
  const std::scoped_lock lock(mutex_);
  waiting_ = static_cast<int>(clients_.size());
  changed_.notify_all();
}

JoinServer::Joiners JoinServer::select_joiners(int count, Time deadline,
                                               const InterruptCheck& interrupt) {
  {
    std::unique_lock lock(mutex_);
    interrupt.wait(changed_, lock, deadline, [&] { return waiting_ >= count; });
  }
  loop_.call([&] {
    joiners_ = {};
    are_joiners_connected_ = true;
    for (Client& client : clients_) {
      client.is_selected = joiners_.size < count;
      if (client.is_selected)
        joiners_ = {joiners_.size + 1, joiners_.has_other_hosts || client.is_on_other_host};
    }
  });
  return joiners_;
}

void JoinServer::send_replies(wire::JoinReply reply, std::string_view secret) {
  wire::RankAssignment& assignment = *reply.mutable_assignment();
  reply.set_masked_secret(mask_secret(secret, token_, assignment.rendezvous()));
  loop_.call([&] {
    int rank = assignment.size() - joiners_.size;
    for (const Client& client : clients_) {
      assignment.set_rank(rank++);
      if (client.is_selected) client.connection->send(reply.SerializeAsString());
    }
  });
}

void JoinServer::confirm() {
  wire::JoinReply confirmation;
  confirmation.set_confirmed(true);
  loop_.call([&] {
    for (const Client& client : clients_) {
      if (client.is_selected) client.connection->send(confirmation.SerializeAsString());
    }
  });
}

}  // namespace xfer::impl
