#include "store/store.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "net/hello.h"
#include "store/transfer_batch.h"

namespace xfer::impl::store {
namespace {

using proto::Query;
using Items = std::vector<BatchItem*>;

/// One key's part of a response.
struct Result {
  xfer_status status = XFER_OK;
  uint64_t bytes = 0;
  uint64_t version = 0;
  std::vector<TransferBatch::Location> locations;
};

std::vector<Result> results_of(const proto::Response& response, size_t keys) {
  const auto copies = std::reduce(response.copies().begin(), response.copies().end(), int64_t{0});
  for (const int size : {response.statuses_size(), response.sizes_size(), response.versions_size(),
                         response.copies_size()}) {
    if (std::cmp_not_equal(size, keys) || copies != response.segments_size() ||
        copies != response.offsets_size()) {
      fail(XFER_PEER_FAILED, "the directory sent a malformed answer");
    }
  }
  std::vector<Result> results;
  for (int at = 0, copy = 0; std::cmp_less(at, keys); ++at) {
    Result& result = results.emplace_back(
        Result{xfer_status{response.statuses(at)}, response.sizes(at), response.versions(at), {}});
    for (; result.locations.size() < response.copies(at); ++copy) {
      result.locations.push_back({response.segments(copy), response.offsets(copy)});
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

/// Hides revoked handles and writes in doubt, which are internal to the store.
Error as_store_error(const Error& error) {
  if (error.status() == XFER_REVOKED) return {XFER_PEER_FAILED, error.what()};
  return error.status() == XFER_IN_DOUBT
             ? Error(XFER_TIMED_OUT, "the member that was to hold it is silent")
             : error;
}

bool failed_transiently(const BatchItem& item) {
  return item.failure &&
         (item.failure->status() == XFER_PEER_FAILED || item.failure->status() == XFER_TIMED_OUT);
}

uint64_t bytes_in(const BatchItem& item) {
  uint64_t total = 0;
  for (const BufferView& span : item.spans) total += span.bytes;
  return total;
}

Query with_keys(Query query, const Items& items) {
  for (const BatchItem* const item : items) query.add_keys(item->key.data(), item->key.size());
  return query;
}

/// Passes the items with valid keys to `attempt`, one message's worth at a time. `attempt` returns
/// the items to retry, whose failure may be transient: a holder has died or changed its handle, or
/// a writer was faster.
template <class Attempt>
void try_all(std::span<BatchItem> items, DirectoryClient& client, Attempt attempt) {
  Items valid;
  for (BatchItem& item : items) {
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
    RetryBudget retry_budget(client.lease(), Clock::now());
    for (int number = 0;; ++number) {
      const size_t tried = left.size();
      const std::optional<DirectoryClient::Term> term = client.term();
      left = attempt(left, number);
      if (left.empty()) break;
      retry_budget.spend(Clock::now(), !term || client.term() != term);
      if (left.size() < tried) {
        retry_budget.renew();
        continue;
      }
      if (retry_budget.is_over()) break;
      caller::check_interrupt();
      std::this_thread::sleep_for(std::chrono::microseconds(50 << std::min(number, 10)));
    }
  }
}

/// One attempt at a batch of puts. The constructor reserves, and finish() writes and commits.
class PutAttempt {
 public:
  PutAttempt(DirectoryClient& client, const Items& items, const PutOptions& options)
      : client_(client) {
    Query query = with_keys({}, items);
    query.set_kind(Query::RESERVE);
    query.set_replicas(options.replicas);
    query.set_pinned(options.is_pinned);
    query.set_replaces(options.replaces);
    for (BatchItem* const item : items) {
      query.add_sizes(item->bytes = bytes_in(*item));
      query.add_calls(item->call);
    }
    const DirectoryClient::TermResponse reply = client.rpc(query);
    term_ = reply.term;
    auto item = items.begin();
    for (Result& result : results_of(reply.response, items.size())) {
      (*item)->failure = result.status == XFER_STORE_FULL || result.status == kBusy
                             ? store_full((*item)->bytes, options.replicas)
                             : failure_for(result.status);
      if (result.status == kBusy || failed_transiently(**item)) again_.push_back(*item);
      if (result.status == XFER_OK) reserved_.emplace_back(*item, std::move(result));
      ++item;
    }
  }

  /// Returns the items to retry.
  Items finish() {
    if (reserved_.empty()) return again_;
    Query commit;
    commit.set_kind(Query::COMMIT);
    for (const auto& [item, result] : reserved_) commit.add_versions(result.version);
    try {
      write(commit);
    } catch (...) {
      commit.mutable_outcomes()->Clear();
      commit.mutable_outcomes()->Resize(commit.versions_size(), Query::IN_DOUBT);
      client_.post_within(term_, commit);
      throw;
    }
    const std::optional<proto::Response> response = client_.rpc_within(term_, commit);
    const auto results = response ? results_of(*response, reserved_.size()) : std::vector<Result>();
    for (size_t at = 0; at < reserved_.size(); ++at) {
      BatchItem& item = *reserved_[at].first;
      const xfer_status status = response ? results[at].status : XFER_PEER_FAILED;
      if (!item.failure) {
        item.failure = failure_for(status);
        if (item.call == 0) item.call = reserved_[at].second.version;
      }
      if (failed_transiently(item)) again_.push_back(&item);
    }
    return again_;
  }

 private:
  void write(Query& commit) {
    TransferBatch transfers(client_, term_, true);
    for (const auto& [item, result] : reserved_) {
      for (const TransferBatch::Location& location : result.locations) {
        transfers.add(location, result.version, item->spans, item->bytes);
      }
    }
    transfers.run();
    size_t copy = 0;
    for (const auto& [item, result] : reserved_) {
      Query::Outcome outcome = Query::WRITTEN;
      for (const size_t end = copy + result.locations.size(); copy < end; ++copy) {
        const std::optional<Error> failure = transfers.failure(copy);
        if (!failure) continue;
        const bool is_in_doubt = failure->status() == XFER_IN_DOUBT;
        outcome = std::max(outcome, is_in_doubt ? Query::IN_DOUBT : Query::FAILED);
        item->failure = as_store_error(*failure);
      }
      commit.add_outcomes(outcome);
    }
  }

  DirectoryClient& client_;
  DirectoryClient::Term term_ = 0;
  std::vector<std::pair<BatchItem*, Result>> reserved_;
  Items again_;
};

/// Returns the items to retry. The next attempt reads another replica of each.
Items attempt_get(DirectoryClient& client, const Items& items, int number) {
  Query query = with_keys({}, items);
  query.set_kind(number == 0 ? Query::GET : Query::GET_AGAIN);
  const DirectoryClient::TermResponse reply = client.rpc(query);
  TransferBatch transfers(client, reply.term, false);
  Items reading;
  auto next = items.begin();
  for (Result& result : results_of(reply.response, items.size())) {
    BatchItem& item = **next++;
    item.bytes = result.bytes;
    item.failure = failure_for(result.locations.empty() ? XFER_NOT_FOUND : result.status);
    if (const uint64_t room = bytes_in(item); !item.failure && room < item.bytes) {
      item.failure.emplace(XFER_BUFFER_TOO_SMALL,
                           fmt::format("it has {} bytes, and the buffer {}", item.bytes, room));
    }
    if (item.failure) continue;
    if (result.locations.size() > 1) {
      std::ranges::partition(result.locations, [&](const TransferBatch::Location& location) {
        return client.is_own(location.segment);
      });
    }
    transfers.add(result.locations[number % result.locations.size()], result.version, item.spans,
                  item.bytes);
    reading.push_back(&item);
  }
  transfers.run();
  Items again;
  for (size_t copy = 0; copy < reading.size(); ++copy) {
    const std::optional<Error> failure = transfers.failure(copy);
    if (!failure) continue;
    reading[copy]->failure = as_store_error(*failure);
    if (failed_transiently(*reading[copy])) again.push_back(reading[copy]);
  }
  return again;
}

}  // namespace

Store::Store(const Settings& settings, std::string_view address,
             const xfer_store_options& options) {
  DirectoryClient::Setup setup{settings, parse_listen_address(address, kDefaultStorePort),
                               options.segment_size,
                               options.listen == nullptr ? "" : options.listen};
  setup.settings.staging_size = options.local_buffer;
  if (options.serve != 0) {
    directory_ = std::make_unique<DirectoryServer>(setup.directory, settings);
    setup.directory = directory_->host_port();
    setup.is_colocated = true;
  } else if (setup.directory.port == 0) {
    fail(XFER_INVALID_ARGUMENT, "only a member that serves the directory can leave its port open");
  }
  address_ = setup.directory.text();
  client_ = std::make_unique<DirectoryClient>(std::move(setup));
}

void Store::put(std::span<BatchItem> items, const PutOptions& options) {
  if (options.replicas < 1 || options.replicas > kMaxReplicas) {
    fail(XFER_INVALID_ARGUMENT, "replicas is {}; choose 1 to {}", options.replicas, kMaxReplicas);
  }
  try_all(items, *client_, [&](const Items& some, int /*number*/) {
    return PutAttempt(*client_, some, options).finish();
  });
}

void Store::get(std::span<BatchItem> items) {
  try_all(items, *client_,
          [&](const Items& some, int number) { return attempt_get(*client_, some, number); });
}

void Store::query_each(std::span<BatchItem> items, const Query& query) {
  try_all(items, *client_, [&](const Items& some, int /*number*/) {
    Items again;
    auto next = some.begin();
    for (const Result& result :
         results_of(client_->rpc(with_keys(query, some)).response, some.size())) {
      BatchItem& item = **next++;
      item.bytes = result.bytes;
      item.failure = failure_for(result.status);
      if (failed_transiently(item)) again.push_back(&item);
    }
    return again;
  });
}

void Store::look_up(std::span<BatchItem> items) { query_each(items, {}); }

void Store::remove(std::span<BatchItem> items) {
  Query query;
  query.set_kind(Query::REMOVE);
  query_each(items, query);
}

void Store::set_pinned(std::span<BatchItem> items, bool is_pinned) {
  Query query;
  query.set_kind(Query::PIN);
  query.set_pinned(is_pinned);
  query_each(items, query);
}

proto::Stats Store::stats() {
  Query query;
  query.set_kind(Query::STATS);
  return client_->rpc(query).response.stats();
}

proto::Stats fetch_stats(std::string_view address, const Settings& settings) {
  const std::vector<Address> addresses = resolve(parse_listen_address(address, kDefaultStorePort));
  proto::ToDirectory query;
  query.mutable_query()->set_kind(Query::STATS);
  proto::ToMember reply;
  EventLoop loop;
  loop.start();
  connect_with_hello(
      loop, addresses, credentials_for(addresses.front(), settings),
      [&](const MessageSocket&) { return query.SerializeAsString(); },
      Clock::now() + settings.heartbeat_timeout,
      [&](std::unique_ptr<MessageSocket> /*connection*/, const std::string& bytes) {
        if (!reply.ParseFromString(bytes)) fail(XFER_PEER_FAILED, "a malformed answer");
      });
  return reply.response().stats();
}

}  // namespace xfer::impl::store
