#include "collectives/recovery/succession.h"

#include <algorithm>
#include <cmath>

#include "bootstrap/doors.h"
#include "bootstrap/secrets.h"
#include "bootstrap/self_start.h"
#include "collectives/arguments.h"
#include "collectives/recovery/successor.h"
#include "collectives/refusal.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

/// Notices and deaths ring the doorbell. Deadlines and pulses do not.
constexpr Duration kNap = std::chrono::milliseconds(20);

/// A build that waits for a newcomer, or for a new link, is not ended by the parent's heartbeats.
constexpr Duration kLeastBuildTime = std::chrono::seconds(10);
constexpr int kMostFailedBuilds = 6;

}  // namespace

Succession::~Succession() {
  close_doors();
  discard(std::move(built_));
}

std::unique_lock<std::mutex> Succession::begin() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) fail(XFER_INVALID_ARGUMENT, "another thread is shrinking or growing the communicator");
  if (has_succeeded_) fail(XFER_INVALID_ARGUMENT, "the communicator has a successor already");
  aborts_ = parent_.aborts();
  return lock;
}

std::unique_ptr<Communicator> Succession::shrink(std::span<const int> excluded) {
  const std::unique_lock lock = begin();
  for (const int each : excluded) require_rank("rank", each, parent_.size());
  close_doors();
  parent_.faults().exclude(excluded);
  // Ranks that have noticed nothing, or wait for another, are brought here by their calls' failing.
  const int rank = parent_.rank();
  const Error* const failure = parent_.failure();
  parent_.faults().raise(failure != nullptr
                             ? *failure
                             : Error(XFER_ABORTED,
                                     fmt::format("rank {} is shrinking the communicator", rank),
                                     {rank}));
  return agree();
}

std::unique_ptr<Communicator> Succession::grow(int count, double wait_seconds,
                                               const JobConfig& config) {
  const std::unique_lock lock = begin();
  const double timeout = to_seconds(parent_.timeout());
  check_or_refuse(parent_, [&] {
    if (count < 1 || count > kMaxRanks - parent_.size()) {
      fail(XFER_INVALID_ARGUMENT, "count is {}; choose 1 to {}", count, kMaxRanks - parent_.size());
    }
    if (std::isnan(wait_seconds) || wait_seconds < 0 || wait_seconds >= timeout) {
      fail(XFER_INVALID_ARGUMENT,
           "the wait is {:g} s; choose 0 or more, under XFER_TIMEOUT ({:g} s)", wait_seconds,
           timeout);
    }
  });
  return call_in_newcomers(count, from_seconds(wait_seconds), config) ? agree() : nullptr;
}

bool Succession::call_in_newcomers(int count, Duration wait, const JobConfig& config) {
  // From rank 0, by a call that waits for all.
  struct Outcome {
    int32_t newcomers;
    xfer_status status;
    std::array<char, 504> text;
  } outcome{};
  try {
    if (parent_.rank() == 0) {
      if (!lobby_) {
        const Settings settings = inherited_config(parent_, config.for_any_rank()).values.resolve();
        const auto& file = config.file ? config.file : parent_.setup().file;
        lobby_ = std::make_unique<Lobby>(entrance_of_job(file.get(), settings));
      }
      const Interrupt on_failure = Interrupt::of_caller_and([this] {
        if (const Error* const failure = parent_.failure()) throw Error(*failure);
      });
      party_ = lobby_->call_in(count, Clock::now() + wait, on_failure);
      outcome.newcomers = party_.size;
    }
  } catch (const Error& error) {
    outcome.status = error.status();
    std::string_view(error.what()).copy(outcome.text.data(), outcome.text.size());
  }
  parent_.collective(
      untraced(plain_call(Operation::kAllReduce, parent_.ranks(),
                          {&outcome, &outcome, sizeof outcome, XFER_UINT8, XFER_BOR})),
      nullptr);
  if (outcome.status == XFER_OK) return outcome.newcomers > 0;
  outcome.text.back() = '\0';
  throw Error(parent_.rank() == 0 ? outcome.status : XFER_PEER_FAILED,
              fmt::format("rank 0 cannot let newcomers in: {}", outcome.text.data()), {0});
}

std::unique_ptr<Communicator> Succession::agree() {
  const Duration timeout = parent_.timeout();
  if (!agreement_) {
    electorate_ =
        std::make_unique<Electorate>(parent_.ranks(), parent_.faults(), parent_.transport());
    agreement_ = std::make_unique<Agreement>(parent_.rank(), parent_.size(), timeout,
                                             static_cast<World&>(*this));
  }
  // The first timeout is for a rank that does not take part.
  deadline_ = Clock::now() + timeout + std::max(timeout, 2 * kLeastBuildTime);
  failed_builds_ = 0;
  parent_.faults().mailbox().open();
  electorate_->enter();
  agreement_->enter(Clock::now());
  Doorbell& doorbell = parent_.transport().doorbells(parent_.rank())[Traffic::kCollective];
  try {
    for (;;) {
      const uint32_t ticket = doorbell.arm();
      attend();
      if (const auto decision = agreement_->decision()) return conclude(*decision);
      if (const auto task = agreement_->task()) {
        build(*task);
      } else {
        doorbell.sleep(ticket, kNap);
      }
    }
  } catch (...) {
    if (!agreement_->decision()) parent_.faults().mailbox().close(agreement_->withdraw());
    close_doors();
    parent_.faults().raise(Error::current());
    throw;
  }
}

