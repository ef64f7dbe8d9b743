#include "comm/recovery/reconfiguration.h"

#include <algorithm>
#include <cmath>

#include "bootstrap/from_config.h"
#include "bootstrap/rendezvous/listen_sockets.h"
#include "collectives/arguments.h"
#include "comm/recovery/successor.h"
#include "comm/rejected_call.h"
#include "core/crypto.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

/// Control messages and deaths ring the doorbell. Deadlines and heartbeats do not.
constexpr Duration kPollInterval = std::chrono::milliseconds(20);

/// The minimum time limit for building a successor. A build needs its own limit, because the
/// parent's heartbeats do not end a wait for a newcomer or a new link.
constexpr Duration kLeastBuildTime = std::chrono::seconds(10);
constexpr int kMostFailedBuilds = 6;

}  // namespace

Reconfiguration::~Reconfiguration() {
  stop_listening();
  discard(std::move(built_));
}

std::unique_lock<std::mutex> Reconfiguration::begin() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) fail(XFER_INVALID_ARGUMENT, "another thread is shrinking or growing the communicator");
  if (has_successor_) fail(XFER_INVALID_ARGUMENT, "the communicator has a successor already");
  aborts_ = parent_.aborts();
  return lock;
}

std::unique_ptr<Communicator> Reconfiguration::shrink(std::span<const int> excluded) {
  const std::unique_lock lock = begin();
  for (const int each : excluded) require_rank("rank", each, parent_.size());
  stop_listening();
  parent_.errors().exclude(excluded);
  // Fail the parent, so that ranks that have noticed nothing, or are waiting, come to shrink too.
  const int rank = parent_.rank();
  const Error* const failure = parent_.failure();
  parent_.errors().raise(failure != nullptr
                             ? *failure
                             : Error(XFER_ABORTED,
                                     fmt::format("rank {} is shrinking the communicator", rank),
                                     {rank}));
  return agree();
}

std::unique_ptr<Communicator> Reconfiguration::grow(int count, double wait_seconds,
                                                    const JobConfig& config) {
  const std::unique_lock lock = begin();
  const double timeout = to_seconds(parent_.timeout());
  check_or_reject(parent_, [&] {
    if (count < 1 || count > kMaxRanks - parent_.size()) {
      fail(XFER_INVALID_ARGUMENT, "count is {}; choose 1 to {}", count, kMaxRanks - parent_.size());
    }
    if (std::isnan(wait_seconds) || wait_seconds < 0 || wait_seconds >= timeout) {
      fail(XFER_INVALID_ARGUMENT,
           "the wait is {:g} s; choose 0 or more, under XFER_TIMEOUT ({:g} s)", wait_seconds,
           timeout);
    }
  });
  return select_newcomers(count, from_seconds(wait_seconds), config) ? agree() : nullptr;
}

