#include "collectives/faults.h"

#include "bootstrap/wire.h"
#include "core/log.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

/// A peer that runs ahead refusing calls cannot fill memory. A call whose refusal was dropped
/// still fails, as a mismatch.
constexpr size_t kMaxRefusals = 1024;

/// As many as a notice has room for.
constexpr size_t kExclusionsAtOnce = Transport::kMaxNotice / 4;

void wake(Doorbells& doorbells) {
  for (auto& [bell] : doorbells.by_traffic) bell.ring();
}

}  // namespace

void Faults::connect(Transport& transport) {
  transport_ = &transport;
  doorbells_ = &transport.doorbells(ranks_.rank());
  roster_.connect(transport);
}

const Error* Faults::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_ ? &*failure_ : nullptr;
}

const Error* Faults::failure_or_death() const {
  const Error* const known = failure();
  return known != nullptr ? known : roster_.first_death();
}

bool Faults::is_blamed_for_waiting(int rank) const {
  const Error* const first = failure();
  return first != nullptr && (first->status() == XFER_TIMED_OUT || knows_of_silence_) &&
         std::ranges::count(first->ranks(), rank) > 0;
}

void Faults::record(const Error& error, uint64_t last_spared_call) {
  {
    const std::scoped_lock lock(mutex_);
    if (!failure_) {
      failure_ = error;
      log(LogLevel::kInfo, "rank {}: the communicator has failed: {}", ranks_.rank(), error.what());
    }
    last_spared_call_ = std::min({last_spared_call_.load(), last_spared_call, kAnyCall - 1});
  }
  wake(*doorbells_);
}

Error Faults::raise(const Error& error) {
  const int rank = ranks_.rank();
  // What a peer has already reported may be the cause, and this error only its effect.
  transport_->progress();
  const bool is_first = failure() == nullptr;
  record(error.ranks().empty() ? Error(error.status(), error.what(), {rank}) : error, 0);

  // Threads that fail at once each announce it, so that none goes on before a notice is out.
  if (!announced_) {
    // A failure that was only heard of is passed on too: it may have spared a peer's present
    // call, which this rank now leaves.
    const Error told =
        is_first && error.ranks().empty()
            ? Error(XFER_PEER_FAILED, fmt::format("rank {} failed: {}", rank, error.what()), {rank})
            : *failure();
    announce(told, roster_.state_of(rank).completed,
             is_first ? Transport::Audience::kAll : Transport::Audience::kContacts);
    announced_ = true;
  }
  // After the notice, so that a reader who sees this finds the cause waiting.
  transport_->state(rank).generation.fetch_add(1);
  for (const int peer : ranks_.own_host()) wake(transport_->doorbells(peer));
  return *failure();
}

void Faults::announce(const Error& error, uint64_t last_spared_call, Transport::Audience audience) {
  wire::Notice notice;
  wire::Notice::Failed& failed = *notice.mutable_failed();
  *failed.mutable_failure() = to_wire(error);
  failed.set_last_spared_call(last_spared_call);
  failed.set_is_silence(knows_of_silence_);
  transport_->notify(notice.SerializeAsString(), audience);
}

void Faults::note_refusal(int rank, uint64_t call, const Error& reason) {
  const std::string text = fmt::format("rank {} refused call #{}: {}", rank, call, reason.what());
  const std::scoped_lock lock(mutex_);
  if (refusals_.size() == kMaxRefusals) refusals_.erase(refusals_.begin());
  refusals_.try_emplace(call, XFER_PEER_FAILED, text, std::vector{rank});
}

void Faults::refuse(uint64_t call, const Error& reason) {
  note_refusal(ranks_.rank(), call, reason);
  wire::Notice notice;
  *notice.mutable_refused()->mutable_reason() = to_wire(reason);
  notice.mutable_refused()->set_call(call);
  transport_->notify(notice.SerializeAsString(), Transport::Audience::kAll);
}

void Faults::leave() {
  wire::Notice notice;
  notice.set_leaving(true);
  transport_->notify(notice.SerializeAsString(), Transport::Audience::kContacts);
}

