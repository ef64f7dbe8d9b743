#include "store/member/member_state.h"

#include <algorithm>

namespace xfer::impl::store {

void MemberStateMachine::connect() {
  is_connected_ = true;
  silent_since_ = clock_.now();
  proto::ToDirectory message;
  message.mutable_hello();
  environment_.send(message);
}

void MemberStateMachine::receive(proto::ToMember& message, Time now) {
  const bool is_storage_node = setup_.capacity >= kHeaderBytes;
  if (message.has_response()) {
    environment_.on_response(*message.mutable_response());
  } else if (message.has_beat()) {
    mark_ = message.beat();
  } else if (message.has_segment()) {
    environment_.on_segment(message.segment());
  } else if (message.has_hello_reply()) {
    join(message.hello_reply(), now);
  } else if (message.has_join_reply()) {
    is_joined_ = true;
    environment_.on_join_reply();
  } else if (is_storage_node && message.has_commands()) {
    apply(*message.mutable_commands());
  } else if (is_storage_node && message.has_listing()) {
    report_records(message.listing());
  } else if (is_storage_node && message.has_replicate()) {
    environment_.on_replicate();
  } else if (is_storage_node && message.has_rekey()) {
    proto::ToDirectory reply;
    reply.set_rekeyed(environment_.rekey());
    environment_.send(reply);
    unfenced_round_ = message.rekey();
    report_fence();
  }
  silent_since_ = clock_.now();
  if (is_joined_) last_seen_at_ = now;
}

void MemberStateMachine::join(const proto::ToMember::HelloReply& hello_reply, Time now) {
  setup_.lease = from_seconds(std::clamp(hello_reply.lease(), kShortestTimeout, kLongestTimeout));
  environment_.on_hello_reply(hello_reply);
  proto::ToDirectory message;
  proto::ToDirectory::Join& join = *message.mutable_join();
  join.set_member(setup_.id);
  join.set_attempt(++attempts_);
  join.set_capacity(setup_.capacity);
  join.set_away(to_seconds(now - last_seen_at_.value_or(now)));
  join.set_is_colocated(setup_.is_colocated);
  environment_.send(message);
}

void MemberStateMachine::report_records(const proto::ToMember::Listing& listing) {
  proto::ToDirectory message;
  proto::ToDirectory::Records& records = *message.mutable_records();
  auto next = records_.lower_bound(listing.offset());
  for (size_t left = std::min<size_t>(listing.count(), kMaxKeysInMessage);
       left > 0 && next != records_.end(); --left) {
    *records.add_records() = (next++)->second;
  }
  records.set_are_last(next == records_.end());
  environment_.send(message);
}

void MemberStateMachine::apply(proto::ToMember::Commands& commands) {
  if (std::exchange(series_, commands.series()) != series_) commands_applied_ = 0;
  uint64_t count = commands.first();
  for (proto::Command& command : *commands.mutable_commands()) {
    // Applying a hold twice would restore the record of a replica that has since been dropped.
    if (++count <= commands_applied_) continue;
    commands_applied_ = count;
    if (!command.has_hold()) drop(command.drop());
    if (!command.has_hold() || !is_within_segment(command.hold())) continue;
    if (command.has_move_from()) {
      const auto moved = records_.find(command.move_from());
      if (moved == records_.end() || moved->second.bytes() != command.hold().bytes()) continue;
      environment_.copy_replica(command.move_from(), command.hold());
      drop(command.move_from());
    }
    const uint64_t offset = command.hold().offset();
    records_[offset] = std::move(*command.mutable_hold());
  }
  proto::ToDirectory message;
  message.set_applied(count);
  environment_.send(message);
}

bool MemberStateMachine::is_within_segment(const proto::Record& record) const {
  return record.offset() % kHeaderBytes == 0 && record.offset() <= setup_.capacity &&
         record.bytes() <= setup_.capacity &&
         footprint(record.bytes()) <= setup_.capacity - record.offset();
}

void MemberStateMachine::drop(uint64_t offset) {
  if (records_.erase(offset) > 0) environment_.clear_version_tag(offset);
}

void MemberStateMachine::report_fence() {
  if (!unfenced_round_ || !environment_.is_fenced()) return;
  proto::ToDirectory message;
  message.set_fenced(*unfenced_round_);
  unfenced_round_.reset();
  environment_.send(message);
}

void MemberStateMachine::disconnect(const std::string& why) {
  is_connected_ = is_joined_ = false;
  silent_since_ = clock_.now();
  mark_ = 0;
  unfenced_round_.reset();
  environment_.redial(why);
}

void MemberStateMachine::tick(Time now) {
  clock_.tick(now, heartbeat_interval(setup_.lease));
  // This also restarts a connection attempt, because TCP's own retries back off ever longer.
  if (clock_.now() - silent_since_ >= redial_time(setup_.lease)) {
    disconnect("no answer");
  } else if (is_connected_) {
    proto::ToDirectory message;
    message.set_beat(mark_);
    environment_.send(message);
    report_fence();
  }
}

void MemberStateMachine::leave() {
  proto::ToDirectory message;
  message.set_leave(true);
  if (is_connected_) environment_.send(message);
}

}  // namespace xfer::impl::store
