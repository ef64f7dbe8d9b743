#include "store/store.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "bootstrap/greeting.h"
#include "store/haul.h"

namespace xfer::impl::store {
namespace {

using proto::Question;
using Items = std::vector<Item*>;

/// One key's part of an answer.
struct Result {
  xfer_status status = XFER_OK;
  uint64_t bytes = 0;
  uint64_t version = 0;
  std::vector<Haul::Place> places;
};

std::vector<Result> results_of(const proto::Answer& answer, size_t keys) {
  const auto copies = std::reduce(answer.copies().begin(), answer.copies().end(), int64_t{0});
  for (const int size : {answer.statuses_size(), answer.sizes_size(), answer.versions_size(),
                         answer.copies_size()}) {
    if (std::cmp_not_equal(size, keys) || copies != answer.segments_size() ||
        copies != answer.offsets_size()) {
      fail(XFER_PEER_FAILED, "the directory sent a malformed answer");
    }
  }
  std::vector<Result> results;
  for (int at = 0, copy = 0; std::cmp_less(at, keys); ++at) {
    Result& result = results.emplace_back(
        Result{xfer_status{answer.statuses(at)}, answer.sizes(at), answer.versions(at), {}});
    for (; result.places.size() < answer.copies(at); ++copy) {
      result.places.push_back({answer.segments(copy), answer.offsets(copy)});
    }
  }
  return results;
}

std::optional<Error> failure_for(xfer_status status) {
  if (status == XFER_OK || status == kStoredBefore) return std::nullopt;
  if (status == kMayBeStored) {
    return Error(XFER_IN_DOUBT,
                 "the directory's answer was lost, and it no longer knows whether it was stored");
  }
  if (status == XFER_NOT_FOUND) return Error(status, "there is no such object");
  if (status == XFER_EXISTS) return Error(status, "it exists, and keeps its old value");
  return Error(XFER_PEER_FAILED, "a member that was to hold it, or the directory, is out of reach");
}

Error store_full(uint64_t bytes, uint32_t replicas) {
  return {XFER_STORE_FULL,
          fmt::format(
              "the store is full: {} room for {}, even by evicting all that is neither pinned nor "
              "being put",
              replicas == 1 ? "no member has" : fmt::format("fewer than {} members have", replicas),
              format_size(bytes))};
}

/// Handles and doubts are the store's own business.
Error as_store_error(const Error& error) {
  if (error.status() == XFER_REVOKED) return {XFER_PEER_FAILED, error.what()};
  return error.status() == XFER_IN_DOUBT
             ? Error(XFER_TIMED_OUT, "the member that was to hold it is silent")
             : error;
}

bool may_pass(const Item& item) {
  return item.failure &&
         (item.failure->status() == XFER_PEER_FAILED || item.failure->status() == XFER_TIMED_OUT);
}

uint64_t bytes_in(const Item& item) {
  uint64_t total = 0;
  for (const Buffer& span : item.spans) total += span.bytes;
  return total;
}

Question with_keys(Question question, const Items& items) {
  for (const Item* const item : items) question.add_keys(item->key.data(), item->key.size());
  return question;
}

/// Gives `attempt` the items whose keys are valid, a message's worth at a time. It returns those
/// that have failed in a way that may pass: a holder has died or changed its handle, or a writer
/// was faster.
template <class Attempt>
void try_all(std::span<Item> items, Membership& membership, Attempt attempt) {
  Items valid;
  for (Item& item : items) {
    if (item.key.empty()) item.failure.emplace(XFER_INVALID_ARGUMENT, "the key is empty");
    if (item.key.size() > XFER_MAX_KEY) {
      item.failure.emplace(XFER_KEY_TOO_LONG,
                           fmt::format("the key is longer than {} bytes", XFER_MAX_KEY));
    }
    if (!item.failure) valid.push_back(&item);
  }
  for (auto first = valid.begin(); first != valid.end();) {
    const auto last = first + std::min<ptrdiff_t>(valid.end() - first, kMaxKeysInMessage);
    Items left(std::exchange(first, last), last);
    Patience patience(membership.lease(), Clock::now());
    for (int number = 0;; ++number) {
      const size_t tried = left.size();
      const std::optional<Membership::Term> term = membership.term();
      left = attempt(left, number);
      if (left.empty()) break;
      patience.spend(Clock::now(), !term || membership.term() != term);
      if (left.size() < tried) {
        patience.renew();
        continue;
      }
      if (patience.is_over()) break;
      caller::check_interrupt();
      std::this_thread::sleep_for(std::chrono::microseconds(50 << std::min(number, 10)));
    }
  }
}

class PutAttempt {
 public:
  PutAttempt(Membership& membership, const Items& items, const PutOptions& options)
      : membership_(membership) {
    Question question = with_keys({}, items);
    question.set_kind(Question::RESERVE);
    question.set_replicas(options.replicas);
    question.set_pinned(options.is_pinned);
    question.set_replaces(options.replaces);
    for (Item* const item : items) {
      question.add_sizes(item->bytes = bytes_in(*item));
      question.add_calls(item->call);
    }
    const Membership::Heard heard = membership.ask(question);
    term_ = heard.term;
    auto item = items.begin();
    for (Result& result : results_of(heard.answer, items.size())) {
      (*item)->failure = result.status == XFER_STORE_FULL || result.status == kBusy
                             ? store_full((*item)->bytes, options.replicas)
                             : failure_for(result.status);
      if (result.status == kBusy || may_pass(**item)) again_.push_back(*item);
      if (result.status == XFER_OK) reserved_.emplace_back(*item, std::move(result));
      ++item;
    }
  }