void Faults::exclude(std::span<const int> ranks) {
  for (size_t first = 0; first < ranks.size(); first += kExclusionsAtOnce) {
    wire::Notice notice;
    for (const int rank : ranks.subspan(first, std::min(kExclusionsAtOnce, ranks.size() - first))) {
      roster_.note_exclusion(rank);
      notice.mutable_exclusion()->add_ranks(rank);
    }
    transport_->notify(notice.SerializeAsString(), Transport::Audience::kAll);
  }
}

void Faults::testify(int peer) {
  if (ranks_.hosts() == 1) return;
  const Roster::Fate fate = roster_.fate_of(peer);
  wire::Notice notice;
  wire::Notice::Death& death = *notice.mutable_death();
  death.set_rank(peer);
  death.set_has_left(fate.kind != Roster::Fate::kDead);
  death.set_successor(std::max(fate.successor, roster_.state_of(peer).successor.load()));
  if (fate.completed) death.set_completed(*fate.completed);
  transport_->notify(notice.SerializeAsString(), Transport::Audience::kAll);
}

std::optional<Error> Faults::refusal_of(uint64_t call) const {
  const std::scoped_lock lock(mutex_);
  const auto found = refusals_.find(call);
  return found == refusals_.end() ? std::nullopt : std::optional(found->second);
}

void Faults::check_obstacles(uint64_t call, bool or_in_doubt) const {
  if (const auto refusal = refusal_of(call)) throw Error(*refusal);
  if (const auto absence = roster_.absence_from(call, or_in_doubt)) throw Error(*absence);
}

void Faults::compare_calls(int rank, const Signature& signature) {
  bool is_any_in_call = false;
  for (const int peer : ranks_.own_host()) {
    const RankState& state = roster_.state_of(peer);
    const auto theirs = state.calls.find(signature.call);
    if (!theirs) continue;
    if (*theirs != signature.label()) {
      const Error error = mismatch(rank, signature, peer, Signature::from(*theirs))
                              .within(call_name(signature.operation, signature.call));
      if (failure() == nullptr) announce(error, signature.call - 1, Transport::Audience::kAll);
      record(error, signature.call - 1);
      return;
    }
    is_any_in_call = is_any_in_call || state.completed < signature.call;
  }
  // A rank that is still in the call asks for itself.
  if (ranks_.host_of(ranks_.anchor()) == ranks_.host_of(rank) ||
      (is_any_in_call && rank != ranks_.rank())) {
    return;
  }
  wire::Notice notice;
  notice.mutable_stalled()->set_rank(rank);
  for (const uint64_t word : signature.label()) notice.mutable_stalled()->add_signature(word);
  transport_->tell(ranks_.anchor(), notice.SerializeAsString());
}

Error Faults::investigate(const Error& error) const {
  const std::vector<int>& blamed = error.ranks();
  if (error.status() == XFER_TIMED_OUT || failure() != nullptr) return error;
  transport_->ask(blamed);
  const bool is_lost_connection =
      error.status() == XFER_PEER_FAILED && blamed.size() == 1 && !transport_->is_mapped(blamed[0]);
  if (!is_lost_connection) return error;
  // Another rank of its host can say whether it has died.
  const std::span<const int> host = ranks_.ranks_on(ranks_.host_of(blamed[0]));
  if (host.size() > 1 && roster_.fate_of(blamed[0]).kind == Roster::Fate::kDisconnected) {
    transport_->ask(host.subspan(host[0] == blamed[0] ? 1 : 0, 1));
  }
  return roster_.absence_of(blamed[0], true).value_or(error);
}

std::optional<Error> Faults::latecomers_to(uint64_t call) const {
  std::vector<int> silent = transport_->ask(ranks_.everyone());
  std::erase_if(silent, [&](int rank) { return roster_.absence_of(rank).has_value(); });
  if (!silent.empty()) {
    return Error(XFER_TIMED_OUT, fmt::format("there is no answer from {}", format_ranks(silent)),
                 silent);
  }
  const std::vector<int> late = roster_.latecomers_to(call);
  if (late.empty()) return std::nullopt;
  return Error(XFER_TIMED_OUT,
               fmt::format("{} did not arrive ({})", format_ranks(late), roster_.describe(late)),
               late);
}

void Faults::on_notice(int peer, std::string_view bytes) {
  wire::Notice notice;
  if (!notice.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      !take_notice(peer, notice)) {
    record({XFER_PEER_FAILED, fmt::format("rank {} sent a malformed notice", peer), {peer}}, 0);
  }
  wake(*doorbells_);
}

