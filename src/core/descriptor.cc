#include "core/descriptor.h"

#include <unistd.h>

#include "core/error.h"
#include "core/fork.h"

namespace xfer::impl {

Descriptor::Descriptor(int fd, std::string_view what) : fd_(fd) {
  if (fd < 0) fail_errno(what);
  close_on_fork(fd);
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  keep_on_fork(fd_);
  ::close(fd_);
}

}  // namespace xfer::impl
