#include "bootstrap/rendezvous/server.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "bootstrap/oob_all_gather.h"
#include "bootstrap/rendezvous/relay.h"
#include "core/settings.h"
#include "net/wire.h"

namespace xfer::impl {
namespace {

constexpr Duration kLateListenDelay = std::chrono::seconds(1);
constexpr Duration kLastRepliesTime = std::chrono::seconds(5);

std::string failure_reply(const Error& error) {
  wire::RendezvousReply reply;
  *reply.mutable_failure() = to_wire(error);
  return reply.SerializeAsString();
}

/// Returns 0 if the count is not available.
size_t count_descriptors(size_t limit) {
  std::error_code error;
  const auto count = std::distance(std::filesystem::directory_iterator("/proc/self/fd", error), {});
  if (error == std::errc::too_many_files_open) return limit;
  return error ? 0 : count - 1;  // The listing itself uses one.
}

}  // namespace

RendezvousServer::RendezvousServer(ListenSockets listeners, const Credentials& credentials,
                                   Duration timeout)
    : acceptor_(loop_, credentials, std::bind_front(&RendezvousServer::on_accept, this)),
      late_listeners_(std::move(listeners.late)),
      late_timer_(loop_),
      deadline_(loop_),
      over_(set_over_.get_future()) {
  acceptor_.reserve(kMaxRanks);
  // The process may have opened more descriptors since the first rank connected.
  acceptor_.on_shortage([this] {
    has_lacked_descriptors_ = true;
    if (size_ > 0) has_descriptors_for(size_, clients_.size());
  });
  for (FileDescriptor& socket : listeners.now) acceptor_.listen(std::move(socket));
  late_timer_.set(kLateListenDelay, [this] {
    for (FileDescriptor& socket : std::exchange(late_listeners_, {}))
      acceptor_.listen(std::move(socket));
  });
  deadline_.set(timeout, [this] {
    late_listeners_.clear();
    acceptor_.close();
    set_over_.set_value();
  });
  loop_.start();
}

RendezvousServer::~RendezvousServer() {
  if (!is_dismissed_) over_.wait_for(kLastRepliesTime);
  loop_.stop();
}

uint64_t RendezvousServer::bytes_sent() {
  uint64_t bytes = 0;
  loop_.call([&] {
    for (const auto& [rank, client] : clients_) bytes += client.connection->queued_bytes();
  });
  return bytes;
}

void RendezvousServer::on_accept(std::unique_ptr<MessageSocket> connection,
                                 const std::string& message) {
  wire::RendezvousRequest request;
  if (!request.ParseFromString(message) || request.size() > kMaxRanks || request.rank() < 0 ||
      request.rank() >= request.size()) {
    return;
  }
  const int rank = request.rank();
  if (size_ == 0) {
    size_ = request.size();
    first_rank_ = rank;
    if (has_descriptors_for(size_, 1)) deadline_.cancel();  // The ranks have their own deadlines.
  }
  if (request.size() != size_) {
    fail_all({XFER_MISMATCH,
              fmt::format("rank {} expects {} ranks, and rank {} expects {}", rank, request.size(),
                          first_rank_, size_),
              {std::min(rank, first_rank_), std::max(rank, first_rank_)}});
  } else if (clients_.contains(rank)) {
    fail_all({XFER_MISMATCH,
              fmt::format("two processes call themselves rank {}: one at {}, and one at {}", rank,
                          clients_[rank].connection->peer().text(), connection->peer().text()),
              {rank}});
  }
  if (!failure_.empty()) {
    connection->send(failure_);
    return;
  }
  connection->set_events({nullptr, std::bind_front(&RendezvousServer::on_message, this, rank),
                          [this, rank](const CloseReason&) { on_closed(rank); },
                          Acceptor::kMaxFirstMessage});
  Client& client = clients_[rank];
  client.connection = std::move(connection);
  // Behind NAT, the other ranks cannot reach its relay.
  const Address& seen = client.connection->peer();
  client.relay = relay_address(request.relay());
  if (client.relay && client.relay->ip() != seen.ip()) client.relay.reset();
  if (std::ssize(clients_) == size_) {
    // Close before any reply, so that a rank's next rendezvous here cannot reach this server.
    late_listeners_.clear();
    acceptor_.close();
    build_relay_trees();
  }
  on_message(rank, message);
}

// Without this check, the last ranks would wait in the listen backlog until the timeout.
// Connections that are not yet ranks do not count, so that outsiders cannot fail the rendezvous.
bool RendezvousServer::has_descriptors_for(int ranks, size_t connected) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return true;
  const size_t open = count_descriptors(limit.rlim_cur);
  const size_t needed = ranks + open - std::min(open, acceptor_.waiting() + connected);
  // Authenticating the last rank may briefly take one more descriptor.
  if (needed < limit.rlim_cur) return true;
  fail_all({XFER_SYSTEM_ERROR,
            fmt::format("the process that holds the rendezvous needs over {} descriptors for {} "
                        "ranks, and may open {}; raise `ulimit -n`",
                        needed, ranks, limit.rlim_cur)});
  return false;
}

