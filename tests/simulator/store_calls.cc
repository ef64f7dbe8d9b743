#include "simulator/store_calls.h"

#include <gtest/gtest.h>

namespace xfer::test {
namespace {

using namespace std::chrono_literals;
using store::kHeaderBytes;
using store::proto::Query;

constexpr Duration kStall = store::stall_time(kLease);

uint64_t lines_of(uint64_t bytes) { return (store::footprint(bytes) / kHeaderBytes) - 1; }

/// Each line of a value holds the address of the call that put it.
uint64_t value_of(const StoreCall& call) { return reinterpret_cast<uintptr_t>(&call); }

Query::Outcome outcome_of(xfer_status status) {
  if (status == XFER_OK) return Query::WRITTEN;
  return status == XFER_IN_DOUBT ? Query::IN_DOUBT : Query::FAILED;
}

bool has_changed_key(const StoreCall& call) {
  return call.ended_at && (call.is_removal() || (call.is_write() && call.status == XFER_OK));
}

}  // namespace

StoreCalls::StoreCalls(StoreNetwork& network) : network_(network) {
  network.on_replicate = [this](Member& member) { replicate(member); };
}

void StoreCalls::replicate(Member& member) {
  Query query;
  query.set_kind(Query::REPLICATE);
  member.ask(query, [this, &member](const Response* response) {
    for (int at = 0; response != nullptr && at < response->statuses_size(); ++at) {
      if (response->statuses(at) == XFER_OK) write_replica(member, *response, at);
    }
  });
}

void StoreCalls::write_replica(Member& member, const Response& response, int at) {
  // The source is read as late as possible, so it may have been dropped or moved by then.
  const auto land = [&member, response, at](Member& holder) {
    const uint64_t first = response.offsets(at) / kHeaderBytes;
    for (uint64_t line = 1; line <= lines_of(response.sizes(at)); ++line) {
      holder.lines.at(first + line) = member.lines.at((response.sources(at) / kHeaderBytes) + line);
    }
    holder.lines.at(first) = store::version_tag_of(response.generations(at));
  };
  transfer(member, response.segments(at), land,
           [&member, term = member.term, version = response.versions(at)](xfer_status status) {
             if (!member.is_joined || member.term != term) return;
             Query query;
             query.set_kind(Query::COMMIT);
             query.add_versions(version);
             query.add_outcomes(outcome_of(status));
             member.ask(query, [](const Response* /*response*/) {});
           });
}

void StoreCalls::remove_prefix(StoreCall& call, const store::proto::Cursor& cursor) {
  Query query;
  query.set_kind(Query::LIST_TO_REMOVE);
  query.set_prefix(call.key);
  *query.mutable_cursor() = cursor;
  call.member->ask(query, [this, &call, cursor](const Response* page) {
    if (page != nullptr) call.advanced_at = network_.now();
    if (page == nullptr) {
      remove_prefix(call, cursor);
    } else if (std::ranges::count(page->keys(), call.key) > 0) {
      Query removal;
      removal.set_kind(Query::REMOVE);
      removal.add_keys(call.key);
      call.member->ask(removal, [this, &call, cursor, next = page->cursor(),
                                 has_more = page->has_more()](const Response* response) {
        if (response == nullptr) {
          remove_prefix(call, cursor);
        } else {
          has_more ? remove_prefix(call, next) : end(call, XFER_OK);
        }
      });
    } else {
      page->has_more() ? remove_prefix(call, page->cursor()) : end(call, XFER_OK);
    }
  });
}

void StoreCalls::start(StoreCall call) {
  call.started_at = network_.now();
  call.retry_budget = {kLease, call.started_at};
  StoreCall& started = calls_.emplace_back(std::move(call));
  started.kind == StoreCall::kRemovePrefix ? remove_prefix(started, {}) : attempt(started);
}

void StoreCalls::attempt(StoreCall& call) {
  call.term = call.member->is_joined ? call.member->term : 0;
  constexpr std::array kKinds = {Query::GET, Query::RESERVE, Query::RESERVE, Query::REMOVE,
                                 Query::PIN};
  Query query;
  query.set_kind(kKinds.at(call.kind));
  query.add_keys(call.key);
  query.add_sizes(call.bytes);
  query.add_calls(call.first_commit);
  query.set_replicas(call.replicas);
  query.set_pinned(call.is_pinned);
  query.set_replaces(call.kind == StoreCall::kUpsert);
  call.member->ask(query, [this, &call](const Response* response) {
    if (response == nullptr) {
      attempt(call);
      return;
    }
    const xfer_status status{response->statuses(0)};
    if (status == store::kBusy || status == XFER_PEER_FAILED) {
      retry(call, status);
    } else if (status == XFER_OK && call.is_write()) {
      write(call, *response);
    } else if (status == XFER_OK && call.kind == StoreCall::kGet) {
      read(call, *response);
    } else {
      end(call, status);
    }
  });
}

void StoreCalls::retry(StoreCall& call, xfer_status status) {
  call.retry_budget.spend(network_.now(),
                          !call.member->is_joined || call.member->term != call.term);
  if (call.retry_budget.is_over()) {
    end(call, status);
    return;
  }
  network_.after(50us * (1 << std::min(call.attempts++, 10)),
                 [this, &call] { call.member->run([this, &call] { attempt(call); }); });
}

void StoreCalls::end(StoreCall& call, xfer_status status) {
  call.status = status == store::kStoredBefore ? XFER_OK : status;
  call.ended_at = network_.now();
  if (call.is_write() && call.status == XFER_OK) {
    if (!call.seen_at) call.seen_at = call.ended_at;
    for (Member& member : network_.members) {
      for (const auto& [offset, record] : member.state.records()) {
        if (call.versions.contains(record.version())) call.holders.push_back(&member);
      }
    }
  }
  if (call.on_end) call.on_end(call);
}

void StoreCalls::transfer(Member& caller, uint64_t segment,
                          const std::function<void(Member&)>& access,
                          const std::function<void(xfer_status)>& on_end) {
  const auto has_ended = std::make_shared<bool>(false);
  const auto end_after = [=, this, &caller](Duration delay, xfer_status status) {
    network_.after(delay, [=, &caller] {
      caller.run([=] {
        if (!std::exchange(*has_ended, true)) on_end(status);
      });
    });
  };
  const auto [holder, handle] = caller.find_segment(segment);
  if (holder == nullptr || holder->is_dead) {
    end_after({}, XFER_PEER_FAILED);
    return;
  }
  end_after(kStall, XFER_IN_DOUBT);
  // A few arrive long after their sender has given up.
  const Duration delay =
      network_.dice.one_in(200) ? network_.up_to(3 * kLease) : network_.dice.delay(20ms);
  network_.after(delay, [=, this, target = holder, key = handle] {
    target->run([=, this] {
      if (target->handle == key) access(*target);
      end_after(network_.dice.delay(5ms), target->handle == key ? XFER_OK : XFER_PEER_FAILED);
    });
  });
}

void StoreCalls::write(StoreCall& call, const Response& response) {
  struct Progress {
    int left = 0;
    Query::Outcome outcome = Query::WRITTEN;
  };
  const uint64_t version = response.versions(0);
  call.versions.insert(version);
  const auto progress = std::make_shared<Progress>(Progress{response.segments_size()});
  for (int copy = 0; copy < response.segments_size(); ++copy) {
    const auto land = [&call, version,
                       first = response.offsets(copy) / kHeaderBytes](Member& holder) {
      for (uint64_t line = 1; line <= lines_of(call.bytes); ++line) {
        holder.lines.at(first + line) = value_of(call);
      }
      holder.lines.at(first) = store::version_tag_of(version);
    };
    transfer(*call.member, response.segments(copy), land,
             [this, &call, progress, version, term = call.member->term](xfer_status status) {
               progress->outcome = std::max(progress->outcome, outcome_of(status));
               if (--progress->left == 0) commit(call, term, version, progress->outcome);
             });
  }
}

void StoreCalls::commit(StoreCall& call, int term, uint64_t version, Query::Outcome outcome) {
  if (outcome == Query::WRITTEN && call.first_commit == 0) call.first_commit = version;
  if (!call.member->is_joined || call.member->term != term) {
    retry(call, XFER_PEER_FAILED);
    return;
  }
  Query query;
  query.set_kind(Query::COMMIT);
  query.add_versions(version);
  query.add_outcomes(outcome);
  call.member->ask(query, [this, &call](const Response* response) {
    const auto status = response == nullptr ? XFER_PEER_FAILED : xfer_status{response->statuses(0)};
    status == XFER_PEER_FAILED ? retry(call, status) : end(call, status);
  });
}

void StoreCalls::read(StoreCall& call, const Response& response) {
  const int copy = call.attempts % response.segments_size();
  const auto lines = std::make_shared<std::vector<uint64_t>>();
  const auto fetch = [lines, first = response.offsets(copy) / kHeaderBytes,
                      count = 1 + lines_of(response.sizes(0))](Member& holder) {
    for (uint64_t line = 0; line < count; ++line) lines->push_back(holder.lines.at(first + line));
  };
  call.bytes = response.sizes(0);
  transfer(*call.member, response.segments(copy), fetch,
           [this, &call, lines,
            version_tag = store::version_tag_of(response.generations(copy))](xfer_status status) {
             if (status != XFER_OK || lines->front() != version_tag) {
               retry(call, XFER_PEER_FAILED);
               return;
             }
             check_value(call, std::span(*lines).subspan(1));
             end(call, XFER_OK);
           });
}

void StoreCalls::check_value(const StoreCall& get, std::span<const uint64_t> lines) {
  const auto put = std::ranges::find(calls_, lines.front(), value_of);
  ASSERT_TRUE(put != calls_.end() && put->key == get.key && put->bytes == get.bytes &&
              std::cmp_equal(std::ranges::count(lines, lines.front()), lines.size()))
      << "a wrong value of " << get.key;
  EXPECT_FALSE(put->ended_at && put->status == XFER_EXISTS) << "a refused value of " << get.key;
  if (!put->seen_at) put->seen_at = network_.now();
  for (const StoreCall& later : calls_) {
    EXPECT_FALSE(later.key == get.key && has_changed_key(later) &&
                 later.started_at > put->seen_at && later.ended_at < get.started_at)
        << "a value of " << get.key << " has come back";
  }
}

bool StoreCalls::may_be_missing(const std::string& key) const {
  bool was_put = false;
  for (const StoreCall& call : calls_) {
    if (call.key != key || (!call.is_write() && !call.is_removal())) continue;
    const bool is_sure = has_changed_key(call);
    if (call.is_write() && !is_sure && call.first_commit == 0) continue;
    if (call.ended_at && call.status == XFER_EXISTS && call.versions.size() <= 1) continue;
    const auto follows = [&](const StoreCall& later) {
      return later.key == key && has_changed_key(later) && later.started_at > call.ended_at;
    };
    if (call.ended_at && std::ranges::any_of(calls_, follows)) continue;
    // This call may have been the key's last change.
    if (!is_sure || call.is_removal()) return true;
    if (!call.holders.empty() && std::ranges::all_of(call.holders, &Member::is_dead)) return true;
    was_put = true;
  }
  return !was_put;
}

}  // namespace xfer::test
