#include "bootstrap/root_info.h"

#include <cstring>
#include <map>
#include <mutex>

#include "bootstrap/rendezvous/client.h"
#include "bootstrap/rendezvous/listen_sockets.h"
#include "core/crypto.h"
#include "net/wire.h"

namespace xfer::impl {
namespace {

/// A root info holds this magic, a 2-byte length and the message.
constexpr std::string_view kMagic = "xfer";

/// The rendezvous servers that no rank of this process has taken over yet, by name.
class OpenServers {
 public:
  static OpenServers& get() {
    static auto* const instance = new OpenServers;
    return *instance;
  }

  void add(const std::string& name, std::unique_ptr<RendezvousServer> server) {
    std::vector<std::unique_ptr<RendezvousServer>> over;  // Destroyed once the lock is free.
    const std::scoped_lock lock(mutex_);
    for (auto& [other, each] : servers_) {
      if (!each->inherited() && each->is_over()) over.push_back(std::move(each));
    }
    std::erase_if(servers_, [](const auto& entry) { return !entry.second; });
    servers_[name] = std::move(server);
  }

  std::unique_ptr<RendezvousServer> take(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    const auto found = servers_.find(name);
    if (found == servers_.end() || found->second->inherited()) return nullptr;
    return std::move(servers_.extract(found).mapped());
  }

 private:
  std::mutex& mutex_ = make_fork_safe_mutex();
  std::map<std::string, std::unique_ptr<RendezvousServer>> servers_;
};

wire::RootInfo decode(const xfer_root_info& info) {
  const std::string_view bytes(info.bytes, sizeof info.bytes);
  wire::RootInfo message;
  if (!bytes.starts_with(kMagic) ||
      !message.ParseFromString(std::string(without_length(bytes.substr(kMagic.size()))))) {
    fail(XFER_INVALID_ARGUMENT,
         "this is no root info; pass all {} bytes that xfer_root_info_create made", bytes.size());
  }
  if (message.version() != kProtocolVersion) {
    fail(XFER_MISMATCH, "the root info is of protocol version {}, and this rank speaks version {}",
         message.version(), kProtocolVersion);
  }
  return message;
}

}  // namespace

xfer_root_info make_root_info(const Settings& settings) {
  wire::RootInfo message;
  message.set_secret(random_bytes(kSecretBytes));
  RendezvousServer::ListenSockets listeners =
      bind_listen_sockets(settings, HostSpan::kUnknown, message);
  OpenServers::get().add(message.local_name(),
                         std::make_unique<RendezvousServer>(
                             std::move(listeners),
                             Credentials{message.secret(), settings.encryption}, settings.timeout));

  const std::string bytes = std::string(kMagic) + with_length(message.SerializeAsString());
  xfer_root_info info{};
  bytes.copy(info.bytes, sizeof info.bytes);
  return info;
}

BootstrapGroup bootstrap_from_root_info(int rank, int size, const xfer_root_info& info) {
  require_valid_rank(rank, size);
  const wire::RootInfo message = decode(info);
  RendezvousClient::Options options{server_addresses(message),
                                    {message.secret(), process_settings().encryption},
                                    std::nullopt,
                                    OpenServers::get().take(message.local_name())};
  // The server's process may not be a rank, so the ranks compare their tokens themselves.
  return BootstrapGroup::with_key_exchange(
      rank, size, std::make_unique<RendezvousClient>(rank, size, std::move(options)),
      message.secret());
}

}  // namespace xfer::impl
