#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "bootstrap/lobby.h"
#include "bootstrap/meeting_point.h"
#include "collectives/communicator.h"
#include "collectives/recovery/agreement.h"
#include "collectives/recovery/electorate.h"

namespace xfer::impl {

/// Replaces a communicator with one of other members. It gives an Agreement its clock and its
/// notices, and does the building, all on the caller's thread.
///
/// A call that fails may be made again: what this rank has promised lasts as long as this object.
class Succession final : Agreement::World {
 public:
  explicit Succession(Communicator& parent) : parent_(parent) {}
  Succession(const Succession&) = delete;
  Succession& operator=(const Succession&) = delete;
  ~Succession();

  /// `excluded` are ranks that the caller knows to be gone.
  std::unique_ptr<Communicator> shrink(std::span<const int> excluded = {});
  /// Null if nobody has come. `config` may say where newcomers knock.
  std::unique_ptr<Communicator> grow(int count, double wait_seconds, const JobConfig& config);

 private:
  std::unique_lock<std::mutex> begin();
  bool call_in_newcomers(int count, Duration wait, const JobConfig& config);

  std::unique_ptr<Communicator> agree();
  void attend();
  void build(const Agreement::Task& task);
  void note_failed_build(const Agreement::Task& task, const Error& error);
  std::unique_ptr<Communicator> conclude(uint64_t decision);
  void close_doors();
  std::string secret_of(const wire::RootInfo& meeting) const;

  Standing standing_of(int rank) override { return electorate_->standing_of(rank); }
  void tell(int rank, const wire::Notice& notice) override;
  void pledge() override { electorate_->pledge(); }
  wire::Seat convene(uint64_t ballot, int members) override;

  Communicator& parent_;
  std::mutex mutex_;
  std::unique_ptr<Electorate> electorate_;
  std::unique_ptr<Agreement> agreement_;
  bool has_succeeded_ = false;

  std::unique_ptr<Communicator> built_;
  uint64_t built_ballot_ = 0;

  // Of the call under way.
  uint64_t aborts_ = 0;
  Time deadline_;
  int failed_builds_ = 0;  ///< In a row, with the same number of ranks.
  int failed_size_ = 0;

  // As the coordinator.
  std::unique_ptr<MeetingPoint> meeting_point_;
  std::unique_ptr<Lobby> lobby_;
  Lobby::Party party_;
  uint64_t party_ballot_ = 0;  ///< The one for which the party was invited.
};

}  // namespace xfer::impl
