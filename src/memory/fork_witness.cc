#include "memory/fork_witness.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "core/mapping.h"

namespace xfer::impl {

// The file stays empty, and its page is never touched.
ForkWitness::ForkWitness() noexcept
    : file_(::memfd_create("xfer-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (file_ < 0) return;
  void* const page = ::mmap(nullptr, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (page == MAP_FAILED) {
    ::close(std::exchange(file_, -1));
    return;
  }
  page_ = page;
  close_on_fork(file_);
}

ForkWitness::~ForkWitness() {
  if (file_ < 0 || birthplace_.inherited()) return;
  keep_on_fork(file_);
  ::close(file_);
}

void ForkWitness::leave_to_child() noexcept {
  if (page_ != nullptr) ::munmap(std::exchange(page_, nullptr), page_size());
}

bool ForkWitness::is_child_gone() const {
  return birthplace_.inherited() || (file_ >= 0 && ::fcntl(file_, F_ADD_SEALS, F_SEAL_WRITE) == 0);
}

}  // namespace xfer::impl
