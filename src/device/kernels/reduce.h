// Reductions of N sources in one pass. A maximum is the minimum of the negated terms, negated.

INLINE float identity_of(uint32_t op) {
  if (op == kSum) return -0.0f;
  return op == kProd ? 1.0f : as_float(INFINITE_BITS);
}

INLINE void negate_for(uint32_t op, float* values, int count) {
  if (op != kMax) return;
  UNROLL for (int i = 0; i < count; ++i) values[i] = as_float(as_uint(values[i]) ^ SIGN);
}

INLINE void fold(uint32_t op, bool may_multiply, const float* terms, int count, float* totals) {
  if (op == kSum) {
    UNROLL for (int i = 0; i < count; ++i) totals[i] += terms[i];
  } else if (may_multiply && op == kProd) {
    UNROLL for (int i = 0; i < count; ++i) totals[i] *= terms[i];
  } else {
    UNROLL for (int i = 0; i < count; ++i) totals[i] = exact_min(totals[i], terms[i]);
  }
}

INLINE void fold_run(const Reducing* job, uint32_t element, uint32_t op, const uint32_t* codes,
                     float scale, float* totals) {
  float terms[kRun];
  decode_run(element, codes, scale * job->factor, terms);
  fold(op, false, terms, kRun, totals);
}

INLINE void divide_run(const Reducing* job, float* totals) {
  if (job->divisor == 0) return;
  UNROLL for (int i = 0; i < kRun; ++i) {
    totals[i] = clipped(totals[i] / job->divisor, totals[i], job->limit);
  }
}

// The fused kernel: decodes, scales and reduces a run of every source, then rounds once. A regular
// job has whole runs, aligned operands, and neither skip nor carry. Testing for those here would
// take more instructions than the arithmetic does.
INLINE void reduce_regular(const Reducing* job, const Bytes* at, Tile tile, uint32_t element) {
  // Work items past the end repeat the last run, and store nothing.
  const uint64_t run = min(item_index(), job->count / kRun - 1);
  const uint64_t group = run * kRun >> job->group_shift;
  const bool is_nvfp4 = element == kE2m1 && job->scale == kE4m3;
  float totals[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) totals[i] = identity_of(job->op);
  NO_UNROLL for (uint32_t next = 0; next < job->sources; next += kInFlight) {
    uint32_t codes[kInFlight][4];
    uint32_t scales[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (next + i >= job->sources) break;
      load_aligned(at[kSources + next + i], run, kRun * bits_of(element) / 8, codes[i]);
      Bytes own = at[kSourceScales + next + i];
      if (is_nvfp4) {
        scales[i] = as_uint(load_scale(own, kE4m3, job->has_spans, job->first_group + group));
      } else {
        scales[i] = job->scale == kE8m0 ? own[group] : ((GLOBAL const uint32_t*)own)[group];
      }
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (next + i >= job->sources) break;
      fold_run(job, element, job->op, codes[i], scale_of(is_nvfp4 ? kFp32 : job->scale, scales[i]),
               totals);
    }
  }
  negate_for(job->op, totals, kRun);
  divide_run(job, totals);
  store_run(at[kOutput], job->output, job->count, item_index() * kRun, totals, true, tile);
}

// Like reduce_regular(), for any job.
INLINE void reduce_quantized(const Reducing* job, const Bytes* at, Tile tile, bool is_rotated) {
  const int64_t count = job->count;
  const int64_t first = item_index() * kRun;
  const uint64_t group = job->first_group + (first >> job->group_shift);
  const int32_t bits = bits_of(job->element);
  const int64_t offset = first * bits >> 3;
  const int32_t bytes = bytes_before((count * bits + 7) >> 3, offset, kRun * bits / 8);
  const uint32_t op = is_rotated ? kSum : job->op;

  float totals[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) totals[i] = identity_of(op);
  if (job->has_carry) {
    load_run(at[kCarry], kFp32, count, first, totals);
    negate_for(op, totals, kRun);
  }
  NO_UNROLL for (uint32_t next = 0; bytes > 0 && next < job->sources; ++next) {
    uint32_t codes[4];
    load(at[kSources + next] + offset, bytes, kWordBytes, codes);
    fold_run(job, job->element, op, codes,
             load_scale(at[kSourceScales + next], job->scale, job->has_spans, group), totals);
  }
  negate_for(op, totals, kRun);
  if (is_rotated) {
    rotate_run_back(totals, is_in_whole_group(first, count, job->group_shift), job->group_shift,
                    job->limit, tile);
  }
  divide_run(job, totals);
  store_run(at[kOutput], job->output, count - job->skip, first - job->skip, totals, false, tile);
}

