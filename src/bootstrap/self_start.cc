#include "bootstrap/self_start.h"

#include "bootstrap/job_name.h"
#include "bootstrap/meeting.h"
#include "bootstrap/secrets.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

struct Membership {
  int rank;
  int size;
};

/// Settings beat the launcher, which beats the file.
std::optional<int> size_of_job(const JobFile* file, const Launch& launch,
                               const Settings& settings) {
  if (settings.world_size) return settings.world_size;
  if (launch.size) return launch.size;
  return file != nullptr ? file->world_size() : std::nullopt;
}

Launch read_launch(const JobFile* file, const Settings& settings) {
  return Launch::from_environment(size_of_job(file, {}, settings));
}

Membership find_membership(const JobFile* file, const Launch& launch, const Settings& settings) {
  const std::optional<int> rank = settings.rank ? settings.rank : launch.rank;
  const std::optional<int> size = size_of_job(file, launch, settings);
  if (file != nullptr && !settings.world_size) {
    const std::optional<int> filed = file->world_size();
    if (size && filed && *size != *filed) {
      fail(XFER_INVALID_ARGUMENT, "{} is for {} ranks, and the launcher's environment says {}",
           file->path, *filed, *size);
    }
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

void load_rank_table(JobConfig& config) {
  if (const auto path = environment("RANK_TABLE_FILE"); path && !config.file) {
    config.file = std::make_shared<JobFile>(JobFile::load(*path));
  }
}

Meeting::Venue venue_at(const Entrance& entrance, const std::string& launch_id, int rank,
                        Duration timeout) {
  Meeting::Venue venue{{}, entrance.credentials(), 0};
  if (entrance.is_local()) {
    venue.hint =
        "; ranks on several hosts, or with separate copies of a file, need XFER_RENDEZVOUS";
  } else if (!launch_id.empty()) {
    // Two launches may have one token, and one place from a file, a variable or a port's hash.
    venue.credentials.secret = authenticate(venue.credentials.secret, launch_id);
    venue.denial_hint =
        ". If it is, another launch meets there; give this one its own XFER_RENDEZVOUS";
  }
  if (rank != 0) {
    venue.addresses = entrance.find(timeout);
    return venue;
  }
  Entrance::Door door = entrance.open();
  MeetingPoint::Doors doors;
  doors.now.push_back(std::move(door.socket));
  venue.addresses = {door.address};
  venue.point = std::make_unique<MeetingPoint>(std::move(doors), venue.credentials, timeout);
  return venue;
}

}  // namespace

Rendezvous meet_by_config(JobConfig& config) {
  load_rank_table(config);
  const Settings of_any_rank = config.for_any_rank().resolve();
  const Launch launch = read_launch(config.file.get(), of_any_rank);
  const auto [rank, size] = find_membership(config.file.get(), launch, of_any_rank);
  if (size == 1) return {rank, size, exchange_by_callback(size, nullptr, nullptr)};

  const Config own = config.for_rank(rank, size);
  own.apply_to_process();
  const Settings settings = own.resolve();
  Meeting::Venue venue = venue_at({config.file.get(), launch, size, settings},
                                  launch_id_of(launch, size), rank, settings.timeout);
  log(LogLevel::kInfo, "rank {} of {}: meeting at {}", rank, size, venue.addresses.front().text());
  return {rank, size, std::make_unique<Meeting>(rank, size, std::move(venue)), settings.token};
}

Entrance entrance_of_job(const JobFile* file, const Settings& settings) {
  const Launch launch = read_launch(file, settings);
  return {file, launch, size_of_job(file, launch, settings).value_or(1), settings};
}

bool is_job_unnamed(const JobFile* file, const Settings& settings) {
  const Launch launch = read_launch(file, settings);
  return Entrance::is_unnamed(file, launch, size_of_job(file, launch, settings).value_or(1),
                              settings);
}

Config newcomer_config(JobConfig& config) {
  load_rank_table(config);
  Config own = config.for_any_rank();
  const Settings settings = own.resolve();
  const std::optional<int> rank =
      settings.rank ? settings.rank : read_launch(config.file.get(), settings).rank;
  if (config.file && rank) own.underlay(config.file->settings_for(*rank));
  return own;
}

}  // namespace xfer::impl
