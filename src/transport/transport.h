#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "device/device.h"
#include "transport/control_block.h"

namespace xfer::impl {

/// Connects a rank to its peers, itself included: it lets them read each other's memory, and
/// carries the rare notices that do not go through channels. It never blocks, and is thread-safe.
class Transport {
 public:
  /// Hears what progress() finds. It must not call back into the transport.
  class Listener {
   public:
    virtual void on_notice(int peer, std::string_view notice) = 0;
    /// The peer's process has ended or closed its transport. Follows all its notices.
    virtual void on_gone(int peer) = 0;

   protected:
    ~Listener() = default;
  };

  /// The index under which every rank's control block is shared from the start.
  static constexpr uint32_t kControlBlock = 0;
  static constexpr size_t kMaxNotice = 2048;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Lets `peer` read `memory`, which must outlive the transport. Returns the index by which the
  /// peer attaches it, or nothing if it cannot be shared now.
  virtual std::optional<uint32_t> share(int peer, const Memory& memory) = 0;

  /// What `peer` shared under `index`, valid as long as the transport. Throws if it shared none.
  virtual const Memory& attach(int peer, uint32_t index) = 0;

  virtual Doorbells& doorbells(int peer) = 0;

  /// Dropped if the peer is gone, or has stopped reading for hundreds of notices.
  virtual void notify(int peer, std::string_view notice) = 0;

  /// Hands what has arrived to the listener.
  virtual void progress() = 0;

  /// Readable when progress() has work.
  virtual int descriptor() const = 0;
};

}  // namespace xfer::impl
