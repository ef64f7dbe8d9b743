#pragma once

#include <filesystem>
#include <optional>

#include "core/os/file_descriptor.h"
#include "net/address.h"
#include "store/directory/journal.h"

namespace xfer::impl::store {

/// The journal's file, in /dev/shm or else in /tmp. It need not survive a reboot, after which the
/// file has another name. An empty journal has no file.
class JournalFile final : public Journal::Storage {
 public:
  /// The caller listens at `address`, and so is the file's only user.
  explicit JournalFile(const Address& address);

  std::vector<Journal::Entry> load() override;
  void append(std::span<const Journal::Entry> entries) override;
  void extend_draft(std::span<const Journal::Entry> entries) override;
  void discard_draft() override;
  void replace(std::span<const Journal::Entry> entries) override;

 private:
  std::string draft_path() const { return path_.string() + ".new"; }
  void give_up();

  std::filesystem::path path_;
  FileDescriptor file_;
  std::optional<FileDescriptor> draft_;  ///< Closed if a write to it has failed.  ///< Locked, to
                                         ///< show that the file is in use.
  bool has_warned_ = false;
};

}  // namespace xfer::impl::store
