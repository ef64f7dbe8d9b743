// Finds the scale of a whole NVFP4 tensor, before it is encoded. measure() finds the largest
// magnitude of each span, and each launch of merge() that of 512 such maxima. They are kept in the
// scale array, which has no other use yet. That takes no scratch memory, and no atomics, which
// would need the array to be aligned.

// A span's maximum lies among the group scales of the span before it, which has all 32.
INLINE Bytes maximum_of_span(const Bytes* at, uint64_t span) {
  return span == 0 ? at[kScales] : at[kScales] + 4 + kTeam * (span - 1);
}

INLINE void measure(const Quantizing* job, const Bytes* at, Tile tile, bool rotates) {
  const uint64_t first = item_index() * kRun;
  float values[kRun];
  load_input(job, at, first, job->has_residual != 0, values);
  if (rotates) {
    rotate_run(values, is_in_whole_group(first, job->count, job->group_shift), job->group_shift,
               tile);
  }
  const uint32_t largest = greatest_among(kTeam, if_finite(largest_in_run(values)), tile);
  if (item_in_block() % kTeam == 0 && first < job->count) {
    store_float(maximum_of_span(at, first >> kSpanShift), as_float(largest));
  }
}

// The last launch has one team's worth of maxima, and leaves the tensor scale in place of theirs.
INLINE void merge(const Merging* job, const Bytes* at, Tile tile) {
  const uint64_t first = item_index() * kRun;
  uint32_t largest = 0;
  NO_UNROLL for (uint64_t i = first; i < first + kRun && i < job->maxima; ++i) {
    largest = max(largest, as_uint(load_float(maximum_of_span(at, i * job->stride))));
  }
  largest = greatest_among(kTeam, largest, tile);
  if (item_in_block() % kTeam == 0 && first < job->maxima) {
    store_float(maximum_of_span(at, first * job->stride),
                job->maxima <= kTeam * kRun ? tensor_scale_for(largest) : as_float(largest));
  }
}
