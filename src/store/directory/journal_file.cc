#include "store/directory/journal_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/crypto.h"
#include "core/error.h"
#include "core/log.h"
#include "net/interfaces.h"

namespace xfer::impl::store {
namespace {

namespace fs = std::filesystem;

/// A starting directory deletes the journals that no directory has used for this long.
constexpr std::chrono::days kKeptFor{7};

FileDescriptor open_file(const fs::path& path, int flags) {
  const int fd = ::open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
  return fd < 0 ? FileDescriptor() : FileDescriptor(fd, "open");
}

bool write_all(const FileDescriptor& file, std::span<const Journal::Entry> entries) {
  return std::cmp_equal(::write(file.get(), entries.data(), entries.size_bytes()),
                        entries.size_bytes());
}

bool is_abandoned(const fs::directory_entry& entry) {
  std::error_code ignored;
  if (entry.last_write_time(ignored) > fs::file_time_type::clock::now() - kKeptFor) return false;
  const FileDescriptor file = open_file(entry.path(), O_RDONLY);
  return file && ::flock(file.get(), LOCK_EX | LOCK_NB) == 0;
}

}  // namespace

JournalFile::JournalFile(const Address& address) {
  const fs::path folder = ::access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp";
  const std::string of_user = fmt::format("xfer-store-{}-", ::geteuid());
  const std::string of_port =
      fmt::format("{}{}-{}-", of_user, to_hex(hmac("journal", network_stack_id()).substr(0, 8)),
                  address.port());
  path_ = folder / (of_port + (address.is_wildcard() ? "any" : address.host()));

  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(of_user) || entry.path() == path_) continue;
    // A journal whose storage nodes can reach this directory would miss the changes made here.
    const bool overlaps =
        name.starts_with(of_port) && (address.is_wildcard() || name == of_port + "any");
    if (overlaps || is_abandoned(entry)) fs::remove(entry.path(), ignored);
  }
}

std::vector<Journal::Entry> JournalFile::load() {
  const FileDescriptor file = open_file(path_, O_RDONLY);
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || status.st_uid != ::geteuid()) return {};
  // A truncated last entry is ignored: no response that follows from it was sent.
  std::vector<Journal::Entry> entries(status.st_size / sizeof(Journal::Entry));
  const size_t bytes = std::span(entries).size_bytes();
  if (std::cmp_not_equal(::read(file.get(), entries.data(), bytes), bytes)) return {};
  return entries;
}

void JournalFile::append(std::span<const Journal::Entry> entries) {
  if (file_ && !write_all(file_, entries)) give_up();
}

void JournalFile::extend_draft(std::span<const Journal::Entry> entries) {
  if (!draft_) {
    ::unlink(draft_path().c_str());
    draft_ = open_file(draft_path(), O_WRONLY | O_CREAT | O_EXCL);
  }
  if (*draft_ && !write_all(*draft_, entries)) draft_ = FileDescriptor();
}

void JournalFile::discard_draft() {
  draft_.reset();
  ::unlink(draft_path().c_str());
}

void JournalFile::replace(std::span<const Journal::Entry> entries) {
  file_ = {};
  if (entries.empty()) {
    discard_draft();
    ::unlink(path_.c_str());
    return;
  }
  extend_draft(entries);
  file_ = std::exchange(draft_, std::nullopt).value_or(FileDescriptor());
  if (!file_ || ::flock(file_.get(), LOCK_EX | LOCK_NB) != 0 ||
      ::rename(draft_path().c_str(), path_.c_str()) != 0) {
    give_up();
  }
}

void JournalFile::give_up() {
  file_ = {};
  ::unlink(path_.c_str());
  // A rewrite that is under way may still succeed.
  if (!draft_) discard_draft();
  log(std::exchange(has_warned_, true) ? LogLevel::kDebug : LogLevel::kWarn,
      "the store's journal {} cannot be written, so a restart of the directory would empty the "
      "store; make room in that folder",
      path_.string());
}

}  // namespace xfer::impl::store
