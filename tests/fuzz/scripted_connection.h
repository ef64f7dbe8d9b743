#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "transport/link/resumable_connection.h"

namespace xfer::test {

/// A connection that takes whatever is written, and whose peer says the given bytes and goes.
class ScriptedConnection {
 public:
  explicit ScriptedConnection(std::string_view script) {
    connection.resume(std::make_unique<Script>(script, written), 1, 0);
    connection.end({XFER_PEER_FAILED, "the script has ended"});
  }

  std::string written;
  impl::Doorbell doorbell;
  impl::ResumableConnection connection{{&doorbell}, {[] {}, [] {}}};

 private:
  struct Script final : impl::Connection {
    Script(std::string_view script, std::string& output) : unread(script), written(output) {}

    impl::TransportKind kind() const override { return impl::TransportKind::kTcp; }
    impl::IoResult write(impl::Pieces pieces) override {
      written.append(reinterpret_cast<const char*>(pieces[0].data), pieces[0].bytes);
      return {pieces[0].bytes};
    }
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
    std::string& written;
  };
};

}  // namespace xfer::test
