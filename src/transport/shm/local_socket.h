#pragma once

// Sockets between processes of one host. They keep message boundaries and carry descriptors.
// Their names are abstract, so no file is left behind, and no call blocks.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/descriptor.h"

namespace xfer::impl {

enum class Delivery : uint8_t { kDone, kLater, kClosed };

Descriptor listen_local(std::string_view name);

struct Dialed {
  Delivery delivery = Delivery::kLater;  ///< kLater if the queue is full, kClosed if none listens.
  Descriptor socket;
};

Dialed connect_local(std::string_view name);

/// The process at the other end, or 0 if that is unknown or has no id in this namespace.
int process_behind(const Descriptor& socket);

/// `fd` is -1 to attach no descriptor.
Delivery send_local(const Descriptor& socket, std::span<const std::byte> message, int fd);

struct Received {
  Delivery delivery = Delivery::kLater;
  size_t bytes = 0;
  Descriptor attached;

  /// For a message that was sent with a descriptor. Throws if this process had no room for it.
  int require_descriptor() const;
};

Received receive_local(const Descriptor& socket, std::span<std::byte> into);

}  // namespace xfer::impl
