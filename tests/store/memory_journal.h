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
  void replace(std::span<const Entry> all) override { entries.assign(all.begin(), all.end()); }

  std::vector<Entry> entries;
};

}  // namespace xfer::test
