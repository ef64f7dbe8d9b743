// Quantizes in one pass: the residual, the rotation, the scale, the codes and the new residual.

// A value is encoded as min(|value| / divisor, top), with its sign.
typedef struct {
  uint32_t code;
  float scale;
  float divisor;
  float top;  // Negative for a group that is not finite, whose codes are 0.
} Scaling;

// Returns the largest magnitude as bits, which order like the magnitudes, with NaN highest.
INLINE uint32_t largest_in_run(const float* values) {
  uint32_t largest = 0;
  UNROLL for (int i = 0; i < kRun; ++i) largest = max(largest, as_uint(values[i]) & ~SIGN);
  return largest;
}

// The greatest `value` among each `items` consecutive work items, which is at most a team.
INLINE uint32_t greatest_among(uint32_t items, uint32_t value, Tile tile) {
  const uint32_t lane = item_in_block() % kTeam;
  LOCAL uint32_t* const own = (LOCAL uint32_t*)(tile + 4 * (item_in_block() - lane));
  own[lane] = value;
  sync_team();
  UNROLL for (uint32_t other = 1; other < 8; ++other) {
    if (other < items) value = max(value, own[lane ^ other]);
  }
  NO_UNROLL for (uint32_t other = 8; other < items; ++other) value = max(value, own[lane ^ other]);
  sync_team();
  return value;
}

INLINE uint32_t if_finite(uint32_t magnitude) { return magnitude < INFINITE_BITS ? magnitude : 0; }

INLINE float tensor_scale_for(uint32_t largest) {
  return largest == 0 ? 0.0f : fmax(as_float(largest) / (448.0f * 6.0f), 0x1p-117f);
}

// It is rounded up for stochastic rounding, which clipping would bias.
INLINE uint32_t nvfp4_scale_code(const Quantizing* job, uint32_t largest, float tensor_scale) {
  if (largest == 0 || largest >= INFINITE_BITS) return largest == 0 ? 0 : 0x7f;
  const float wanted = fmax(as_float(largest) / job->largest / tensor_scale, 0x1p-9f);
  return code_of(kE4m3, wanted, 448.0f, job->is_stochastic != 0, (1 << kMantissa) - 1);
}

INLINE uint32_t scale_code(const Quantizing* job, int32_t largest) {
  const bool is_special = largest >= (int32_t)INFINITE_BITS;
  if (job->scale == kFp32) {
    if (is_special) return NAN_BITS;
    return largest == 0 ? 0 : as_uint(fmax(as_float((uint32_t)largest) / job->largest, 0x1p-126f));
  }
  if (is_special) return 0xff;
  const int32_t aim = (int32_t)as_uint(job->largest);
  const int32_t exponent = job->follows_ocp ? (largest >> kMantissa) - (aim >> kMantissa)
                                            : (largest - aim + (1 << kMantissa) - 1) >> kMantissa;
  return max(exponent + 127, 0);
}

INLINE Scaling scale_group(const Quantizing* job, uint32_t largest, float tensor_scale,
                           float limit) {
  Scaling scaling;
  if (job->scale == kE4m3) {
    scaling.code = nvfp4_scale_code(job, largest, tensor_scale);
    scaling.scale = nvfp4_scale(tensor_scale, scaling.code);
  } else {
    scaling.code = scale_code(job, (int32_t)largest);
    scaling.scale = scale_of(job->scale, scaling.code);
  }
  scaling.divisor = scaling.scale;
  scaling.top = job->largest;
  if (largest == 0 || largest >= INFINITE_BITS) {
    scaling.divisor = 1.0f;
    scaling.top = largest == 0 ? 0.0f : -1.0f;
  } else if (scaling.divisor * job->largest > limit &&
             !(job->input == kFp32 && as_float(largest) > limit)) {
    scaling.top = at_most(job->element, limit, scaling.divisor);
  }
  return scaling;
}

// 23 random bits for the element at `index`, from two keyed rounds of multiply and xor-shift.
INLINE int32_t random_bits(uint64_t key, uint32_t index) {
  uint32_t word = index + (uint32_t)key;
  word = ((word ^ word >> 16) * 0x7feb352dU) ^ (uint32_t)(key >> 32);
  word = (word ^ word >> 15) * 0x846ca68bU;
  return (word ^ word >> 16) >> (32 - kMantissa);
}

INLINE void code_as(uint32_t element, bool is_stochastic, const Quantizing* job, uint32_t index,
                    const float* values, float top, uint32_t* parts) {
  const int bits = bits_of(element);
  uint64_t low = 0;
  uint64_t high = 0;
  UNROLL_LONG for (int i = 0; i < kRun; ++i) {
    const int32_t random = is_stochastic ? random_bits(job->key, index + i) : 0;
    const uint64_t code = code_of(element, values[i], top, is_stochastic, random);
    const uint64_t field = (code & ((1U << bits) - 1)) << (i * bits % 64);
    low |= i * bits < 64 ? field : 0;
    high |= i * bits < 64 ? 0 : field;
  }
  split(low, parts);
  split(high, parts + 2);
}

// Branches on the element type once per run, and not once per element.
INLINE void code_rounded(bool is_stochastic, const Quantizing* job, uint32_t index,
                         const float* values, float top, uint32_t* parts) {
  switch (job->element) {
    case kInt8: code_as(kInt8, is_stochastic, job, index, values, top, parts); break;
    case kInt4: code_as(kInt4, is_stochastic, job, index, values, top, parts); break;
    case kE2m1: code_as(kE2m1, is_stochastic, job, index, values, top, parts); break;
    case kE4m3: code_as(kE4m3, is_stochastic, job, index, values, top, parts); break;
    case kE5m2: code_as(kE5m2, is_stochastic, job, index, values, top, parts); break;
    default: code_as(kHif8, is_stochastic, job, index, values, top, parts); break;
  }
}

