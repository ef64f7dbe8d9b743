#include "core/os/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "core/error.h"
#include "core/os/free_memory.h"
#include "core/settings.h"
#include "core/sizes.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

constexpr int kMadviseCollapse = 25;  // Linux 6.1; older C libraries lack the name.

/// A large commit proceeds in steps and checks the free memory before each, since the job's other
/// ranks allocate at the same time.
constexpr size_t kCommitStep = 64 * kMiB;

/// Reading the free memory takes a hundred times as long as committing a page, so small commits
/// share a check.
bool is_check_due(size_t bytes) {
  static constinit std::atomic<size_t> unchecked{0};
  if (unchecked.fetch_add(round_up(bytes, page_size())) + bytes < kMiB) return false;
  unchecked = 0;
  return true;
}

FileDescriptor create_file(size_t bytes) {
  rlimit limit{};
  // Past this limit ftruncate would raise SIGXFSZ.
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    fail(XFER_OUT_OF_MEMORY,
         "a segment of {} is over the file size limit of {}; raise `ulimit -f` or lower "
         "XFER_ALLOC_SEGMENT_SIZE",
         format_size(bytes), format_size(limit.rlim_cur));
  }
  FileDescriptor file(::memfd_create("xfer", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) fail_errno("sizing a segment");
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail_errno("sealing a segment");
  }
  return file;
}

}  // namespace

SharedFile::SharedFile(size_t bytes)
    : file_(create_file(round_up(bytes, kHugePage))),
      mapping_(file_.get(), round_up(bytes, kHugePage), Access::kReadWrite) {
  // A core dump would fault in every uncommitted page.
  ::madvise(base(), size(), MADV_DONTDUMP);
}

SharedFile::SharedFile(int fd, size_t bytes, Access access) {
  // Reading past the end of a file is SIGBUS, so the file must be long enough and stay so.
  struct stat status{};
  const int seals = ::fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(fd, &status) != 0 ||
      std::cmp_less(status.st_size, bytes)) {
    fail(XFER_PEER_FAILED, "a peer's segment is not sealed shared memory of {}",
         format_size(bytes));
  }
  mapping_ = Mapping(fd, bytes, access);
  ::madvise(base(), size(), MADV_DONTDUMP);
}

void SharedFile::commit(size_t offset, size_t bytes) const {
  // A last block that is at least half used gets a huge page too.
  const size_t huge = process_settings().huge_pages ? round_down(bytes + kMiB, kHugePage) : 0;
  const size_t total = std::max(bytes, huge);
  try {
    for (size_t done = 0; done < total; done += kCommitStep) {
      // fallocate does not fail when memory runs out: it wakes the out-of-memory killer.
      if (const uint64_t room = is_check_due(total - done) ? free_memory() : total;
          room < total - done) {
        fail(XFER_OUT_OF_MEMORY, "{} were asked for, and only {} of memory are free",
             format_size(bytes), format_size(room + done));
      }
      if (done < huge) allocate_huge_pages(offset + done, std::min(kCommitStep, huge - done));
      if (!allocate_pages(offset + done, std::min(kCommitStep, total - done))) {
        fail_errno(fmt::format("taking {} of shared memory", format_size(bytes)));
      }
    }
  } catch (...) {
    decommit(offset, total);
    throw;
  }
}

void SharedFile::decommit(size_t offset, size_t bytes) const {
  const size_t pages = round_up(bytes, page_size());
  // The registration caches of libfabric, UCX and MPI watch madvise, and not fallocate.
  ::madvise(base() + offset, pages, MADV_DONTNEED);
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(pages));
}

// MADV_HUGEPAGE does nothing for shared memory under the usual shmem_enabled=never. MADV_COLLAPSE
// works regardless, on blocks that have a resident page. If it fails, small pages are used.
void SharedFile::allocate_huge_pages(size_t offset, size_t bytes) const {
  for (size_t block = offset; block < offset + bytes; block += kHugePage) {
    if (!allocate_pages(block, 1)) return;
    *static_cast<volatile std::byte*>(base() + block) = std::byte{0};
    // EAGAIN means that the page was briefly held elsewhere.
    for (int attempt = 0; attempt < 3; ++attempt) {
      if (::madvise(base() + block, kHugePage, kMadviseCollapse) == 0) break;
      if (errno != EAGAIN) return;
    }
  }
}

bool SharedFile::allocate_pages(size_t offset, size_t bytes) const {
  // An interrupted fallocate undoes its work, so a profiler's timer could starve a long one.
  for (size_t done = 0; done < bytes;) {
    const size_t step = std::min(kHugePage, bytes - done);
    if (::fallocate(file_.get(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(step)) ==
        0) {
      done += step;
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace xfer::impl
