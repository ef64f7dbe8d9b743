#pragma once

// What a program does to a call's buffers in host memory: it has just written the input, and it
// goes on to read the output. That decides which core's cache holds each line.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/sizes.h"

namespace xfer::bench {

/// Writes a word in each cache line.
inline void write_each_line(std::span<std::byte> input) {
  // In every element and scale type, these bytes are ordinary finite numbers.
  constexpr uint32_t kWord = 0x38383838;
  for (size_t at = 0; at + sizeof kWord <= input.size(); at += impl::kCacheLine) {
    std::memcpy(&input[at], &kWord, sizeof kWord);
  }
  asm volatile("" : : "r"(input.data()) : "memory");
}

/// Reads a word of each cache line.
inline void read_each_line(std::span<const std::byte> output) {
  uint32_t sum = 0;
  for (size_t at = 0; at + sizeof sum <= output.size(); at += impl::kCacheLine) {
    uint32_t word = 0;
    std::memcpy(&word, &output[at], sizeof word);
    sum += word;
  }
  asm volatile("" : : "r"(sum) : "memory");
}

}  // namespace xfer::bench