INLINE void code_run(const Quantizing* job, uint64_t first, Scaling scaling, const float* values,
                     uint32_t* parts) {
  UNROLL for (int i = 0; i < 4; ++i) parts[i] = 0;
  if (scaling.top < 0.0f) return;
  float scaled[kRun];
  if (job->scale == kE8m0) {
    const float inverse = 1.0f / scaling.divisor;  // Exact, for a power of two.
    UNROLL for (int i = 0; i < kRun; ++i) scaled[i] = values[i] * inverse;
  } else {
    UNROLL for (int i = 0; i < kRun; ++i) scaled[i] = values[i] / scaling.divisor;
  }
  const uint32_t index = job->first + (uint32_t)first;
  if (job->is_stochastic) {
    code_rounded(true, job, index, scaled, scaling.top, parts);
  } else {
    code_rounded(false, job, index, scaled, scaling.top, parts);
  }
}

INLINE void store_codes(const Quantizing* job, const Bytes* at, uint64_t first, uint32_t scale,
                        float tensor_scale, const uint32_t* parts) {
  if (bits_of(job->element) == 8) {
    store_at(at[kElements], job->count, first, 16, parts);
  } else {
    store_at(at[kElements], (job->count + 1) / 2, first / 2, 8, parts);
  }
  uint64_t group = first >> job->group_shift;
  if (first >= job->count || group << job->group_shift != first) return;
  if (job->scale == kE8m0) {
    at[kScales][group] = (uint8_t)scale;
  } else if (job->scale == kE4m3) {
    Bytes tensor = at[kScales] + find_tensor(job->has_spans, &group);
    tensor[4 + group] = (uint8_t)scale;
    if (job->has_spans && group == 0) store_float(tensor, tensor_scale);
  } else {
    store(at[kScales] + 4 * group, 0, 4, 4, &scale);
  }
}

INLINE void feed_back(const Quantizing* job, Bytes residual, uint64_t first, const float* exact,
                      float* decoded, Tile tile) {
  if (job->rounded_to != kFp32) {
    uint32_t parts[kRun];
    narrow(job->rounded_to, decoded, kRun, parts);
    widen(job->rounded_to, parts, kRun, decoded);
  }
  float sums[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) sums[i] = 0.0f;
  if (job->is_result) load_run(residual, kFp32, job->count, first, sums);
  UNROLL for (int i = 0; i < kRun; ++i) {
    const float sum = sums[i] + (exact[i] - decoded[i]) * job->weight;
    sums[i] = is_finite(sum) ? sum : 0.0f;
  }
  store_run(residual, kFp32, job->count, first, sums, false, tile);
}

// Loads a run of the input and adds the residual to it.
INLINE void load_input(const Quantizing* job, const Bytes* at, uint64_t first, bool has_residual,
                       float* exact) {
  load_run(at[kInput], job->input, job->count, first, exact);
  if (has_residual && !job->is_result) {
    float lost[kRun];
    load_run(at[kResidual], kFp32, job->count, first, lost);
    UNROLL for (int i = 0; i < kRun; ++i) {
      exact[i] = clipped(exact[i] + lost[i] * job->factor, exact[i], job->input_limit);
    }
  }
}

// Encodes the run at element `first`. A team's runs are consecutive, and begin a span.
INLINE void encode_run(const Quantizing* job, const Bytes* at, uint64_t first, Tile tile,
                       bool rotates, bool has_residual) {
  const bool is_whole = is_in_whole_group(first, job->count, job->group_shift);
  float exact[kRun];
  float values[kRun];
  load_input(job, at, first, has_residual, exact);
  UNROLL for (int i = 0; i < kRun; ++i) values[i] = exact[i];
  if (rotates) rotate_run(values, is_whole, job->group_shift, tile);

  // An NVFP4 group is one run, so there the exchange serves the span.
  const uint32_t own = largest_in_run(values);
  const uint32_t shared = job->has_spans ? kTeam : (1U << job->group_shift) / kRun;
  const uint32_t greatest = greatest_among(shared, job->has_spans ? if_finite(own) : own, tile);
  if (job->group_shift != 0) {
    float tensor_scale = 0.0f;
    if (job->scale == kE4m3) {
      tensor_scale = job->has_spans ? tensor_scale_for(greatest) : load_float(at[kScales]);
    }
    // Rotated values are clipped when they have been rotated back.
    const float limit = rotates && is_whole ? as_float(INFINITE_BITS - 1) : job->code_limit;
    const Scaling scaling = scale_group(job, job->has_spans ? own : greatest, tensor_scale, limit);
    uint32_t parts[4];
    code_run(job, first, scaling, values, parts);
    store_codes(job, at, first, scaling.code, tensor_scale, parts);
    if (has_residual) decode_run(job->element, parts, scaling.scale, values);
  }
  if (!has_residual) return;
  if (rotates) rotate_run_back(values, is_whole, job->group_shift, job->rotation_limit, tile);
  feed_back(job, at[kResidual], first, exact, values, tile);
}

INLINE void encode(const Quantizing* job, const Bytes* at, Tile tile, bool rotates,
                   bool has_residual) {
  encode_run(job, at, item_index() * kRun, tile, rotates, has_residual);
}