// Reduces one word of every source. The type is fp32, fp16 or bf16.
INLINE void reduce_floats(const Reducing* job, const Bytes* at, uint32_t type) {
  const int count = kWordBytes / size_of(type);
  const int64_t first = item_index() * count;
  const int64_t offset = item_index() * kWordBytes;
  const int32_t bytes = bytes_before(job->count * size_of(type), offset, kWordBytes);
  if (bytes == 0) return;

  uint32_t parts[8];
  float totals[8];
  UNROLL for (int i = 0; i < count; ++i) totals[i] = identity_of(job->op);
  if (job->has_carry) {
    UNROLL for (int i = 0; i < count; i += 4) {
      load_at(at[kCarry], 4 * job->count, 4 * (first + i), kWordBytes, parts + i);
    }
    widen(kFp32, parts, count, totals);
    negate_for(job->op, totals, count);
  }
  NO_UNROLL for (uint32_t next = 0; next < job->sources; next += kInFlight) {
    uint32_t words[kInFlight][4];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (next + i >= job->sources) break;
      load(at[kSources + next + i] + offset, bytes, kWordBytes, words[i]);
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (next + i >= job->sources) break;
      float terms[8];
      widen(type, words[i], count, terms);
      UNROLL for (int j = 0; j < count; ++j) terms[j] *= job->factor;
      fold(job->op, true, terms, count, totals);
    }
  }
  negate_for(job->op, totals, count);
  if (job->divisor != 0) {
    UNROLL for (int i = 0; i < count; ++i) totals[i] /= job->divisor;
  }
  narrow(job->output, totals, count, parts);
  if (job->output == kFp32) {
    UNROLL for (int i = 0; i < count; i += 4) {
      store_at(at[kOutput], 4 * job->count, 4 * (first + i), kWordBytes, parts + i);
    }
  } else {
    store_at(at[kOutput], 2 * job->count, 2 * first, 2 * count, parts);
  }
}

// The integers and fp64 accumulate in their own type, 64 bits at a time.

INLINE int width_of(uint32_t type) { return 8 << type / 2; }

INLINE uint64_t combine_fields(uint32_t type, uint32_t op, uint64_t a, uint64_t b) {
  const int unused = 64 - width_of(type);
  const bool is_signed = type % 2 == 0;
  uint64_t result = 0;
  NO_UNROLL for (int shift = 0; shift <= unused; shift += 64 - unused) {
    // Shifted to the top of 64 bits, a field compares as its own type does.
    const uint64_t x = a >> shift << unused;
    const uint64_t y = b >> shift << unused;
    uint64_t field;
    if (op == kProd) {
      field = x * (y >> unused);
    } else {
      const bool is_less = is_signed ? (int64_t)x < (int64_t)y : x < y;
      field = is_less == (op == kMin) ? x : y;
    }
    result |= field >> unused << shift;
  }
  return result;
}

#if HAS_FP64
INLINE uint64_t combine_doubles(uint32_t op, uint64_t a, uint64_t b) {
  const uint64_t sign = op == kMax ? (uint64_t)1 << 63 : 0;
  const double x = as_double(a ^ sign);
  const double y = as_double(b ^ sign);
  if (op == kSum) return as_ulong(x + y);
  if (op == kProd) return as_ulong(x * y);
  if (op == kAvg) return as_ulong(x / y);
  return (as_ulong(x < y ? x : y) | as_ulong(y < x ? y : x)) ^ sign;
}
#endif

