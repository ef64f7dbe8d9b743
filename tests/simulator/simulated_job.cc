#include "simulator/simulated_job.h"

#include "simulator/mirror.h"
#include "simulator/pipe.h"

namespace xfer::test {

using namespace impl;

namespace {

constexpr std::array kTraffics = {TrafficClass::kCollective, TrafficClass::kTransfer};

void hear(PublishedRankState& heard, const PublishedRankState& state) {
  heard.entered = state.entered.load();
  heard.completed = state.completed.load();
  heard.transfer = state.transfer.load();
}

}  // namespace

struct SimulatedJob::Process {
  explicit Process(size_t staging_bytes)
      : staging_block(
            std::make_unique_for_overwrite<std::byte[]>(staging_bytes)),  // NOLINT(*-c-arrays)
        staging({staging_block.get(), staging_bytes}) {}

  bool is_running() const { return listener != nullptr && !is_gone; }

  PublishedRankState state{};
  Doorbells doorbells{};
  std::unique_ptr<std::byte[]> staging_block;  // NOLINT(*-c-arrays)
  PlainMemory staging;
  std::vector<const Memory*> shared{&staging};
  /// It outlives the communicator, since a payload is read only when its cell arrives.
  std::shared_ptr<Worker> worker = std::make_shared<Worker>(reserve_plain);
  Scheduler::Actor* actor = nullptr;
  impl::Communicator* communicator = nullptr;
  Transport::Listener* listener = nullptr;
  bool is_gone = false;
};

/// One end of a stream between two hosts.
struct SimulatedJob::Lane {
  std::deque<PipeEnd> pipes;  ///< One for each generation.
  std::unique_ptr<ResumableConnection> connection;
  StallDetector stall_detector;
  bool is_connecting = false;
};

/// The state of one direction between two ranks.
struct SimulatedJob::Link {
  PublishedRankState heard{};  ///< The sender's state as a remote receiver last saw it.
  Doorbells stand_ins{};       ///< Replace a shared-memory receiver's doorbells.
  std::array<uint32_t, kTrafficClasses> tickets{};
  std::array<std::unique_ptr<Mirror>, kTrafficClasses> mirrors;
  std::array<Lane, kTrafficClasses> lanes;
  std::deque<std::function<void(Transport::Listener&)>> news;
  HeartbeatMonitor heartbeat_monitor;
  bool is_disconnected = false;
};

class SimulatedJob::FakeTransport final : public Transport {
 public:
  FakeTransport(SimulatedJob& job, int rank)
      : job_(job), rank_(rank), own_(*job.processes_[rank]) {}

  void start() override {}
  void expect_heartbeats() override {}
  void close(Duration /*linger*/) override {
    job_.carry(rank_);
    job_.linger(rank_);
    job_.depart(rank_, false);
  }

  TransportKind path_to(int peer) const override {
    return job_.is_mapped(rank_, peer) ? TransportKind::kShm : TransportKind::kTcp;
  }

  ChannelEnds open(int peer, TrafficClass traffic) override {
    const auto kind = static_cast<size_t>(traffic);
    if (is_mapped(peer)) {
      return {&mirror(rank_, peer, traffic).original(), &mirror(peer, rank_, traffic).copy(),
              nullptr};
    }
    Lane& lane = job_.link(rank_, peer).lanes[kind];
    if (lane.pipes.empty()) job_.reconnect(rank_, peer, kind);
    auto stream_channel = std::make_unique<StreamChannel>(
        *lane.connection, peer, StagingLayout(job_.layout_.settings, job_.size()).largest_payload);
    SendQueue* const out = &stream_channel->send_queue();
    return {out, nullptr, std::move(stream_channel)};
  }

  bool is_connected(int peer, TrafficClass traffic) const override {
    return is_mapped(peer) ||
           job_.link(rank_, peer).lanes[static_cast<size_t>(traffic)].connection->generation() > 0;
  }

  std::optional<uint32_t> share(int /*peer*/, const Memory& memory) override {
    if (&memory == &own_.staging) return kControlBlock;
    if (job_.dice_.one_in(4)) return std::nullopt;
    own_.shared.push_back(&memory);
    return own_.shared.size() - 1;
  }
  const Memory& attach(int /*peer*/, uint32_t /*index*/) override { return Slots::get().memory(); }
  impl::BufferView staging() override {
    return {own_.staging.base(), own_.staging.size(), &own_.staging};
  }

