#pragma once

#include <cstddef>

#include "core/os/file_descriptor.h"
#include "core/os/mapping.h"

namespace xfer::impl {

/// A mapped memfd, which processes share by passing its descriptor. It has no name in any file
/// system, so it needs no /dev/shm and disappears with its last user, even after a crash.
class SharedFile {
 public:
  /// Reserves `bytes`, of which none may be touched before commit().
  explicit SharedFile(size_t bytes);
  /// Maps another process's file. Throws unless it holds `bytes` and is sealed against shrinking.
  SharedFile(int fd, size_t bytes, Access access = Access::kRead);

  std::byte* base() const { return mapping_.base(); }
  size_t size() const { return mapping_.size(); }
  /// -1 for another process's file.
  int descriptor() const { return file_.get(); }

  /// Allocates the pages of a range, or throws and allocates none. A range of 1 MiB or more must
  /// start on a 2 MiB boundary, and may get the rest of its last 2 MiB too.
  void commit(size_t offset, size_t bytes) const;
  /// Frees the pages of a range, which reads as zeros afterwards.
  void decommit(size_t offset, size_t bytes) const;

 private:
  void allocate_huge_pages(size_t offset, size_t bytes) const;
  bool allocate_pages(size_t offset, size_t bytes) const;

  FileDescriptor file_;
  Mapping mapping_;
};

}  // namespace xfer::impl