void Succession::attend() {
  parent_.transport().progress();
  for (const auto& [from, notice] : parent_.faults().mailbox().take()) {
    agreement_->receive(from.first, notice);
  }
  // A rank's word outlasts its notices, which a stopped peer may have missed.
  for (const int rank : parent_.ranks().others()) {
    agreement_->learn(electorate_->successor_known_to(rank));
  }
  if (agreement_->decision()) return;
  const int rank = parent_.rank();
  if (parent_.faults().roster().fate_of(rank).is_excluded) {
    throw Error(XFER_EXCLUDED, fmt::format("a caller of shrink has excluded rank {}", rank),
                {rank});
  }
  const Time now = Clock::now();
  if (electorate_->refresh(now)) agreement_->advance(now);
  if (agreement_->decision()) return;

  if (const auto& defeat = agreement_->defeat()) throw Error(*defeat);
  if (parent_.aborts() != aborts_) {
    throw Error(XFER_ABORTED, fmt::format("rank {} aborted the communicator", rank), {rank});
  }
  caller::check_interrupt();
  if (Clock::now() > deadline_) fail(XFER_TIMED_OUT, "the ranks did not agree on who goes on");
}

void Succession::build(const Agreement::Task& task) {
  discard(std::move(built_));
  const Communicator::Setup& setup = parent_.setup();
  const Duration limit =
      std::max(kLeastBuildTime, setup.settings.heartbeat_timeout) * (1 << failed_builds_);
  const Time deadline = Clock::now() + limit;
  const auto is_wanted = [&] {
    const auto& current = agreement_->task();
    return current && current->ballot == task.ballot && !agreement_->decision();
  };

  StartOptions options = inherited_options(parent_);
  options.epoch = setup.origin.epoch + 1;
  options.former_size = parent_.size();
  options.past.emplace().set_rank(parent_.rank());
  options.past->set_completed(parent_.last_completed_call());
  options.interrupt = Interrupt([&] {
    attend();
    if (!is_wanted()) fail(XFER_PEER_FAILED, "the members have changed");
    if (task.ballot == party_ballot_ && !lobby_->is_party_whole()) {
      fail(XFER_PEER_FAILED, "a newcomer has gone");
    }
    if (Clock::now() > deadline) fail(XFER_TIMED_OUT, "it took over {:g} s", to_seconds(limit));
  });
  try {
    built_ = start_successor(task.seat, secret_of(task.seat.meeting()),
                             inherited_config(parent_, {}), options);
    built_ballot_ = task.ballot;
    if (is_wanted()) agreement_->finish_task(true);
  } catch (const Error& error) {
    // Whatever has ended the whole call is thrown again here.
    attend();
    if (is_wanted()) note_failed_build(task, error);
  }
}

void Succession::note_failed_build(const Agreement::Task& task, const Error& error) {
  log(LogLevel::kInfo, "rank {}: a successor did not start: {}", parent_.rank(), error.what());
  if (std::exchange(failed_size_, task.seat.size()) != task.seat.size()) failed_builds_ = 0;
  if (is_own_failure(error) || ++failed_builds_ == kMostFailedBuilds) {
    // The ranks that it names are the successor's.
    throw Error(error.status(), error.within("starting the successor").what());
  }
  agreement_->finish_task(false);
}

std::unique_ptr<Communicator> Succession::conclude(uint64_t decision) {
  const int rank = parent_.rank();
  electorate_->announce_decision(decision, agreement_->has_decided_itself()
                                               ? Transport::Audience::kAll
                                               : Transport::Audience::kContacts);
  if (decision == party_ballot_) lobby_->confirm();
  close_doors();
  if (!built_ || built_ballot_ != decision) {
    discard(std::move(built_));
    throw Error(XFER_EXCLUDED, fmt::format("the other ranks have gone on without rank {}", rank),
                {rank});
  }
  has_succeeded_ = true;
  parent_.faults().raise({XFER_ABORTED, "the communicator has a successor", {0}});
  log(LogLevel::kInfo, "rank {} of {} goes on as rank {} of {}", rank, parent_.size(),
      built_->rank(), built_->size());
  return std::move(built_);
}

void Succession::close_doors() {
  if (meeting_point_) meeting_point_->dismiss();
  meeting_point_.reset();
  lobby_.reset();
  party_ = {};
  party_ballot_ = 0;
}

std::string Succession::secret_of(const wire::RootInfo& meeting) const {
  return authenticate(parent_.setup().secret, "xfer successor " + meeting.local_name());
}

void Succession::tell(int rank, const wire::Notice& notice) {
  parent_.transport().tell(rank, notice.SerializeAsString());
}

wire::Seat Succession::convene(uint64_t ballot, int members) {
  // Newcomers get one try, since it may be one of them that has spoilt it.
  if (meeting_point_) close_doors();
  const Communicator::Setup& setup = parent_.setup();
  wire::Seat seat;
  seat.set_size(members + party_.size);
  const bool is_spread = !setup.shares_loopback || party_.has_other_hosts;
  MeetingPoint::Doors doors = bind_doors(
      setup.settings, is_spread ? Spread::kOtherHosts : Spread::kThisHost, *seat.mutable_meeting());
  const std::string secret = secret_of(seat.meeting());
  meeting_point_ = std::make_unique<MeetingPoint>(std::move(doors), Credentials{secret},
                                                  deadline_ - Clock::now());
  if (party_.size == 0) return seat;

  wire::Invitation invitation;
  *invitation.mutable_seat() = seat;
  invitation.set_epoch(setup.origin.epoch + 1);
  invitation.set_former_size(parent_.size());
  for (const Setting& setting : settings_table()) {
    if (setting.scope != Scope::kJob) continue;
    (*invitation.mutable_job_settings())[std::string(setting.key)] = setting.print(setup.settings);
  }
  lobby_->invite(invitation, secret);
  party_ballot_ = ballot;
  return seat;
}

}  // namespace xfer::impl
