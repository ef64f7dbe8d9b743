#pragma once

#include "store/directory/journal.h"

namespace xfer::test {

/// What a host keeps for its next directory.
struct MemoryJournal final : impl::store::Journal::Storage {
  using Entry = impl::store::Journal::Entry;

  std::vector<Entry> load() override { return entries; }
  void append(std::span<const Entry> more) override {
    if (!entries.empty()) entries.insert(entries.end(), more.begin(), more.end());
  }
  void extend_draft(std::span<const Entry> more) override {
    draft.insert(draft.end(), more.begin(), more.end());
  }
  void discard_draft() override { draft.clear(); }
  void replace(std::span<const Entry> rest) override {
    extend_draft(rest);
    entries = std::exchange(draft, {});
  }

  std::vector<Entry> entries;
  std::vector<Entry> draft;
};

}  // namespace xfer::test
