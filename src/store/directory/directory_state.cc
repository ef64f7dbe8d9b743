#include "store/directory/directory_state.h"

#include <algorithm>

#include "core/log.h"

namespace xfer::impl::store {
namespace {

/// The most unacknowledged command messages to one storage node. Heartbeats queue behind them.
constexpr size_t kCommandWindow = 8;

bool is_present(const StorageNodeRecord& storage_node) {
  return storage_node.holder != nullptr && storage_node.holder->state == SegmentRecord::kPresent;
}

bool takes_puts(const StorageNodeRecord& storage_node) {
  return storage_node.holder != nullptr && storage_node.holder->takes_puts;
}

bool is_leaving(const StorageNodeRecord& storage_node) {
  return storage_node.holder != nullptr && storage_node.holder->is_leaving;
}

size_t copies_of(const StorageNodeRecord& storage_node) {
  return storage_node.holder == nullptr
             ? 0
             : storage_node.holder->copies.size() + storage_node.holder->commands.size();
}

}  // namespace

DirectoryStateMachine::DirectoryStateMachine(const Setup& setup, Journal::Storage& storage)
    : setup_(setup), journal_(storage, setup.time_of_day, setup.limits) {
  for (const auto& [id, is_lasting] : journal_.storage_nodes()) {
    storage_nodes_[id].expected_until = handover_time(setup_.lease);
  }
  peak_storage_nodes_ = storage_nodes_.size();
}

MemberSession& DirectoryStateMachine::connect(std::unique_ptr<MemberConnection> connection) {
  return sessions_.emplace_back(MemberSession{std::move(connection), clock_.now()});
}

void DirectoryStateMachine::receive(MemberSession& session, proto::ToDirectory& message) {
  const Duration now = clock_.now();
  session.last_seen_at = now;
  proto::ToMember reply;
  if (message.has_hello()) {
    reply.mutable_hello_reply()->set_lease(to_seconds(setup_.lease));
    reply.mutable_hello_reply()->set_is_private(setup_.is_private);
    session.connection->send(reply);
  } else if (message.has_beat()) {
    session.mark = std::max(session.mark, message.beat());
    reply.set_beat(service_.mark_of(session));
    session.connection->send(reply);
  } else if (message.has_query()) {
    if (session.has_joined || message.query().kind() == proto::Query::STATS) {
      service_.enqueue(session, std::move(*message.mutable_query()), now + setup_.lease);
    }
  } else if (message.has_join()) {
    if (!session.has_joined) join(session, message.join());
    return;
  } else if (message.has_leave()) {
    const uint64_t id = session.join.member();
    disconnect(session);
    lost_marks_.erase(id);
    forget(id);
    return;
  }
  if (session.storage_node != nullptr) on_storage_node_message(session, message);
}

void DirectoryStateMachine::join(MemberSession& session, const proto::ToDirectory::Join& join) {
  const uint64_t id = join.member();
  if (const auto found = members_.find(id); found != members_.end()) {
    // The earlier of a member's two connections may be read last.
    const bool is_stale = found->second->join.attempt() > join.attempt();
    disconnect(is_stale ? session : *found->second);
    if (is_stale) return;
  }
  session.has_joined = true;
  session.join = join;
  members_[id] = &session;
  const auto lost = lost_marks_.extract(id);
  session.mark = lost ? lost.mapped() : journal_.latest();
  session.has_put = !lost.empty();
  expect_others(from_seconds(std::clamp(join.away(), 0.0, kLongestTimeout)));
  if (join.capacity() < kHeaderBytes) {
    session.is_join_complete = true;
    proto::ToMember message;
    message.set_join_reply(true);
    session.connection->send(message);
    return;
  }

  StorageNodeRecord& storage_node = storage_nodes_[id];
  session.storage_node = &storage_node;
  storage_node.session = &session;
  storage_node.last_seen_at = clock_.now();
  storage_node.lapses_at = clock_.now() + setup_.lease;
  if (storage_node.holder == nullptr) {
    storage_node.holder = &catalog_.add_holder(join.capacity());
    storage_node.series = journal_.next();
    service_.add_storage_node(storage_node);
  }
  catalog_.set_state(*storage_node.holder, SegmentRecord::kPresent);
  storage_node.holder->commands_sent = storage_node.holder->commands_applied;
  storage_node.holder->moving_bytes = 0;
  storage_node.holder->is_connected = true;
  // The first rekey round fences off the puts of an earlier directory. A later round may have been
  // lost with the last connection.
  storage_node.awaits_handle =
      storage_node.rounds_fenced == 0 || storage_node.rounds_fenced < storage_node.rounds_requested;
  if (storage_node.awaits_handle) {
    storage_node.needs_rekey = true;
  } else {
    request_records(storage_node);
  }
}

void DirectoryStateMachine::expect_others(Duration away) {
  if (away < reconnect_time(setup_.lease) / 2) return;
  const Duration now = clock_.now();
  for (auto& [id, storage_node] : storage_nodes_) {
    const bool is_silent = storage_node.session == nullptr ||
                           now - storage_node.last_seen_at > 2 * heartbeat_interval(setup_.lease);
    if (!is_silent || storage_node.last_seen_at + setup_.lease < now - away) continue;
    storage_node.expected_until =
        now + (storage_node.unreported ? handover_time(setup_.lease) : setup_.lease);
  }
}

void DirectoryStateMachine::on_storage_node_message(MemberSession& session,
                                                    proto::ToDirectory& message) {
  StorageNodeRecord& storage_node = *session.storage_node;
  SegmentRecord& holder = *storage_node.holder;
  storage_node.last_seen_at = clock_.now();
  storage_node.lapses_at = clock_.now() + setup_.lease;
  if (message.has_records()) {
    take_records(session, message.records());
  } else if (message.has_rekeyed()) {
    retire_segment(storage_node);
    storage_node.handle = std::move(*message.mutable_rekeyed());
    storage_node.segment = journal_.next();
    // Records are requested only once there is a handle: an adopted object is readable at once.
    if (std::exchange(storage_node.awaits_handle, false)) request_records(storage_node);
  } else if (message.has_fenced()) {
    storage_node.rounds_fenced = message.fenced();
    std::erase_if(storage_node.quarantined, [&](const StorageNodeRecord::QuarantinedRange& range) {
      if (range.round <= message.fenced()) holder.release(range.offset, range.bytes);
      return range.round <= message.fenced();
    });
  } else if (message.has_applied()) {
    for (; holder.commands_applied < std::min(message.applied(), holder.commands_sent);
         ++holder.commands_applied) {
      const SegmentRecord::Command& command = holder.commands.front();
      if (command.is_move()) holder.moving_bytes -= command.hold->bytes();
      holder.commands.pop_front();
    }
  }
}

void DirectoryStateMachine::request_records(const StorageNodeRecord& storage_node) const {
  if (!storage_node.unreported) return;
  proto::ToMember message;
  message.mutable_listing()->set_offset(*storage_node.unreported);
  message.mutable_listing()->set_count(static_cast<uint32_t>(setup_.limits.batch));
  storage_node.session->connection->send(message);
}

void DirectoryStateMachine::take_records(MemberSession& session,
                                         const proto::ToDirectory::Records& records) {
  StorageNodeRecord& storage_node = *session.storage_node;
  if (!storage_node.unreported) return;
  const bool is_listed = journal_.storage_nodes().contains(session.join.member());
  for (const proto::Record& record : records.records()) {
    is_listed ? catalog_.adopt(*storage_node.holder, record)
              : catalog_.command_drop(*storage_node.holder, record.offset());
    storage_node.unreported = record.offset() + 1;
  }
  if (records.are_last()) storage_node.unreported.reset();
  storage_node.commands_on_records = storage_node.holder->commands_given();
  request_records(storage_node);
}

void DirectoryStateMachine::disconnect(MemberSession& session) {
  service_.remove_session(session);
  if (session.has_joined) {
    members_.erase(session.join.member());
    if (session.has_put) lost_marks_[session.join.member()] = session.mark;
  }
  if (StorageNodeRecord* const storage_node = session.storage_node) {
    storage_node->session = nullptr;
    storage_node->holder->takes_puts = storage_node->holder->is_connected = false;
    // It has probably died, so its puts go elsewhere at once.
    service_.lose_storage_node(*storage_node, false, sessions_);
    storage_node->lapses_at =
        std::min(storage_node->lapses_at, clock_.now() + reconnect_time(setup_.lease));
  }
  sessions_.remove_if([&](const MemberSession& each) { return &each == &session; });
}

void DirectoryStateMachine::retire_segment(const StorageNodeRecord& storage_node) {
  proto::ToMember message;
  message.mutable_segment()->set_number(storage_node.segment);
  for (MemberSession& session : sessions_) {
    if (session.known_segments.erase(storage_node.segment) > 0) session.connection->send(message);
  }
}

void DirectoryStateMachine::forget(uint64_t id) {
  const auto node = storage_nodes_.extract(id);
  if (!node) return;
  journal_.unlist(id);
  StorageNodeRecord& storage_node = node.mapped();
  if (storage_node.holder == nullptr) return;
  service_.lose_storage_node(storage_node, true, sessions_);
  retire_segment(storage_node);
  catalog_.set_state(*storage_node.holder, SegmentRecord::kGone);
}

void DirectoryStateMachine::tick(Time now) {
  clock_.tick(now, heartbeat_interval(setup_.lease));
  limit_absent();
  if (clock_.now() - passes_started_at_ >= setup_.lease) start_replication_passes();
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    MemberSession& session = *next++;
    if (clock_.now() - session.last_seen_at >= setup_.lease) disconnect(session);
  }
  for (auto& [id, storage_node] : storage_nodes_) {
    if (!is_present(storage_node) || clock_.now() < storage_node.lapses_at) continue;
    log(LogLevel::kInfo, "a member is out of touch, and its {} copies are out of reach",
        storage_node.holder->copies.size());
    service_.lose_storage_node(storage_node, false, sessions_);
    retire_segment(storage_node);
    catalog_.set_state(*storage_node.holder, SegmentRecord::kAbsent);
  }
}