  PublishedRankState& state(int peer) override {
    return is_mapped(peer) ? job_.processes_[peer]->state : job_.link(peer, rank_).heard;
  }
  const HeartbeatMonitor& heartbeat_monitor(int peer) const override {
    return job_.link(peer, rank_).heartbeat_monitor;
  }
  DoorbellRef doorbell(int peer, TrafficClass traffic) override {
    return {&(is_mapped(peer) && peer != rank_ ? job_.link(rank_, peer).stand_ins
                                               : own_.doorbells)[traffic]};
  }

  void broadcast_control(std::string_view control, Recipients /*recipients*/) override {
    for (int peer = 0; peer < job_.size(); ++peer) {
      if (peer != rank_) send_control(peer, control);
    }
  }
  void send_control(int peer, std::string_view control) override {
    if (own_.is_gone) return;
    job_.post(rank_, peer, [from = rank_, text = std::string(control)](Listener& listener) {
      listener.on_control_message(from, text);
    });
  }

  void progress() override {
    for (int peer = 0; peer < job_.size(); ++peer) {
      if (is_mapped(peer)) take_news(peer);
    }
  }
  std::vector<int> query(std::span<const int> peers) override {
    progress();
    std::vector<int> silent;
    for (const int peer : peers) {
      if (is_mapped(peer)) continue;
      take_news(peer);
      const Process& other = *job_.processes_[peer];
      if (other.is_gone || other.actor->is_frozen) {
        silent.push_back(peer);
      } else {
        hear(state(peer), other.state);
      }
    }
    return silent;
  }

 private:
  Mirror& mirror(int from, int to, TrafficClass traffic) {
    auto& found = job_.link(from, to).mirrors[static_cast<size_t>(traffic)];
    if (!found) {
      found = std::make_unique<Mirror>(job_.scheduler_, job_.dice_, job_.layout_.latency,
                                       job_.layout_.count_from, job_.processes_[from]->shared,
                                       job_.processes_[to]->doorbells[traffic]);
    }
    return *found;
  }

  void take_news(int peer) {
    while (!job_.link(peer, rank_).news.empty()) job_.deliver_one(peer, rank_);
  }

