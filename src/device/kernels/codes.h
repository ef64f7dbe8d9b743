// Conversions between fp32 and the codes of the narrow types, one run of kRun elements at a time.
// The common path needs no integer conversion, which GPUs do at a quarter of the speed or less.

enum { kMantissa = 23 };

INLINE int32_t bits_of(uint32_t element) { return element == kInt4 || element == kE2m1 ? 4 : 8; }

// The bits of eight evenly spaced hif8 values. `flip` is xor-ed into their index.
// clang-format off
#define HIF8(sign, exponent, step, i) ((sign) | (((exponent) << 7) + (step) * (i)) << 16)
#define HIF8_SIX(s, e, step, flip) \
  HIF8(s, e, step, 1 ^ flip), HIF8(s, e, step, 2 ^ flip), HIF8(s, e, step, 3 ^ flip), \
  HIF8(s, e, step, 4 ^ flip), HIF8(s, e, step, 5 ^ flip), HIF8(s, e, step, 6 ^ flip)
#define HIF8_RUN(s, e, step, flip) \
  HIF8(s, e, step, flip), HIF8_SIX(s, e, step, flip), HIF8(s, e, step, 7 ^ flip)
#define HIF8_HALF(s, first) \
  first, HIF8_SIX(s, 104, 128, 0), HIF8(s, 104, 128, 7), \
  HIF8_RUN(s, 127, 16, 0), HIF8_RUN(s, 128, 16, 0), HIF8_RUN(s, 126, 16, 0), \
  HIF8_RUN(s, 129, 16, 0), HIF8_RUN(s, 130, 16, 0), HIF8_RUN(s, 125, 16, 0), \
  HIF8_RUN(s, 124, 16, 0), HIF8_RUN(s, 131, 32, 0), HIF8_RUN(s, 133, 32, 0), \
  HIF8_RUN(s, 122, 32, 4), HIF8_RUN(s, 120, 32, 4), HIF8_RUN(s, 135, 64, 0), \
  HIF8(s, 139, 64, 0), HIF8_SIX(s, 139, 64, 0), (s) | INFINITE_BITS, \
  HIF8_RUN(s, 116, 64, 6), HIF8_RUN(s, 112, 64, 6)
// clang-format on
TABLE uint32_t kHif8Values[256] = {HIF8_HALF(0U, 0U), HIF8_HALF(SIGN, NAN_BITS)};

// Returns field i of `part` minus half its range. The field is read as the low mantissa bits of a
// float whose exponent gives the field's lowest bit the value 1.
INLINE float centred_field(uint32_t part, int bits, int i) {
  const int shift = bits * i % 16;
  const uint32_t base = (uint32_t)(127 + kMantissa - shift) << kMantissa;
  const uint32_t field = (bits * i < 16 ? part : part >> 16) & ((1U << bits) - 1) << shift;
  return as_float(base | field) - as_float(base | 1U << (bits - 1 + shift));
}

// The float types are decoded through fp16, two at a time, with each code at the top of a 16-bit
// half of `part`.
INLINE void decode_part(uint32_t element, uint32_t part, float* values) {
  if (element == kInt8) {
    UNROLL for (int i = 0; i < 4; ++i) values[i] = centred_field(part ^ 0x80808080U, 8, i);
  } else if (element == kE5m2) {
    widen_fp16(part << 8 & 0xff00ff00U, values, values + 2);
    widen_fp16(part & 0xff00ff00U, values + 1, values + 3);
  } else if (element == kE4m3) {
    // Adding one to a magnitude carries only for the NaN code, and the carry completes its
    // exponent.
    const uint32_t nans = ((part & 0x7f7f7f7fU) + 0x01010101U) >> 1;
    const uint32_t exponents = (part >> 1 & 0x3f3f3f3fU) | (nans & 0x40404040U);
    const uint32_t tops = exponents | (part & 0x80808080U);
    widen_fp16((tops << 8 & 0xff00ff00U) | (part << 7 & 0x00800080U), values, values + 2);
    widen_fp16((tops & 0xff00ff00U) | (part >> 1 & 0x00800080U), values + 1, values + 3);
    UNROLL for (int i = 0; i < 4; ++i) values[i] *= 256.0f;
  } else {
    UNROLL for (int i = 0; i < 4; ++i) values[i] = as_float(kHif8Values[part >> 8 * i & 0xff]);
  }
}

INLINE void decode_nibbles(uint32_t element, uint32_t part, float* values) {
  if (element == kInt4) {
    UNROLL for (int i = 0; i < 8; ++i) values[i] = centred_field(part ^ 0x88888888U, 4, i);
    return;
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint32_t top = part << (12 - 4 * i);
    widen_fp16((top & 0x80008000U) | (top >> 3 & 0x0e000e00U), values + i, values + i + 4);
  }
  UNROLL for (int i = 0; i < 8; ++i) values[i] *= 0x1p14f;
}

INLINE void decode_run(uint32_t element, const uint32_t* parts, float scale, float* values) {
  if (bits_of(element) == 4) {
    UNROLL for (int i = 0; i < 2; ++i) decode_nibbles(element, parts[i], values + 8 * i);
  } else {
    UNROLL for (int i = 0; i < 4; ++i) decode_part(element, parts[i], values + 4 * i);
  }
  UNROLL for (int i = 0; i < kRun; ++i) values[i] *= scale;
}

INLINE float load_float(Bytes from) {
  uint32_t parts[4];
  load(from, 4, 4, parts);
  return as_float(parts[0]);
}

INLINE void store_float(Bytes to, float value) {
  const uint32_t bits = as_uint(value);
  store(to, 0, 4, 4, &bits);
}

