#include "store/desk.h"

#include <algorithm>

namespace xfer::impl::store {

using proto::Question;

Client& Desk::add_client(uint64_t capacity, std::function<void(const proto::ToMember&)> send) {
  Client& client = clients_.emplace_back(Client{.send = std::move(send)});
  if (capacity >= kLead) {
    client.holder = &catalog_.add_holder(capacity);
    client.rounds_asked = kFirstRound;
    lenders_[client.holder] = &client;
  }
  return client;
}

void Desk::remove_client(Client& client) {
  // It may only be stopped, and what it has sent may be on its way.
  for (const auto& [version, put] : client.puts) abandon(put.object, true);
  std::erase_if(asked_, [&](const Asked& asked) { return asked.client == &client; });
  replies_.remove_if([&](const Reply& reply) { return reply.client == &client; });
  if (Catalog::Holder* const holder = client.holder) {
    for (Client& other : clients_) {
      for (auto& [version, put] : other.puts) {
        std::erase_if(put.object.copies, [&](const auto& copy) { return copy.holder == holder; });
      }
    }
    for (Reply& reply : replies_) reply.awaited.erase(holder);
    retire_segment(client);
    lenders_.erase(holder);
    catalog_.remove_holder(*holder);
  }
  clients_.remove_if([&](const Client& each) { return &each == &client; });
}

void Desk::retire_segment(Client& client) {
  proto::ToMember message;
  message.mutable_segment()->set_number(client.segment);
  for (Client& other : clients_) {
    if (other.known_segments.erase(client.segment) > 0) other.send(message);
  }
}

void Desk::take_records(Client& client, const proto::ToDirectory::Records& records,
                        bool are_welcome) {
  if (client.holder == nullptr) return;
  for (const proto::Record& record : records.records()) {
    are_welcome ? catalog_.adopt(*client.holder, record)
                : Catalog::order_drop(*client.holder, record.key(), record.offset());
  }
}

void Desk::hear(Client& client, proto::ToDirectory& message) {
  if (message.has_question()) asked_.push_back({&client, std::move(*message.mutable_question())});
  Catalog::Holder* const holder = client.holder;
  if (holder == nullptr) return;
  if (message.has_rekeyed()) {
    retire_segment(client);
    client.handle = message.rekeyed();
    client.segment = ++segments_made_;
  } else if (message.has_fenced()) {
    holder->takes_puts = true;
    std::erase_if(client.suspects, [&](const Client::Suspect& suspect) {
      if (suspect.round <= message.fenced()) Catalog::release(suspect.copy, suspect.bytes);
      return suspect.round <= message.fenced();
    });
  } else if (message.has_obeyed()) {
    holder->orders_obeyed = message.obeyed();
    std::erase_if(holder->dropping,
                  [&](const auto& entry) { return entry.second <= message.obeyed(); });
  }
}

void Desk::flush() {
  for (; is_open_ && !asked_.empty(); asked_.pop_front()) answer(asked_.front());
  for (const auto& [holder, client] : lenders_) send_orders(*client);
  replies_.remove_if([](const Reply& reply) {
    const bool is_due = std::ranges::all_of(reply.awaited, [](const auto& entry) {
      return entry.first->orders_obeyed >= entry.second;
    });
    if (is_due) reply.client->send(reply.message);
    return is_due;
  });
}

void Desk::send_orders(Client& client) {
  auto& orders = *client.holder->orders.mutable_orders();
  for (auto next = orders.begin(); next != orders.end();) {
    proto::ToMember message;
    for (size_t count = 0; count < kMaxKeysInMessage && next != orders.end(); ++count) {
      *message.mutable_orders()->add_orders() = std::move(*next++);
    }
    client.send(message);
  }
  if (!orders.empty()) client.holder->orders = {};
  if (!std::exchange(client.needs_rekey, false)) return;
  proto::ToMember message;
  message.set_rekey(++client.rounds_asked);
  client.send(message);
}

void Desk::answer(const Asked& asked) {
  const Question& question = asked.question;
  Reply& reply = replies_.emplace_back(Reply{.client = asked.client});
  reply.message.mutable_answer()->set_number(question.number());
  catalog_.prefetch(question.keys());
  switch (question.kind()) {
    case Question::RESERVE: reserve(question, reply); break;
    case Question::COMMIT: commit(question, reply); break;
    case Question::REMOVE:
      for (const std::string& key : question.keys()) {
        add_result(reply, catalog_.remove(key) ? XFER_OK : XFER_NOT_FOUND);
        await_drops(key, reply);
      }
      break;
    case Question::PIN:
      for (const std::string& key : question.keys()) {
        add_result(reply, catalog_.set_pinned(key, question.pinned()) ? XFER_OK : XFER_NOT_FOUND);
      }
      break;
    default: look_up(question, reply);
  }
}

void Desk::look_up(const Question& question, Reply& reply) {
  for (const std::string& key : question.keys()) {
    const Catalog::Object* const object =
        question.kind() == Question::GET ? catalog_.use(key) : catalog_.find(key);
    add_result(reply, object != nullptr ? XFER_OK : XFER_NOT_FOUND, object);
    if (object != nullptr && question.kind() != Question::LOOK_UP) add_places(reply, *object);
    if (question.kind() != Question::GET) continue;
    object != nullptr ? counts_.set_hits(counts_.hits() + 1)
                      : counts_.set_misses(counts_.misses() + 1);
  }
}

void Desk::reserve(const Question& question, Reply& reply) {
  Client& client = *reply.client;
  reply.message.mutable_answer()->set_has_reserved(true);
  const uint32_t replicas = std::clamp<uint32_t>(question.replicas(), 1, kMaxReplicas);
  for (int at = 0; at < std::min(question.keys_size(), question.sizes_size()); ++at) {
    const std::string& key = question.keys(at);
    // A put that finds its key counts as a use. So does an upsert, whose old value thus goes last.
    if (catalog_.use(key) != nullptr && !question.replaces()) {
      add_result(reply, XFER_EXISTS);
      continue;
    }
    auto object = catalog_.reserve(question.sizes(at), replicas, client.holder);
    if (!object) {
      add_result(reply, catalog_.will_fit(question.sizes(at), replicas) ? kBusy : XFER_STORE_FULL);
      continue;
    }
    object->is_pinned = question.pinned();
    add_result(reply, XFER_OK, &*object);
    add_places(reply, *object);
    // What lay there before must have lost its stamp.
    for (const auto& copy : object->copies) reply.awaited[copy.holder] = copy.holder->last_drop;
    const uint64_t version = object->version;
    client.puts[version] = {key, std::move(*object), question.replaces()};
  }
}

void Desk::commit(const Question& question, Reply& reply) {
  for (int at = 0; at < std::min(question.versions_size(), question.outcomes_size()); ++at) {
    const auto node = reply.client->puts.extract(question.versions(at));
    if (!node) {
      add_result(reply, XFER_PEER_FAILED);
      continue;
    }
    Client::Put& put = node.mapped();
    const Catalog::Object* const present = catalog_.find(put.key);
    if (question.outcomes(at) != Question::WRITTEN || put.object.copies.empty()) {
      abandon(put.object, question.outcomes(at) == Question::IN_DOUBT);
      add_result(reply, XFER_PEER_FAILED);
    } else if (present != nullptr && !put.replaces) {
      abandon(put.object, false);
      add_result(reply, XFER_EXISTS);
    } else {
      catalog_.commit(put.key, std::move(put.object));
      counts_.set_puts(counts_.puts() + 1);
      add_result(reply, XFER_OK);
      if (put.replaces) await_drops(put.key, reply);
    }
  }
}

void Desk::abandon(const Catalog::Object& object, bool may_be_written) {
  for (const Catalog::Copy& copy : object.copies) {
    if (!may_be_written) {
      Catalog::release(copy, object.bytes);
      continue;
    }
    Client& lender = *lenders_.at(copy.holder);
    lender.suspects.push_back({copy, object.bytes, lender.rounds_asked + 1});
    lender.needs_rekey = true;
  }
}

void Desk::await_drops(const std::string& key, Reply& reply) {
  for (const Catalog::Holder& holder : catalog_.holders()) {
    if (const auto found = holder.dropping.find(key); found != holder.dropping.end()) {
      reply.awaited[&holder] = std::max(reply.awaited[&holder], found->second);
    }
  }
}

void Desk::add_result(Reply& reply, xfer_status status, const Catalog::Object* object) {
  proto::Answer& answer = *reply.message.mutable_answer();
  answer.add_statuses(status);
  answer.add_sizes(object != nullptr ? object->bytes : 0);
  answer.add_versions(object != nullptr ? object->version : 0);
  answer.add_copies(0);
}

void Desk::add_places(Reply& reply, const Catalog::Object& object) {
  proto::Answer& answer = *reply.message.mutable_answer();
  answer.set_copies(answer.copies_size() - 1, static_cast<uint32_t>(object.copies.size()));
  for (const Catalog::Copy& copy : object.copies) {
    const Client& lender = *lenders_.at(copy.holder);
    answer.add_segments(lender.segment);
    answer.add_offsets(copy.offset);
    if (!reply.client->known_segments.insert(lender.segment).second) continue;
    proto::ToMember message;
    message.mutable_segment()->set_number(lender.segment);
    message.mutable_segment()->set_handle(lender.handle);
    reply.client->send(message);
  }
}

proto::Stats Desk::stats() const {
  proto::Stats stats = counts_;
  stats.set_members(clients_.size());
  catalog_.report(stats);
  return stats;
}

}  // namespace xfer::impl::store