  SimulatedJob& job_;
  int rank_;
  Process& own_;
};

SimulatedJob::SimulatedJob(Dice& dice, Layout layout, const Program& program)
    : dice_(dice), layout_(std::move(layout)), scheduler_(dice) {
  const Settings& settings = layout_.settings;
  for (int rank = 0; rank < size(); ++rank) {
    processes_.push_back(
        std::make_unique<Process>(StagingLayout(settings, size()).in_control_block(size())));
    for (int peer = 0; peer < size(); ++peer) links_.push_back(std::make_unique<Link>());
  }
  for (int rank = 0; rank < size(); ++rank) {
    Process& process = *processes_[rank];
    for (int peer = 0; peer < size(); ++peer) {
      Link& to = link(rank, peer);
      for (size_t kind = 0; kind < kTrafficClasses; ++kind) {
        to.tickets[kind] = to.stand_ins[kTraffics[kind]].arm();
        const auto on_broken = [this, rank, peer, kind] {
          scheduler_.at(scheduler_.now(),
                        [this, rank, peer, kind] { reconnect(rank, peer, kind); });
        };
        to.lanes[kind].connection = std::make_unique<ResumableConnection>(
            DoorbellRef{&process.doorbells[kTraffics[kind]]},
            ResumableConnection::Events{
                on_broken, [this, rank, peer, kind] {
                  scheduler_.at(scheduler_.now() + dice_.delay(layout_.latency),
                                [this, rank, peer, kind] {
                                  link(peer, rank)
                                      .lanes[kind]
                                      .connection->acknowledge(
                                          link(rank, peer).lanes[kind].connection->received());
                                });
                }});
      }
    }
    process.actor = &scheduler_.add_actor([this, rank, program, &process, &settings] {
      impl::Communicator::Setup setup{Topology(rank, layout_.first_ranks),
                                      {},
                                      0,
                                      settings,
                                      StagingLayout(settings, size()),
                                      Kernels(settings.simd)};
      setup.oversubscribed = true;
      setup.count_from = layout_.count_from;
      setup.time = process.actor;
      setup.worker = process.worker;
      impl::Communicator communicator(setup, [&](Transport::Listener& listener) {
        process.listener = &listener;
        return std::make_unique<FakeTransport>(*this, rank);
      });
      process.communicator = &communicator;
      process.actor->pause(Duration(1));  // Until all have started.
      program(communicator, *process.actor);
    });
    process.actor->after_turn = [this, rank] { carry(rank); };
  }
}

SimulatedJob::~SimulatedJob() { Slots::get().give_back_all(); }

SimulatedJob::Link& SimulatedJob::link(int from, int to) { return *links_[(from * size()) + to]; }

void SimulatedJob::carry(int rank) {
  for (int peer = 0; peer < size() && !processes_[rank]->is_gone; ++peer) {
    Link& to = link(rank, peer);
    for (size_t kind = 0; kind < kTrafficClasses; ++kind) {
      Doorbell& stand_in = to.stand_ins[kTraffics[kind]];
      const bool has_rung = stand_in.has_rung_since(to.tickets[kind]);
      if (has_rung) to.tickets[kind] = stand_in.arm();
      if (to.mirrors[kind]) to.mirrors[kind]->carry(*link(peer, rank).mirrors[kind], has_rung);
    }
  }
}

void SimulatedJob::post(int from, int to, std::function<void(Transport::Listener&)> news) {
  if (link(from, to).is_disconnected) return;
  hear(link(from, to).heard, processes_[from]->state);
  link(from, to).news.push_back(std::move(news));
  scheduler_.at(scheduler_.now() + dice_.delay(layout_.latency), [this, from, to] {
    if (!processes_[to]->actor->is_frozen) deliver_one(from, to);
  });
}

void SimulatedJob::deliver_one(int from, int to) {
  auto& queue = link(from, to).news;
  if (queue.empty()) return;
  const auto news = std::move(queue.front());
  queue.pop_front();
  if (processes_[to]->is_running()) news(*processes_[to]->listener);
}

void SimulatedJob::depart(int rank, bool was_killed) {
  if (std::exchange(processes_[rank]->is_gone, true)) return;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank) continue;
    // What a rank has published in shared memory outlives it.
    Time settled = scheduler_.now();
    for (size_t kind = 0; kind < kTrafficClasses; ++kind) {
      Link& to = link(rank, peer);
      if (to.mirrors[kind]) settled = std::max(settled, to.mirrors[kind]->settled_at());
      // Like a Wireup, the peer first finishes the connection that this rank has accepted.
      if (link(peer, rank).lanes[kind].is_connecting)
        settled = std::max(settled, scheduler_.now() + layout_.latency);
      if (!to.lanes[kind].pipes.empty())
        to.lanes[kind].pipes.back().close(was_killed && dice_.one_in(2));
    }
    scheduler_.at(settled, [this, rank, peer, was_killed] {
      const uint64_t completed = link(rank, peer).heard.completed;
      if (is_mapped(rank, peer)) {
        post(rank, peer, [rank](Transport::Listener& listener) {
          listener.on_gone(rank, Transport::Disconnect::kProvenGone);
        });
      } else {
        disconnect(rank, peer);
      }
      if (was_killed) link(rank, peer).heard.completed = completed;  // No final update.
    });
  }
}

void SimulatedJob::disconnect(int from, int to) {
  post(from, to, [this, from, to](Transport::Listener& listener) {
    for (const Lane& lane : link(to, from).lanes) lane.connection->end(disconnection_of(from));
    listener.on_gone(from, Transport::Disconnect::kDisconnected);
  });
  link(from, to).is_disconnected = true;
}

void SimulatedJob::reset_control(int a, int b) {
  disconnect(a, b);
  disconnect(b, a);
}

void SimulatedJob::damage_data(int a, int b, Damage damage) {
  for (size_t kind = 0; kind < kTrafficClasses; ++kind) {
    if (link(a, b).lanes[kind].pipes.empty()) continue;
    PipeEnd& near = link(a, b).lanes[kind].pipes.back();
    PipeEnd& far = link(b, a).lanes[kind].pipes.back();
    damage == Damage::kReset || damage == Damage::kResetAtOneEnd ? near.reset() : near.drop_input();
    if (damage == Damage::kReset) far.reset();
    if (damage == Damage::kBlackHole) far.drop_input();
  }
}

void SimulatedJob::reconnect(int a, int b, size_t kind) {
  Lane& near = link(a, b).lanes[kind];
  Lane& far = link(b, a).lanes[kind];
  if (near.is_connecting || far.is_connecting || near.connection->failure()) return;
  near.is_connecting = true;
  const auto later = [this](std::function<void()> step) {
    scheduler_.at(scheduler_.now() + dice_.delay(layout_.latency), std::move(step));
  };
  later([this, &near, &far, a, b, kind, later, near_received = near.connection->suspend()] {
    if (processes_[a]->is_gone || processes_[b]->is_gone || link(a, b).is_disconnected) return;
    const uint64_t far_received = far.connection->suspend();
    far.is_connecting = true;
    for (const auto& [lane, rank] : {std::pair(&near, a), std::pair(&far, b)}) {
      lane->pipes.emplace_back(scheduler_, dice_, layout_.latency,
                               processes_[rank]->doorbells[kTraffics[kind]]);
      later([lane, received = lane == &near ? far_received : near_received] {
        lane->connection->resume(lane->pipes.back().as_connection(),
                                 static_cast<uint32_t>(lane->pipes.size()), received);
        lane->is_connecting = false;
      });
    }
    near.pipes.back().join(far.pipes.back());
    far.pipes.back().join(near.pipes.back());
  });
}

