#include "store/member/reserved_writes.h"

#include <algorithm>

namespace xfer::impl::store {
namespace {

using proto::Query;

void write_replicas(TransferBatch transfers, std::span<ReservedWrite> writes, Query& commit) {
  for (const ReservedWrite& write : writes) {
    for (const TransferBatch::Location& location : write.reservation.locations) {
      transfers.add(location, write.spans, write.reservation.bytes);
    }
  }
  transfers.run();
  size_t copy = 0;
  for (ReservedWrite& write : writes) {
    Query::Outcome outcome = Query::WRITTEN;
    for (const size_t end = copy + write.reservation.locations.size(); copy < end; ++copy) {
      const std::optional<Error> failure = transfers.failure(copy);
      if (!failure) continue;
      const bool is_in_doubt = failure->status() == XFER_IN_DOUBT;
      outcome = std::max(outcome, is_in_doubt ? Query::IN_DOUBT : Query::FAILED);
      write.failure = as_store_error(*failure);
    }
    write.is_written = outcome == Query::WRITTEN;
    commit.add_outcomes(outcome);
  }
}

}  // namespace

void write_and_commit(DirectoryClient& client, DirectoryClient::Term term,
                      std::span<ReservedWrite> writes) {
  if (writes.empty()) return;
  Query commit;
  commit.set_kind(Query::COMMIT);
  for (const ReservedWrite& write : writes) commit.add_versions(write.reservation.version);
  try {
    write_replicas({client, term, true}, writes, commit);
  } catch (...) {
    commit.mutable_outcomes()->Clear();
    commit.mutable_outcomes()->Resize(commit.versions_size(), Query::IN_DOUBT);
    client.post_within(term, commit);
    throw;
  }
  const std::optional<proto::Response> response = client.rpc_within(term, commit);
  const auto results = response ? results_of(*response, writes.size()) : std::vector<Result>();
  for (size_t at = 0; at < writes.size(); ++at) {
    if (!writes[at].is_written) continue;
    writes[at].failure = failure_for(response ? results[at].status : XFER_PEER_FAILED);
  }
}

}  // namespace xfer::impl::store