  /// Returns those to be tried again.
  Items finish(bool is_retry) {
    if (reserved_.empty()) return again_;
    Question commit;
    commit.set_kind(Question::COMMIT);
    for (const auto& [item, result] : reserved_) commit.add_versions(result.version);
    try {
      write(commit, is_retry);
    } catch (...) {
      commit.mutable_outcomes()->Clear();
      commit.mutable_outcomes()->Resize(commit.versions_size(), Question::IN_DOUBT);
      membership_.tell_within(term_, commit);
      throw;
    }
    const std::optional<proto::Answer> answer = membership_.ask_within(term_, commit);
    const auto results = answer ? results_of(*answer, reserved_.size()) : std::vector<Result>();
    for (size_t at = 0; at < reserved_.size(); ++at) {
      Item& item = *reserved_[at].first;
      const xfer_status status = answer ? results[at].status : XFER_PEER_FAILED;
      if (!item.failure) {
        item.failure = failure_for(status);
        if (item.call == 0) item.call = reserved_[at].second.version;
      }
      if (may_pass(item)) again_.push_back(&item);
    }
    return again_;
  }

 private:
  void write(Question& commit, bool is_retry) {
    Haul haul(membership_, term_, true);
    for (const auto& [item, result] : reserved_) {
      for (const Haul::Place& place : result.places) {
        haul.add(place, result.version, item->spans, item->bytes);
      }
    }
    haul.run(is_retry);
    size_t copy = 0;
    for (const auto& [item, result] : reserved_) {
      Question::Outcome outcome = Question::WRITTEN;
      for (const size_t end = copy + result.places.size(); copy < end; ++copy) {
        const std::optional<Error> failure = haul.failure(copy);
        if (!failure) continue;
        const bool is_in_doubt = failure->status() == XFER_IN_DOUBT;
        outcome = std::max(outcome, is_in_doubt ? Question::IN_DOUBT : Question::FAILED);
        item->failure = as_store_error(*failure);
      }
      commit.add_outcomes(outcome);
    }
  }

