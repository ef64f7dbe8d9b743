#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <vector>

#include "core/os/file_descriptor.h"
#include "net/auth/tls_session.h"
#include "net/io_result.h"

namespace xfer::impl {

using Descriptors = std::vector<FileDescriptor>;

/// A connected non-blocking socket, TCP or local, with its TLS session if it has one.
class StreamSocket {
 public:
  /// The most descriptors that one write carries.
  static constexpr size_t kMaxDescriptors = 2;

  StreamSocket() = default;
  explicit StreamSocket(FileDescriptor descriptor) : descriptor_(std::move(descriptor)) {}

  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  const FileDescriptor& descriptor() const { return descriptor_; }

  /// All later reads and writes go through the session.
  TlsSession& start_tls(TlsSession::Role role, std::string_view secret);
  /// Null unless the socket is encrypted.
  TlsSession* tls() const { return tls_.get(); }

  /// The next write must pass the rest of the bytes again. Only a local socket carries descriptors.
  /// When the stream ends, these two set errno, to 0 if the peer has closed it.
  IoResult write(std::span<const iovec> pieces, std::span<const FileDescriptor> descriptors = {});
  IoResult read(std::span<const iovec> pieces, Descriptors* descriptors = nullptr);

  /// Whether a read would find data, or the end of the stream.
  bool has_input() const;
  /// Makes the socket's close a reset. The peer then does not take it for the end of this process.
  void reset_on_close() const;

 private:
  FileDescriptor descriptor_;
  std::unique_ptr<TlsSession> tls_;
};

}  // namespace xfer::impl
