// The row jobs of quant/row_jobs.h. Each row has blocks of its own, so a block's work items all
// take the same number of turns through a loop.

INLINE uint64_t row_of_item(uint64_t row_blocks, uint64_t* first) {
  uint64_t row = item_index();
  *first = take_digit(&row, row_blocks * kBlockItems) * kRun;
  return row;
}

INLINE void encode_row(const QuantizingRows* job, const Bytes* at, Tile tile, bool rotates) {
  uint64_t first;
  const uint64_t row = row_of_item(job->row_blocks, &first);
  GLOBAL const uint64_t* const table = (GLOBAL const uint64_t*)at[kRowTable];
  Quantizing own = job->each;
  own.first = (uint32_t)table[2 * row + 1];
  Bytes elements = at[kOutput] + row * job->output_stride;
  const Bytes arrays[4] = {at[kRowSources] + table[2 * row], elements,
                           elements + job->scales_offset, elements};
  encode_run(&own, arrays, first, tile, rotates, false);
}

// Elements past the end of the row are 0.
INLINE void decode_row(const SummingRows* job, Bytes row, uint64_t first, float* values) {
  if (job->group_shift == 0) {
    load_run(row, job->element, job->width, first, values);
    return;
  }
  const int32_t bits = bits_of(job->element);
  const int64_t offset = first * bits >> 3;
  uint32_t codes[4];
  load(row + offset, bytes_before(job->scales_offset, offset, kRun * bits / 8), kWordBytes, codes);
  const uint64_t group = min(first, job->width - 1) >> job->group_shift;
  const float scale = load_scale(row + job->scales_offset, job->scale, job->has_spans, group);
  decode_run(job->element, codes, scale, values);
}

INLINE void sum_row(const SummingRows* job, const Bytes* at, Tile tile, bool is_rotated) {
  uint64_t first;
  const uint64_t row = row_of_item(job->row_blocks, &first);
  // Each entry is an offset and two 32-bit fields.
  GLOBAL const uint64_t* const table = (GLOBAL const uint64_t*)at[kRowTable];
  const uint64_t first_term = job->sums + (uint32_t)table[2 * row + 1] - job->first_term;
  const uint32_t terms = (uint32_t)(table[2 * row + 1] >> 32);

  float totals[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) totals[i] = terms == 0 ? 0.0f : -0.0f;
  NO_UNROLL for (uint64_t term = first_term; term < first_term + terms; ++term) {
    const uint64_t indices = table[2 * term + 1];
    float values[kRun];
    decode_row(job, at[kRowSources + (uint32_t)indices] + table[2 * term], first, values);
    if (is_rotated) {
      rotate_run_back(values, is_in_whole_group(first, job->width, job->group_shift),
                      job->group_shift, job->limit, tile);
    }
    const float weight = job->has_weights ? load_float(at[kWeights] + 4 * (indices >> 32)) : 1.0f;
    UNROLL for (int i = 0; i < kRun; ++i) totals[i] += values[i] * weight;
  }
  store_run(at[kOutput] + table[2 * row], job->output, job->width, first, totals, false, tile);
}
