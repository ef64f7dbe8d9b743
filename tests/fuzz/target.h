#pragma once

// What each fuzz target defines. libFuzzer drives it in the fuzz preset, and replay.cc elsewhere.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace xfer::test {

/// Well-formed inputs to start from.
std::vector<std::string> fuzz_seeds();

}  // namespace xfer::test
