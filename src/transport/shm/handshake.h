#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/clock.h"
#include "core/interrupt.h"
#include "core/os/file_descriptor.h"
#include "core/os/mapping.h"
#include "device/device.h"
#include "net/auth/auth_handshake.h"

namespace xfer::impl {

class Worker;

/// A connection to a peer on this host, with the mappings of its control block.
struct ShmLink {
  FileDescriptor socket;
  std::unique_ptr<Memory> control;  ///< Read-only.
  Mapping doorbells;                ///< The control block's first page, writable.
  std::shared_ptr<const FileDescriptor> worker_event;  ///< See Doorbell.
  std::unique_ptr<uint64_t> probe_word;  ///< Only in this rank's own link; see publish_probe().
};

/// Connects every pair of ranks on one host, and exchanges their control blocks and their Workers'
/// eventfds. Connections from other processes, even silent ones, are dropped and cause no delay.
///
/// All ranks finish dial() before any starts exchange(). From then on every pair has a socket, so a
/// rank that dies, or fails and destroys its handshake, is noticed at once.
class ShmHandshake {
 public:
  /// Starts listening.
  ShmHandshake(int rank, int size, Duration timeout, InterruptCheck interrupt = {});

  const std::string& name() const { return name_; }

  /// Connects to the lower ranks in `names`, without waiting for replies. Returns the lowest rank
  /// reached, or this rank if none was. A rank in another network namespace cannot be reached.
  int dial(const std::map<int, std::string>& names, const std::string& secret);

  /// Makes exchange() authenticate peers with `secret`, for a job that had no secret when it
  /// dialed. The secret given to dial() then only identifies which rank made each connection.
  void authenticate_with(std::string secret) { auth_secret_ = std::move(secret); }

  /// Returns a link for each rank; only those of the `members` are filled in. This rank's own link
  /// has no socket and no control block.
  std::vector<ShmLink> exchange(std::span<const int> members, const Memory& control,
                                Worker& worker);

 private:
  /// Calls `step` repeatedly for each peer in `missing`, until it returns true for that peer.
  template <class Step>
  void for_each_peer(std::vector<int> missing, Step step);
  bool is_authenticated(int peer, AuthHandshake& handshake);
  void wait() const;
  void accept();
  void identify(FileDescriptor socket);

  int rank_;
  Duration timeout_;
  InterruptCheck interrupt_;
  std::string name_;
  std::string hello_secret_;
  std::string auth_secret_;
  FileDescriptor listener_;
  std::vector<ShmLink> links_;
  std::deque<FileDescriptor> unauthenticated_;
};

}  // namespace xfer::impl
