#pragma once

#include <string_view>
#include <utility>

namespace xfer::impl {

/// Owns a file descriptor. A forked child finds it closed.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  /// Takes the result of the system call named `what`, and throws if the call failed.
  FileDescriptor(int fd, std::string_view what);
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  /// Another descriptor for the same file.
  static FileDescriptor copy_of(int fd);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace xfer::impl
