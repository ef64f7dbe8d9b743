#include "device/gpu/launches.h"

#include <algorithm>

#include "quant/limits.h"

namespace xfer::impl {
namespace {

using kernel::Id;

static_assert(+kernel::kFp64 == +XFER_FP64 && +kernel::kE8m0 == +XFER_E8M0);
static_assert(+kernel::kAvg == +XFER_AVG && +kernel::kBxor == +XFER_BXOR);
static_assert(1U << kernel::kSpanShift == kTensorSpan && kernel::kRun == kNvfp4Group);

Id reducer_for(xfer_dtype element) {
  switch (element) {
    case XFER_INT4: return Id::reduce_int4;
    case XFER_E2M1: return Id::reduce_e2m1;
    case XFER_E4M3: return Id::reduce_e4m3;
    case XFER_E5M2: return Id::reduce_e5m2;
    case XFER_HIF8: return Id::reduce_hif8;
    case XFER_FP16: return Id::reduce_fp16;
    case XFER_BF16: return Id::reduce_bf16;
    case XFER_FP32: return Id::reduce_fp32;
    default: return Id::reduce_in_type;
  }
}

Id reducer_for(const Encoding& input, bool is_regular) {
  if (!input.is_quantized()) return reducer_for(input.element);
  if (!is_regular) return Id::reduce_irregular;
  return input.element == XFER_INT8 ? Id::reduce_int8 : reducer_for(input.element);
}

bool is_aligned(const std::byte* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

/// The number of leading elements of a quantized job that the regular kernel can process (see
/// reduce_regular() in device/kernels/reduce.h).
uint64_t regular_count_of(const ReduceJob& job) {
  // For a shorter job, a second launch for the tail is not worth its cost.
  constexpr uint64_t kLongJob = 64 * kKiB;
  const Encoding& input = job.reduction.input;
  const auto is_regular = [&](const Source& source) {
    return is_aligned(source.elements, input.element_bytes(kernel::kRun)) &&
           is_aligned(source.scales, bytes_of(input.scale, 1));
  };
  if (!input.is_quantized() || job.is_rotated || job.skip != 0 || job.partial != nullptr ||
      job.sources.size() > kernel::kMaxSources || !is_aligned(job.output, kernel::kWordBytes) ||
      !std::ranges::all_of(job.sources, is_regular)) {
    return 0;
  }
  if (job.count % kernel::kRun == 0) return job.count;
  return job.count < kLongJob ? 0 : round_down(job.count, input.group);
}

/// Reduces `count` elements of the sources, starting at `first`, which begins a group.
void reduce_range(Queue& queue, const ReduceJob& job, std::byte* scratch, uint64_t first,
                  uint64_t count, bool is_regular) {
  const auto& [input, output, op] = job.reduction;
  Id id = reducer_for(input, is_regular);
  uint64_t items = input.is_quantized() ? divide_up(count, kernel::kRun)
                                        : divide_up(input.element_bytes(count), kernel::kWordBytes);
  kernel::Reducing parameters{};
  if (is_integer_average(job.reduction)) {
    id = Id::average_in_type;
    items = count;
    parameters.divisor = static_cast<float>(job.sources.size());
  }
  parameters.count = count;
  parameters.element = input.element;
  parameters.scale = input.scale;
  parameters.group_shift = group_shift_of(input);
  parameters.has_spans = input.has_spans ? 1 : 0;
  if (input.is_nvfp4()) parameters.first_group = first / kNvfp4Group;
  parameters.output = XFER_FP32;
  parameters.op = op == XFER_AVG ? XFER_SUM : op;
  parameters.factor = op == XFER_MAX && !job.is_rotated ? -1 : average_of(job).factor;
  kernel::Operands operands{};
  if (job.partial != nullptr) {
    parameters.has_carry = 1;
    operands[kernel::kCarry] = job.partial + bytes_of(partial_type_of(job.reduction), first);
  }
  for (std::span<const Source> rest = job.sources;; parameters.has_carry = 1) {
    parameters.sources = std::min<size_t>(rest.size(), kernel::kMaxSources);
    for (uint32_t i = 0; i < parameters.sources; ++i) {
      operands[kernel::kSources + i] = rest[i].elements + input.element_bytes(first);
      if (input.is_quantized()) {
        operands[kernel::kSourceScales + i] =
            rest[i].scales + (input.is_nvfp4() ? 0 : input.scale_bytes(first));
      }
    }
    rest = rest.subspan(parameters.sources);
    if (rest.empty()) break;
    operands[kernel::kOutput] = scratch;
    launch(queue, id, items, parameters, operands);
    operands[kernel::kCarry] = scratch;
  }
  parameters.skip = first == 0 ? job.skip : 0;
  parameters.output = output;
  if (op == XFER_AVG && id != Id::average_in_type) parameters.divisor = average_of(job).divisor;
  parameters.limit = job.clipped_to ? largest_of(*job.clipped_to) : kNoLimit;
  operands[kernel::kOutput] = job.output + bytes_of(output, first + parameters.skip - job.skip);
  launch(queue, job.is_rotated ? Id::reduce_rotated : id, items, parameters, operands);
}

/// The value to which a group's largest magnitude is scaled.
float largest_code_of(xfer_dtype element) {
  switch (element) {
    case XFER_INT8: return 127;
    case XFER_INT4: return 7;
    case XFER_E2M1: return 6;
    case XFER_E4M3: return 448;
    case XFER_E5M2: return 57344;
    default: return 15;
  }
}

Id encoder_for(const EncodeJob& job) {
  if (job.how.is_on() && job.how.rotates) {
    return job.residual != nullptr ? Id::encode_rotated_fed_back : Id::encode_rotated;
  }
  return job.residual != nullptr ? Id::encode_fed_back : Id::encode_plainly;
}

}  // namespace

void launch(Queue& queue, const ReduceJob& job, std::byte* scratch) {
  const uint64_t end = job.skip + job.count;
  // The partial results that are carried between launches must fit in the scratch memory.
  const size_t carried =
      is_integer_average(job.reduction) ? size_t{kernel::kWordBytes} : sizeof(double);
  const uint64_t slab = needs_scratch(job) ? kGpuScratchBytes / carried : end;
  const uint64_t regular = regular_count_of(job);
  if (regular > 0) reduce_range(queue, job, scratch, 0, regular, true);
  for (uint64_t first = regular; first < end; first += slab) {
    reduce_range(queue, job, scratch, first, std::min(slab, end - first), false);
  }
}

kernel::Quantizing parameters_of(const EncodeJob& job) {
  const Encoding& format = job.how.format;
  kernel::Quantizing parameters{};
  parameters.count = job.count;
  parameters.key = job.key;
  parameters.first = static_cast<uint32_t>(job.first);
  parameters.input = job.type;
  parameters.element = format.element;
  parameters.scale = format.scale;
  parameters.group_shift = group_shift_of(format);
  parameters.has_spans = format.has_spans ? 1 : 0;
  parameters.is_stochastic = job.how.is_stochastic ? 1 : 0;
  parameters.follows_ocp = job.how.follows_ocp ? 1 : 0;
  parameters.has_residual = job.residual != nullptr ? 1 : 0;
  parameters.is_result = job.is_result ? 1 : 0;
  parameters.rounded_to = job.counts_rounding ? job.decoded_type : XFER_FP32;
  parameters.largest = largest_code_of(format.element);
  parameters.code_limit = limit_of(job.decoded_type);
  parameters.input_limit = largest_of(job.type == XFER_FP32 ? XFER_FP32 : job.decoded_type);
  parameters.rotation_limit =
      job.counts_rounding && !job.is_result ? largest_of(job.decoded_type) : kNoLimit;
  parameters.weight = job.weight;
  parameters.factor = job.factor;
  return parameters;
}

void launch(Queue& queue, const EncodeJob& job) {
  const kernel::Quantizing parameters = parameters_of(job);
  const kernel::Operands operands{job.input, job.elements, job.scales, job.residual};
  const uint64_t runs = divide_up(job.count, kernel::kRun);
  if (job.how.format.has_one_tensor_scale()) {
    launch(queue, job.how.rotates ? Id::measure_rotated_tensor : Id::measure_tensor, runs,
           parameters, operands);
    for (kernel::Merging level{divide_up(job.count, kTensorSpan), 1};;
         level = {divide_up(level.maxima, kTensorSpan), level.stride * kTensorSpan}) {
      launch(queue, Id::merge_maxima, divide_up(level.maxima, kernel::kRun), level, operands);
      if (level.maxima <= kTensorSpan) break;
    }
  }
  launch(queue, encoder_for(job), runs, parameters, operands);
}

}  // namespace xfer::impl
