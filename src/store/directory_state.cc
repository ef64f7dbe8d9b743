#include "store/directory_state.h"

#include <algorithm>

#include "core/log.h"

namespace xfer::impl::store {
namespace {

/// Messages of orders that a lender may have before it, behind which its beats wait.
constexpr size_t kOrderWindow = 8;

bool is_present(const Lender& lender) {
  return lender.holder != nullptr && lender.holder->state == Holder::kPresent;
}

bool takes_puts(const Lender& lender) {
  return lender.holder != nullptr && lender.holder->takes_puts;
}

size_t copies_of(const Lender& lender) {
  return lender.holder == nullptr ? 0 : lender.holder->copies.size() + lender.holder->orders.size();
}

}  // namespace

DirectoryState::DirectoryState(const Setup& setup, Journal::Storage& storage)
    : setup_(setup), journal_(storage, setup.time_of_day, setup.limits) {
  for (const auto& [id, is_lasting] : journal_.lenders()) {
    lenders_[id].expected_until = handover_time(setup_.lease);
  }
  peak_lenders_ = lenders_.size();
}

Client& DirectoryState::connect(std::unique_ptr<MemberConnection> connection) {
  return clients_.emplace_back(Client{std::move(connection), clock_.now()});
}

void DirectoryState::receive(Client& client, proto::ToDirectory& message) {
  const Duration now = clock_.now();
  client.heard_at = now;
  proto::ToMember reply;
  if (message.has_hello()) {
    reply.mutable_greeting()->set_lease(to_seconds(setup_.lease));
    reply.mutable_greeting()->set_is_private(setup_.is_private);
    client.connection->send(reply);
  } else if (message.has_beat()) {
    client.mark = std::max(client.mark, message.beat());
    reply.set_beat(desk_.mark_of(client));
    client.connection->send(reply);
  } else if (message.has_question()) {
    if (client.has_joined || message.question().kind() == proto::Question::STATS) {
      desk_.ask(client, std::move(*message.mutable_question()), now + setup_.lease);
    }
  } else if (message.has_join()) {
    if (!client.has_joined) join(client, message.join());
    return;
  } else if (message.has_farewell()) {
    const uint64_t id = client.join.member();
    disconnect(client);
    lost_marks_.erase(id);
    forget(id);
    return;
  }
  if (client.lender != nullptr) hear_lender(client, message);
}

void DirectoryState::join(Client& client, const proto::ToDirectory::Join& join) {
  const uint64_t id = join.member();
  if (const auto found = members_.find(id); found != members_.end()) {
    // Of two connections, the earlier may be read last.
    const bool is_stale = found->second->join.attempt() > join.attempt();
    disconnect(is_stale ? client : *found->second);
    if (is_stale) return;
  }
  client.has_joined = true;
  client.join = join;
  members_[id] = &client;
  const auto lost = lost_marks_.extract(id);
  client.mark = lost ? lost.mapped() : journal_.latest();
  client.has_put = !lost.empty();
  expect_others(from_seconds(std::clamp(join.away(), 0.0, kLongestTimeout)));
  if (join.capacity() < kLead) {
    client.is_welcome = true;
    proto::ToMember message;
    message.set_welcome(true);
    client.connection->send(message);
    return;
  }

  Lender& lender = lenders_[id];
  client.lender = &lender;
  lender.client = &client;
  lender.heard_at = clock_.now();
  lender.lapses_at = clock_.now() + setup_.lease;
  if (lender.holder == nullptr) {
    lender.holder = &catalog_.add_holder(join.capacity());
    lender.series = journal_.next();
    desk_.add_lender(lender);
  }
  catalog_.set_state(*lender.holder, Holder::kPresent);
  lender.holder->orders_sent = lender.holder->orders_obeyed;
  // The first round ends the writes of an earlier directory's puts. A later one may have been lost
  // with the last connection.
  lender.awaits_handle = lender.rounds_fenced == 0 || lender.rounds_fenced < lender.rounds_asked;
  if (lender.awaits_handle) {
    lender.needs_rekey = true;
  } else {
    ask_for_records(lender);
  }
}

void DirectoryState::expect_others(Duration away) {
  if (away < reconnect_time(setup_.lease) / 2) return;
  const Duration now = clock_.now();
  for (auto& [id, lender] : lenders_) {
    const bool is_silent =
        lender.client == nullptr || now - lender.heard_at > 2 * beat_interval(setup_.lease);
    if (!is_silent || lender.heard_at + setup_.lease < now - away) continue;
    lender.expected_until = now + (lender.unreported ? handover_time(setup_.lease) : setup_.lease);
  }
}

void DirectoryState::hear_lender(Client& client, proto::ToDirectory& message) {
  Lender& lender = *client.lender;
  Holder& holder = *lender.holder;
  lender.heard_at = clock_.now();
  lender.lapses_at = clock_.now() + setup_.lease;
  if (message.has_records()) {
    take_records(client, message.records());
  } else if (message.has_rekeyed()) {
    retire_segment(lender);
    lender.handle = std::move(*message.mutable_rekeyed());
    lender.segment = journal_.next();
    // Only now, since an object that has been adopted can be got at once.
    if (std::exchange(lender.awaits_handle, false)) ask_for_records(lender);
  } else if (message.has_fenced()) {
    lender.rounds_fenced = message.fenced();
    std::erase_if(lender.suspects, [&](const Lender::Suspect& suspect) {
      if (suspect.round <= message.fenced()) holder.release(suspect.offset, suspect.bytes);
      return suspect.round <= message.fenced();
    });
  } else if (message.has_obeyed()) {
    for (; holder.orders_obeyed < std::min(message.obeyed(), holder.orders_sent);
         ++holder.orders_obeyed) {
      holder.orders.pop_front();
    }
  }
}

void DirectoryState::ask_for_records(const Lender& lender) const {
  if (!lender.unreported) return;
  proto::ToMember message;
  message.mutable_listing()->set_offset(*lender.unreported);
  message.mutable_listing()->set_count(static_cast<uint32_t>(setup_.limits.batch));
  lender.client->connection->send(message);
}

void DirectoryState::take_records(Client& client, const proto::ToDirectory::Records& records) {
  Lender& lender = *client.lender;
  if (!lender.unreported) return;
  const bool is_listed = journal_.lenders().contains(client.join.member());
  for (const proto::Record& record : records.records()) {
    is_listed ? catalog_.adopt(*lender.holder, record)
              : catalog_.order_drop(*lender.holder, record.offset());
    lender.unreported = record.offset() + 1;
  }
  if (records.are_last()) lender.unreported.reset();
  lender.orders_on_records = lender.holder->orders_given();
  ask_for_records(lender);
}

void DirectoryState::disconnect(Client& client) {
  desk_.remove_client(client);
  if (client.has_joined) {
    members_.erase(client.join.member());
    if (client.has_put) lost_marks_[client.join.member()] = client.mark;
  }
  if (Lender* const lender = client.lender) {
    lender->client = nullptr;
    lender->holder->takes_puts = false;
    lender->lapses_at = std::min(lender->lapses_at, clock_.now() + reconnect_time(setup_.lease));
  }
  clients_.remove_if([&](const Client& each) { return &each == &client; });
}

void DirectoryState::retire_segment(const Lender& lender) {
  proto::ToMember message;
  message.mutable_segment()->set_number(lender.segment);
  for (Client& client : clients_) {
    if (client.known_segments.erase(lender.segment) > 0) client.connection->send(message);
  }
}

void DirectoryState::forget(uint64_t id) {
  const auto node = lenders_.extract(id);
  if (!node) return;
  journal_.unlist(id);
  Lender& lender = node.mapped();
  if (lender.holder == nullptr) return;
  desk_.lose_lender(lender, true, clients_);
  retire_segment(lender);
  catalog_.set_state(*lender.holder, Holder::kGone);
}

void DirectoryState::tick(Time now) {
  clock_.tick(now, beat_interval(setup_.lease));
  limit_absent();
  for (auto next = clients_.begin(); next != clients_.end();) {
    Client& client = *next++;
    if (clock_.now() - client.heard_at >= setup_.lease) disconnect(client);
  }
  for (auto& [id, lender] : lenders_) {
    if (!is_present(lender) || clock_.now() < lender.lapses_at) continue;
    log(LogLevel::kInfo, "a member is out of touch, and its {} copies are out of reach",
        lender.holder->copies.size());
    desk_.lose_lender(lender, false, clients_);
    retire_segment(lender);
    catalog_.set_state(*lender.holder, Holder::kAbsent);
  }
}

void DirectoryState::limit_absent() {
  std::multimap<Duration, uint64_t> absent;
  size_t absent_copies = 0;
  size_t present_copies = 0;
  for (const auto& [id, lender] : lenders_) {
    if (!is_present(lender)) absent.emplace(lender.heard_at, id);
    (is_present(lender) ? present_copies : absent_copies) += copies_of(lender);
  }
  peak_lenders_ = std::max(peak_lenders_, lenders_.size() - absent.size());
  peak_copies_ = std::max(peak_copies_, present_copies);
  const Limits& limits = setup_.limits;
  for (auto oldest = absent.begin();
       absent.size() > std::max(limits.absent_lenders, peak_lenders_) ||
       absent_copies > std::max(limits.absent_copies, peak_copies_);
       oldest = absent.erase(oldest)) {
    absent_copies -= copies_of(lenders_.at(oldest->second));
    forget(oldest->second);
  }
  while (lost_marks_.size() > limits.absent_lenders) {
    lost_marks_.erase(std::ranges::min_element(lost_marks_, {}, [](auto& e) { return e.second; }));
  }
}

uint64_t DirectoryState::needed_by(const Lender& lender) const {
  const Holder* const holder = lender.holder;
  if (lender.unreported || holder->orders_obeyed < lender.orders_on_records) {
    return journal_.floor();
  }
  return holder->orders.empty() ? journal_.latest() : holder->orders.front().given_at;
}

void DirectoryState::trim_journal() {
  uint64_t wanted = journal_.latest();
  for (const auto& [id, is_lasting] : journal_.lenders()) {
    wanted = std::min(wanted, needed_by(lenders_.at(id)));
  }
  for (const auto& [id, client] : members_) {
    if (client->has_put && client->mark >= journal_.floor())
      wanted = std::min(wanted, client->mark);
  }
  for (const auto& [id, mark] : lost_marks_) wanted = std::min(wanted, mark);

  const uint64_t floor = journal_.floor_for(wanted);
  for (const auto& [id, lender] : lenders_) {
    if (needed_by(lender) >= floor) continue;
    journal_.unlist(id);
    if (lender.holder != nullptr) lender.holder->takes_puts = false;
  }
  std::erase_if(lost_marks_, [&](const auto& entry) { return entry.second < floor; });
  journal_.trim(floor);
}

void DirectoryState::admit(uint64_t id, const Lender& lender) {
  if (lender.client == nullptr || lender.holder == nullptr || lender.unreported) return;
  if (lender.holder->orders_obeyed >= lender.orders_on_records &&
      needed_by(lender) >= journal_.floor()) {
    journal_.list(id, !lender.client->join.is_colocated());
  }
  lender.holder->takes_puts = journal_.lenders().contains(id) && lender.rounds_fenced > 0;
}

Desk::Outlook DirectoryState::review_lenders() {
  Desk::Outlook outlook{.now = clock_.now(), .members = members_.size()};
  bool has_records_to_check = false;
  for (auto& [id, lender] : lenders_) {
    if (!takes_puts(lender)) admit(id, lender);
    if (takes_puts(lender)) continue;
    const bool is_expected = is_present(lender) || outlook.now < lender.expected_until;
    outlook.expects_room |= is_expected;
    if (lender.unreported && journal_.lenders().contains(id)) {
      has_records_to_check = true;
      outlook.expects_records |= is_expected;
      outlook.is_rebuilding |= lender.client != nullptr &&
                               outlook.now - lender.heard_at <= 2 * beat_interval(setup_.lease);
    }
  }
  if (!has_records_to_check) journal_.stop_indexing();
  return outlook;
}

void DirectoryState::send_orders(Lender& lender) const {
  Holder& holder = *lender.holder;
  const size_t batch = setup_.limits.batch;
  while (holder.orders_sent < holder.orders_given() &&
         holder.orders_sent - holder.orders_obeyed < kOrderWindow * batch) {
    proto::ToMember message;
    proto::ToMember::Orders& orders = *message.mutable_orders();
    orders.set_series(lender.series);
    orders.set_first(holder.orders_sent);
    for (const uint64_t end = std::min(holder.orders_sent + batch, holder.orders_given());
         holder.orders_sent < end; ++holder.orders_sent) {
      const Holder::Order& order = holder.orders[holder.orders_sent - holder.orders_obeyed];
      proto::Order& sent = *orders.add_orders();
      order.hold ? sent.mutable_hold()->CopyFrom(*order.hold) : sent.set_drop(order.offset);
    }
    lender.client->connection->send(message);
  }
  if (!std::exchange(lender.needs_rekey, false)) return;
  proto::ToMember message;
  message.set_rekey(++lender.rounds_asked);
  lender.client->connection->send(message);
}

bool DirectoryState::step() {
  catalog_.sweep(setup_.limits.step);
  const bool has_more = desk_.answer(review_lenders());
  if (journal_.needs_trimming()) trim_journal();
  journal_.sync();
  for (auto& [id, lender] : lenders_) {
    if (lender.client == nullptr) continue;
    send_orders(lender);
    if (lender.client->is_welcome || lender.unreported || !journal_.lenders().contains(id))
      continue;
    lender.client->is_welcome = true;
    proto::ToMember message;
    message.set_welcome(true);
    lender.client->connection->send(message);
  }
  desk_.send_answers();
  return has_more || !catalog_.is_swept();
}

}  // namespace xfer::impl::store
