// Runs a fuzz target without libFuzzer: on its seeds, and on random changes to them. Given a
// folder, it writes the seeds there instead.

#include <cstdio>
#include <fstream>
#include <random>

#include "fuzz/target.h"

int main(int argc, char** argv) {
  constexpr int kChangedInputs = 3000;
  const std::vector<std::string> seeds = xfer::test::fuzz_seeds();
  if (argc > 1) {
    for (size_t i = 0; i < seeds.size(); ++i) {
      std::ofstream(argv[1] + ("/seed" + std::to_string(i)), std::ios::binary) << seeds[i];
    }
    return 0;
  }
  std::mt19937 random(1);
  for (size_t i = 0; i < seeds.size() + kChangedInputs; ++i) {
    std::string input = seeds.at(i % seeds.size());
    for (size_t changes = i < seeds.size() ? 0 : 1 + (random() % 4); changes > 0; --changes) {
      const size_t at = random() % (input.size() + 1);
      const size_t added = random() % 4 == 0 ? 0 : 1;
      const size_t removed = random() % 4 == 0 ? random() % 8 : 1;
      input.replace(at, removed, added, static_cast<char>(random()));
    }
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  }
  std::printf("%zu seeds and %d changed inputs\n", seeds.size(), kChangedInputs);
  return 0;
}
