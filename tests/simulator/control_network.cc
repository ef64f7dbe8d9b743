#include "simulator/control_network.h"

#include <stdexcept>

namespace xfer::test {

using namespace impl;
using namespace std::chrono_literals;

namespace {

constexpr Duration kRetransmission = 200ms;

}  // namespace

class ControlNetwork::Node final : public Transport {
 public:
  struct Link {
    Flow* out = nullptr;  ///< Null unless it is up.
    bool is_dialing = false;
    bool is_needed = false;
    bool was_lost = false;
    std::vector<Message> held;
  };

  Node(ControlNetwork& network, int own_rank)
      : rank(own_rank),
        ranks(rank, network.first_ranks_),
        errors(ranks, network.heartbeat_timeout_),
        links(ranks.size()),
        network_(network),
        states_(ranks.size()),
        heartbeat_monitors_(ranks.size()),
        flooder_(rank, ranks.size()) {}

  void start() override { errors.connect(*this); }
  void expect_heartbeats() override {
    network_.after(network_.dice_.delay(interval()), [this] { beat(); });
  }
  void close(Duration /*linger*/) override {}
  TransportKind path_to(int peer) const override {
    return ranks.host_of(peer) == ranks.host_of(rank) ? TransportKind::kShm : TransportKind::kTcp;
  }
  ChannelEnds open(int /*peer*/, TrafficClass /*traffic*/) override { return {}; }
  bool is_connected(int /*peer*/, TrafficClass /*traffic*/) const override { return false; }
  std::optional<uint32_t> share(int /*peer*/, const Memory& /*memory*/) override { return {}; }
  const Memory& attach(int /*peer*/, uint32_t /*index*/) override {
    throw std::logic_error("no data moves here");
  }
  impl::BufferView staging() override { return {}; }
  PublishedRankState& state(int peer) override {
    return is_mapped(peer) ? network_.nodes_[peer]->states_[peer] : states_[peer];
  }
  const HeartbeatMonitor& heartbeat_monitor(int peer) const override {
    return heartbeat_monitors_[peer];
  }
  DoorbellRef doorbell(int /*peer*/, TrafficClass traffic) override {
    return {&doorbells_[traffic]};
  }
  void progress() override {}
  std::vector<int> query(std::span<const int> /*peers*/) override { return {}; }

  void broadcast_control(std::string_view control, Recipients recipients) override {
    for (const int peer : ranks.own_host()) {
      if (peer != rank) send_control(peer, control);
    }
    if (const auto flood = flooder_.begin(std::string(control), recipients == Recipients::kAll)) {
      spread(*flood, rank);
    }
  }

  void send_control(int peer, std::string_view control) override {
    Message message;
    message.flood.emplace().set_body(std::string(control));
    Link& link = links[peer];
    link.is_needed = true;
    if (link.out != nullptr) {
      send(link, message);
    } else if (!is_mapped(peer)) {
      link.held.push_back(message);
      if (!std::exchange(link.is_dialing, true)) network_.dial(rank, peer);
    }
  }

  void go_up(int peer, Flow& out) {
    Link& link = links[peer];
    if (link.out != nullptr) go_down(peer);
    link.out = &out;
    link.is_dialing = false;
    heartbeat_monitors_[peer].on_heard();
    for (const Flooder::Flood& flood : flooder_.latest()) send(link, {.flood = flood});
    for (const Message& held : std::exchange(link.held, {})) send(link, held);
  }

  void go_down(int peer) {
    Link& link = links[peer];
    Flow* const broken = std::exchange(link.out, nullptr);
    link.is_dialing = false;
    link.was_lost = true;
    if (is_mapped(peer)) {
      errors.on_gone(peer, Disconnect::kProvenGone);
      return;
    }
    if (broken != nullptr) network_.send(*broken, {.is_end = true});
    heartbeat_monitors_[peer].on_link_down(
        broken != nullptr ? HeartbeatMonitor::Link::kBroken : HeartbeatMonitor::Link::kUnreachable);
    errors.on_gone(peer, broken != nullptr ? Disconnect::kDisconnected : Disconnect::kUnreached);
  }

