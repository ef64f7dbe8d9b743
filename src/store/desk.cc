#include "store/desk.h"

#include <algorithm>

namespace xfer::impl::store {

using proto::Question;

void Desk::lose_lender(Lender& lender, bool is_gone, std::list<Client>& clients) {
  const Holder* const holder = lender.holder;
  for (Request& request : requests_) {
    const auto node = request.awaited.extract(holder);
    // A removal is in the journal, and needs the holder no more.
    if (node && node.mapped() > holder->orders_obeyed &&
        request.question.kind() != Question::REMOVE) {
      withdraw_results(request);
    }
  }
  const auto is_there = [&](const Copy& copy) { return copy.holder == holder; };
  for (Client& client : clients) {
    for (auto& [version, put] : client.puts) {
      if (std::ranges::any_of(put.object.copies, is_there)) put.has_lost_holder = true;
      if (is_gone) std::erase_if(put.object.copies, is_there);
    }
  }
  if (is_gone) lenders_.erase(holder);
}

void Desk::withdraw_results(Request& request) {
  proto::Answer& answer = *request.message.mutable_answer();
  for (int at = 0; at < answer.statuses_size(); ++at) {
    if (answer.statuses(at) != XFER_OK && answer.statuses(at) != kStoredBefore) continue;
    answer.set_statuses(at, XFER_PEER_FAILED);
    if (!answer.has_reserved()) continue;
    if (const auto node = request.client->puts.extract(answer.versions(at))) {
      abandon(node.mapped().object, false);
    }
  }
}

void Desk::remove_client(Client& client) {
  // It may only be stopped, and what it has sent may be on its way.
  for (const auto& [version, put] : client.puts) abandon(put.object, true);
  if (evicting_ != nullptr && evicting_->client == &client) evicting_ = nullptr;
  requests_.remove_if([&](const Request& request) { return request.client == &client; });
}

void Desk::ask(Client& client, Question question, Duration patient_until) {
  Request& request = requests_.emplace_back(Request{&client, std::move(question), patient_until});
  request.message.mutable_answer()->set_number(request.question.number());
}

uint64_t Desk::mark_of(const Client& client) const {
  uint64_t mark = client.puts.empty() ? journal_.latest() : client.puts.begin()->first;
  for (const Request& request : requests_) {
    if (request.client == &client) mark = std::min(mark, request.first_version);
  }
  return mark;
}

bool Desk::answer(const Outlook& outlook) {
  evictions_left_ = limits_.step;
  const bool was_evicting = evicting_ != nullptr;
  size_t work = 0;
  for (Request& request : requests_) {
    if (request.is_answered) continue;
    if (work >= limits_.step) return true;
    const int before = request.message.answer().statuses_size();
    request.is_answered = work_on(request, outlook);
    work += request.message.answer().statuses_size() - before;
  }
  return was_evicting || evicting_ != nullptr;
}

void Desk::send_answers() {
  requests_.remove_if([](const Request& request) {
    const Lender* const own = request.client->lender;
    const auto is_met = [&](const auto& entry) {
      const auto& [holder, orders] = entry;
      // The asker obeys what it was sent before it reads the answer.
      const bool is_own = own != nullptr && own->holder == holder;
      return (is_own ? holder->orders_sent : holder->orders_obeyed) >= orders;
    };
    const bool is_due = request.is_answered && std::ranges::all_of(request.awaited, is_met);
    if (is_due) request.client->connection->send(request.message);
    return is_due;
  });
}

bool Desk::work_on(Request& request, const Outlook& outlook) {
  const Question& question = request.question;
  proto::Answer& answer = *request.message.mutable_answer();
  // A put has waited for late lenders when it reserved, and does not a second time.
  const bool is_patient =
      outlook.now < request.patient_until && question.kind() != Question::COMMIT;
  if (request.client->has_joined && &request != evicting_ &&
      (outlook.is_rebuilding || (outlook.expects_records && is_patient))) {
    return false;
  }
  if (question.kind() == Question::STATS) {
    if (!catalog_.is_swept()) return false;
    *answer.mutable_stats() = counts_;
    answer.mutable_stats()->set_members(outlook.members);
    catalog_.report(*answer.mutable_stats());
    return true;
  }
  if (question.kind() == Question::COMMIT) {
    commit(request);
    return true;
  }
  if (answer.statuses().empty()) {
    if (question.kind() == Question::RESERVE && evicting_ != nullptr && evicting_ != &request) {
      return false;
    }
    catalog_.prefetch({question.keys().data(), static_cast<size_t>(question.keys_size())});
  }
  while (answer.statuses_size() < question.keys_size()) {
    if (!answer_key(request, answer.statuses_size(), outlook)) return false;
  }
  return true;
}

bool Desk::expects_holder_of(const Object& object, Duration now) const {
  return std::ranges::any_of(object.copies, [&](const Copy& copy) {
    return copy.holder->state == Holder::kAbsent && now < lenders_.at(copy.holder)->expected_until;
  });
}

bool Desk::answer_key(Request& request, int at, const Outlook& outlook) {
  const Question& question = request.question;
  const std::string& key = question.keys(at);
  Object* object = catalog_.find(key);
  if (object != nullptr && !Catalog::can_be_got(object)) {
    // When a cut heals, the first to be back must not be told that the others' objects are lost.
    if (&request != evicting_ && outlook.now < request.patient_until &&
        expects_holder_of(*object, outlook.now)) {
      return false;
    }
    object = nullptr;
  }
  switch (question.kind()) {
    case Question::RESERVE: return reserve(request, at, object, outlook);
    case Question::REMOVE:
      await_holders(request, object, 1);
      catalog_.remove(key);
      break;
    case Question::PIN:
      if (object != nullptr) catalog_.set_pinned(key, question.pinned());
      await_holders(request, object);
      break;
    default: look_up(request, object); return true;
  }
  add_result(request, object != nullptr ? XFER_OK : XFER_NOT_FOUND);
  return true;
}

void Desk::look_up(Request& request, Object* object) {
  const Question::Kind kind = request.question.kind();
  add_result(request, object != nullptr ? XFER_OK : XFER_NOT_FOUND, object);
  if (object != nullptr && kind != Question::LOOK_UP) add_places(request, *object);
  if (kind != Question::GET) return;
  if (object != nullptr) catalog_.use(*object);
  object != nullptr ? counts_.set_hits(counts_.hits() + 1)
                    : counts_.set_misses(counts_.misses() + 1);
}

std::optional<xfer_status> Desk::settle(Request& request, Journal::Outcome earlier,
                                        const Object* present) {
  if (earlier == Journal::Outcome::kForgotten) return kMayBeStored;
  if (earlier == Journal::Outcome::kSuperseded) return kStoredBefore;
  if (earlier != Journal::Outcome::kLatest || !Catalog::can_be_got(present)) return std::nullopt;
  await_holders(request, present);
  return kStoredBefore;
}

bool Desk::reserve(Request& request, int at, Object* present, const Outlook& outlook) {
  if (evicting_ != nullptr && evicting_ != &request) return false;
  evicting_ = nullptr;
  const Question& question = request.question;
  Client& client = *request.client;
  request.message.mutable_answer()->set_has_reserved(true);
  const auto call_of = [&](int key) {
    return key < question.calls_size() ? question.calls(key) : 0;
  };
  if (request.outcomes.empty()) {
    std::vector<Journal::Attempt> attempts;
    attempts.reserve(question.keys_size());
    for (int key = 0; key < question.keys_size(); ++key) {
      attempts.push_back({question.keys(key), call_of(key)});
    }
    request.outcomes = journal_.outcomes_of(attempts);
  }
  // A put that finds its key counts as a use. So does an upsert, whose old value thus goes last.
  if (present != nullptr) catalog_.use(*present);
  std::optional<xfer_status> status = settle(request, request.outcomes[at], present);
  if (!status && present != nullptr && !question.replaces()) status = XFER_EXISTS;
  if (!status && at >= question.sizes_size()) status = XFER_INVALID_ARGUMENT;
  if (status) {
    add_result(request, *status);
    return true;
  }

  auto [outcome, object] = catalog_.reserve(
      question.sizes(at), std::clamp<uint32_t>(question.replicas(), 1, kMaxReplicas),
      client.lender != nullptr ? client.lender->holder : nullptr, evictions_left_);
  if (outcome == Catalog::Reservation::kEvicting) {
    evicting_ = &request;
    return false;
  }
  if (outcome == Catalog::Reservation::kFull && outlook.expects_room &&
      outlook.now < request.patient_until) {
    return false;
  }
  if (outcome != Catalog::Reservation::kMade) {
    add_result(request, outcome == Catalog::Reservation::kBusy ? kBusy : XFER_STORE_FULL);
    return true;
  }
  object.is_pinned = question.pinned();
  add_result(request, XFER_OK, &object);
  add_places(request, object);
  // What lay there before must have lost its stamp.
  for (const Copy& copy : object.copies) {
    uint64_t& awaited = request.awaited[copy.holder];
    awaited = std::max(awaited, copy.holder->last_drop);
  }
  const uint64_t version = object.version;
  client.puts[version] = {question.keys(at), std::move(object), question.replaces(), call_of(at)};
  client.has_put = true;
  return true;
}

void Desk::commit(Request& request) {
  const Question& question = request.question;
  std::map<uint64_t, Client::Put>& puts = request.client->puts;
  const int count = std::min(question.versions_size(), question.outcomes_size());
  std::vector<Journal::Attempt> attempts(count);
  for (int at = 0; at < count; ++at) {
    if (const auto found = puts.find(question.versions(at)); found != puts.end()) {
      attempts[at] = {found->second.key, found->second.earlier_call};
      request.first_version = std::min(request.first_version, found->first);
    }
  }
  const std::vector<Journal::Outcome> earlier = journal_.outcomes_of(attempts);
  for (int at = 0; at < count; ++at) {
    const auto node = puts.extract(question.versions(at));
    if (node && question.outcomes(at) == Question::WRITTEN && !node.mapped().has_lost_holder) {
      add_result(request, commit_one(request, node.mapped(), earlier[at]));
      continue;
    }
    if (node) abandon(node.mapped().object, question.outcomes(at) == Question::IN_DOUBT);
    add_result(request, XFER_PEER_FAILED);
  }
}

xfer_status Desk::commit_one(Request& request, Client::Put& put, Journal::Outcome earlier) {
  const Object* const present = catalog_.find(put.key);
  std::optional<xfer_status> status = settle(request, earlier, present);
  if (!status && Catalog::can_be_got(present) && !put.replaces) status = XFER_EXISTS;
  if (status) {
    abandon(put.object, false);
    return *status;
  }
  const uint64_t call = put.earlier_call != 0 ? put.earlier_call : put.object.version;
  await_holders(request, present, 1);
  catalog_.commit(put.key, std::move(put.object), call);
  await_holders(request, catalog_.find(put.key));
  counts_.set_puts(counts_.puts() + 1);
  return XFER_OK;
}

void Desk::abandon(const Object& object, bool may_be_written) {
  for (const Copy& copy : object.copies) {
    if (!may_be_written) {
      copy.holder->release(copy.offset, object.bytes);
      continue;
    }
    Lender& lender = *lenders_.at(copy.holder);
    lender.suspects.push_back({copy.offset, object.bytes, lender.rounds_asked + 1});
    lender.needs_rekey = true;
  }
}

void Desk::await_holders(Request& request, const Object* object, uint64_t more) {
  if (object == nullptr) return;
  for (const Copy& copy : object->copies) {
    if (copy.holder->state != Holder::kPresent) continue;
    request.awaited[copy.holder] = copy.holder->orders_given() + more;
  }
}

void Desk::add_result(Request& request, xfer_status status, const Object* object) {
  proto::Answer& answer = *request.message.mutable_answer();
  answer.add_statuses(status);
  answer.add_sizes(object != nullptr ? object->bytes : 0);
  answer.add_versions(object != nullptr ? object->version : 0);
  answer.add_copies(0);
}

void Desk::add_places(Request& request, const Object& object) {
  proto::Answer& answer = *request.message.mutable_answer();
  const int before = answer.segments_size();
  for (const Copy& copy : object.copies) {
    if (copy.holder->state != Holder::kPresent) continue;
    const Lender& lender = *lenders_.at(copy.holder);
    answer.add_segments(lender.segment);
    answer.add_offsets(copy.offset);
    if (!request.client->known_segments.insert(lender.segment).second) continue;
    proto::ToMember message;
    message.mutable_segment()->set_number(lender.segment);
    message.mutable_segment()->set_handle(lender.handle);
    request.client->connection->send(message);
  }
  answer.set_copies(answer.copies_size() - 1, answer.segments_size() - before);
}

}  // namespace xfer::impl::store
