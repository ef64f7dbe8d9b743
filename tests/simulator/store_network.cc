#include "simulator/store_network.h"

namespace xfer::test {
namespace {

using namespace std::chrono_literals;
using namespace store::proto;

/// The size of each member's range of handle numbers.
constexpr int kHandlesEach = 1 << 20;

class WireEnd final : public store::MemberConnection {
 public:
  WireEnd(StoreNetwork& network, std::shared_ptr<Wire> wire)
      : network_(network), wire_(std::move(wire)) {}
  WireEnd(const WireEnd&) = delete;
  WireEnd& operator=(const WireEnd&) = delete;
  ~WireEnd() override {
    wire_->client = nullptr;
    network_.hang_up(wire_, Wire::kToMember);
  }

  void send(const ToMember& message) override {
    // A process that dies loses what it has not yet written.
    if (wire_->directory->is_dead) return;
    network_.carry(wire_, Wire::kToMember,
                   [this_wire = wire_.get(), &network = network_, copy = message]() mutable {
                     Member& member = *this_wire->member;
                     if (member.wire.get() == this_wire) member.state.receive(copy, network.now());
                   });
  }

 private:
  StoreNetwork& network_;
  std::shared_ptr<Wire> wire_;
};

}  // namespace

void Process::run(std::function<void()> event) {
  if (is_dead) return;
  pauses > 0 ? backlog.push_back(std::move(event)) : event();
}

void Process::resume(Dice& dice) {
  if (--pauses > 0) return;
  // Its timer and its sockets are ready at once, and either may come first.
  if (overdue_tick) {
    backlog.insert(backlog.begin() + dice.below(backlog.size() + 1),
                   std::exchange(overdue_tick, nullptr));
  }
  for (auto& event : std::exchange(backlog, {})) run(std::move(event));
}

Member::Member(StoreNetwork& network, uint64_t id, uint64_t capacity)
    : state({id, capacity, false, kLease}, *this),
      lines(capacity / store::kHeaderBytes),
      network_(network),
      id_(id) {}

void Member::ask(const Query& query, const OnResponse& on_response) {
  if (!is_joined) {
    unasked_.emplace_back(query, on_response);
    return;
  }
  ToDirectory message;
  *message.mutable_query() = query;
  message.mutable_query()->set_number(++questions_);
  asked_[questions_] = on_response;
  send(message);
}

std::pair<Member*, int> Member::find_segment(uint64_t number) const {
  const auto found = segments_.find(number);
  if (found == segments_.end() || found->second.empty()) return {};
  const int name = std::stoi(found->second);
  return {&*std::next(network_.members.begin(), (name / kHandlesEach) - 1), name % kHandlesEach};
}

void Member::dial() {
  network_.after(10ms + network_.dice.delay(100ms), [this, dial = ++dials_] {
    run([this, dial] {
      if (dial != dials_ || cuts[0] + cuts[1] > 0) return;
      if (refusals > 0 || network_.directory == nullptr) {
        this->dial();
        return;
      }
      wire = std::make_shared<Wire>(Wire{this, network_.directory});
      network_.accept(wire);
      state.connect();
    });
  });
}

void Member::send(const ToDirectory& message) {
  network_.carry(wire, Wire::kToDirectory,
                 [&network = network_, to = wire.get(), copy = message]() mutable {
                   if (to->client == nullptr) return;
                   to->directory->state.receive(*to->client, copy);
                   network.step(*to->directory);
                 });
}

void Member::redial(const std::string& /*why*/) {
  if (wire) network_.hang_up(std::exchange(wire, nullptr), Wire::kToDirectory);
  is_joined = false;
  segments_.clear();
  dial();
  for (const auto& [number, on_response] : std::exchange(asked_, {})) on_response(nullptr);
}

void Member::on_join_reply() {
  ++term;
  is_joined = true;
  for (const auto& [query, on_response] : std::exchange(unasked_, {})) ask(query, on_response);
}

void Member::on_response(Response& response) {
  asked_.extract(response.number()).mapped()(&response);
}

void Member::on_segment(const ToMember::Segment& segment) {
  segments_[segment.number()] = segment.handle();
}

void Member::on_replicate() { network_.on_replicate(*this); }

void Member::copy_replica(uint64_t from, const Record& record) {
  const uint64_t first = record.offset() / store::kHeaderBytes;
  for (uint64_t line = 1; line < store::footprint(record.bytes()) / store::kHeaderBytes; ++line) {
    lines.at(first + line) = lines.at((from / store::kHeaderBytes) + line);
  }
  lines.at(first) = store::version_tag_of(record.generation());
  ++moves;
}

std::string Member::rekey() { return std::to_string((id_ * kHandlesEach) + ++handle); }

bool Member::is_fenced() { return !network_.dice.one_in(8); }

StoreNetwork::StoreNetwork(uint64_t seed, const store::DirectoryLimits& limits)
    : dice(seed), scheduler(dice), limits_(limits) {
  start_directory();
}

StoreNetwork::~StoreNetwork() {
  end = Time::min();
  directories_.clear();
}

void StoreNetwork::after(Duration delay, std::function<void()> event) {
  if (now() + delay <= end) scheduler.at(now() + delay, std::move(event));
}

Duration StoreNetwork::up_to(Duration longest) { return longest * dice.below(1000) / 1000; }

void StoreNetwork::start_directory() {
  // In half of the starts, the wall clock has gone backward.
  const uint64_t time_of_day = dice.one_in(2) ? 1 : 1 + now().time_since_epoch().count();
  const uint64_t since_boot = journal.entries.empty() ? directories_.size() << 50 : 0;
  DirectoryProcess& process = directories_.emplace_back(
      store::DirectoryStateMachine::Setup{kLease, false, time_of_day + since_boot, limits_},
      journal);
  directory = &process;
  tick(process, [this, &process] {
    process.state.tick(now());
    step(process);
  });
}

Member& StoreNetwork::add_member(uint64_t capacity) {
  Member& member = members.emplace_back(*this, members.size() + 1, capacity);
  member.dial();
  tick(member, [this, &member] { member.state.tick(now()); });
  return member;
}

Member& StoreNetwork::anyone() { return *std::next(members.begin(), dice.below(members.size())); }

void StoreNetwork::tick(Process& process, const std::function<void()>& on_tick) {
  if (process.is_dead) return;
  const auto again = [this, &process, on_tick] { tick(process, on_tick); };
  if (process.pauses > 0) {
    process.overdue_tick = again;
    return;
  }
  on_tick();
  after(store::heartbeat_interval(kLease) + dice.delay(2ms), again);
}

void StoreNetwork::step(DirectoryProcess& process) {
  if (!process.state.step() || std::exchange(process.has_step_due, true)) return;
  after(dice.delay(2ms), [this, &process] {
    process.run([this, &process] {
      process.has_step_due = false;
      step(process);
    });
  });
}

void StoreNetwork::accept(const std::shared_ptr<Wire>& wire) {
  carry(wire, Wire::kToDirectory, [this, weak = std::weak_ptr(wire)] {
    const std::shared_ptr<Wire> accepted = weak.lock();
    accepted->client =
        &accepted->directory->state.connect(std::make_unique<WireEnd>(*this, accepted));
  });
}

void StoreNetwork::carry(const std::shared_ptr<Wire>& wire, Wire::Way way,
                         std::function<void()> arrival) {
  if (wire->is_black_hole) return;
  wire->under_way.at(way).push_back(std::move(arrival));
  if (wire->under_way.at(way).size() > 1) return;
  after(dice.delay(10ms), [this, wire, way] { deliver(wire, way, 20ms); });
}

void StoreNetwork::deliver(const std::shared_ptr<Wire>& wire, Wire::Way way, Duration backoff) {
  if (wire->is_black_hole) return;
  if (wire->member->cuts.at(way) > 0) {
    after(backoff, [this, wire, way, backoff] { deliver(wire, way, 2 * backoff); });
    return;
  }
  auto& queue = wire->under_way.at(way);
  auto arrival = [wire, event = std::move(queue.front())] { event(); };
  queue.pop_front();
  if (!queue.empty()) after(dice.delay(2ms), [this, wire, way] { deliver(wire, way, 20ms); });
  Process& receiver = way == Wire::kToMember ? static_cast<Process&>(*wire->member)
                                             : static_cast<Process&>(*wire->directory);
  receiver.run(std::move(arrival));
}

void StoreNetwork::close_at(const std::shared_ptr<Wire>& wire, Wire::Way way) {
  if (way == Wire::kToMember) {
    if (wire->member->wire == wire) wire->member->state.disconnect("closed");
  } else if (wire->client != nullptr) {
    wire->directory->state.disconnect(*wire->client);
    step(*wire->directory);
  }
}

void StoreNetwork::hang_up(const std::shared_ptr<Wire>& wire, Wire::Way way) {
  carry(wire, way, [this, weak = std::weak_ptr(wire), way] { close_at(weak.lock(), way); });
}

void StoreNetwork::pause(Process& process, Duration duration) {
  ++process.pauses;
  after(duration, [this, &process] { process.resume(dice); });
}

void StoreNetwork::kill(Member& member) {
  if (std::exchange(member.is_dead, true) || !member.wire) return;
  // Its host may have gone with it.
  dice.one_in(3) ? black_hole(member) : hang_up(member.wire, Wire::kToDirectory);
}

void StoreNetwork::leave(Member& member) {
  member.run([this, &member] {
    member.state.leave();
    kill(member);
  });
}

void StoreNetwork::restart_directory(Duration downtime, bool keeps_journal) {
  if (directory == nullptr) return;
  std::exchange(directory, nullptr)->is_dead = true;
  if (!keeps_journal) journal.entries.clear();
  for (Member& member : members) {
    if (member.wire) dice.one_in(2) ? reset(member) : hang_up(member.wire, Wire::kToMember);
  }
  after(downtime, [this] { start_directory(); });
}

void StoreNetwork::reset(Member& member) {
  const std::shared_ptr<Wire> wire = member.wire;
  if (!wire) return;
  black_hole(member);
  const int unaware = dice.below(4);
  if (unaware != 0) {
    after(dice.delay(10ms),
          [this, wire] { wire->member->run([this, wire] { close_at(wire, Wire::kToMember); }); });
  }
  if (unaware != 1) {
    after(dice.delay(10ms), [this, wire] {
      wire->directory->run([this, wire] { close_at(wire, Wire::kToDirectory); });
    });
  }
}

void StoreNetwork::black_hole(Member& member) {
  if (member.wire) member.wire->is_black_hole = true;
}

void StoreNetwork::refuse(Member& member, Duration duration) {
  reset(member);
  ++member.refusals;
  after(duration, [&member] { --member.refusals; });
}

void StoreNetwork::cut(Member& member, Wire::Way way, Duration duration) {
  ++member.cuts.at(way);
  after(duration, [&member, way] { --member.cuts.at(way); });
}

}  // namespace xfer::test
