#include "random_data.h"

#include <array>
#include <cmath>
#include <cstring>
#include <random>

namespace xfer::bench {
namespace {

reference::Bytes random_bytes(std::mt19937_64& random, size_t count) {
  reference::Bytes bytes(impl::round_up(count, sizeof(uint64_t)));
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(count);
  return bytes;
}

void replace_non_finite_codes(reference::Bytes& codes, xfer_dtype type) {
  if (reference::bits(type) != 8) return;
  std::array<std::byte, 256> finite{};
  for (size_t code = 0; code < finite.size(); ++code) {
    finite[code] = static_cast<std::byte>(std::isfinite(reference::decode(type, code)) ? code : 1);
  }
  for (std::byte& code : codes) code = finite[std::to_integer<size_t>(code)];
}

reference::Bytes random_floats(std::mt19937_64& random, xfer_dtype type, uint64_t count,
                               double lowest, double highest) {
  std::uniform_real_distribution<double> value(lowest, highest);
  reference::Bytes bytes(reference::bytes(type, count));
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t code = type == XFER_E8M0 ? 127 + std::ilogb(value(random))
                                            : reference::encode(type, value(random));
    reference::set_code(bytes, type, i, code);
  }
  return bytes;
}

}  // namespace

reference::Input random_block(const impl::Encoding& encoding, uint64_t seed, int rank,
                              uint64_t block, uint64_t count) {
  std::seed_seq sequence{seed, static_cast<uint64_t>(rank), block};
  std::mt19937_64 random(sequence);
  const xfer_dtype type = encoding.element;
  if (type >= XFER_FP16 && type <= XFER_FP64)
    return {random_floats(random, type, count, -2, 2), {}};

  reference::Input input;
  // The scales have a generator of their own, so that they do not depend on the count.
  std::mt19937_64 random_for_scales(random());
  input.elements = random_bytes(random, encoding.element_bytes(count));
  if (encoding.is_quantized()) {
    replace_non_finite_codes(input.elements, type);
    input.scales = random_floats(random_for_scales, encoding.scale,
                                 impl::divide_up(count, encoding.group), 0x1p-10, 0x1p-5);
  }
  return input;
}

}  // namespace xfer::bench
