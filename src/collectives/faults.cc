#include "collectives/faults.h"

#include "collectives/notice.h"
#include "core/log.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

/// A peer that runs ahead refusing calls cannot fill memory. A call whose refusal was dropped
/// still fails, as a mismatch.
constexpr size_t kMaxRefusals = 1024;

Error death_of(int peer) {
  return {XFER_PEER_FAILED, fmt::format("the process of rank {} has ended", peer), {peer}};
}

void wake(Doorbells& doorbells) {
  for (auto& [bell] : doorbells.by_traffic) bell.ring();
}

}  // namespace

void Faults::connect(Transport& transport) {
  transport_ = &transport;
  doorbells_ = &transport.doorbells(ranks_.rank());
  for (const int rank : ranks_.everyone()) states_.push_back(&transport.state(rank));
}

const Error* Faults::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_ ? &*failure_ : nullptr;
}

const Error* Faults::failure_or_death() const {
  const std::scoped_lock lock(mutex_);
  const std::optional<Error>& known = failure_ ? failure_ : first_death_;
  return known ? &*known : nullptr;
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

  if (!announced_.exchange(true)) {
    // A failure that was only heard of is passed on too: it may have spared a peer's present
    // call, which this rank now leaves.
    const Error told =
        is_first && error.ranks().empty()
            ? Error(XFER_PEER_FAILED, fmt::format("rank {} failed: {}", rank, error.what()), {rank})
            : *failure();
    transport_->notify(Notice{Notice::kFailed, state_of(rank).completed, told}.encode(),
                       is_first ? Transport::Audience::kAll : Transport::Audience::kContacts);
  }
  // After the notice, so that a reader who sees this finds the cause waiting.
  states_[rank]->generation.fetch_add(1);
  for (const int peer : ranks_.own_host()) wake(transport_->doorbells(peer));
  return *failure();
}

void Faults::note_refusal(int rank, uint64_t call, const Error& reason) {
  const std::string text = fmt::format("rank {} refused call #{}: {}", rank, call, reason.what());
  const std::scoped_lock lock(mutex_);
  if (refusals_.size() == kMaxRefusals) refusals_.erase(refusals_.begin());
  refusals_.try_emplace(call, XFER_PEER_FAILED, text, std::vector{rank});
}

void Faults::refuse(uint64_t call, const Error& reason) {
  note_refusal(ranks_.rank(), call, reason);
  transport_->notify(Notice{Notice::kRefused, call, reason}.encode(), Transport::Audience::kAll);
}

void Faults::leave() { transport_->notify(Notice{}.encode(), Transport::Audience::kContacts); }

std::optional<Error> Faults::refusal_of(uint64_t call) const {
  const std::scoped_lock lock(mutex_);
  const auto found = refusals_.find(call);
  return found == refusals_.end() ? std::nullopt : std::optional(found->second);
}

void Faults::check_obstacles(uint64_t call) const {
  if (const auto refusal = refusal_of(call)) throw Error(*refusal);
  for (const int peer : ranks_.others()) {
    // In this order: a peer that is gone has stored its last word.
    const auto absence = absence_of(peer);
    if (absence && state_of(peer).completed < call) throw Error(*absence);
  }
}

std::optional<Error> Faults::absence_of(int peer) const {
  const std::scoped_lock lock(mutex_);
  if (presence_[peer] == Presence::kLeft) {
    return Error(XFER_PEER_FAILED, fmt::format("rank {} has destroyed its communicator", peer),
                 {peer});
  }
  if (presence_[peer] == Presence::kDead) return death_of(peer);
  // Its notice says more, but is dropped if this rank's socket was full.
  if (state_of(peer).generation != 0) {
    return Error(XFER_PEER_FAILED, fmt::format("the communicator has failed on rank {}", peer),
                 {peer});
  }
  return std::nullopt;
}

Error Faults::investigate(const Error& error) const {
  const std::vector<int>& blamed = error.ranks();
  if (error.status() == XFER_TIMED_OUT || failure() != nullptr) return error;
  transport_->ask(blamed);
  const bool is_lost_connection =
      error.status() == XFER_PEER_FAILED && blamed.size() == 1 && !transport_->is_mapped(blamed[0]);
  return is_lost_connection ? absence_of(blamed[0]).value_or(error) : error;
}

std::optional<Error> Faults::latecomers_to(uint64_t call) const {
  std::vector<int> silent = transport_->ask(ranks_.everyone());
  std::erase_if(silent, [&](int rank) { return absence_of(rank).has_value(); });
  if (!silent.empty()) {
    return Error(XFER_TIMED_OUT, fmt::format("there is no answer from {}", format_ranks(silent)),
                 silent);
  }
  std::vector<int> late;
  uint64_t last = 0;
  for (const int rank : ranks_.everyone()) {
    const uint64_t entered = state_of(rank).entered;
    if (entered >= call || state_of(rank).completed >= call) continue;
    if (late.empty()) last = entered;
    late.push_back(rank);
  }
  if (late.empty()) return std::nullopt;
  const std::string did =
      last == 0 ? std::string("has made no call") : fmt::format("last made call #{}", last);
  return Error(XFER_TIMED_OUT,
               fmt::format("{} did not arrive (rank {} {})", format_ranks(late), late[0], did),
               late);
}

void Faults::on_notice(int peer, std::string_view notice) {
  const std::optional<Notice> heard = Notice::decode(notice, ranks_.size());
  if (!heard) {
    record({XFER_PEER_FAILED, fmt::format("rank {} sent a malformed notice", peer), {peer}}, 0);
  } else if (heard->kind == Notice::kFailed) {
    record(heard->error, heard->call);
  } else if (heard->kind == Notice::kRefused) {
    note_refusal(peer, heard->call, heard->error);
    wake(*doorbells_);
  } else {
    const std::scoped_lock lock(mutex_);
    presence_[peer] = Presence::kLeaving;
  }
}

void Faults::on_gone(int peer) {
  const std::scoped_lock lock(mutex_);
  presence_[peer] = presence_[peer] == Presence::kLeaving ? Presence::kLeft : Presence::kDead;
  if (presence_[peer] == Presence::kDead && !first_death_) first_death_ = death_of(peer);
  anyone_gone_ = true;
  wake(*doorbells_);
}

}  // namespace xfer::impl