  Membership& membership_;
  Membership::Term term_ = 0;
  std::vector<std::pair<Item*, Result>> reserved_;
  Items again_;
};

/// Returns those to be tried again, which then take another of their copies.
Items attempt_get(Membership& membership, const Items& items, int number) {
  Question question = with_keys({}, items);
  question.set_kind(number == 0 ? Question::GET : Question::GET_AGAIN);
  const Membership::Heard heard = membership.ask(question);
  Haul haul(membership, heard.term, false);
  Items reading;
  auto next = items.begin();
  for (Result& result : results_of(heard.answer, items.size())) {
    Item& item = **next++;
    item.bytes = result.bytes;
    item.failure = failure_for(result.places.empty() ? XFER_NOT_FOUND : result.status);
    if (const uint64_t room = bytes_in(item); !item.failure && room < item.bytes) {
      item.failure.emplace(XFER_BUFFER_TOO_SMALL,
                           fmt::format("it has {} bytes, and the buffer {}", item.bytes, room));
    }
    if (item.failure) continue;
    if (result.places.size() > 1) {
      std::ranges::partition(result.places, [&](const Haul::Place& place) {
        return membership.is_own(place.segment);
      });
    }
    haul.add(result.places[number % result.places.size()], result.version, item.spans, item.bytes);
    reading.push_back(&item);
  }
  haul.run(number > 0);
  Items again;
  for (size_t copy = 0; copy < reading.size(); ++copy) {
    const std::optional<Error> failure = haul.failure(copy);
    if (!failure) continue;
    reading[copy]->failure = as_store_error(*failure);
    if (may_pass(*reading[copy])) again.push_back(reading[copy]);
  }
  return again;
}

}  // namespace

Store::Store(const Settings& settings, std::string_view address,
             const xfer_store_options& options) {
  Membership::Setup setup{settings, parse_listening_place(address, kDefaultStorePort),
                          options.segment_size, options.listen == nullptr ? "" : options.listen};
  setup.settings.staging_size = options.local_buffer;
  if (options.serve != 0) {
    directory_ = std::make_unique<Directory>(setup.directory, settings);
    setup.directory = directory_->place();
    setup.is_colocated = true;
  } else if (setup.directory.port == 0) {
    fail(XFER_INVALID_ARGUMENT, "only a member that serves the directory can leave its port open");
  }
  address_ = setup.directory.text();
  membership_ = std::make_unique<Membership>(std::move(setup));
}

void Store::put(std::span<Item> items, const PutOptions& options) {
  if (options.replicas < 1 || options.replicas > kMaxReplicas) {
    fail(XFER_INVALID_ARGUMENT, "replicas is {}; choose 1 to {}", options.replicas, kMaxReplicas);
  }
  try_all(items, *membership_, [&](const Items& some, int number) {
    return PutAttempt(*membership_, some, options).finish(number > 0);
  });
}

void Store::get(std::span<Item> items) {
  try_all(items, *membership_,
          [&](const Items& some, int number) { return attempt_get(*membership_, some, number); });
}

void Store::ask_of_each(std::span<Item> items, const Question& question) {
  try_all(items, *membership_, [&](const Items& some, int /*number*/) {
    Items again;
    auto next = some.begin();
    for (const Result& result :
         results_of(membership_->ask(with_keys(question, some)).answer, some.size())) {
      Item& item = **next++;
      item.bytes = result.bytes;
      item.failure = failure_for(result.status);
      if (may_pass(item)) again.push_back(&item);
    }
    return again;
  });
}

void Store::look_up(std::span<Item> items) { ask_of_each(items, {}); }

void Store::remove(std::span<Item> items) {
  Question question;
  question.set_kind(Question::REMOVE);
  ask_of_each(items, question);
}

void Store::set_pinned(std::span<Item> items, bool is_pinned) {
  Question question;
  question.set_kind(Question::PIN);
  question.set_pinned(is_pinned);
  ask_of_each(items, question);
}

proto::Stats Store::stats() {
  Question question;
  question.set_kind(Question::STATS);
  return membership_->ask(question).answer.stats();
}

proto::Stats fetch_stats(std::string_view address, const Settings& settings) {
  const std::vector<Address> addresses = resolve(parse_listening_place(address, kDefaultStorePort));
  proto::ToDirectory question;
  question.mutable_question()->set_kind(Question::STATS);
  proto::ToMember reply;
  EventLoop loop;
  loop.start("xfer-store");
  greet(
      loop, addresses, credentials_for(addresses.front(), settings),
      [&](const Connection&) { return question.SerializeAsString(); },
      Clock::now() + settings.heartbeat_timeout,
      [&](std::unique_ptr<Connection> /*connection*/, const std::string& bytes) {
        if (!reply.ParseFromString(bytes)) fail(XFER_PEER_FAILED, "a malformed answer");
      });
  return reply.answer().stats();
}

}  // namespace xfer::impl::store
