#include "store/directory/metadata_service.h"

#include <xfer/store.h>

#include <algorithm>

namespace xfer::impl::store {

using proto::Query;

void MetadataService::lose_storage_node(StorageNodeRecord& storage_node, bool is_gone,
                                        std::list<MemberSession>& sessions) {
  const SegmentRecord* const holder = storage_node.holder;
  for (PendingQuery& pending : pending_queries_) {
    const auto node = pending.awaited.extract(holder);
    // A removal is in the journal, and so stands without this holder.
    if (node && node.mapped() > holder->commands_applied && pending.query.kind() != Query::REMOVE) {
      withdraw_results(pending);
    }
  }
  const auto is_there = [&](const Replica& copy) { return copy.holder == holder; };
  for (MemberSession& session : sessions) {
    for (auto& [version, put] : session.puts) {
      if (std::ranges::any_of(put.object.copies, is_there)) put.has_lost_holder = true;
      if (is_gone) std::erase_if(put.object.copies, is_there);
    }
  }
  placer_.forget(*holder);
  if (is_gone) storage_nodes_.erase(holder);
}

void MetadataService::withdraw_results(PendingQuery& pending) {
  proto::Response& response = *pending.message.mutable_response();
  for (int at = 0; at < response.statuses_size(); ++at) {
    if (response.statuses(at) != XFER_OK && response.statuses(at) != kStoredBefore) continue;
    response.set_statuses(at, XFER_PEER_FAILED);
    if (!response.has_reserved()) continue;
    if (const auto node = pending.session->puts.extract(response.versions(at))) {
      abandon(node.mapped(), false);
    }
  }
}

void MetadataService::remove_session(MemberSession& session) {
  // The member may only be stopped, and its writes may still be in flight.
  for (const auto& [version, put] : session.puts) abandon(put, true);
  if (evicting_ != nullptr && evicting_->session == &session) evicting_ = nullptr;
  pending_queries_.remove_if(
      [&](const PendingQuery& pending) { return pending.session == &session; });
}

void MetadataService::enqueue(MemberSession& session, Query query, Duration wait_until) {
  PendingQuery& pending =
      pending_queries_.emplace_back(PendingQuery{&session, std::move(query), wait_until});
  pending.message.mutable_response()->set_number(pending.query.number());
}

uint64_t MetadataService::mark_of(const MemberSession& session) const {
  uint64_t mark = session.puts.empty() ? journal_.latest() : session.puts.begin()->first;
  for (const PendingQuery& pending : pending_queries_) {
    if (pending.session == &session) mark = std::min(mark, pending.first_version);
  }
  return mark;
}

bool MetadataService::process_queries(const WaitHints& hints) {
  evictions_left_ = limits_.step;
  const bool was_evicting = evicting_ != nullptr;
  size_t work = 0;
  for (PendingQuery& pending : pending_queries_) {
    if (pending.is_answered) continue;
    if (work >= limits_.step) return true;
    const int before = pending.message.response().statuses_size();
    pending.is_answered = work_on(pending, hints);
    work += pending.message.response().statuses_size() - before;
    if (pending.message.response().has_cursor()) work += limits_.step;
  }
  return was_evicting || evicting_ != nullptr;
}

void MetadataService::send_responses() {
  pending_queries_.remove_if([](const PendingQuery& pending) {
    const StorageNodeRecord* const own = pending.session->storage_node;
    const auto is_met = [&](const auto& entry) {
      const auto& [holder, commands] = entry;
      // A member applies the commands sent to it before it reads the response.
      const bool is_own = own != nullptr && own->holder == holder;
      return (is_own ? holder->commands_sent : holder->commands_applied) >= commands;
    };
    const bool is_due = pending.is_answered && std::ranges::all_of(pending.awaited, is_met);
    if (is_due) pending.session->connection->send(pending.message);
    return is_due;
  });
}

bool MetadataService::work_on(PendingQuery& pending, const WaitHints& hints) {
  const Query& query = pending.query;
  proto::Response& response = *pending.message.mutable_response();
  // A put waited for late storage nodes when it reserved, so its commit does not wait again.
  const bool may_wait = hints.now < pending.wait_until && query.kind() != Query::COMMIT;
  if (pending.session->has_joined && &pending != evicting_ &&
      (hints.is_rebuilding || (hints.expects_records && may_wait))) {
    return false;
  }
  if (query.kind() == Query::STATS) {
    if (!catalog_.is_swept()) return false;
    *response.mutable_stats() = stats(hints.members);
    return true;
  }
  if (query.kind() == Query::REPLICATE) return reserve_replicas(pending);
  if (query.kind() == Query::LIST || query.kind() == Query::LIST_TO_REMOVE) {
    list(pending);
    return true;
  }
  if (query.kind() == Query::COMMIT) {
    commit(pending);
    return true;
  }
  if (response.statuses().empty()) {
    if (query.kind() == Query::RESERVE && evicting_ != nullptr && evicting_ != &pending) {
      return false;
    }
    catalog_.prefetch({query.keys().data(), static_cast<size_t>(query.keys_size())});
  }
  while (response.statuses_size() < query.keys_size()) {
    if (!handle_key(pending, response.statuses_size(), hints)) return false;
  }
  return true;
}

proto::Stats MetadataService::stats(uint64_t members) const {
  proto::Stats stats = counts_;
  stats.set_members(members);
  catalog_.report(stats);
  return stats;
}

void MetadataService::list(PendingQuery& pending) {
  proto::Response& response = *pending.message.mutable_response();
  catalog_.list(pending.query, response, limits_);
  const std::string& prefix = pending.query.prefix();
  if (pending.query.kind() != Query::LIST_TO_REMOVE || prefix.size() > XFER_MAX_KEY) return;
  proto::Cursor& cursor = *response.mutable_cursor();
  if (cursor.started_at() == 0) cursor.set_started_at(journal_.next());
  journal_.record_prefix_removal(prefix, cursor.started_at());
}

bool MetadataService::expects_holder_of(const Object& object, Duration now) const {
  return std::ranges::any_of(object.copies, [&](const Replica& copy) {
    return copy.holder->state == SegmentRecord::kAbsent &&
           now < storage_nodes_.at(copy.holder)->expected_until;
  });
}

bool MetadataService::handle_key(PendingQuery& pending, int at, const WaitHints& hints) {
  const Query& query = pending.query;
  const std::string& key = query.keys(at);
  Object* object = catalog_.find(key);
  if (object != nullptr && !Catalog::is_readable(object)) {
    // After a partition heals, the first member back must not see the others' objects as lost.
    if (&pending != evicting_ && hints.now < pending.wait_until &&
        expects_holder_of(*object, hints.now)) {
      return false;
    }
    object = nullptr;
  }
  switch (query.kind()) {
    case Query::RESERVE: return reserve(pending, at, object, hints);
    case Query::REMOVE:
      await_drops(pending, object);
      catalog_.remove(key);
      break;
    case Query::PIN:
      if (object != nullptr) catalog_.set_pinned(key, query.pinned());
      await_holders(pending, object);
      break;
    default: look_up(pending, object); return true;
  }
  add_result(pending, object != nullptr ? XFER_OK : XFER_NOT_FOUND);
  return true;
}

void MetadataService::look_up(PendingQuery& pending, Object* object) {
  const Query::Kind kind = pending.query.kind();
  add_result(pending, object != nullptr ? XFER_OK : XFER_NOT_FOUND, object);
  if (object != nullptr && kind != Query::LOOK_UP) add_locations(pending, *object);
  if (kind != Query::GET) return;
  if (object != nullptr) catalog_.use(*object);
  object != nullptr ? counts_.set_hits(counts_.hits() + 1)
                    : counts_.set_misses(counts_.misses() + 1);
}

std::optional<xfer_status> MetadataService::settle(PendingQuery& pending, Journal::Outcome earlier,
                                                   const Object* present) {
  if (earlier == Journal::Outcome::kForgotten) return kMayBeStored;
  if (earlier == Journal::Outcome::kSuperseded) return kStoredBefore;
  if (earlier != Journal::Outcome::kLatest || !Catalog::is_readable(present)) return std::nullopt;
  const auto is_in_doubt = [](const Replica& copy) {
    return copy.holder->state == SegmentRecord::kPresent && !copy.holder->is_connected;
  };
  if (std::ranges::any_of(present->copies, is_in_doubt)) return std::nullopt;
  await_holders(pending, present);
  return kStoredBefore;
}

bool MetadataService::reserve(PendingQuery& pending, int at, Object* present,
                              const WaitHints& hints) {
  if (evicting_ != nullptr && evicting_ != &pending) return false;
  evicting_ = nullptr;
  const Query& query = pending.query;
  MemberSession& session = *pending.session;
  pending.message.mutable_response()->set_has_reserved(true);
  const auto call_of = [&](int key) { return key < query.calls_size() ? query.calls(key) : 0; };
  if (pending.outcomes.empty()) {
    std::vector<Journal::Attempt> attempts;
    attempts.reserve(query.keys_size());
    for (int key = 0; key < query.keys_size(); ++key) {
      attempts.push_back({query.keys(key), call_of(key)});
    }
    pending.outcomes = journal_.outcomes_of(attempts);
  }
  // A put that finds its key counts as a use. So an upsert's old value is evicted last.
  if (present != nullptr) catalog_.use(*present);
  std::optional<xfer_status> status = settle(pending, pending.outcomes[at], present);
  const bool replaces = query.replaces() || pending.outcomes[at] == Journal::Outcome::kLatest;
  if (!status && present != nullptr && !replaces) status = XFER_EXISTS;
  if (!status && at >= query.sizes_size()) status = XFER_INVALID_ARGUMENT;
  if (status) {
    add_result(pending, *status);
    return true;
  }

  auto [outcome, object] =
      placer_.reserve({query.sizes(at), std::clamp<uint32_t>(query.replicas(), 1, kMaxReplicas),
                       session.storage_node != nullptr ? session.storage_node->holder : nullptr},
                      evictions_left_);
  if (outcome == Placer::Reservation::kEvicting) {
    evicting_ = &pending;
    return false;
  }
  if (outcome == Placer::Reservation::kFull && hints.expects_room &&
      hints.now < pending.wait_until) {
    return false;
  }
  if (outcome != Placer::Reservation::kMade) {
    add_result(pending, outcome == Placer::Reservation::kBusy ? kBusy : XFER_STORE_FULL);
    return true;
  }
  object.is_pinned = query.pinned();
  start_put(pending, {query.keys(at), std::move(object), query.replaces(), call_of(at)});
  session.has_put = true;
  return true;
}

void MetadataService::start_put(PendingQuery& pending, MemberSession::Put put) {
  add_result(pending, XFER_OK, &put.object);
  add_locations(pending, put.object);
  // The holder must first clear the version tag of any replica that was in this range.
  for (const Replica& copy : put.object.copies) {
    await_commands(pending, *copy.holder, copy.holder->last_drop);
  }
  const uint64_t version = put.object.version;
  pending.session->puts[version] = std::move(put);
}

bool MetadataService::reserve_replicas(PendingQuery& pending) {
  if (pending.session->storage_node == nullptr) return true;
  SegmentRecord& source = *pending.session->storage_node->holder;
  if (pending.query.is_leaving() && &pending != evicting_) {
    catalog_.set_leaving(source);
    if (!catalog_.is_swept()) return false;
  }
  if (evicting_ != nullptr && evicting_ != &pending) return false;
  evicting_ = nullptr;
  proto::Response& response = *pending.message.mutable_response();
  response.set_has_reserved(true);

  for (size_t budget = limits_.batch;
       budget > 0 && pending.replicated_bytes < limits_.copied_bytes &&
       std::cmp_less(response.statuses_size(), limits_.batch);
       --budget) {
    Entry* const entry = Catalog::next_to_replicate(source, budget);
    if (entry == nullptr) break;
    Object& original = entry->second;
    auto [outcome, object] = placer_.reserve(
        {.bytes = original.bytes, .original = &original, .avoided = source.failed_destination},
        evictions_left_);
    if (outcome == Placer::Reservation::kEvicting) {
      evicting_ = &pending;
      return false;
    }
    if (outcome != Placer::Reservation::kMade) {
      source.to_replicate.skip();
      continue;
    }
    const Replica& copy = *original.copy_on(source);
    source.to_replicate.remove(original, copy);
    original.is_being_replicated = true;
    pending.replicated_bytes += original.bytes;
    response.add_sources(copy.offset);
    await_commands(pending, source, source.last_move);
    start_put(pending, {.key = entry->first,
                        .object = std::move(object),
                        .source = Catalog::Source{&source, original.version, copy.generation}});
  }
  response.set_has_more(source.to_replicate.next().has_value());
  pending.session->is_asked_to_replicate = false;
  return true;
}

void MetadataService::commit(PendingQuery& pending) {
  const Query& query = pending.query;
  std::map<uint64_t, MemberSession::Put>& puts = pending.session->puts;
  const int count = std::min(query.versions_size(), query.outcomes_size());
  std::vector<Journal::Attempt> attempts(count);
  for (int at = 0; at < count; ++at) {
    if (const auto found = puts.find(query.versions(at)); found != puts.end()) {
      attempts[at] = {found->second.key, found->second.earlier_call};
      pending.first_version = std::min(pending.first_version, found->first);
    }
  }
  const std::vector<Journal::Outcome> earlier = journal_.outcomes_of(attempts);
  for (int at = 0; at < count; ++at) {
    const auto node = puts.extract(query.versions(at));
    if (node && query.outcomes(at) == Query::WRITTEN && !node.mapped().has_lost_holder) {
      MemberSession::Put& put = node.mapped();
      add_result(pending, put.source ? commit_replica(put, *put.source)
                                     : commit_one(pending, put, earlier[at]));
      continue;
    }
    if (node) abandon(node.mapped(), query.outcomes(at) == Query::IN_DOUBT);
    add_result(pending, XFER_PEER_FAILED);
  }
}

xfer_status MetadataService::commit_one(PendingQuery& pending, MemberSession::Put& put,
                                        Journal::Outcome earlier) {
  const Object* const present = catalog_.find(put.key);
  std::optional<xfer_status> status = settle(pending, earlier, present);
  const bool replaces = put.replaces || earlier == Journal::Outcome::kLatest;
  if (!status && Catalog::is_readable(present) && !replaces) status = XFER_EXISTS;
  if (status) {
    abandon(put, false);
    return *status;
  }
  const uint64_t call = put.earlier_call != 0 ? put.earlier_call : put.object.version;
  await_drops(pending, present);
  catalog_.commit(put.key, std::move(put.object), call);
  await_holders(pending, catalog_.find(put.key));
  counts_.set_puts(counts_.puts() + 1);
  return XFER_OK;
}

xfer_status MetadataService::commit_replica(const MemberSession::Put& put,
                                            const Catalog::Source& source) {
  const Replica& made = put.object.copies.front();
  if (catalog_.end_replication(put.key, source, &made)) return XFER_OK;
  made.holder->release(made.offset, put.object.bytes);
  return XFER_NOT_FOUND;
}

void MetadataService::abandon(const MemberSession::Put& put, bool may_be_written) {
  const Object& object = put.object;
  if (put.source) catalog_.end_replication(put.key, *put.source, nullptr);
  for (const Replica& copy : object.copies) {
    if (put.source) put.source->holder->failed_destination = copy.holder;
    if (!may_be_written) {
      copy.holder->release(copy.offset, object.bytes);
      continue;
    }
    StorageNodeRecord& storage_node = *storage_nodes_.at(copy.holder);
    storage_node.quarantined.push_back(
        {copy.offset, object.bytes, storage_node.rounds_requested + 1});
    storage_node.needs_rekey = true;
  }
}

void MetadataService::await_holders(PendingQuery& pending, const Object* object) {
  if (object == nullptr) return;
  for (const Replica& copy : object->copies) {
    if (copy.holder->state != SegmentRecord::kPresent) continue;
    await_commands(pending, *copy.holder, copy.holder->commands_given());
  }
}

void MetadataService::await_drops(PendingQuery& pending, const Object* object) {
  if (object == nullptr) return;
  for (const Replica& copy : object->copies) {
    if (copy.holder->state != SegmentRecord::kPresent || !copy.holder->is_connected) continue;
    await_commands(pending, *copy.holder, copy.holder->commands_given() + 1);
  }
}

void MetadataService::await_commands(PendingQuery& pending, const SegmentRecord& holder,
                                     uint64_t count) {
  if (count <= holder.commands_applied) return;
  uint64_t& awaited = pending.awaited[&holder];
  awaited = std::max(awaited, count);
}

void MetadataService::add_result(PendingQuery& pending, xfer_status status, const Object* object) {
  proto::Response& response = *pending.message.mutable_response();
  response.add_statuses(status);
  response.add_sizes(object != nullptr ? object->bytes : 0);
  response.add_versions(object != nullptr ? object->version : 0);
  response.add_copies(0);
}

void MetadataService::add_locations(PendingQuery& pending, const Object& object) {
  proto::Response& response = *pending.message.mutable_response();
  const int before = response.segments_size();
  for (const Replica& copy : object.copies) {
    if (copy.holder->state != SegmentRecord::kPresent) continue;
    const StorageNodeRecord& storage_node = *storage_nodes_.at(copy.holder);
    response.add_segments(storage_node.segment);
    response.add_offsets(copy.offset);
    response.add_generations(copy.generation);
    // The holder may not have moved the data there yet.
    if (copy.generation != object.version) {
      await_commands(pending, *copy.holder, copy.holder->last_move);
    }
    if (!pending.session->known_segments.insert(storage_node.segment).second) continue;
    proto::ToMember message;
    message.mutable_segment()->set_number(storage_node.segment);
    message.mutable_segment()->set_handle(storage_node.handle);
    pending.session->connection->send(message);
  }
  response.set_copies(response.copies_size() - 1, response.segments_size() - before);
}

}  // namespace xfer::impl::store
