#pragma once

// A member's calls on the simulated store, step for step as in store.cc, and checks of the results.

#include <set>
#include <string>

#include "simulator/store_network.h"

namespace xfer::test {

/// The arguments, progress and result of one call.
struct StoreCall {
  enum Kind : uint8_t { kGet, kPut, kUpsert, kRemove, kPin, kRemovePrefix };

  bool is_write() const { return kind == kPut || kind == kUpsert; }
  bool is_removal() const { return kind == kRemove || kind == kRemovePrefix; }

  Member* member = nullptr;
  Kind kind = kGet;
  std::string key;
  uint64_t bytes = 0;
  uint32_t replicas = 1;
  bool is_pinned = false;
  std::function<void(StoreCall&)> on_end;

  Time started_at;
  Time advanced_at;  ///< When a removal by prefix last had a page listed.
  std::optional<Time> ended_at;
  xfer_status status = XFER_OK;

  // For a put:
  std::set<uint64_t> versions;  ///< One for each attempt that reserved space.
  uint64_t first_commit = 0;
  std::optional<Time> seen_at;   ///< When a call first returned that proved it was stored.
  std::vector<Member*> holders;  ///< The members that had its record when it ended.

  int attempts = 0;
  int term = 0;  ///< The term in which the latest attempt began, or 0 if the member was not joined.
  store::RetryBudget retry_budget{kLease, {}};
};

/// Runs calls, and checks each value that is read against the history of all calls.
class StoreCalls {
 public:
  explicit StoreCalls(StoreNetwork& network);

  void start(StoreCall call);
  const std::deque<StoreCall>& all() const { return calls_; }

  /// Whether the key may validly have no value, once every call that will ever end has ended.
  bool may_be_missing(const std::string& key) const;

 private:
  using Response = store::proto::Response;

  /// One round of a member's Replicator.
  void replicate(Member& member);
  void write_replica(Member& member, const Response& response, int at);
  void attempt(StoreCall& call);
  /// Lists a page of the keys that start with the call's, and removes the call's key if it is
  /// there.
  void remove_prefix(StoreCall& call, const store::proto::Cursor& cursor);
  void retry(StoreCall& call, xfer_status status);
  void end(StoreCall& call, xfer_status status);
  void write(StoreCall& call, const Response& response);
  void commit(StoreCall& call, int term, uint64_t version, store::proto::Query::Outcome outcome);
  void read(StoreCall& call, const Response& response);
  /// Runs `access` at the holder if the handle is still valid then, and passes `on_end` the status.
  void transfer(Member& caller, uint64_t segment, const std::function<void(Member&)>& access,
                const std::function<void(xfer_status)>& on_end);
  void check_value(const StoreCall& get, std::span<const uint64_t> lines);

  StoreNetwork& network_;
  std::deque<StoreCall> calls_;
};

}  // namespace xfer::test
