#pragma once

#include <algorithm>
#include <memory>
#include <string_view>

#include "transport/link/resumable_connection.h"

namespace xfer::test {

/// A connection that takes whatever is written, and whose peer says the given bytes and goes.
class ScriptedConnection {
 public:
  explicit ScriptedConnection(std::string_view script) {
    connection.resume(std::make_unique<Script>(script), 1, 0);
    connection.end({XFER_PEER_FAILED, "the script has ended"});
  }

  impl::Doorbell doorbell;
  impl::ResumableConnection connection{{&doorbell}, {[] {}, [] {}}};

 private:
  struct Script final : impl::Connection {
    explicit Script(std::string_view script) : unread(script) {}

    impl::TransportKind kind() const override { return impl::TransportKind::kTcp; }
    impl::IoResult write(impl::Pieces pieces) override { return {pieces[0].bytes}; }
    impl::IoResult read(impl::Pieces pieces) override {
      const size_t bytes = unread.copy(reinterpret_cast<char*>(pieces[0].data), pieces[0].bytes);
      unread.remove_prefix(bytes);
      return {bytes, bytes == 0};
    }
    void wake_for(bool /*reading*/, bool /*writing*/) override {}
    bool has_input() override { return true; }
    uint64_t confirmed_bytes() const override { return UINT64_MAX / 2; }
    Completion flush() override { return Completion::kDone; }

    std::string_view unread;
  };
};

}  // namespace xfer::test
