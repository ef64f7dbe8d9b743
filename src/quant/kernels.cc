#include "quant/kernels/targets.h"

#include <hwy/cache_control.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/cpu.h"
#include "core/error.h"
#include "core/os/per_thread.h"
#include "core/text.h"
#include "quant/float_mode.h"

namespace xfer::impl {
namespace {

using BlockBytes = std::array<std::byte, kBlock * sizeof(uint64_t)>;

struct Padded {
  std::vector<BlockBytes> copies;
  std::vector<Source> sources;
};

struct ShiftedSources : std::vector<Source> {};

Simd resolve(Simd level) {
  const std::vector<Simd> levels = Kernels::supported();
  if (level == Simd::kAuto) return levels.front();
  if (std::ranges::find(levels, level) != levels.end()) return level;
  std::vector<std::string_view> names = {name_of(Simd::kAuto)};
  for (const Simd other : levels) names.push_back(name_of(other));
  fail(XFER_UNSUPPORTED, "this processor lacks {}; for XFER_SIMD choose {}", name_of(level),
       list_choices(names));
}

/// Reduces elements [first, end) of the sources, which lie within one block. It copies them into
/// padded blocks, so that the kernel needs no variant for partial blocks.
void reduce_partial_block(BlockKernel kernel, const ReduceJob& job, const float* weights,
                          uint64_t first, uint64_t end) {
  auto& [copies, sources] = per_thread<Padded>();
  copies.resize(job.sources.size());
  sources.resize(job.sources.size());

  const Encoding& input = job.reduction.input;
  const uint64_t start = round_down(first, kBlock);
  for (size_t i = 0; i < sources.size(); ++i) {
    std::memcpy(copies[i].data(), job.sources[i].elements + input.element_bytes(start),
                input.element_bytes(end - start));
    const std::byte* scales = job.sources[i].scales;
    if (input.is_nvfp4()) {
      const auto [tensor, groups] = nvfp4_scales_at(scales, input, start / kBlock);
      std::byte* const copied = copies[i].data() + kBlock;
      std::memcpy(copied, tensor, kTensorScaleBytes);
      std::copy_n(groups, divide_up(end - start, kNvfp4Group), copied + kTensorScaleBytes);
      scales = copied;
    } else {
      scales += input.scale_bytes(start - input.offset_in_group(start));
    }
    sources[i] = {copies[i].data(), scales};
  }
  BlockBytes result;
  const std::byte* partial = nullptr;
  if (job.partial != nullptr) {
    const xfer_dtype held = partial_type_of(job.reduction);
    result = {};
    std::memcpy(result.data(), job.partial + bytes_of(held, start), bytes_of(held, end - start));
    partial = result.data();
  }
  kernel({job.reduction, sources, 0, 1, result.data(), false, average_of(job), partial, weights});

  const xfer_dtype type = job.reduction.output;
  std::memcpy(job.output + bytes_of(type, first - job.skip),
              result.data() + bytes_of(type, first - start), bytes_of(type, end - first));
}

/// Sums one `Value`, a float or a vector of them, at byte `at` of the sources.
template <class Value>
void sum_at(const ReduceJob& job, size_t at) {
  const auto term = [at](const Source& source) {
    Value value{};
    std::memcpy(&value, source.elements + at, sizeof value);
    return value;
  };
  Value sum = term(job.sources.front());
  for (const Source& source : job.sources.subspan(1)) sum += term(source);
  // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
  sum = sum == sum ? sum : Value{} + std::numeric_limits<float>::quiet_NaN();
  std::memcpy(job.output + at, &sum, sizeof sum);
}

/// The usual small call, a sum of a few fp32 values, for which padding would take most of the time.
[[gnu::noinline]] void sum_few_floats(const ReduceJob& job) {
  using Four = float __attribute__((vector_size(4 * sizeof(float))));
  const size_t bytes = job.count * sizeof(float);
  size_t at = 0;
  for (; at + sizeof(Four) <= bytes; at += sizeof(Four)) sum_at<Four>(job, at);
  for (; at < bytes; at += sizeof(float)) sum_at<float>(job, at);
}

/// A store that spans two cache lines costs as much as two. So a long job first does this many
/// elements apart, unless its groups tie the blocks down.
uint64_t elements_before_aligned_output(const ReduceJob& job) {
  constexpr uint64_t kShortest = 4096;
  if (job.count < kShortest || job.skip > 0 || job.reduction.input.is_quantized()) return 0;
  return -reinterpret_cast<uintptr_t>(job.output) % kCacheLine / bytes_of(job.reduction.output, 1);
}

}  // namespace

Kernels::Kernels(Simd level, int threads)
    : level_(resolve(level)),
      allowed_threads_(threads),
      reduce_ordinary_(reduce_ordinary_for(level_)),
      reduce_to_float_(reduce_to_float_for(level_)),
      reduce_in_type_(reduce_in_type_for(level_)),
      copy_(copy_for(level_)),
      codec_(codec_for(level_)) {}

std::vector<Simd> Kernels::supported() {
  static const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  std::vector<Simd> levels;
  if ((targets & HWY_AVX3) != 0) levels.push_back(Simd::kAvx512);
  if ((targets & HWY_AVX2) != 0) levels.push_back(Simd::kAvx2);
  if ((targets & HWY_SSE4) != 0) levels.push_back(Simd::kSse4);
  if ((targets & HWY_NEON) != 0) levels.push_back(Simd::kNeon);
  levels.push_back(Simd::kPortable);
  return levels;
}

void Kernels::reduce_by_tiles(BlockJob job) const {
  const size_t end = job.end;
  const auto move_to = [&](size_t block) {
    job.output += bytes_of(job.reduction.output, (block - job.first) * kBlock);
    job.first = block;
    job.end = end;
  };
  while (job.first < end) {
    if (job.first % kTileBlocks == 0) move_to(reduce_ordinary_(job));
    if (job.first == end) return;
    job.end = std::min(round_up(job.first + 1, kTileBlocks), end);
    reduce_to_float_(job);
    move_to(job.end);
  }
}

void Kernels::reduce_here(const ReduceJob& job) const {
  const DefaultFloatMode mode;
  const Reduction& reduction = job.reduction;
  if (job.count <= kBlock &&
      reduction == Reduction{Encoding::plain(XFER_FP32), XFER_FP32, XFER_SUM} && job.skip == 0 &&
      job.partial == nullptr) {
    sum_few_floats(job);
  } else if (job.is_rotated || (reduction.op == XFER_AVG && reduction.input.is_quantized()))
      [[unlikely]] {
    reduce_by_slabs(job);
  } else if (const uint64_t head = elements_before_aligned_output(job); head > 0) {
    auto& sources = per_thread<ShiftedSources>();
    reduce_at_once(job.part(0, head, sources));
    reduce_at_once(job.part(head, job.count - head, sources));
  } else {
    reduce_at_once(job);
  }
}

void Kernels::reduce_at_once(const ReduceJob& job, const float* weights) const {
  const xfer_dtype type = job.reduction.output;
  const BlockKernel kernel =
      is_plain_integer(type) || type == XFER_FP64 ? reduce_in_type_ : reduce_to_float_;
  const uint64_t end = job.skip + job.count;
  const uint64_t body = std::min(round_up(job.skip, kBlock), end);
  const uint64_t tail = std::max(round_down(end, kBlock), body);

  if (job.skip < body) reduce_partial_block(kernel, job, weights, job.skip, body);
  if (body < tail) {
    std::byte* const output = job.output + bytes_of(type, body - job.skip);
    const bool stream = job.stores == Stores::kStreaming && !has_slow_streaming_stores() &&
                        reinterpret_cast<uintptr_t>(output) % 16 == 0;
    const BlockJob blocks{job.reduction, job.sources,     body / kBlock, tail / kBlock, output,
                          stream,        average_of(job), job.partial,   weights};
    if (reduce_ordinary_ != nullptr && job.partial == nullptr && weights == nullptr &&
        has_shortcut(job.reduction)) {
      reduce_by_tiles(blocks);
    } else {
      kernel(blocks);
    }
    if (stream) hwy::FlushStream();
  }
  if (tail < end) reduce_partial_block(kernel, job, weights, tail, end);
}

}  // namespace xfer::impl
