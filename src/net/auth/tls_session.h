#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "net/io_result.h"

struct ssl_st;  // NOLINT(readability-identifier-naming)

namespace xfer::impl {

/// One end of a TLS 1.3 session on a non-blocking socket. Both ends prove an external pre-shared
/// key, which is derived from a secret, so there are no certificates. An ephemeral key exchange
/// keeps recorded traffic unreadable even if the secret leaks later.
class TlsSession {
 public:
  enum class Role : uint8_t { kClient, kServer };
  enum class Handshake : uint8_t { kPending, kDone, kDenied, kCut };

  /// The socket must outlive the session.
  TlsSession(int socket, Role role, std::string_view secret);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  /// After kPending, call it again once the socket is readable.
  Handshake advance_handshake();

  /// Counts bytes as written only once the socket has taken their records. It may have encrypted
  /// more, so the next call must pass the rest again. When the stream ends, these two set errno,
  /// to 0 if the peer has closed it.
  IoResult write(std::span<const iovec> pieces);
  IoResult read(std::span<const iovec> pieces);

  /// Whether read() may return data although the socket has none.
  bool has_buffered_input() const { return has_buffered_input_; }

 private:
  struct Callbacks;
  struct Free {
    void operator()(ssl_st* ssl) const;
  };

  /// Encrypts the start of `pieces` into `output_`. Returns how many bytes, or 0 on failure.
  size_t encrypt(std::span<const iovec> pieces);
  /// Returns whether the socket has taken all of `output_`.
  bool flush();

  int socket_;
  std::string key_;
  std::unique_ptr<ssl_st, Free> ssl_;
  std::string output_;
  size_t sent_ = 0;        ///< Of `output_`.
  size_t unreported_ = 0;  ///< Plaintext bytes that have been encrypted, but not counted.
  uint64_t records_ = 0;   ///< Those that have been sent.
  int write_error_ = 0;
  std::optional<int> read_error_;
  bool has_buffered_input_ = false;
};

}  // namespace xfer::impl