INLINE uint64_t combine(uint32_t type, uint32_t op, uint64_t a, uint64_t b) {
#if HAS_FP64
  if (type == kFp64) return combine_doubles(op, a, b);
#endif
  if (op == kBand) return a & b;
  if (op == kBor) return a | b;
  if (op == kBxor) return a ^ b;
  if (op != kSum) return combine_fields(type, op, a, b);
  // Adding the fields' top bits separately keeps carries from crossing fields.
  uint64_t tops = (uint64_t)1 << 63;
  if (type < kInt64) tops |= tops >> 32;
  if (type < kInt32) tops |= tops >> 16;
  if (type < kInt16) tops |= tops >> 8;
  return ((a & ~tops) + (b & ~tops)) ^ ((a ^ b) & tops);
}

INLINE void combine_words(uint32_t type, uint32_t op, uint32_t* totals, const uint32_t* terms) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    split(combine(type, op, join(totals[i], totals[i + 1]), join(terms[i], terms[i + 1])),
          totals + i);
  }
}

// Combines each fp64 value of a word with `number`.
INLINE void combine_with(uint32_t op, uint32_t* word, float number) {
#if HAS_FP64
  uint32_t operands[4];
  UNROLL for (int i = 0; i < 4; i += 2) split(as_ulong((double)number), operands + i);
  combine_words(kFp64, op, word, operands);
#endif
}

INLINE void make_canonical(uint32_t type, uint32_t* word) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    if (type == kFp64 && join(word[i], word[i + 1] & ~SIGN) > join(0, 0x7ff00000)) {
      split(join(0, 0x7ff80000), word + i);
    }
  }
}

INLINE void reduce_words(const Reducing* job, const Bytes* at) {
  const uint32_t type = job->element;
  const int64_t offset = item_index() * kWordBytes;
  const int64_t size = job->count * (type == kFp64 ? 8 : width_of(type) / 8);
  const int32_t bytes = bytes_before(size, offset, kWordBytes);
  if (bytes == 0) return;

  uint32_t totals[4];
  uint32_t terms[4];
  load(at[job->has_carry ? kCarry : kSources] + offset, bytes, kWordBytes, totals);
  const bool scales = job->op == kSum && job->factor != 1.0f;
  if (scales && !job->has_carry) combine_with(kProd, totals, job->factor);
  NO_UNROLL for (uint32_t next = job->has_carry ? 0 : 1; next < job->sources; ++next) {
    load(at[kSources + next] + offset, bytes, kWordBytes, terms);
    if (scales) combine_with(kProd, terms, job->factor);
    combine_words(type, job->op, totals, terms);
  }
  if (job->divisor != 0) combine_with(kAvg, totals, job->divisor);
  make_canonical(type, totals);
  store(at[kOutput] + offset, 0, bytes, kWordBytes, totals);
}

// Each work item averages one element. It sums the terms' quotients and remainders separately, so
// that no sum wraps. Flipping the sign bit adds the same bias to every signed term, and so to their
// average. Both sums are carried in one word until the last launch, whose output has the element's
// type.
INLINE void average_integers(const Reducing* job, const Bytes* at) {
  const int64_t index = item_index();
  if (index >= (int64_t)job->count) return;
  const int32_t bytes = width_of(job->element) / 8;
  const uint64_t bias = job->element % 2 == 0 ? (uint64_t)1 << (8 * bytes - 1) : 0;
  const uint64_t terms = (uint64_t)job->divisor;

  uint32_t word[4];
  load(at[kCarry] + index * kWordBytes, job->has_carry ? kWordBytes : 0, kWordBytes, word);
  uint64_t quotient = join(word[0], word[1]);
  uint64_t remainder = join(word[2], word[3]);
  NO_UNROLL for (uint32_t next = 0; next < job->sources; ++next) {
    load(at[kSources + next] + index * bytes, bytes, kWordBytes, word);
    const uint64_t term = join(word[0], word[1]) ^ bias;
    quotient += term / terms;
    remainder += term % terms;
  }
  const bool is_last = job->output == job->element;
  if (is_last) {
    quotient += remainder / terms;
    if (quotient < bias && remainder % terms != 0) ++quotient;  // Toward zero.
    quotient ^= bias;
  }
  split(quotient, word);
  split(remainder, word + 2);
  const int32_t stored = is_last ? bytes : kWordBytes;
  store(at[kOutput] + index * stored, 0, stored, kWordBytes, word);
}