void DirectoryStateMachine::limit_absent() {
  std::multimap<Duration, uint64_t> absent;
  size_t absent_copies = 0;
  size_t present_copies = 0;
  for (const auto& [id, storage_node] : storage_nodes_) {
    if (!is_present(storage_node)) absent.emplace(storage_node.last_seen_at, id);
    (is_present(storage_node) ? present_copies : absent_copies) += copies_of(storage_node);
  }
  peak_storage_nodes_ = std::max(peak_storage_nodes_, storage_nodes_.size() - absent.size());
  peak_copies_ = std::max(peak_copies_, present_copies);
  const DirectoryLimits& limits = setup_.limits;
  for (auto oldest = absent.begin();
       absent.size() > std::max(limits.absent_storage_nodes, peak_storage_nodes_) ||
       absent_copies > std::max(limits.absent_copies, peak_copies_);
       oldest = absent.erase(oldest)) {
    absent_copies -= copies_of(storage_nodes_.at(oldest->second));
    forget(oldest->second);
  }
  while (lost_marks_.size() > limits.absent_storage_nodes) {
    lost_marks_.erase(std::ranges::min_element(lost_marks_, {}, [](auto& e) { return e.second; }));
  }
}

uint64_t DirectoryStateMachine::needed_by(const StorageNodeRecord& storage_node) const {
  const SegmentRecord* const holder = storage_node.holder;
  if (storage_node.unreported || holder->commands_applied < storage_node.commands_on_records) {
    return journal_.floor();
  }
  return holder->commands.empty() ? journal_.latest() : holder->commands.front().given_at;
}

