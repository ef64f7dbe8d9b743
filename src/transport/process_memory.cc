#include "transport/process_memory.h"

#include <sys/uio.h>

#include <cerrno>
#include <utility>

namespace xfer::impl {

int read_process_memory(int process, const Parts& parts, std::byte* into) {
  const iovec local{into, parts[0].bytes + parts[1].bytes};
  const std::array<iovec, kParts> remote = {
      {{parts[0].data, parts[0].bytes}, {parts[1].data, parts[1].bytes}}};
  const ssize_t read = ::process_vm_readv(process, &local, 1, remote.data(), remote.size(), 0);
  if (read < 0) return errno;
  return std::cmp_equal(read, local.iov_len) ? 0
                                             : EFAULT;  // It stops at a page that it cannot get.
}

}  // namespace xfer::impl
