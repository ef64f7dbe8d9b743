#include "net/auth/tls_session.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <shared_mutex>

#include "core/crypto.h"
#include "core/error.h"
#include "core/sizes.h"
#include "net/sockets.h"

namespace xfer::impl {
namespace {

constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
/// What one system call sends or receives.
constexpr size_t kBatchBytes = 8 * kRecordBytes;
/// RFC 8446 allows AES-GCM 2^24.5 records for each key. OpenSSL 3.0 does not count them.
constexpr uint64_t kRecordsPerKey = uint64_t{1} << 23;

constexpr std::string_view kIdentity = "xfer";
constexpr const char* kCipherSuite = "TLS_AES_128_GCM_SHA256";

/// Held while OpenSSL is called. The library's threads run on while the process forks or exits, and
/// OpenSSL survives neither: a child would inherit its locks, and its exit handler frees its state.
class OpenSslUse {
 public:
  OpenSslUse() : lock_(*shared().mutex), is_possible_(!shared().is_cleaned_up) {}

  bool is_possible() const { return is_possible_; }

 private:
  struct Shared {
    std::shared_mutex* mutex = new std::shared_mutex;
    bool is_cleaned_up = false;
  };

  static Shared& shared() {
    static auto* const instance = [] {
      // Only OpenSSL's first user in the process decides whether it has an exit handler.
      ::OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
      ::OPENSSL_atexit([] {
        const std::scoped_lock lock(*shared().mutex);
        shared().is_cleaned_up = true;
      });
      auto* const made = new Shared;
      ::pthread_atfork([] { shared().mutex->lock(); }, [] { shared().mutex->unlock(); },
                       [] { new (shared().mutex) std::shared_mutex; });
      return made;
    }();
    return *instance;
  }

  std::shared_lock<std::shared_mutex> lock_;
  bool is_possible_;
};

template <class Result>
Result require_tls(Result result) {
  if (result) return result;
  const char* const reason = ::ERR_reason_error_string(::ERR_get_error());
  fail(XFER_SYSTEM_ERROR, "OpenSSL cannot set up TLS 1.3: {}",
       reason == nullptr ? "no reason is given" : reason);
}

}  // namespace

/// What OpenSSL calls, and the objects that all sessions share.
struct TlsSession::Callbacks {
  static SSL_SESSION* make_key(SSL* ssl) {
    const std::string& key = static_cast<TlsSession*>(SSL_get_app_data(ssl))->key_;
    constexpr std::array<unsigned char, 2> kCipherSuiteId = {0x13, 0x01};
    SSL_SESSION* const session = ::SSL_SESSION_new();
    if (session != nullptr &&
        ::SSL_SESSION_set1_master_key(session, bytes_of(key), key.size()) == 1 &&
        ::SSL_SESSION_set_cipher(session, ::SSL_CIPHER_find(ssl, kCipherSuiteId.data())) == 1 &&
        ::SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
      return session;
    }
    ::SSL_SESSION_free(session);
    return nullptr;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity,
                       size_t* identity_bytes, SSL_SESSION** key) {
    *identity = bytes_of(kIdentity);
    *identity_bytes = kIdentity.size();
    *key = make_key(ssl);
    return *key != nullptr ? 1 : 0;
  }

  static int find_key(SSL* ssl, const unsigned char* /*identity*/, size_t /*identity_bytes*/,
                      SSL_SESSION** key) {
    *key = make_key(ssl);
    return *key != nullptr ? 1 : 0;
  }

  static SSL_CTX* context() {
    static SSL_CTX* const instance = [] {
      SSL_CTX* const made = require_tls(::SSL_CTX_new(::TLS_method()));
      require_tls(SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION));
      require_tls(::SSL_CTX_set_ciphersuites(made, kCipherSuite));
      ::SSL_CTX_set_psk_use_session_callback(made, offer_key);
      ::SSL_CTX_set_psk_find_session_callback(made, find_key);
      ::SSL_CTX_set_num_tickets(made, 0);
      SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
      ::SSL_CTX_clear_options(made, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
      // The layers above know where their streams end.
      ::SSL_CTX_set_options(made, SSL_OP_IGNORE_UNEXPECTED_EOF);
      SSL_CTX_set_read_ahead(made, 1);
      ::SSL_CTX_set_default_read_buffer_len(made, kBatchBytes / 2);
      return made;
    }();
    return instance;
  }

