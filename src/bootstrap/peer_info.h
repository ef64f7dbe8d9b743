#pragma once

// The information that each rank publishes at start-up, and queries on that of all ranks.

#include <span>
#include <string>

#include "bootstrap/bootstrap.pb.h"
#include "core/settings.h"

namespace xfer::impl {

using PeerInfos = std::span<const wire::PeerInfo>;

wire::PeerInfo local_peer_info(int rank, const Settings& settings);

/// Throws the same error on all ranks unless they agree on the job-scoped settings.
void require_same_settings(PeerInfos peer_infos);

bool are_on_one_host(const wire::PeerInfo& a, const wire::PeerInfo& b);

/// The host_id setting if it is set, and otherwise the system's host name.
const std::string& host_name_of(const wire::PeerInfo& info);

/// How many lower ranks are on the same host.
int local_rank_of(PeerInfos peer_infos, int rank);

/// Whether the ranks on the machine of `rank` outnumber the cores that they may run on.
bool is_oversubscribed(PeerInfos peer_infos, int rank);

/// How many ranks may run on any of the cores of `rank`, including itself.
int ranks_on_cores_of(PeerInfos peer_infos, int rank);

}  // namespace xfer::impl
