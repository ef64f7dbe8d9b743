#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>

#include "store/directory/journal_file.h"
#include "store/memory_journal.h"
#include "support/ranks.h"
#include "support/sockets.h"

namespace xfer::impl::store {
namespace {

using Outcome = Journal::Outcome;

TEST(Journal, RemembersARemovalByPrefixForTheValuesBeforeIt) {
  test::MemoryJournal storage;
  Journal earlier(storage, 1, {});
  earlier.list(1, true);
  const uint64_t call = earlier.next();
  const uint64_t before = earlier.record("ab", call);
  const uint64_t started_at = earlier.next();
  const uint64_t meanwhile = earlier.record("ac", call);
  earlier.record_prefix_removal("a", started_at);
  earlier.sync();
  const Journal journal(storage, 1, {});
  EXPECT_TRUE(journal.has_changed("ab", before));
  EXPECT_TRUE(journal.has_changed("a", before));
  EXPECT_FALSE(journal.has_changed("ac", meanwhile));
  EXPECT_FALSE(journal.has_changed("ba", before));
  EXPECT_EQ(
      journal.outcomes_of(std::array{Journal::Attempt{"ab", call}, Journal::Attempt{"ac", call}}),
      (std::vector{Journal::Outcome::kSuperseded, Journal::Outcome::kLatest}));
}

TEST(Journal, GivesItsSuccessorTheLendersAndTheChangesAboveItsFloor) {
  test::MemoryJournal storage;
  Journal first(storage, 1000, {});
  first.list(1, true);
  first.list(2, true);
  first.list(3, false);
  const uint64_t before = first.record("old", 0);
  first.trim(before);
  first.sync();
  const uint64_t changed = first.record("key", 0);
  first.unlist(2);
  first.sync();

  const Journal second(storage, 1, {});
  EXPECT_THAT(second.storage_nodes(), testing::ElementsAre(testing::Key(1)));
  EXPECT_EQ(second.floor(), before);
  EXPECT_GT(second.latest(), first.latest());
  EXPECT_TRUE(second.has_changed("key", changed - 1));
  EXPECT_FALSE(second.has_changed("key", changed));
  EXPECT_FALSE(second.has_changed("old", 0));
}

TEST(Journal, KnowsWhatBecameOfAnEarlierAttempt) {
  test::MemoryJournal storage;
  Journal journal(storage, 1000, {});
  const std::array calls = {journal.next(), journal.next(), journal.next()};
  journal.record("kept", calls[0]);
  journal.record("removed", calls[1]);
  journal.record("removed", 0);
  journal.record("never", 0);
  const std::vector<Journal::Attempt> attempts = {
      {"kept", calls[0]}, {"removed", calls[1]}, {"never", calls[2]}, {"kept", 999}, {"kept", 0}};
  EXPECT_THAT(journal.outcomes_of(attempts),
              testing::ElementsAre(Outcome::kLatest, Outcome::kSuperseded, Outcome::kNotCommitted,
                                   Outcome::kForgotten, Outcome::kNotCommitted));
}

TEST(Journal, StaysWithinItsLimitWhateverIsWanted) {
  test::MemoryJournal storage;
  Journal journal(storage, 1, {.least_changes = 4, .most_changes = 100});
  journal.list(1, true);
  for (int turn = 0; turn < 2000; ++turn) {
    if (turn < 1000) journal.record("key", 0);
    turn % 2 == 0 ? journal.list(2, true) : journal.unlist(2);
    if (journal.needs_trimming()) journal.trim(journal.floor_for(0));
    journal.sync();
    ASSERT_LE(storage.entries.size(), 170);
  }
  EXPECT_GE(storage.entries.size(), 100);
}

TEST(Journal, HasEveryChangeAtEachStepOfARewrite) {
  test::MemoryJournal storage;
  Journal journal(storage, 1, {.step = 1, .least_changes = 4, .most_changes = 100});
  journal.list(1, true);
  std::vector<uint64_t> sequences;
  int drafting = 0;
  for (int turn = 0; turn < 500; ++turn) {
    sequences.push_back(journal.record(std::to_string(turn), 0));
    turn % 3 == 0 ? journal.list(2, true) : journal.unlist(2);
    if (journal.needs_trimming()) journal.trim(journal.floor_for(0));
    journal.sync();
    drafting += storage.draft.empty() ? 0 : 1;
    const Journal successor(storage, 1, {});
    ASSERT_EQ(successor.storage_nodes(), journal.storage_nodes());
    for (int key = 0; key <= turn; ++key) {
      ASSERT_EQ(successor.has_changed(std::to_string(key), 0), sequences[key] > successor.floor());
    }
    ASSERT_LE(successor.floor(), journal.floor());
  }
  EXPECT_GT(drafting, 50);
  EXPECT_LT(storage.entries.size(), 250);
}

Address at(const std::string& host, uint16_t port) { return resolve({host, port}).front(); }

TEST(JournalFile, HoldsNothingOnceAWriteHasFailed) {
  const Address address = at("127.0.0.1", test::free_port());
  test::run_ranks(1, [&](test::Rank&) {
    const std::vector<Journal::Entry> entries(1000, {1, 2, 3});
    JournalFile file(address);
    file.replace(entries);
    file.append(entries);
    EXPECT_EQ(JournalFile(address).load().size(), 2000);
    rlimit limit{};
    ::getrlimit(RLIMIT_FSIZE, &limit);
    const rlimit small{2500 * sizeof(Journal::Entry), limit.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &small);
    ::signal(SIGXFSZ, SIG_IGN);
    file.append(entries);
    ::setrlimit(RLIMIT_FSIZE, &limit);
    file.append(entries);
    EXPECT_THAT(JournalFile(address).load(), testing::IsEmpty());
  });
}

TEST(JournalFile, GoesWhenAnotherDirectoryCouldMeetItsLenders) {
  const uint16_t port = test::free_port();
  JournalFile(at("127.0.0.1", port)).replace(std::vector<Journal::Entry>(1));
  const JournalFile apart(at("127.0.0.2", port));
  EXPECT_EQ(JournalFile(at("127.0.0.1", port)).load().size(), 1);
  const JournalFile everywhere(at("0.0.0.0", port));
  EXPECT_THAT(JournalFile(at("127.0.0.1", port)).load(), testing::IsEmpty());
}

}  // namespace
}  // namespace xfer::impl::store