  /// Collects records in `output_`. OpenSSL's own socket BIO would send each record by itself, and
  /// raise SIGPIPE.
  static BIO_METHOD* output_method() {
    static BIO_METHOD* const instance = [] {
      BIO_METHOD* const made = require_tls(::BIO_meth_new(BIO_TYPE_SOURCE_SINK, "xfer output"));
      ::BIO_meth_set_write(made, [](BIO* bio, const char* data, int bytes) {
        static_cast<TlsSession*>(::BIO_get_data(bio))->output_.append(data, bytes);
        return bytes;
      });
      ::BIO_meth_set_ctrl(
          made, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
      return made;
    }();
    return instance;
  }
};

void TlsSession::Free::operator()(ssl_st* ssl) const {
  if (const OpenSslUse use; use.is_possible()) ::SSL_free(ssl);
}

TlsSession::TlsSession(int socket, Role role, std::string_view secret)
    : socket_(socket), key_(hmac(secret, "xfer pre-shared key")) {
  const OpenSslUse use;
  if (!use.is_possible()) fail(XFER_ABORTED, "the process is exiting");
  ssl_.reset(require_tls(::SSL_new(Callbacks::context())));
  SSL_set_app_data(ssl_.get(), this);
  ::SSL_set0_rbio(ssl_.get(), require_tls(::BIO_new_socket(socket, BIO_NOCLOSE)));
  BIO* const output = require_tls(::BIO_new(Callbacks::output_method()));
  ::BIO_set_data(output, this);
  ::BIO_set_init(output, 1);
  ::SSL_set0_wbio(ssl_.get(), output);
  role == Role::kClient ? ::SSL_set_connect_state(ssl_.get()) : ::SSL_set_accept_state(ssl_.get());
}

TlsSession::~TlsSession() = default;

TlsSession::Handshake TlsSession::advance_handshake() {
  const OpenSslUse use;
  if (!use.is_possible()) return Handshake::kCut;
  ::ERR_clear_error();
  const int error = ::SSL_get_error(ssl_.get(), ::SSL_do_handshake(ssl_.get()));
  ::ERR_clear_error();
  // A new socket has room for a whole handshake.
  const bool is_sent = flush();
  if (error == SSL_ERROR_SSL) return Handshake::kDenied;
  if (!is_sent) return Handshake::kCut;
  if (error == SSL_ERROR_WANT_READ) return Handshake::kPending;
  if (error != SSL_ERROR_NONE) return Handshake::kCut;
  has_buffered_input_ = ::SSL_has_pending(ssl_.get()) == 1;
  // A server may ignore the key and show a certificate instead.
  return ::SSL_session_reused(ssl_.get()) == 1 ? Handshake::kDone : Handshake::kDenied;
}

bool TlsSession::flush() {
  while (sent_ < output_.size() && write_error_ == 0) {
    const ssize_t sent = ::send(socket_, &output_[sent_], output_.size() - sent_, MSG_NOSIGNAL);
    if (sent < 0 && would_block()) return false;
    if (sent < 0) write_error_ = errno;
    if (sent > 0) sent_ += sent;
  }
  output_.clear();
  sent_ = 0;
  return write_error_ == 0;
}

size_t TlsSession::encrypt(std::span<const iovec> pieces) {
  const OpenSslUse use;
  bool is_intact = use.is_possible();
  const auto seal = [&](const void* data, size_t bytes) {
    if (!is_intact || bytes == 0) return;
    if (++records_ % kRecordsPerKey == 0)
      ::SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    is_intact = ::SSL_write(ssl_.get(), data, static_cast<int>(bytes)) > 0;
  };

  // Pieces that do not fill a record share one.
  std::array<std::byte, kRecordBytes> gathered;
  size_t filled = 0;
  size_t total = 0;
  for (const iovec& piece : pieces) {
    for (size_t done = 0; done < piece.iov_len && total < kBatchBytes;) {
      const std::byte* const data = static_cast<const std::byte*>(piece.iov_base) + done;
      const size_t bytes = std::min(piece.iov_len - done, kRecordBytes - filled);
      if (bytes == kRecordBytes) {
        seal(data, bytes);
      } else {
        std::memcpy(&gathered[filled], data, bytes);
        filled += bytes;
        if (filled == kRecordBytes) seal(gathered.data(), std::exchange(filled, 0));
      }
      done += bytes;
      total += bytes;
    }
  }
  seal(gathered.data(), filled);
  if (!is_intact && use.is_possible()) ::ERR_clear_error();
  return is_intact ? total : 0;
}

IoResult TlsSession::write(std::span<const iovec> pieces) {
  if (unreported_ == 0 && write_error_ == 0) {
    unreported_ = encrypt(pieces);
    if (unreported_ == 0) write_error_ = EPROTO;
  }
  if (!flush()) {
    errno = write_error_;
    return {0, write_error_ != 0};
  }
  size_t bytes = 0;
  for (const iovec& piece : pieces) bytes += std::min(piece.iov_len, unreported_ - bytes);
  unreported_ -= bytes;
  return {bytes};
}

IoResult TlsSession::read(std::span<const iovec> pieces) {
  if (read_error_) {
    errno = *read_error_;
    return {0, true};
  }
  const OpenSslUse use;
  if (!use.is_possible()) return {};
  // Otherwise SSL_get_error() would report an error of this thread's other code.
  if (::ERR_peek_error() != 0) ::ERR_clear_error();
  size_t total = 0;
  for (const iovec& piece : pieces) {
    for (size_t done = 0, bytes = 0; done < piece.iov_len; done += bytes, total += bytes) {
      if (total > 0 && !has_buffered_input_) return {total};
      errno = 0;
      const int result = ::SSL_read_ex(ssl_.get(), static_cast<std::byte*>(piece.iov_base) + done,
                                       piece.iov_len - done, &bytes);
      has_buffered_input_ = result == 1 && ::SSL_has_pending(ssl_.get()) == 1;
      if (result == 1) continue;
      const int system_error = errno;
      const int error = ::SSL_get_error(ssl_.get(), result);
      // OpenSSL would also wait for a socket that is no longer connected.
      if (error == SSL_ERROR_WANT_READ && system_error != ENOTCONN) return {total};
      ::ERR_clear_error();
      has_buffered_input_ = true;
      errno = read_error_.emplace(error == SSL_ERROR_SSL ? EBADMSG : system_error);
      return {total, total == 0};
    }
  }
  return {total};
}

}  // namespace xfer::impl
