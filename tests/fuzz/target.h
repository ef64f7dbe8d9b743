#pragma once

// What each fuzz target defines. libFuzzer drives it in the fuzz preset, and replay.cc elsewhere.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace xfer::test {

/// Messages, each after its length in one byte.
inline std::vector<std::string> unpack(std::string_view bytes) {
  std::vector<std::string> messages;
  while (!bytes.empty()) {
    messages.emplace_back(bytes.substr(1, static_cast<uint8_t>(bytes[0])));
    bytes.remove_prefix(1 + messages.back().size());
  }
  return messages;
}

inline std::string pack(const std::string& message) {
  return static_cast<char>(message.size()) + message;
}

/// Well-formed inputs to start from.
std::vector<std::string> fuzz_seeds();

}  // namespace xfer::test
