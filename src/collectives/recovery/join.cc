#include "collectives/recovery/join.h"

#include "bootstrap/applicant.h"
#include "bootstrap/lobby.h"
#include "bootstrap/self_start.h"
#include "collectives/recovery/successor.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

/// Null if the job has gone on without this process, which may knock again.
std::unique_ptr<Communicator> take_seat(Applicant& applicant, Config config,
                                        std::shared_ptr<const JobFile> file, Time deadline) {
  const wire::Invitation invitation = applicant.await_invitation(deadline);
  const std::string secret =
      toggle_seal(invitation.sealed_secret(), config.resolve().token, invitation.seat().meeting());
  for (const auto& [key, value] : invitation.job_settings()) config.set(key, value);

  std::unique_ptr<Communicator> successor;
  StartOptions options;
  options.file = std::move(file);
  options.epoch = invitation.epoch();
  options.former_size = invitation.former_size();
  options.interrupt = Interrupt::of_caller_and([&] {
    if (applicant.is_sent_away()) fail(XFER_PEER_FAILED, "the job has sent this process away");
  });
  try {
    successor = start_successor(invitation.seat(), secret, {config}, options);
    const Interrupt on_failure = Interrupt::of_caller_and([&] {
      if (const Error* const failure = successor->failure()) throw Error(*failure);
    });
    if (applicant.await_confirmation(deadline, on_failure)) return successor;
  } catch (const Error& error) {
    if (!successor && is_own_failure(error)) throw;
    log(LogLevel::kInfo, "knocking again: {}", error.what());
  }
  discard(std::move(successor));
  return nullptr;
}

}  // namespace

std::unique_ptr<Communicator> join(JobConfig config) {
  const Config own = newcomer_config(config);
  own.apply_to_process();
  const Settings settings = own.resolve();
  const Time deadline = Clock::now() + settings.timeout;

  const Entrance entrance = entrance_of_job(config.file.get(), settings);
  std::vector<Address> addresses = entrance.find_on_other_hosts();
  try {
    const std::vector<Address> first =
        entrance.find(addresses.empty() ? settings.timeout : Duration());
    addresses.insert(addresses.begin(), first.begin(), first.end());
  } catch (const Error&) {
    if (addresses.empty()) throw;
  }
  for (;;) {
    Applicant applicant(addresses, entrance.credentials());
    if (auto successor = take_seat(applicant, own, config.file, deadline)) return successor;
  }
}

}  // namespace xfer::impl
