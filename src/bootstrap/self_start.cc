#include "bootstrap/self_start.h"

#include <unistd.h>

#include <thread>

#include "bootstrap/admission.h"
#include "bootstrap/launcher.h"
#include "bootstrap/meeting.h"
#include "bootstrap/sockets.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

struct Membership {
  int rank;
  int size;
};

Membership find_membership(const JobConfig& config, const Launch& launch) {
  const Settings settings = config.for_any_rank().resolve();
  const std::optional<int> rank = settings.rank ? settings.rank : launch.rank;
  std::optional<int> size = settings.world_size ? settings.world_size : launch.size;
  if (config.file) {
    const std::optional<int> filed = config.file->world_size();
    if (!settings.world_size && size && filed && *size != *filed) {
      fail(XFER_INVALID_ARGUMENT, "{} is for {} ranks, and the launcher's environment says {}",
           config.file->path, *filed, *size);
    }
    if (!size) size = filed;
  }
  if (!rank && size.value_or(1) > 1) {
    fail(XFER_INVALID_ARGUMENT,
         "the job has {} ranks, and nothing says which this is; set RANK, RANK_ID or XFER_RANK",
         size.value_or(1));
  }
  if (!size && rank.value_or(0) > 0) {
    fail(XFER_INVALID_ARGUMENT,
         "this is rank {}, and nothing says of how many; set WORLD_SIZE or XFER_WORLD_SIZE",
         rank.value_or(0));
  }
  require_membership(rank.value_or(0), size.value_or(1));
  return {rank.value_or(0), size.value_or(1)};
}

std::optional<Address> as_loopback(const HostPort& place) {
  const auto address =
      Address::numeric(place.host == "localhost" ? HostPort{"127.0.0.1", place.port} : place);
  return address && address->is_loopback() ? address : std::nullopt;
}

Meeting::Venue venue_at(const Address& address, int rank, const Credentials& credentials,
                        Duration timeout) {
  Meeting::Venue venue{{address}, credentials, 0};
  if (rank == 0) {
    MeetingPoint::Doors doors;
    doors.now.push_back(bind_socket(address));
    venue.point = std::make_unique<MeetingPoint>(std::move(doors), credentials, timeout);
  }
  return venue;
}

/// A socket that only this user's processes on this host can use.
Meeting::Venue local_venue(const std::string& job, int rank, const Settings& settings) {
  const std::string name =
      fmt::format("xfer-{}-{}", ::geteuid(), to_hex(authenticate("job", job).substr(0, 8)));
  Meeting::Venue venue = venue_at(Address::local(name), rank, {settings.token}, settings.timeout);
  venue.hint = "; ranks on several hosts need XFER_RENDEZVOUS";
  return venue;
}

/// A container's name may be known only once it runs.
std::vector<Address> resolve_patiently(const HostPort& place, Duration timeout) {
  const Time deadline = Clock::now() + timeout;
  for (bool warned = false;; warned = true) {
    try {
      return resolve(place);
    } catch (const Error& error) {
      if (Clock::now() >= deadline) throw error.within("finding rank 0");
      if (!warned) log(LogLevel::kWarn, "still trying to find rank 0: {}", error.what());
    }
    std::this_thread::sleep_for(std::min<Duration>(std::chrono::seconds(1), timeout));
  }
}

Meeting::Venue outside_venue(const HostPort& place, int rank, const Settings& settings) {
  if (settings.token.empty() && settings.require_token) {
    fail(XFER_INVALID_ARGUMENT,
         "the ranks meet at {}, which others on the network can reach too. Set XFER_TOKEN to the "
         "same secret on all ranks, or XFER_REQUIRE_TOKEN=false to admit anyone",
         place.text());
  }
  const Credentials credentials{settings.token};
  if (rank != 0) return {resolve_patiently(place, settings.timeout), credentials, 0};

  if (const auto address = Address::numeric(place)) {
    try {
      return venue_at(*address, rank, credentials, settings.timeout);
    } catch (const Error& error) {
      log(LogLevel::kInfo, "{}; listening on all interfaces, for an address that is translated",
          error.what());
    }
  }
  // A name is not looked up here, since a host often knows its own as a loopback address.
  Address any = Address::numeric({"::", place.port}).value_or(Address());
  if (!open_socket(any)) any = Address::numeric({"0.0.0.0", place.port}).value_or(any);
  Meeting::Venue venue = venue_at(any, rank, credentials, settings.timeout);
  venue.addresses = resolve({"127.0.0.1", place.port});
  return venue;
}

Meeting::Venue find_venue(const JobFile* file, const Launch& launch, const Membership& job,
                          const Settings& settings) {
  std::optional<HostPort> place = settings.rendezvous;
  if (!place) {
    const std::optional<HostPort> filed = file != nullptr ? file->meeting_place() : std::nullopt;
    const size_t hosts = file != nullptr ? file->hosts.size() : 0;
    place = filed ? filed : launch.place;
    const bool is_spread = hosts > 1 || launch.local_size.value_or(job.size) < job.size;
    if (hosts == 1 || (hosts == 0 && launch.local_size == job.size) ||
        (!filed && (place ? as_loopback(*place).has_value() : !is_spread))) {
      return local_venue(launch.job + (filed ? filed->text() : ""), job.rank, settings);
    }
  }
  if (!place) {
    fail(XFER_INVALID_ARGUMENT,
         "the ranks are on several hosts, and nothing says where they meet; set XFER_RENDEZVOUS "
         "to HOST:PORT of rank 0");
  }
  if (const auto address = as_loopback(*place)) {
    return venue_at(*address, job.rank, {settings.token, settings.token.empty()}, settings.timeout);
  }
  return outside_venue(*place, job.rank, settings);
}

}  // namespace

Rendezvous meet_by_config(JobConfig& config) {
  if (const auto path = environment("RANK_TABLE_FILE"); path && !config.file) {
    config.file = std::make_shared<JobFile>(JobFile::load(*path));
  }
  const Launch launch = Launch::from_environment();
  const auto [rank, size] = find_membership(config, launch);
  if (size == 1) return {rank, size, exchange_by_callback(size, nullptr, nullptr)};

  const Config own = config.for_rank(rank, size);
  own.apply_to_process();
  const Settings settings = own.resolve();
  Meeting::Venue venue = find_venue(config.file.get(), launch, {rank, size}, settings);
  log(LogLevel::kInfo, "rank {} of {}: meeting at {}", rank, size, venue.addresses.front().text());
  return {rank, size, std::make_unique<Meeting>(rank, size, std::move(venue)), settings.token};
}

}  // namespace xfer::impl