INLINE float nvfp4_scale(float tensor_scale, uint32_t code) {
  float values[4];
  decode_part(kE4m3, code, values);
  return tensor_scale * values[0];
}

// The offset of the tensor scale in an NVFP4 scale array. Group `*group` of the array becomes a
// group of that tensor.
INLINE uint64_t find_tensor(uint32_t has_spans, uint64_t* group) {
  const uint64_t span = has_spans ? *group / kTeam : 0;
  *group -= span * kTeam;
  return span * (4 + kTeam);
}

// For fp32 and e8m0.
INLINE float scale_of(uint32_t type, uint32_t code) {
  if (type == kFp32) return as_float(code);
  if (code == 0xff) return as_float(NAN_BITS);
  return as_float(max(code << kMantissa, 1U << (kMantissa - 1)));
}

INLINE float load_scale(Bytes scales, uint32_t type, uint32_t has_spans, uint64_t group) {
  if (type == kE8m0) return scale_of(kE8m0, scales[group]);
  if (type == kFp32) return load_float(scales + 4 * group);
  Bytes tensor = scales + find_tensor(has_spans, &group);
  return nvfp4_scale(load_float(tensor), tensor[4 + group]);
}

// Divides `magnitude` by a power of two and rounds to an integer. `unit` is that power's exponent
// field.
INLINE int32_t count_units(float magnitude, uint32_t unit, bool is_stochastic, int32_t random) {
  if (is_stochastic) {
    const float factor = as_float(((254U + kMantissa) << kMantissa) - unit);
    return ((int32_t)(magnitude * factor) + random) >> kMantissa;
  }
  // One ulp of this number equals the unit, so the addition does the rounding.
  const uint32_t magic = unit + (kMantissa << kMantissa);
  return (int32_t)(as_uint(magnitude + as_float(magic)) - magic);
}

INLINE uint32_t float_code(float magnitude, int exponent_bits, int mantissa_bits,
                           bool is_stochastic, int32_t random) {
  const uint32_t lowest = 129 - (1 << (exponent_bits - 1));
  const uint32_t binade = max(as_uint(magnitude) & INFINITE_BITS, lowest << kMantissa);
  // The units include the leading one, and carry into the exponent if rounding doubled them.
  return (binade >> (kMantissa - mantissa_bits)) - (lowest << mantissa_bits) +
         count_units(magnitude, binade - (mantissa_bits << kMantissa), is_stochastic, random);
}

// Returns the upper half of the float to which `magnitude` rounds. It must be at most 15.
INLINE int32_t round_to_hif8(float magnitude, bool is_stochastic, int32_t random) {
  const uint32_t smallest = 105U << kMantissa;
  const uint32_t bits = as_uint(magnitude);
  if (bits < smallest) {
    const bool is_up = is_stochastic ? count_units(magnitude, smallest, true, random) != 0
                                     : bits >= smallest - (1U << kMantissa);
    return is_up ? smallest >> 16 : 0;
  }
  const int kept = (magnitude >= 0x1p-3f) + (magnitude >= 0x1p-7f) + (magnitude >= 0x1p-15f);
  const uint32_t dropped = (1U << (kMantissa - kept)) - 1;
  return ((bits + (is_stochastic ? random & dropped : dropped / 2 + 1)) & ~dropped) >> 16;
}

INLINE uint32_t hif8_code(int32_t rounded) {
  const int32_t exponent = (rounded >> 7) - 127;
  const int32_t mantissa = rounded >> 4 & 7;
  if (exponent >= 2) return 0x10 + 8 * exponent + mantissa;
  if (exponent >= 0) return 0x08 + 8 * exponent + mantissa;
  if (exponent == -1) return 0x18 + mantissa;
  if (exponent >= -3) return 0x20 - 8 * exponent + mantissa;
  if (exponent >= -7) return 0x40 - 4 * exponent + (mantissa >> 1);
  if (exponent >= -15) return 0x60 - 2 * exponent + (mantissa >> 2);
  return rounded == 0 ? 0 : 23 + exponent;
}

// The code of `value`, with its magnitude clipped to `top`. Higher bits are unspecified.
INLINE uint32_t code_of(uint32_t element, float value, float top, bool is_stochastic,
                        int32_t random) {
  const float magnitude = fmin(fabs(value), top);
  const uint32_t sign = as_uint(value) >> 31;
  if (element == kInt8 || element == kInt4) {
    const uint32_t units = count_units(magnitude, 127U << kMantissa, is_stochastic, random);
    return sign != 0 ? 0U - units : units;
  }
  if (element == kE2m1) return float_code(magnitude, 2, 1, is_stochastic, random) | sign << 3;
  if (element == kE4m3) return float_code(magnitude, 4, 3, is_stochastic, random) | sign << 7;
  if (element == kE5m2) return float_code(magnitude, 5, 2, is_stochastic, random) | sign << 7;
  const uint32_t code = hif8_code(round_to_hif8(magnitude, is_stochastic, random));
  return code == 0 ? 0 : code | sign << 7;  // There is no -0: that code is the NaN.
}

// The largest value of the type whose product with `scale` is at most `limit`.
INLINE float at_most(uint32_t element, float limit, float scale) {
  float bound = limit / scale;
  if (fma(bound, scale, -limit) > 0.0f) bound = as_float(as_uint(bound) - 1);
  if (element == kInt8 || element == kInt4) return floor(bound);
  int kept = 3;
  if (element == kE2m1) kept = 1;
  if (element == kE5m2) kept = 2;
  return as_float(as_uint(bound) >> (kMantissa - kept) << (kMantissa - kept));
}
