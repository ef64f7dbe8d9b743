#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace xfer::test {

/// A port of 127.0.0.1 that is free now, below Linux's ephemeral range.
uint16_t free_port();

/// The addresses on which this process listens for TCP, such as "127.0.0.1:4000".
std::set<std::string> listening_addresses();

size_t count_descriptors();

/// The descriptors of this process's TCP connections.
std::vector<int> connected_sockets();
/// Resets a connection at both ends, and drops what is in its buffers.
void reset_connection(int socket);

/// Moves this process to a new network namespace with a loopback interface. False without root.
bool enter_own_network();

/// A TCP client from outside the job. It connects to a port of 127.0.0.1 once the port listens,
/// sends `bytes`, and stays connected until it is destroyed.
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