void DirectoryStateMachine::trim_journal() {
  uint64_t wanted = journal_.latest();
  for (const auto& [id, is_lasting] : journal_.storage_nodes()) {
    wanted = std::min(wanted, needed_by(storage_nodes_.at(id)));
  }
  for (const auto& [id, session] : members_) {
    if (session->has_put && session->mark >= journal_.floor())
      wanted = std::min(wanted, session->mark);
  }
  for (const auto& [id, mark] : lost_marks_) wanted = std::min(wanted, mark);

  const uint64_t floor = journal_.floor_for(wanted);
  for (const auto& [id, storage_node] : storage_nodes_) {
    if (needed_by(storage_node) >= floor) continue;
    journal_.unlist(id);
    if (storage_node.holder != nullptr) storage_node.holder->takes_puts = false;
  }
  std::erase_if(lost_marks_, [&](const auto& entry) { return entry.second < floor; });
  journal_.trim(floor);
}

void DirectoryStateMachine::start_replication_passes() {
  passes_started_at_ = clock_.now();
  for (SegmentRecord& holder : catalog_.holders()) holder.to_replicate.start_pass();
}

void DirectoryStateMachine::activate(uint64_t id, const StorageNodeRecord& storage_node) {
  if (storage_node.session == nullptr || storage_node.holder == nullptr || storage_node.unreported)
    return;
  if (storage_node.holder->commands_applied >= storage_node.commands_on_records &&
      needed_by(storage_node) >= journal_.floor()) {
    journal_.list(id, !storage_node.session->join.is_colocated());
  }
  storage_node.holder->takes_puts = journal_.storage_nodes().contains(id) &&
                                    storage_node.rounds_fenced > 0 &&
                                    !storage_node.holder->is_leaving;
  if (storage_node.holder->takes_puts) start_replication_passes();
}