  void receive(int peer, const Message& message) {
    if (message.is_end) {
      go_down(peer);
      return;
    }
    heartbeat_monitors_[peer].on_heard();
    if (!is_mapped(peer)) states_[peer].successor = message.successor;
    if (!message.flood) return;
    const Flooder::Flood& flood = *message.flood;
    if (flood.sequence() == 0) {
      errors.on_control_message(peer, flood.body());
    } else if (flooder_.take(flood)) {
      spread(flood, peer);
      if (!is_mapped(flood.origin())) errors.on_control_message(flood.origin(), flood.body());
    }
  }

  bool is_running() const { return !has_ended && !is_stopped; }

  int rank;
  Topology ranks;
  ErrorState errors;
  std::vector<Link> links;
  bool has_ended = false;
  bool was_killed = false;
  bool is_stopped = false;

 private:
  Duration interval() const { return network_.heartbeat_timeout_ / HeartbeatMonitor::kBeats; }

  void send(const Link& link, Message message) {
    message.successor = states_[rank].successor;
    if (link.out != nullptr) network_.send(*link.out, std::move(message));
  }

  void spread(const Flooder::Flood& flood, int from) {
    for (const int peer : ranks.others()) {
      if (peer != from && !is_mapped(peer)) send(links[peer], {.flood = flood});
    }
  }

  void beat() {
    if (has_ended) return;
    network_.after(interval(), [this] { beat(); });
    if (is_stopped) return;
    std::vector<int> silent;
    for (const int peer : ranks.others()) {
      const Link& link = links[peer];
      send(link, {});
      const bool is_expected = link.out != nullptr || (link.is_needed && !link.was_lost);
      if (is_expected && heartbeat_monitors_[peer].count_beat()) silent.push_back(peer);
    }
    for (const int peer : silent) errors.on_silent(peer);
    network_.on_news_(rank);
  }