// Ranks can reach each other's relays only if they connected in the same way: by a local socket, by
// loopback, or over the network in one address family. Each way therefore has its own tree.
void RendezvousServer::build_relay_trees() {
  std::map<std::pair<int, bool>, std::vector<Client*>> trees;
  for (const bool relays : {true, false}) {
    for (auto& [rank, client] : clients_) {
      const Address& seen = client.connection->peer();
      if (client.relay.has_value() != relays) continue;
      trees[{seen.family(), seen.is_loopback()}].push_back(&client);
    }
  }
  for (const auto& [way, tree] : trees) {
    for (size_t index = kFanOut; index < tree.size(); ++index) {
      Client& parent = *tree[(index / kFanOut) - 1];
      if (!parent.relay) break;
      tree[index]->redirect.set_parent(parent.relay->text());
      tree[index]->redirect.set_depth(parent.redirect.depth() + 1);
      parent.redirect.set_children(parent.redirect.children() + 1);
      has_relays_ = true;
    }
  }
}

void RendezvousServer::on_message(int rank, const std::string& message) {
  wire::RendezvousRequest request;
  Client& client = clients_[rank];
  std::optional<std::string>& item = client.item;
  if (!request.ParseFromString(message) || request.item().size() > OobAllGather::kMaxItem ||
      (item && request.gave_up_after() == 0) || (request.wants_items() && !client.may_fetch)) {
    fail_all({XFER_PEER_FAILED, fmt::format("rank {} sent a malformed message", rank), {rank}});
  } else if (request.wants_items()) {
    // Send them even after a failure, because that round had already completed.
    client.may_fetch = false;
    client.connection->send(reply_);
  } else if (request.gave_up_after() != 0) {
    // If the rank has no item pending, its round has completed and the reply is on its way.
    if (item) fail_all(timeout_error(request.gave_up_after()));
  } else {
    item = request.item();
    if (++items_ == size_) finish_round();
  }
}

void RendezvousServer::finish_round() {
  if (!failure_.empty()) return;
  std::vector<std::string> items;
  items.reserve(size_);
  for (auto& [rank, client] : clients_)
    items.push_back(std::exchange(client.item, {}).value_or(""));
  items_ = 0;
  wire::RendezvousReply reply;
  *reply.mutable_items() = to_wire(items);
  reply_ = std::make_shared<const std::string>(reply.SerializeAsString());
  if (!has_relays_ || reply_->size() <= kShortReply) {
    for (auto& [rank, client] : clients_) client.connection->send(reply_);
    return;
  }
  const std::string digest = digest_of(*reply_);
  for (auto& [rank, client] : clients_) {
    client.may_fetch = true;
    client.redirect.set_digest(digest);
    *reply.mutable_redirect() = client.redirect;
    client.connection->send(reply.SerializeAsString());
  }
}

void RendezvousServer::on_closed(int rank) {
  // After the last all-gather this is harmless: the others get their replies first and stop there.
  fail_all({XFER_PEER_FAILED,
            fmt::format("rank {} has ended or given up, or its connection has broken", rank),
            {rank}});
  if (++disconnects_ == std::ssize(clients_)) {
    late_listeners_.clear();
    acceptor_.close();
    set_over_.set_value();
  }
}

Error RendezvousServer::timeout_error(double waited) const {
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    const auto client = clients_.find(rank);
    if (client == clients_.end() || !client->second.item) missing.push_back(rank);
  }
  std::string text = fmt::format("{} did not {} within {:g} s", format_ranks(missing),
                                 std::ssize(clients_) < size_ ? "arrive" : "go on", waited);
  if (!acceptor_.last_error().empty()) text += "; the rendezvous " + acceptor_.last_error();
  return {XFER_TIMED_OUT, text, missing};
}

void RendezvousServer::fail_all(const Error& error) {
  if (!failure_.empty()) return;
  failure_ = failure_reply(error);
  for (auto& [rank, client] : clients_) client.connection->send(failure_);
}

}  // namespace xfer::impl