MetadataService::WaitHints DirectoryStateMachine::review_storage_nodes() {
  MetadataService::WaitHints hints{.now = clock_.now(), .members = members_.size()};
  bool has_records_to_check = false;
  for (auto& [id, storage_node] : storage_nodes_) {
    if (!takes_puts(storage_node)) activate(id, storage_node);
    if (takes_puts(storage_node) || is_leaving(storage_node)) continue;
    const bool is_expected = is_present(storage_node) || hints.now < storage_node.expected_until;
    hints.expects_room |= is_expected;
    if (storage_node.unreported && journal_.storage_nodes().contains(id)) {
      has_records_to_check = true;
      hints.expects_records |= is_expected;
      hints.is_rebuilding |=
          storage_node.session != nullptr &&
          hints.now - storage_node.last_seen_at <= 2 * heartbeat_interval(setup_.lease);
    }
  }
  if (!has_records_to_check) journal_.stop_indexing();
  return hints;
}

void DirectoryStateMachine::send_commands(StorageNodeRecord& storage_node) const {
  SegmentRecord& holder = *storage_node.holder;
  const size_t batch = setup_.limits.batch;
  // A holder moves replicas on the thread that sends its heartbeats.
  const auto may_send = [&] {
    return holder.commands_sent < holder.commands_given() &&
           holder.moving_bytes < setup_.limits.copied_bytes;
  };
  while (may_send() && holder.commands_sent - holder.commands_applied < kCommandWindow * batch) {
    proto::ToMember message;
    proto::ToMember::Commands& commands = *message.mutable_commands();
    commands.set_series(storage_node.series);
    commands.set_first(holder.commands_sent);
    for (size_t left = batch; left > 0 && may_send(); --left, ++holder.commands_sent) {
      const SegmentRecord::Command& command =
          holder.commands[holder.commands_sent - holder.commands_applied];
      proto::Command& sent = *commands.add_commands();
      command.hold ? sent.mutable_hold()->CopyFrom(*command.hold) : sent.set_drop(command.offset);
      if (!command.is_move()) continue;
      sent.set_move_from(command.offset);
      holder.moving_bytes += command.hold->bytes();
    }
    storage_node.session->connection->send(message);
  }
  if (!std::exchange(storage_node.needs_rekey, false)) return;
  proto::ToMember message;
  message.set_rekey(++storage_node.rounds_requested);
  storage_node.session->connection->send(message);
}

void DirectoryStateMachine::ask_to_replicate(const StorageNodeRecord& storage_node) const {
  MemberSession& session = *storage_node.session;
  const auto is_other_taker = [&](const auto& entry) {
    return &entry.second != &storage_node && takes_puts(entry.second);
  };
  if (!session.is_join_complete || session.is_asked_to_replicate ||
      !storage_node.holder->to_replicate.next() ||
      std::ranges::none_of(storage_nodes_, is_other_taker)) {
    return;
  }
  session.is_asked_to_replicate = true;
  proto::ToMember message;
  message.set_replicate(true);
  session.connection->send(message);
}

bool DirectoryStateMachine::step() {
  catalog_.sweep(setup_.limits.step);
  const bool has_more = service_.process_queries(review_storage_nodes());
  if (journal_.needs_trimming()) trim_journal();
  journal_.sync();
  for (auto& [id, storage_node] : storage_nodes_) {
    if (storage_node.session == nullptr) continue;
    send_commands(storage_node);
    ask_to_replicate(storage_node);
    if (storage_node.session->is_join_complete || storage_node.unreported ||
        !journal_.storage_nodes().contains(id))
      continue;
    storage_node.session->is_join_complete = true;
    proto::ToMember message;
    message.set_join_reply(true);
    storage_node.session->connection->send(message);
  }
  service_.send_responses();
  return has_more || !catalog_.is_swept();
}

}  // namespace xfer::impl::store