  ControlNetwork& network_;
  std::vector<PublishedRankState> states_;
  std::vector<HeartbeatMonitor> heartbeat_monitors_;
  Doorbells doorbells_{};
  Flooder flooder_;
};

ControlNetwork::ControlNetwork(Scheduler& scheduler, Dice& dice,
                               const std::vector<int>& first_ranks, Duration heartbeat_timeout,
                               std::function<void(int)> on_news)
    : scheduler_(scheduler),
      dice_(dice),
      first_ranks_(first_ranks),
      heartbeat_timeout_(heartbeat_timeout),
      on_news_(std::move(on_news)) {
  for (int rank = 0; rank < std::ssize(first_ranks); ++rank) {
    nodes_.push_back(std::make_unique<Node>(*this, rank));
  }
  for (const auto& node : nodes_) {
    node->start();
    node->expect_heartbeats();
  }
  for (const auto& node : nodes_) {
    for (const int peer : node->ranks.others()) {
      const bool is_partner =
          node->is_mapped(peer) || peer == node->ranks.ring_neighbour() || dice.one_in(4);
      if (is_partner && node->links[peer].out == nullptr) connect(node->rank, peer);
    }
  }
}

ControlNetwork::~ControlNetwork() = default;

const Topology& ControlNetwork::ranks(int rank) const { return nodes_[rank]->ranks; }
ErrorState& ControlNetwork::errors(int rank) { return nodes_[rank]->errors; }
Transport& ControlNetwork::transport(int rank) { return *nodes_[rank]; }
bool ControlNetwork::is_running(int rank) const { return nodes_[rank]->is_running(); }
bool ControlNetwork::is_dead(int rank) const { return nodes_[rank]->was_killed; }

ControlNetwork::Verdict ControlNetwork::verdict_between(int from, int to) const {
  const auto found = filters_.find({first_ranks_[from], first_ranks_[to]});
  return found == filters_.end() ? Verdict::kAccept : found->second;
}

bool ControlNetwork::can_connect(int a, int b) const {
  return is_running(a) && is_running(b) && verdict_between(a, b) == Verdict::kAccept &&
         verdict_between(b, a) == Verdict::kAccept;
}

void ControlNetwork::after(Duration delay, std::function<void()> event) {
  if (!is_over_) scheduler_.at(scheduler_.now() + delay, std::move(event));
}

void ControlNetwork::dial(int from, int to) {
  after(dice_.delay(20ms), [this, from, to] {
    Node& dialer = *nodes_[from];
    if (dialer.has_ended || !dialer.links[to].is_dialing) return;
    const bool is_refused = verdict_between(from, to) == Verdict::kReset ||
                            (nodes_[to]->has_ended && verdict_between(from, to) != Verdict::kDrop &&
                             verdict_between(to, from) != Verdict::kDrop);
    if (can_connect(from, to)) {
      connect(from, to);
      on_news_(to);
    } else if (is_refused && dialer.is_running()) {
      dialer.go_down(to);
    } else {
      after(kRetransmission, [this, from, to] { dial(from, to); });
      return;
    }
    on_news_(from);
  });
}

void ControlNetwork::connect(int a, int b) {
  Flow& there = flows_.emplace_back(Flow{a, b});
  Flow& back = flows_.emplace_back(Flow{b, a, &there});
  there.reverse = &back;
  nodes_[a]->go_up(b, there);
  nodes_[b]->go_up(a, back);
}

void ControlNetwork::send(Flow& flow, Message message) {
  flow.queue.push_back(std::move(message));
  if (!std::exchange(flow.is_due, true)) after(dice_.delay(20ms), [this, &flow] { carry(flow); });
}

void ControlNetwork::carry(Flow& flow) {
  Node& sender = *nodes_[flow.from];
  Node& receiver = *nodes_[flow.to];
  const auto verdict_on = [&](const Flow& each) {
    return std::max(each.verdict, verdict_between(each.from, each.to));
  };
  const bool is_open = receiver.links[flow.from].out == flow.reverse && !receiver.has_ended;
  const bool is_local = sender.is_mapped(flow.to);
  const Verdict verdict = verdict_on(flow);
  const bool is_acknowledged = verdict_on(*flow.reverse) == Verdict::kAccept;
  // A closed socket also answers with a reset, after the data that it had already sent.
  const bool is_reset =
      verdict == Verdict::kReset || (verdict == Verdict::kAccept && is_acknowledged && !is_open &&
                                     flow.reverse->queue.empty() && !is_local);
  if (is_reset && !sender.is_stopped) {
    flow.queue.clear();
    flow.is_due = false;
    if (sender.links[flow.to].out != &flow || sender.has_ended) return;
    sender.go_down(flow.to);
    on_news_(flow.from);
  } else if (verdict != Verdict::kAccept || !is_open || receiver.is_stopped ||
             (flow.is_unacknowledged && !is_acknowledged)) {
    after(kRetransmission, [this, &flow] { carry(flow); });
  } else {
    // TCP sends nothing further until this is acknowledged.
    flow.is_unacknowledged = !is_acknowledged;
    flow.is_due = false;
    for (const Message& message : std::exchange(flow.queue, {}))
      receiver.receive(flow.from, message);
    on_news_(flow.to);
  }
}

void ControlNetwork::end(int rank) {
  Node& node = *nodes_[rank];
  if (std::exchange(node.has_ended, true)) return;
  node.is_stopped = false;
  for (const Node::Link& link : node.links) {
    if (link.out == nullptr) continue;
    // A socket with unread input is reset, and what it had yet to deliver is lost.
    const bool has_lingered = !node.was_killed && node.state(rank).successor != 0 &&
                              verdict_between(rank, link.out->to) == Verdict::kAccept;
    if (!node.is_mapped(link.out->to) && !has_lingered && dice_.one_in(8)) link.out->queue.clear();
    send(*link.out, {.is_end = true});
  }
}

void ControlNetwork::kill(int rank) {
  nodes_[rank]->was_killed = true;
  end(rank);
}

void ControlNetwork::leave(int rank) {
  if (!is_running(rank)) return;
  errors(rank).leave();
  end(rank);
}

void ControlNetwork::set_stopped(int rank, bool is_stopped) {
  nodes_[rank]->is_stopped = is_stopped && !nodes_[rank]->has_ended;
}

void ControlNetwork::filter(int from, int to, Verdict verdict) {
  if (first_ranks_[from] != first_ranks_[to]) {
    filters_[{first_ranks_[from], first_ranks_[to]}] = verdict;
  }
}

void ControlNetwork::spoil_a_connection(Verdict verdict) {
  std::vector<Flow*> remote;
  for (Flow& flow : flows_) {
    if (!nodes_[flow.from]->is_mapped(flow.to)) remote.push_back(&flow);
  }
  if (remote.empty()) return;
  Flow& flow = *remote[dice_.below(remote.size())];
  flow.verdict = verdict;
  flow.reverse->verdict = dice_.one_in(2) ? verdict : Verdict::kDrop;
}

}  // namespace xfer::test
