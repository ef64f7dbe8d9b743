#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "core/clock.h"
#include "core/descriptor.h"
#include "core/mapping.h"
#include "device/device.h"

namespace xfer::impl {

/// How to reach a rank. It goes only to the job's members, so knowing the secret proves one.
struct ShmAddress {
  std::array<uint64_t, 2> name{};
  std::array<uint64_t, 2> secret{};
};

/// A connection to a peer.
struct ShmLink {
  Descriptor socket;
  std::unique_ptr<Memory> control;  ///< Read-only.
  Mapping doorbells;                ///< The control block's first page, writable.
};

/// Connects the ranks of one host, each to each, and exchanges their control blocks. Connections
/// from strangers, silent or not, are dropped and delay nobody.
///
/// All ranks finish dial() before any starts exchange(). From then on every pair has a socket, so
/// a rank that dies, or fails and drops its handshake, is noticed at once.
class ShmHandshake {
 public:
  /// Starts listening.
  ShmHandshake(int rank, int size, Duration timeout);

  const ShmAddress& address() const { return address_; }

  /// Connects to the ranks below this one, without waiting for them to answer.
  void dial(std::span<const ShmAddress> addresses);

  /// Returns a link for each rank. This rank's own has only its doorbells.
  std::vector<ShmLink> exchange(const Memory& control);

 private:
  /// Calls `step` on each of the first `peers` ranks but this one, until it has returned true.
  template <class Step>
  void for_each_peer(int peers, Step step);
  void wait() const;
  void admit();
  void identify(Descriptor socket);

  int rank_;
  Duration timeout_;
  ShmAddress address_;
  Descriptor listener_;
  std::vector<ShmLink> links_;
  std::deque<Descriptor> strangers_;
};

}  // namespace xfer::impl
