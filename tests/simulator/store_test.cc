// The store's real directory and members, under random calls and faults.

#include <ranges>

#include "simulator/seeds.h"
#include "simulator/store_calls.h"

namespace xfer::test {
namespace {

using namespace std::chrono_literals;
using store::proto::Query;

constexpr int kKeys = 12;
constexpr uint64_t kRoomy = 64 * impl::kKiB;
constexpr Duration kLongestFault = 3 * kLease;
/// Long enough for all to have joined again, and for the latest write to have landed.
constexpr Duration kSettling = 3 * kLease;

enum Fault : uint8_t {
  kPauseDirectory,
  kReset,
  kBlackHole,
  kRefuseAll,
  kCutAll,
  kRestart,
  // Those below can put objects out of reach.
  kRefuseOne,
  kCutOne,
  kPauseMember,
  kKill,
  kLeave,
  kRestartElsewhere,
};

/// Short steps, so that faults fall between them. The journal is trimmed often.
constexpr store::DirectoryLimits kShortSteps{.step = 2, .batch = 2, .least_changes = 2};

/// No name is a prefix of another, so that a removal by prefix concerns one key.
std::string name_of_key(int key) { return std::to_string(key) + "."; }

class StoreTrial {
 public:
  StoreTrial(uint64_t seed, uint64_t capacity, const store::DirectoryLimits& limits)
      : network(seed, limits), capacity_(capacity) {
    for (int left = 2 + dice.below(3); left > 0; --left) network.add_member(capacity);
    for (int left = dice.below(3); left > 0; --left) network.add_member(0);
  }

  /// Has a member make one call after another.
  void keep_calling(Member& member, Time until, int kinds) {
    network.after(network.up_to(200ms), [=, this, &member] {
      member.run([=, this, &member] {
        if (network.now() >= until) return;
        calls.start({&member, static_cast<StoreCall::Kind>(std::max(dice.below(kinds) - 2, 0)),
                     // Some keys are rarely touched, and so show what a fault has left.
                     name_of_key(dice.below(1 + dice.below(kKeys))),
                     1 + static_cast<uint64_t>(dice.below(dice.one_in(5) ? 900 : 100)),
                     1 + static_cast<uint32_t>(dice.below(2)), dice.one_in(4),
                     [=, this, &member](StoreCall&) { keep_calling(member, until, kinds); }});
      });
    });
  }

  void strike(Fault fault, Time calls_until) {
    const Duration duration = network.up_to(kLongestFault);
    const auto way = static_cast<Wire::Way>(dice.below(2));
    Member& victim = network.anyone();
    struck_at_ = network.now();
    const auto impair = [&](Member& member) {
      member.impaired_until = std::max(member.impaired_until, network.now() + duration);
    };
    for (Member& member : network.members) {
      const bool is_one = &member == &victim;
      if (fault == kRefuseAll || (fault == kRefuseOne && is_one)) network.refuse(member, duration);
      if (fault == kCutAll || (fault == kCutOne && is_one)) network.cut(member, way, duration);
      if (fault != kReset && fault != kBlackHole && fault != kKill && fault != kLeave &&
          (is_one || fault <= kRestart || fault == kRestartElsewhere)) {
        impair(member);
      }
    }
    switch (fault) {
      case kPauseDirectory:
        if (network.directory != nullptr) network.pause(*network.directory, duration);
        break;
      case kReset: network.reset(victim); break;
      case kBlackHole: StoreNetwork::black_hole(victim); break;
      case kPauseMember: network.pause(victim, duration); break;
      case kRestart:
      case kRestartElsewhere: network.restart_directory(duration, fault == kRestart); break;
      case kKill:
      case kLeave: {
        fault == kKill ? network.kill(victim) : network.leave(victim);
        Member& next = network.add_member(dice.one_in(3) ? 0 : capacity_);
        for (const Member& other : network.members) {
          next.impaired_until = std::max(next.impaired_until, other.impaired_until);
        }
        keep_calling(next, calls_until, kAllKinds);
        break;
      }
      default: break;
    }
  }

  /// Calls and faults up to `last_fault`, which overlap at will. Then all heals.
  void run(Fault last_fault) {
    const Time until(6s);
    for (Member& member : network.members) keep_calling(member, until, kAllKinds);
    for (int left = 1 + dice.below(8); left > 0; --left) {
      network.after(500ms + network.up_to(5s),
                    [=, this] { strike(static_cast<Fault>(dice.below(last_fault + 1)), until); });
    }
    finish(until + kLongestFault + kSettling);
  }

  /// Then a new member gets all keys, and the counts.
  void finish(Time time) {
    network.end = time + 2 * kLease + kSettling;
    watch_waits();
    network.after(time - network.now(), [this] {
      Member& reader = network.add_member(0);
      ask_for_counts(reader, before_gets_);
      for (int key = 0; key < kKeys; ++key) {
        calls.start({&reader, StoreCall::kGet, name_of_key(key), 0, 1, false,
                     [this](StoreCall& get) { found[get.key] = get.status; }});
      }
      network.after(2 * kLease, [this, &reader] { ask_for_counts(reader, stats); });
    });
    network.scheduler.run();
    EXPECT_EQ(found.size(), kKeys);
    check_counts();
  }

