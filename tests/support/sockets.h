#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

namespace xfer::test {

/// A port of 127.0.0.1 that is free now, below those that Linux gives out by itself.
uint16_t free_port();

/// Where this process listens for TCP, such as "127.0.0.1:4000".
std::set<std::string> listening_addresses();

size_t count_descriptors();

/// Moves this process to a new network namespace with a loopback interface. False without root.
bool enter_own_network();

/// Connects to a port of 127.0.0.1 once it listens, sends `bytes`, and stays until it is destroyed.
class Stranger {
 public:
  Stranger(uint16_t port, std::string_view bytes);
  Stranger(const Stranger&) = delete;
  Stranger& operator=(const Stranger&) = delete;
  ~Stranger();

 private:
  int socket_ = -1;
};

}  // namespace xfer::test
