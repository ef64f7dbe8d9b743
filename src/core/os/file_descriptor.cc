#include "core/os/file_descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/error.h"
#include "core/os/fork.h"

namespace xfer::impl {

FileDescriptor::FileDescriptor(int fd, std::string_view what) : fd_(fd) {
  if (fd < 0) fail_errno(what);
  close_on_fork(fd);
}

FileDescriptor FileDescriptor::copy_of(int fd) {
  return {::fcntl(fd, F_DUPFD_CLOEXEC, 0), "copying a descriptor"};
}

FileDescriptor::~FileDescriptor() {
  if (fd_ < 0) return;
  keep_on_fork(fd_);
  ::close(fd_);
}

}  // namespace xfer::impl
