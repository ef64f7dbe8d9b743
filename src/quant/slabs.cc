// The jobs that take several passes: encoding, and reductions that are rotated or averaged. Each
// pass is one simple kernel, over a slab that stays in the L1 cache.

#include "quant/kernels/targets.h"

#include <algorithm>
#include <cstring>

#include "core/os/per_thread.h"
#include "quant/float_mode.h"
#include "quant/limits.h"

namespace xfer::impl {
namespace {

constexpr size_t kSlab = 1024;
constexpr Encoding kFloats = Encoding::plain(XFER_FP32);

struct alignas(kCacheLine) Slab : std::array<std::byte, kSlab * sizeof(float)> {};

struct SlabBuffers {
  Slab values{}, rotated{}, decoded{}, narrow{}, residual{}, elements{}, scales{};
  std::vector<Source> sources;
};

/// The job without its error feedback, on `values` of `type`.
GroupJob groups_of(const EncodeJob& job, const std::byte* values, xfer_dtype type = XFER_FP32) {
  return {job.how,
          type,
          values,
          divide_up(job.count, job.how.format.group),
          job.elements,
          job.scales,
          limit_of(job.decoded_type),
          job.type == XFER_FP32,
          job.key,
          static_cast<uint32_t>(job.first)};
}

float input_limit_of(const EncodeJob& job) {
  return largest_of(job.type == XFER_FP32 ? XFER_FP32 : job.decoded_type);
}

size_t padded_count_of(const EncodeJob& job) {
  return round_up(job.count, job.how.format.on_wire().unit());
}

/// A short last group is not rotated, since it would have to be sent whole.
size_t rotated_count_of(const EncodeJob& job) {
  return job.how.is_on() && job.how.rotates ? round_down(job.count, job.how.format.group) : 0;
}

/// Whether the encoding kernel can do the whole job, with its error feedback.
bool takes_one_kernel(const EncodeJob& job) {
  if (!job.how.is_on() || job.how.rotates || job.how.format.is_nvfp4()) return false;
  if (job.residual == nullptr) return true;
  return (!job.is_result || job.type == XFER_FP32) &&
         (!job.counts_rounding || job.decoded_type == XFER_FP32);
}

}  // namespace

void Kernels::convert(Source source, const Encoding& from, std::byte* to, xfer_dtype type,
                      uint64_t count) const {
  reduce_at_once({{from, type, XFER_SUM}, {&source, 1}, 0, count, to});
}

void Kernels::reduce_by_slabs(const ReduceJob& job) const {
  const auto& [input, type, op] = job.reduction;
  auto& space = per_thread<SlabBuffers>();
  const Source sums{space.decoded.data()};
  const float limit = job.clipped_to ? largest_of(*job.clipped_to) : kNoLimit;
  const Average average = average_of(job);
  const Reduction adding{input, XFER_FP32, average.factor == 1 ? XFER_SUM : XFER_AVG};
  for (uint64_t done = 0; done < job.count; done += kSlab) {
    const uint64_t count = std::min<uint64_t>(kSlab, job.count - done);
    const ReduceJob slab = job.part(job.skip + done, count, space.sources);
    reduce_at_once({adding, slab.sources, slab.skip, count, space.decoded.data(), Stores::kCached,
                    Average{average.factor, 1}, false, std::nullopt, slab.partial});
    if (job.is_rotated) {
      // The divisor is at most 1, so what is clipped here would be clipped after it too.
      codec_->rotate_back(space.decoded.data(), round_down(count, input.group), input.group, limit);
    }
    if (op == XFER_AVG)
      codec_->divide(space.decoded.data(), average.divisor, round_up(count, kBlock), limit);
    reduce_at_once({{kFloats, type, XFER_SUM}, {&sums, 1}, 0, count, slab.output, job.stores});
  }
}

void Kernels::encode_here(const EncodeJob& job) const {
  const DefaultFloatMode mode;
  uint64_t done = 0;
  if (takes_one_kernel(job)) {
    done = round_down(job.count, kLargeGroup);
    GroupJob groups = groups_of(job.part(0, done), job.input, job.type);
    groups.residual = job.residual;
    groups.is_result = job.is_result;
    groups.weight = job.weight;
    groups.factor = job.factor;
    groups.input_limit = input_limit_of(job);
    codec_->encode(groups);
  }
  for (; done < job.count; done += kSlab) encode_slab(job.part(done, kSlab));
}

/// Returns the values to encode, in fp32 and padded with zeros. It leaves in the residual's slab
/// what the error is to be added to.
const std::byte* Kernels::load_slab(const EncodeJob& job) const {
  auto& space = per_thread<SlabBuffers>();
  const size_t bytes = job.count * sizeof(float);
  const size_t padded = padded_count_of(job);
  const auto pad = [&](Slab& slab) {
    std::memset(slab.data() + bytes, 0, (padded * sizeof(float)) - bytes);
  };
  if (job.type != XFER_FP32) {
    convert({job.input}, Encoding::plain(job.type), space.values.data(), XFER_FP32, job.count);
  } else if (job.count == padded && job.residual == nullptr) {
    return job.input;
  } else {
    std::memcpy(space.values.data(), job.input, bytes);
  }
  pad(space.values);
  if (job.residual != nullptr) {
    std::memcpy(space.residual.data(), job.residual, bytes);
    pad(space.residual);
    if (!job.is_result) {
      codec_->add(space.values.data(), space.residual.data(), job.factor, padded,
                  input_limit_of(job));
      std::memset(space.residual.data(), 0, bytes);
    }
  }
  return space.values.data();
}

/// Returns `values` as they are to be coded.
const std::byte* Kernels::rotate_slab(const EncodeJob& job, const std::byte* values) const {
  const size_t whole = rotated_count_of(job);
  if (whole == 0) return values;
  std::byte* const rotated = per_thread<SlabBuffers>().rotated.data();
  codec_->rotate(rotated, values, whole, job.how.format.group);
  std::memcpy(rotated + (whole * sizeof(float)), values + (whole * sizeof(float)),
              (padded_count_of(job) - whole) * sizeof(float));
  return rotated;
}

void Kernels::encode_slab(const EncodeJob& job) const {
  auto& space = per_thread<SlabBuffers>();
  const std::byte* const values = rotate_slab(job, load_slab(job));
  Source codes{job.elements, job.scales};
  if (job.how.format.is_nvfp4()) {
    encode_spans_of_slab(job, values);
    codes.scales = space.scales.data();
  } else if (job.how.is_on()) {
    encode_groups_of_slab(job, values);
  }
  if (job.residual != nullptr) feed_back(job, codes);
}

void Kernels::encode_groups_of_slab(const EncodeJob& job, const std::byte* values) const {
  auto& space = per_thread<SlabBuffers>();
  const Encoding& format = job.how.format;
  // Whole groups are written where they belong. The others go through padded copies.
  const bool is_whole = job.count == padded_count_of(job);
  GroupJob groups = groups_of(job, values);
  if (!is_whole) {
    groups.elements = space.elements.data();
    groups.scales = space.scales.data();
  }
  if (const size_t whole = rotated_count_of(job); whole > 0) {
    GroupJob rotated = groups;
    rotated.groups = whole / format.group;
    rotated.limit = limit_of(XFER_FP32);  // They are clipped when they have been rotated back.
    codec_->encode(rotated);
    groups.input += whole * sizeof(float);
    groups.groups -= rotated.groups;
    groups.elements += format.element_bytes(whole);
    groups.scales += format.scale_bytes(whole);
    groups.first += static_cast<uint32_t>(whole);
  }
  if (groups.groups > 0) codec_->encode(groups);
  if (!is_whole) {
    std::memcpy(job.elements, space.elements.data(), format.element_bytes(job.count));
    std::memcpy(job.scales, space.scales.data(), format.scale_bytes(job.count));
  }
}

/// It leaves the scales in their slab too, as an array that has spans.
void Kernels::encode_spans_of_slab(const EncodeJob& job, const std::byte* values) const {
  auto& space = per_thread<SlabBuffers>();
  const Encoding& format = job.how.format;
  const bool is_whole = job.count == padded_count_of(job);
  SpanMaxima maxima;
  for (size_t first = 0; first < job.count; first += kTensorSpan) {
    const EncodeJob part = job.part(first, kTensorSpan);
    SpanJob span{groups_of(part, values + (first * sizeof(float))), &maxima};
    const float largest = codec_->measure_span(span.groups.input, maxima);
    span.tensor_scale = format.has_spans ? tensor_scale_for(largest) : job.tensor_scale;
    std::byte* const scales = space.scales.data() + format.on_wire().scale_offset(first);
    std::memcpy(scales, &span.tensor_scale, kTensorScaleBytes);
    span.groups.groups = rotated_count_of(part) / kNvfp4Group;
    span.groups.scales = scales + kTensorScaleBytes;
    if (!is_whole) span.groups.elements = space.elements.data();
    codec_->encode_span(span);

    if (!is_whole)
      std::memcpy(part.elements, space.elements.data(), format.element_bytes(part.count));
    const size_t kept = format.has_spans ? 0 : kTensorScaleBytes;
    std::memcpy(part.scales + kept, scales + kept, format.scale_bytes(part.count) - kept);
  }
}

float Kernels::largest_magnitude(const EncodeJob& job) const {
  const DefaultFloatMode mode;
  SpanMaxima maxima;
  float largest = 0;
  for (uint64_t done = 0; done < job.count; done += kSlab) {
    const EncodeJob slab = job.part(done, kSlab);
    const std::byte* const values = rotate_slab(slab, load_slab(slab));
    for (size_t first = 0; first < slab.count; first += kTensorSpan)
      largest = std::max(largest, codec_->measure_span(values + (first * sizeof(float)), maxima));
  }
  return largest;
}

void Kernels::feed_back(const EncodeJob& job, Source codes) const {
  auto& space = per_thread<SlabBuffers>();
  const Encoding& format = job.how.format;
  std::byte* const decoded = space.decoded.data();
  if (job.how.is_on()) {
    convert(codes, format.on_wire(), decoded, XFER_FP32, job.count);
    if (job.how.rotates) {
      const bool saturates = job.counts_rounding && !job.is_result;
      codec_->rotate_back(decoded, round_down(job.count, format.group), format.group,
                          saturates ? largest_of(job.decoded_type) : kNoLimit);
    }
  }
  if (job.counts_rounding && (job.decoded_type != XFER_FP32 || !job.how.is_on())) {
    convert({job.how.is_on() ? decoded : space.values.data()}, kFloats, space.narrow.data(),
            job.decoded_type, job.count);
    convert({space.narrow.data()}, Encoding::plain(job.decoded_type), decoded, XFER_FP32,
            job.count);
  }
  codec_->add_error(space.residual.data(), space.values.data(), decoded,
                    round_up(job.count, kBlock), job.weight);
  std::memcpy(job.residual, space.residual.data(), job.count * sizeof(float));
}

}  // namespace xfer::impl
