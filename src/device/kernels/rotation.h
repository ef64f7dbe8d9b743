// The Hadamard rotation within groups. A group's runs belong to 1, 2 or 8 work items of a team. The
// butterfly stages run in the same order as on the host.

// One stage between the work items that are `distance` apart, if they share a group.
INLINE void transform_across(float* values, uint32_t distance, uint32_t group_shift, Tile tile) {
  const uint32_t lane = item_in_block() % kTeam;
  Tile own = tile + 4 * (item_in_block() - lane);
  uint32_t parts[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) parts[i] = as_uint(values[i]);
  UNROLL for (int i = 0; i < 4; ++i) own[i * kTeam + lane] = pack(parts + 4 * i);
  sync_team();
  if (distance * kRun < 1U << group_shift) {
    const uint32_t sign = (lane & distance) != 0 ? SIGN : 0;
    UNROLL for (int i = 0; i < 4; ++i) unpack(own[i * kTeam + (lane ^ distance)], parts + 4 * i);
    UNROLL for (int i = 0; i < kRun; ++i) {
      values[i] = as_float(parts[i]) + as_float(as_uint(values[i]) ^ sign);
    }
  }
  sync_team();
}

INLINE void transform(float* values, uint32_t group_shift, Tile tile) {
  UNROLL for (int distance = 1; distance < kRun; distance *= 2) {
    UNROLL for (int i = 0; i < kRun; ++i) {
      if ((i & distance) != 0) continue;
      const float low = values[i];
      values[i] = low + values[i + distance];
      values[i + distance] = low - values[i + distance];
    }
  }
  transform_across(values, 1, group_shift, tile);
  transform_across(values, 2, group_shift, tile);
  transform_across(values, 4, group_shift, tile);
}

// The bits of pi's fraction for this work item's run, from bit 31 down.
INLINE uint32_t signs_of_run(uint32_t group_shift) {
  const uint32_t run = item_in_block() & ((1U << group_shift) / kRun - 1);
  const uint64_t pi = run < 4 ? 0x243f6a8885a308d3UL : 0x13198a2e03707344UL;
  return (uint32_t)(pi << 16 * (run % 4) >> 32);
}

// A short last group is not rotated, but its work items still take part in the exchanges.
INLINE bool is_in_whole_group(uint64_t first, uint64_t count, uint32_t group_shift) {
  return first >> group_shift < count >> group_shift;
}

INLINE void rotate_run(float* values, bool is_whole, uint32_t group_shift, Tile tile) {
  const uint32_t signs = signs_of_run(group_shift);
  const uint32_t factor = (127 - group_shift) << kMantissa;
  float rotated[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) {
    rotated[i] = values[i] * as_float(factor | (signs << i & SIGN));
  }
  transform(rotated, group_shift, tile);
  UNROLL for (int i = 0; i < kRun; ++i) values[i] = is_whole ? rotated[i] : values[i];
}

INLINE void rotate_run_back(float* values, bool is_whole, uint32_t group_shift, float limit,
                            Tile tile) {
  // With this headroom no intermediate sum overflows.
  const float headroom = 256.0f;
  const uint32_t signs = signs_of_run(group_shift);
  float small[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) small[i] = values[i] * (1.0f / headroom);
  transform(small, group_shift, tile);
  UNROLL for (int i = 0; i < kRun; ++i) {
    const float value = small[i] * as_float(as_uint(headroom) | (signs << i & SIGN));
    values[i] = is_whole ? clipped(value, small[i], limit) : values[i];
  }
}