void SimulatedJob::linger(int rank) {
  const Process& process = *processes_[rank];
  while (has_heartbeats_ && !process.is_gone && !process.listener->has_failed()) {
    bool is_flushed = true;
    for (int peer = 0; peer < size(); ++peer) {
      for (const Lane& lane : link(rank, peer).lanes)
        is_flushed = lane.connection->flush() && is_flushed;
    }
    if (is_flushed) return;
    process.actor->pause(layout_.settings.heartbeat_timeout / 100);
  }
}

void SimulatedJob::start_heartbeats() {
  has_heartbeats_ = true;
  const Duration interval = layout_.settings.heartbeat_timeout / HeartbeatMonitor::kBeats;
  for (int rank = 0; rank < size(); ++rank) {
    scheduler_.at(scheduler_.now() + (interval * dice_.below(100) / 100),
                  [this, rank] { beat(rank); });
  }
}

void SimulatedJob::beat(int rank) {
  Process& process = *processes_[rank];
  if (process.is_gone) return;
  scheduler_.at(scheduler_.now() + (layout_.settings.heartbeat_timeout / HeartbeatMonitor::kBeats),
                [this, rank] { beat(rank); });
  for (int peer = 0; peer < size() && process.is_running(); ++peer) {
    for (size_t kind = 0; kind < kTrafficClasses && !is_mapped(rank, peer); ++kind) {
      Lane& own = link(rank, peer).lanes[kind];
      if (own.pipes.empty()) continue;
      ResumableConnection& connection = *own.connection;
      connection.replay();
      const StallDetector::Verdict verdict =
          own.stall_detector.beat(connection.activity(true), !connection.failure());
      if (verdict == StallDetector::Verdict::kReconnect) reconnect(rank, peer, kind);
      if (verdict == StallDetector::Verdict::kGiveUp) connection.end(disconnection_of(peer));
      if (connection.failure() && own.stall_detector.idle_beats() >= kBeatsPerTimeout)
        connection.cut();
      post(rank, peer,
           [&theirs = link(peer, rank).lanes[kind], offered = connection.take_offered(),
            received = connection.received()](Transport::Listener&) {
             theirs.connection->acknowledge(received);
             theirs.stall_detector.on_heartbeat(offered, theirs.connection->activity(false));
           });
    }
  }
}

bool SimulatedJob::kill(int rank) {
  if (!processes_[rank]->is_running()) return false;
  processes_[rank]->actor->is_frozen = true;
  depart(rank, true);
  return true;
}

bool SimulatedJob::stop(int rank, Duration duration) {
  if (!processes_[rank]->is_running()) return false;
  processes_[rank]->actor->is_frozen = true;
  const Duration silence = layout_.settings.heartbeat_timeout;
  for (int peer = 0; peer < size() && duration > silence; ++peer) {
    scheduler_.at(scheduler_.now() + silence, [this, rank, peer] {
      if (peer != rank && processes_[peer]->is_running())
        processes_[peer]->listener->on_silent(rank);
    });
  }
  scheduler_.at(scheduler_.now() + duration, [this, rank] {
    processes_[rank]->actor->is_frozen = false;
    // The rank's caller may run before the queued control messages are delivered.
    scheduler_.at(scheduler_.now() + dice_.delay(layout_.latency), [this, rank] {
      for (int peer = 0; peer < size(); ++peer) {
        while (!link(peer, rank).news.empty()) deliver_one(peer, rank);
      }
    });
  });
  return true;
}

bool SimulatedJob::abort(int rank) {
  if (!processes_[rank]->is_running()) return false;
  processes_[rank]->communicator->abort();
  carry(rank);
  return true;
}

void SimulatedJob::run() {
  scheduler_.run();
  for (const auto& process : processes_) {
    if (!std::exchange(process->actor->is_frozen, false)) continue;
    process->communicator->abort();
    scheduler_.run();
  }
}

}  // namespace xfer::test