bool Faults::take_notice(int peer, const wire::Notice& notice) {
  switch (notice.kind_case()) {
    case wire::Notice::kFailed:
      if (notice.failed().is_silence()) knows_of_silence_ = true;
      record(from_wire(notice.failed().failure(), ranks_.size()),
             notice.failed().last_spared_call());
      return true;
    case wire::Notice::kRefused:
      note_refusal(peer, notice.refused().call(),
                   from_wire(notice.refused().reason(), ranks_.size()));
      return true;
    case wire::Notice::kLeaving: roster_.note_leaving(peer); return true;
    case wire::Notice::kDeath: {
      const int dead = notice.death().rank();
      if (!is_rank(dead)) return false;
      // This rank sees for itself what becomes of those on its host.
      if (!transport_->is_mapped(dead)) roster_.note_death(notice.death());
      return true;
    }
    case wire::Notice::kDisconnected:
      if (is_rank(notice.disconnected())) take_disconnection(notice.disconnected());
      return is_rank(notice.disconnected());
    case wire::Notice::kExclusion:
      for (const int rank : notice.exclusion().ranks()) {
        if (!is_rank(rank)) return false;
        roster_.note_exclusion(rank);
      }
      return true;
    case wire::Notice::kStalled: {
      const wire::Notice::Stalled& stalled = notice.stalled();
      Label label;
      if (!is_rank(stalled.rank()) || stalled.signature_size() != std::ssize(label)) return false;
      std::ranges::copy(stalled.signature(), label.begin());
      compare_calls(stalled.rank(), Signature::from(label));
      return true;
    }
    case wire::Notice::kOrder:
    case wire::Notice::kVote:
    case wire::Notice::kDecision:
      if (const auto reply = mailbox_.put(peer, notice))
        transport_->tell(peer, reply->SerializeAsString());
      return true;
    case wire::Notice::kPing: return true;
    case wire::Notice::KIND_NOT_SET: break;
  }
  return false;
}

void Faults::take_disconnection(int rank) {
  if (rank == ranks_.rank()) {
    // So it was the network, and this rank can tell those that see it alive.
    fail_all_calls(disconnection_of(rank));
  } else if (!transport_->is_mapped(rank)) {
    roster_.note_departure(rank, Transport::Departure::kDisconnected);
  }
}

void Faults::on_gone(int peer, Transport::Departure departure) {
  const Roster::Fate news = roster_.note_departure(peer, departure).value_or(Roster::Fate());
  if (news.kind == Roster::Fate::kDead) {
    testify(peer);
  } else if (news.kind == Roster::Fate::kDisconnected) {
    wire::Notice notice;
    notice.set_disconnected(peer);
    transport_->notify(notice.SerializeAsString(), Transport::Audience::kAll);
  }
  wake(*doorbells_);
}

void Faults::on_silent(int peer) {
  std::vector<int> silent;
  for (const int rank : ranks_.everyone()) {
    if (rank == peer || (transport_->pulse(rank).is_nearly_silent() &&
                         roster_.fate_of(rank).kind == Roster::Fate::kHere)) {
      silent.push_back(rank);
    }
  }
  const Error error(
      XFER_PEER_FAILED,
      fmt::format("rank {} has heard nothing from {} for {:g} s: a process is "
                  "stopped, or a link is cut",
                  ranks_.rank(), format_ranks(silent), to_seconds(heartbeat_timeout_)),
      silent);
  knows_of_silence_.exchange(true) ? record(error, 0) : fail_all_calls(error);
}

void Faults::on_stalled(int peer) {
  const double seconds = to_seconds(heartbeat_timeout_) * StallDetector::kBeats / Pulse::kBeats;
  fail_all_calls(roster_.absence_of(peer).value_or(
      Error(XFER_PEER_FAILED,
            fmt::format("rank {} has waited {:g} s for data that rank {} has sent: their "
                        "connection has stopped moving",
                        ranks_.rank(), seconds, peer),
            {peer})));
}

// It spares no call: what a peer had sent may never come.
void Faults::fail_all_calls(const Error& error) {
  record(error, 0);
  announce(error, 0, Transport::Audience::kAll);
}

}  // namespace xfer::impl
