#include "store/member_state.h"

#include <algorithm>

namespace xfer::impl::store {

void MemberState::connect() {
  is_connected_ = true;
  silent_since_ = clock_.now();
  proto::ToDirectory message;
  message.mutable_hello();
  world_.send(message);
}

void MemberState::receive(proto::ToMember& message, Time now) {
  const bool lends = setup_.capacity >= kLead;
  if (message.has_answer()) {
    world_.on_answer(*message.mutable_answer());
  } else if (message.has_beat()) {
    mark_ = message.beat();
  } else if (message.has_segment()) {
    world_.on_segment(message.segment());
  } else if (message.has_greeting()) {
    join(message.greeting(), now);
  } else if (message.has_welcome()) {
    is_welcome_ = true;
    world_.on_welcome();
  } else if (lends && message.has_orders()) {
    obey(*message.mutable_orders());
  } else if (lends && message.has_listing()) {
    report_records(message.listing());
  } else if (lends && message.has_rekey()) {
    proto::ToDirectory reply;
    reply.set_rekeyed(world_.rekey());
    world_.send(reply);
    unfenced_round_ = message.rekey();
    report_fence();
  }
  silent_since_ = clock_.now();
  if (is_welcome_) heard_at_ = now;
}

void MemberState::join(const proto::ToMember::Greeting& greeting, Time now) {
  setup_.lease = from_seconds(std::clamp(greeting.lease(), kShortestTimeout, kLongestTimeout));
  world_.on_greeting(greeting);
  proto::ToDirectory message;
  proto::ToDirectory::Join& join = *message.mutable_join();
  join.set_member(setup_.id);
  join.set_attempt(++attempts_);
  join.set_capacity(setup_.capacity);
  join.set_away(to_seconds(now - heard_at_.value_or(now)));
  join.set_is_colocated(setup_.is_colocated);
  world_.send(message);
}

void MemberState::report_records(const proto::ToMember::Listing& listing) {
  proto::ToDirectory message;
  proto::ToDirectory::Records& records = *message.mutable_records();
  auto next = records_.lower_bound(listing.offset());
  for (size_t left = std::min<size_t>(listing.count(), kMaxKeysInMessage);
       left > 0 && next != records_.end(); --left) {
    *records.add_records() = (next++)->second;
  }
  records.set_are_last(next == records_.end());
  world_.send(message);
}

void MemberState::obey(proto::ToMember::Orders& orders) {
  if (std::exchange(series_, orders.series()) != series_) orders_obeyed_ = 0;
  uint64_t count = orders.first();
  for (proto::Order& order : *orders.mutable_orders()) {
    // Holding a second time would bring back the record of a copy that has been dropped since.
    if (++count <= orders_obeyed_) continue;
    orders_obeyed_ = count;
    if (!order.has_hold()) {
      if (records_.erase(order.drop()) > 0) world_.clear_stamp(order.drop());
    } else if (const uint64_t offset = order.hold().offset();
               offset % kLead == 0 && offset / kLead < setup_.capacity / kLead) {
      records_[offset] = std::move(*order.mutable_hold());
    }
  }
  proto::ToDirectory message;
  message.set_obeyed(count);
  world_.send(message);
}

void MemberState::report_fence() {
  if (!unfenced_round_ || !world_.is_fenced()) return;
  proto::ToDirectory message;
  message.set_fenced(*unfenced_round_);
  unfenced_round_.reset();
  world_.send(message);
}

void MemberState::disconnect(const std::string& why) {
  is_connected_ = is_welcome_ = false;
  silent_since_ = clock_.now();
  mark_ = 0;
  unfenced_round_.reset();
  world_.redial(why);
}

void MemberState::tick(Time now) {
  clock_.tick(now, beat_interval(setup_.lease));
  // Also while it dials, since TCP waits ever longer before it tries again.
  if (clock_.now() - silent_since_ >= redial_time(setup_.lease)) {
    disconnect("no answer");
  } else if (is_connected_) {
    proto::ToDirectory message;
    message.set_beat(mark_);
    world_.send(message);
    report_fence();
  }
}

void MemberState::leave() {
  proto::ToDirectory message;
  message.set_farewell(true);
  if (is_connected_) world_.send(message);
}

}  // namespace xfer::impl::store
