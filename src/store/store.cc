#include "store/store.h"

#include <algorithm>
#include <thread>

#include "config/job_file.h"
#include "net/hello.h"
#include "store/member/reserved_writes.h"

namespace xfer::impl::store {
namespace {

using proto::Query;
using Items = std::vector<BatchItem*>;

Error store_full(uint64_t bytes, uint32_t replicas) {
  return {XFER_STORE_FULL,
          fmt::format(
              "the store is full: {} room for {}, even by evicting all that is neither pinned nor "
              "being put",
              replicas == 1 ? "no member has" : fmt::format("fewer than {} members have", replicas),
              format_size(bytes))};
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

/// Reserves, writes and commits. Returns the items to retry.
Items attempt_put(DirectoryClient& client, const Items& items, const PutOptions& options) {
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
  Items again;
  Items reserved;
  std::vector<ReservedWrite> writes;
  auto next = items.begin();
  for (Result& result : results_of(reply.response, items.size())) {
    BatchItem& item = **next++;
    item.failure = result.status == XFER_STORE_FULL || result.status == kBusy
                       ? store_full(item.bytes, options.replicas)
                       : failure_for(result.status);
    if (result.status == kBusy || failed_transiently(item)) again.push_back(&item);
    if (result.status != XFER_OK) continue;
    result.bytes = item.bytes;
    reserved.push_back(&item);
    writes.push_back({std::move(result), item.spans});
  }

  write_and_commit(client, reply.term, writes);
  for (size_t at = 0; at < writes.size(); ++at) {
    BatchItem& item = *reserved[at];
    item.failure = std::move(writes[at].failure);
    if (writes[at].is_written && item.call == 0) item.call = writes[at].reservation.version;
    if (failed_transiently(item)) again.push_back(&item);
  }
  return again;
}

/// Returns the items to retry. The next attempt reads another replica of each.
Items attempt_get(DirectoryClient& client, const Items& items, int number,
                  const std::function<void(BatchItem&)>& allocate) {
  Query query = with_keys({}, items);
  query.set_kind(number == 0 ? Query::GET : Query::GET_AGAIN);
  const DirectoryClient::TermResponse reply = client.rpc(query);
  TransferBatch transfers(client, reply.term, false);
  Items again;
  Items reading;
  auto next = items.begin();
  for (Result& result : results_of(reply.response, items.size())) {
    BatchItem& item = **next++;
    item.bytes = result.bytes;
    item.failure = failure_for(result.locations.empty() ? XFER_NOT_FOUND : result.status);
    if (allocate && !item.failure) allocate(item);
    if (const uint64_t room = bytes_in(item); !item.failure && room < item.bytes) {
      item.failure.emplace(XFER_BUFFER_TOO_SMALL,
                           fmt::format("it has {} bytes, and the buffer {}", item.bytes, room));
    }
    if (failed_transiently(item)) again.push_back(&item);
    if (item.failure) continue;
    if (result.locations.size() > 1) {
      std::ranges::partition(result.locations, [&](const TransferBatch::Location& location) {
        return client.is_own(location.segment);
      });
    }
    transfers.add(result.locations[number % result.locations.size()], item.spans, item.bytes);
    reading.push_back(&item);
  }
  transfers.run();
  for (size_t copy = 0; copy < reading.size(); ++copy) {
    const std::optional<Error> failure = transfers.failure(copy);
    if (!failure) continue;
    reading[copy]->failure = as_store_error(*failure);
    if (failed_transiently(*reading[copy])) again.push_back(reading[copy]);
  }
  return again;
}

}  // namespace

Store::Store(const Settings& settings, std::string_view address, const xfer_store_options& options)
    : tracer_(AccessTracer::of_this_process(settings)) {
  DirectoryClient::Setup setup{settings, parse_listen_address(address, kDefaultStorePort),
                               options.segment_size,
                               options.listen == nullptr ? "" : options.listen};
  setup.settings.staging_size = options.local_buffer;
  setup.on_replicate = [this] { replicator_.request(); };
  if (options.serve != 0) {
    directory_ = std::make_unique<DirectoryServer>(setup.directory, settings);
    setup.directory = directory_->host_port();
    setup.is_colocated = true;
  } else if (setup.directory.port == 0) {
    fail(XFER_INVALID_ARGUMENT, "only a member that serves the directory can leave its port open");
  }
  address_ = setup.directory.text();
  client_ = std::make_unique<DirectoryClient>(std::move(setup));
  replicator_.start(*client_);
}

Store::~Store() {
  puts_.finish();
  gets_.finish();
  replicator_.finish();
}

template <class Attempt>
void Store::run(std::string_view name, std::span<BatchItem> items, Attempt attempt) {
  AccessTracer::StoreCall traced(tracer_.get(), name);
  try_all(items, *client_, attempt);
  if (!tracer_) return;
  for (const BatchItem& item : items) {
    traced.add_key(item.failure || item.spans.empty() ? 0 : item.bytes, item.failure.has_value());
  }
}

void Store::put(std::span<BatchItem> items, const PutOptions& options) {
  run(options.replaces ? "store_upsert" : "store_put", items,
      [&](const Items& some, int /*number*/) { return attempt_put(*client_, some, options); });
}

void Store::get(std::span<BatchItem> items, const std::function<void(BatchItem&)>& allocate) {
  run("store_get", items,
      [&](const Items& some, int number) { return attempt_get(*client_, some, number, allocate); });
}

void Store::query_each(std::string_view name, std::span<BatchItem> items, const Query& query) {
  run(name, items, [&](const Items& some, int /*number*/) {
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

void Store::look_up(std::span<BatchItem> items) { query_each("store_look_up", items, {}); }

void Store::remove(std::span<BatchItem> items) {
  Query query;
  query.set_kind(Query::REMOVE);
  query_each("store_remove", items, query);
}

void Store::set_pinned(std::span<BatchItem> items, bool is_pinned) {
  Query query;
  query.set_kind(Query::PIN);
  query.set_pinned(is_pinned);
  query_each("store_set_pinned", items, query);
}

void Store::scan(Query::Kind kind, std::string_view prefix,
                 const std::function<void(const proto::Response&)>& take_page) {
  if (prefix.size() > XFER_MAX_KEY) {
    fail(XFER_KEY_TOO_LONG, "the prefix is longer than {} bytes", XFER_MAX_KEY);
  }
  Query query;
  query.set_kind(kind);
  query.set_prefix(prefix.data(), prefix.size());
  AccessTracer::StoreCall traced(tracer_.get(),
                                 kind == Query::LIST ? "store_list" : "store_remove_prefix");
  for (bool has_more = true; has_more;) {
    const proto::Response response = client_->rpc(query).response;
    take_page(response);
    for (int left = response.keys_size(); left > 0; --left) traced.add_key(0, false);
    has_more = response.has_more();
    *query.mutable_cursor() = response.cursor();
  }
}

void Store::list(std::string_view prefix, const std::function<void(std::string_view)>& visit) {
  scan(Query::LIST, prefix, [&](const proto::Response& page) {
    for (const std::string& key : page.keys()) visit(key);
  });
}

uint64_t Store::remove_prefix(std::string_view prefix) {
  uint64_t removed = 0;
  scan(Query::LIST_TO_REMOVE, prefix, [&](const proto::Response& page) {
    std::vector<BatchItem> items;
    for (const std::string& key : page.keys()) items.push_back({key});
    if (!items.empty()) remove(items);
    for (const BatchItem& item : items) {
      if (item.failure && item.failure->status() != XFER_NOT_FOUND) throw Error(*item.failure);
      if (!item.failure) ++removed;
    }
  });
  return removed;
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
