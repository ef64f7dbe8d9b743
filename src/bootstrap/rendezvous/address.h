#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "config/job_file.h"
#include "config/launcher.h"
#include "net/message_socket.h"

namespace xfer::impl {

/// The address at which a job's rank 0 listens when the caller provides none. The other ranks
/// connect there at start-up, and newcomers later. It comes from the settings, a file or the
/// launcher, in that order of precedence.
class RendezvousAddress {
 public:
  /// `size` is the number of ranks that the job started with. Throws if ranks on several hosts have
  /// no address, if anyone could connect to it, or if nothing distinguishes a single-host job from
  /// others on its host.
  RendezvousAddress(const JobFile* file, const LaunchEnv& launch, int size,
                    const Settings& settings);

  /// Whether the job is on one host, and nothing distinguishes it from other jobs there.
  static bool is_unnamed(const JobFile* file, const LaunchEnv& launch, int size,
                         const Settings& settings);

  const Credentials& credentials() const { return credentials_; }
  /// Whether only this user's processes on this host can use it.
  bool is_local() const { return address_ && address_->is_local(); }

  struct ListenSocket {
    FileDescriptor socket;
    Address address;  ///< Where this process itself connects.
  };

  /// Listens at the address, on rank 0.
  ListenSocket open() const;

  /// Resolves the address, on the other ranks. Retries for up to `timeout`.
  std::vector<Address> find(Duration timeout) const;
  /// The same port on the file's other hosts, to which rank 0 may have moved.
  std::vector<Address> find_on_other_hosts() const;

 private:
  const JobFile* file_;
  Credentials credentials_;
  std::optional<Address> address_;  ///< Set if it is on this host.
  HostPort host_port_;
};

}  // namespace xfer::impl