bool Reconfiguration::select_newcomers(int count, Duration wait, const JobConfig& config) {
  // Rank 0 distributes the outcome with an all-reduce, which waits for all ranks.
  struct Outcome {
    int32_t newcomers;
    xfer_status status;
    std::array<char, 504> text;
  } outcome{};
  try {
    if (parent_.rank() == 0) {
      if (!join_server_) {
        const Settings settings = inherited_config(parent_, config.for_any_rank()).values.resolve();
        const auto& file = config.file ? config.file : parent_.setup().file;
        join_server_ =
            std::make_unique<JoinServer>(rendezvous_address_of_job(file.get(), settings));
      }
      const InterruptCheck on_failure = InterruptCheck::of_caller_and([this] {
        if (const Error* const failure = parent_.failure()) throw Error(*failure);
      });
      joiners_ = join_server_->select_joiners(count, Clock::now() + wait, on_failure);
      outcome.newcomers = joiners_.size;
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

std::unique_ptr<Communicator> Reconfiguration::agree() {
  const Duration timeout = parent_.timeout();
  if (!agreement_) {
    voters_ = std::make_unique<VoterTable>(parent_.ranks(), parent_.errors(), parent_.transport());
    agreement_ = std::make_unique<Agreement>(parent_.rank(), parent_.size(), timeout,
                                             static_cast<Environment&>(*this));
  }
  // The first `timeout` allows for waiting out a rank that does not take part.
  deadline_ = Clock::now() + timeout + std::max(timeout, 2 * kLeastBuildTime);
  failed_builds_ = 0;
  parent_.errors().mailbox().open();
  voters_->enter();
  agreement_->enter(Clock::now());
  Doorbell& doorbell =
      *parent_.transport().doorbell(parent_.rank(), TrafficClass::kCollective).doorbell;
  try {
    for (;;) {
      const uint32_t ticket = doorbell.arm();
      poll();
      if (const auto decision = agreement_->decision()) return conclude(*decision);
      if (const auto task = agreement_->task()) {
        build(*task);
      } else {
        doorbell.sleep(ticket, kPollInterval);
      }
    }
  } catch (...) {
    if (!agreement_->decision()) parent_.errors().mailbox().close(agreement_->withdraw());
    stop_listening();
    parent_.errors().raise(Error::current());
    throw;
  }
}

void Reconfiguration::poll() {
  parent_.transport().progress();
  for (const auto& [from, control] : parent_.errors().mailbox().take()) {
    agreement_->receive(from.first, control);
  }
  // A stopped rank may have missed control messages, but the decision stays in each
  // PublishedRankState.
  for (const int rank : parent_.ranks().others()) {
    agreement_->learn(voters_->successor_known_to(rank));
  }
  if (agreement_->decision()) return;
  const int rank = parent_.rank();
  if (parent_.errors().peer_table().status_of(rank).is_excluded) {
    throw Error(XFER_EXCLUDED, fmt::format("a caller of shrink has excluded rank {}", rank),
                {rank});
  }
  const Time now = Clock::now();
  if (voters_->refresh(now)) agreement_->advance(now);
  if (agreement_->decision()) return;

  if (const auto& failure = agreement_->failure()) throw Error(*failure);
  if (parent_.aborts() != aborts_) {
    throw Error(XFER_ABORTED, fmt::format("rank {} aborted the communicator", rank), {rank});
  }
  caller::check_interrupt();
  if (Clock::now() > deadline_) fail(XFER_TIMED_OUT, "the ranks did not agree on who goes on");
}

void Reconfiguration::build(const Agreement::Task& task) {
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
  options.previous_rank.emplace().set_rank(parent_.rank());
  options.previous_rank->set_completed(parent_.last_completed_call());
  options.interrupt = InterruptCheck([&] {
    poll();
    if (!is_wanted()) fail(XFER_PEER_FAILED, "the members have changed");
    if (task.ballot == joiners_ballot_ && !join_server_->are_joiners_connected()) {
      fail(XFER_PEER_FAILED, "a newcomer has gone");
    }
    if (Clock::now() > deadline) fail(XFER_TIMED_OUT, "it took over {:g} s", to_seconds(limit));
  });
  try {
    built_ = start_successor(task.assignment, secret_of(task.assignment.rendezvous()),
                             inherited_config(parent_, {}), options);
    built_ballot_ = task.ballot;
    if (is_wanted()) agreement_->finish_task(true);
  } catch (const Error& error) {
    // If the error ends the whole call, poll() throws it again.
    poll();
    if (is_wanted()) note_failed_build(task, error);
  }
}

void Reconfiguration::note_failed_build(const Agreement::Task& task, const Error& error) {
  log(LogLevel::kInfo, "rank {}: a successor did not start: {}", parent_.rank(), error.what());
  if (std::exchange(failed_size_, task.assignment.size()) != task.assignment.size())
    failed_builds_ = 0;
  if (is_own_failure(error) || ++failed_builds_ == kMostFailedBuilds) {
    // Drop the error's rank list, which is in the successor's numbering.
    throw Error(error.status(), error.within("starting the successor").what());
  }
  agreement_->finish_task(false);
}

std::unique_ptr<Communicator> Reconfiguration::conclude(uint64_t decision) {
  const int rank = parent_.rank();
  voters_->announce_decision(decision, agreement_->has_decided_itself()
                                           ? Transport::Recipients::kAll
                                           : Transport::Recipients::kContacts);
  if (decision == joiners_ballot_) join_server_->confirm();
  stop_listening();
  if (!built_ || built_ballot_ != decision) {
    discard(std::move(built_));
    throw Error(XFER_EXCLUDED, fmt::format("the other ranks have gone on without rank {}", rank),
                {rank});
  }
  has_successor_ = true;
  parent_.errors().raise({XFER_ABORTED, "the communicator has a successor", {0}});
  log(LogLevel::kInfo, "rank {} of {} goes on as rank {} of {}", rank, parent_.size(),
      built_->rank(), built_->size());
  return std::move(built_);
}

void Reconfiguration::stop_listening() {
  if (rendezvous_server_) rendezvous_server_->abandon();
  rendezvous_server_.reset();
  join_server_.reset();
  joiners_ = {};
  joiners_ballot_ = 0;
}

std::string Reconfiguration::secret_of(const wire::RootInfo& rendezvous) const {
  return hmac(parent_.setup().secret, "xfer successor " + rendezvous.local_name());
}

void Reconfiguration::send_control(int rank, const wire::ControlMessage& control) {
  parent_.transport().send_control(rank, control.SerializeAsString());
}

wire::RankAssignment Reconfiguration::open_rendezvous(uint64_t ballot, int members) {
  // Newcomers get only one attempt, since one of them may have caused its failure.
  if (rendezvous_server_) stop_listening();
  const Communicator::Setup& setup = parent_.setup();
  wire::RankAssignment assignment;
  assignment.set_size(members + joiners_.size);
  const bool spans_hosts = !setup.shares_loopback || joiners_.has_other_hosts;
  RendezvousServer::ListenSockets listeners =
      bind_listen_sockets(setup.settings, spans_hosts ? HostSpan::kOtherHosts : HostSpan::kThisHost,
                          *assignment.mutable_rendezvous());
  const std::string secret = secret_of(assignment.rendezvous());
  rendezvous_server_ = std::make_unique<RendezvousServer>(
      std::move(listeners), Credentials{secret, parent_.setup().settings.encryption},
      deadline_ - Clock::now());
  if (joiners_.size == 0) return assignment;

  wire::JoinReply reply;
  *reply.mutable_assignment() = assignment;
  reply.set_epoch(setup.origin.epoch + 1);
  reply.set_former_size(parent_.size());
  for (const Setting& setting : settings_table()) {
    if (setting.scope != Scope::kJob) continue;
    (*reply.mutable_job_settings())[std::string(setting.key)] = setting.print(setup.settings);
  }
  join_server_->send_replies(reply, secret);
  joiners_ballot_ = ballot;
  return assignment;
}

}  // namespace xfer::impl