  static constexpr int kAllKinds = 8;

  StoreNetwork network;
  Dice& dice = network.dice;
  StoreCalls calls{network};
  std::map<std::string, xfer_status> found;
  store::proto::Stats stats;

 private:
  static void ask_for_counts(Member& reader, store::proto::Stats& counts) {
    Query query;
    query.set_kind(Query::STATS);
    reader.ask(query, [&counts](const auto* response) { counts = response->stats(); });
  }

  /// A call waits for as long as its directory is out of reach, and at most two leases beyond that
  /// and beyond the start of the latest fault.
  void watch_waits() {
    for (const StoreCall& call : calls.all()) {
      if (call.ended_at || call.member->is_dead) continue;
      const Time since =
          std::max({call.started_at, call.advanced_at, call.member->impaired_until, struck_at_});
      ASSERT_LE(impl::to_seconds(network.now() - since), impl::to_seconds(2 * kLease))
          << "a call of kind " << int{call.kind} << " on " << call.key << " waits";
    }
    network.after(50ms, [this] { watch_waits(); });
  }

  /// Against what the members themselves hold.
  void check_counts() const {
    std::set<std::string> keys;
    std::map<std::string, int> lacking;
    store::proto::Stats held;
    for (const Member& member : network.members) {
      if (member.is_dead) continue;
      held.set_members(held.members() + 1);
      for (const auto& [offset, record] : member.state.records()) {
        keys.insert(record.key());
        --lacking.try_emplace(record.key(), record.replicas()).first->second;
        const uint64_t length = store::footprint(record.bytes());
        held.set_used_bytes(held.used_bytes() + length);
        held.set_pinned_bytes(held.pinned_bytes() + (record.pinned() ? length : 0));
      }
    }
    EXPECT_EQ(stats.under_replicated(), std::ranges::count(lacking | std::views::values, 1));
    EXPECT_EQ(std::ranges::count(lacking | std::views::values, -1), 0) << "a surplus replica";
    EXPECT_EQ(stats.members(), held.members());
    EXPECT_EQ(stats.objects(), keys.size());
    EXPECT_EQ(stats.used_bytes(), held.used_bytes());
    EXPECT_EQ(stats.pinned_bytes(), held.pinned_bytes());
    for (const auto& [key, status] : found) {
      // A get makes its object recent, and a new replica of that may then evict another.
      if (status == XFER_OK && stats.evictions() > before_gets_.evictions()) continue;
      EXPECT_EQ(status, keys.contains(key) ? XFER_OK : XFER_NOT_FOUND) << key;
    }
  }

  uint64_t capacity_;
  Time struck_at_;
  store::proto::Stats before_gets_;
};

TEST(SimulatedStore, LosesNothingWhileAHolderLivesAndBringsNothingBack) {
  uint64_t replications = 0;
  for_seeds(500, [&](uint64_t seed) {
    StoreTrial trial(seed, kRoomy, kShortSteps);
    const bool has_deaths = seed % 2 == 0;
    trial.run(has_deaths ? kLeave : kPauseMember);
    for (const auto& [key, status] : trial.found) {
      EXPECT_TRUE(status == XFER_OK || trial.calls.may_be_missing(key)) << key << " is lost";
    }
    EXPECT_TRUE(has_deaths || trial.stats.losses() == 0) << trial.stats.losses();
    if (trial.stats.capacity_bytes() >= 2 * kRoomy) {
      EXPECT_EQ(trial.stats.under_replicated(), 0);
    }
    replications += trial.stats.replications();
  });
  EXPECT_GT(replications, 0);
}

TEST(SimulatedStore, BringsNothingBackWhenItIsFullAndPastItsLimits) {
  uint64_t evictions = 0;
  int moves = 0;
  for_seeds(500, [&](uint64_t seed) {
    store::DirectoryLimits limits = kShortSteps;
    limits.most_changes = 2 + (seed % 16);
    limits.absent_storage_nodes = limits.absent_copies = 0;
    StoreTrial trial(seed, 1536, limits);
    trial.run(kRestartElsewhere);
    evictions += trial.stats.evictions();
    for (const Member& member : trial.network.members) moves += member.moves;
  });
  EXPECT_GT(moves, 0);
  EXPECT_GT(evictions, 0);
}

TEST(SimulatedStore, MissesNoObjectForAMomentWhateverBefallsItsDirectory) {
  for_seeds(300, [](uint64_t seed) {
    StoreTrial trial(seed, kRoomy, kShortSteps);
    StoreNetwork& network = trial.network;
    network.after(500ms, [&] {
      for (int key = 0; key < kKeys; ++key) {
        trial.calls.start({&network.anyone(), StoreCall::kPut, name_of_key(key), 100});
      }
    });
    network.after(3s, [&] {
      for (Member& member : network.members) trial.keep_calling(member, Time(9s), 1);
    });
    network.after(3500ms, [&] { trial.strike(static_cast<Fault>(seed % (kRestart + 1)), {}); });
    trial.finish(Time(9s));
    for (const StoreCall& call : trial.calls.all()) EXPECT_EQ(call.status, XFER_OK) << call.key;
  });
}

}  // namespace
}  // namespace xfer::test
