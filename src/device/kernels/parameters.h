// Definitions shared by the host and the device kernels. They compile as C++, CUDA and OpenCL C.
#ifndef XFER_DEVICE_KERNELS_PARAMETERS_H
#define XFER_DEVICE_KERNELS_PARAMETERS_H

// NOLINTBEGIN(modernize-*, readability-identifier-naming, *-enum-*, *-c-arrays): this is C.
#ifdef __OPENCL_VERSION__
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t;
typedef int int32_t;
typedef long int64_t;
#else
#include <array>
#include <cstddef>
#include <cstdint>
namespace xfer::impl::kernel {
#endif

// Each kernel's name, its parameters, and the call that is its body.
// clang-format off
#define XFER_KERNELS(X)                                                                  \
  X(reduce_int8, Reducing, reduce_regular(job, at, tile, kInt8))                         \
  X(reduce_int4, Reducing, reduce_regular(job, at, tile, kInt4))                         \
  X(reduce_e2m1, Reducing, reduce_regular(job, at, tile, kE2m1))                         \
  X(reduce_e4m3, Reducing, reduce_regular(job, at, tile, kE4m3))                         \
  X(reduce_e5m2, Reducing, reduce_regular(job, at, tile, kE5m2))                         \
  X(reduce_hif8, Reducing, reduce_regular(job, at, tile, kHif8))                         \
  X(reduce_irregular, Reducing, reduce_quantized(job, at, tile, false))                  \
  X(reduce_rotated, Reducing, reduce_quantized(job, at, tile, true))                     \
  X(reduce_fp16, Reducing, reduce_floats(job, at, kFp16))                                \
  X(reduce_bf16, Reducing, reduce_floats(job, at, kBf16))                                \
  X(reduce_fp32, Reducing, reduce_floats(job, at, kFp32))                                \
  X(reduce_in_type, Reducing, reduce_words(job, at))                                     \
  X(average_in_type, Reducing, average_integers(job, at))                                \
  X(encode_plainly, Quantizing, encode(job, at, tile, false, false))                     \
  X(encode_fed_back, Quantizing, encode(job, at, tile, false, true))                     \
  X(encode_rotated, Quantizing, encode(job, at, tile, true, false))                      \
  X(encode_rotated_fed_back, Quantizing, encode(job, at, tile, true, true))              \
  X(measure_tensor, Quantizing, measure(job, at, tile, false))                           \
  X(measure_rotated_tensor, Quantizing, measure(job, at, tile, true))                    \
  X(merge_maxima, Merging, merge(job, at, tile))                                         \
  X(copy_rows, Striding, move_rows(job, at, false))                                      \
  X(add_rows, Striding, move_rows(job, at, true))                                        \
  X(encode_rows, QuantizingRows, encode_row(job, at, tile, false))                       \
  X(encode_rotated_rows, QuantizingRows, encode_row(job, at, tile, true))                \
  X(sum_rows, SummingRows, sum_row(job, at, tile, false))                                \
  X(sum_rotated_rows, SummingRows, sum_row(job, at, tile, true))                         \
  X(copy_for_call, Copying, copy_pieces(job, at))                                        \
  X(finish_call, Finishing, finish(job, at, tile))

// The values of xfer_dtype and xfer_op.
enum { kInt8, kUint8, kInt16, kUint16, kInt32, kUint32, kInt64, kUint64, kFp16, kBf16, kFp32, kFp64,
       kInt4, kE2m1, kE4m3, kE5m2, kHif8, kE8m0 };
enum { kSum, kProd, kMax, kMin, kAvg, kBand, kBor, kBxor };
// clang-format on

enum {
  kBlockItems = 128,  // The work items of a block, or work-group.
  kWordBytes = 16,    // The bytes of a plain array that one work item processes.
  kRun = 16,          // The elements of a quantized array that one work item processes.
  kSpanShift = 9,     // NVFP4's span has 2^9 elements, which is what a team processes.
  kMaxSources = 8,
  kMaxAxes = 8,
  kMaxPieces = 8,
  kCopyWords = 4,  // The words of a piece that one work item copies.
  kMaxStreamRanks = 64,
  kSignatureWords = 5
};

// The indices of each kernel's operands.
enum { kOutput, kCarry, kSources, kSourceScales = 2 + kMaxSources };
enum { kInput, kElements, kScales, kResidual };
enum { kTo, kFrom, kRows };
enum { kWeights = 1, kRowTable = 2, kRowSources };
enum { kAllFlags = 1, kOwnFlags = 2 * kMaxPieces, kStreamFailure };
enum { kOperands = 2 + (2 * kMaxSources) };

// The parameters of a reduction. More than kMaxSources sources take several launches, each
// continuing from the previous launch's partial result (the carry).
typedef struct {
  uint64_t count;        // Elements in each source, including the skipped ones.
  uint64_t first_group;  // NVFP4's scales begin this many groups before the elements do.
  uint32_t skip;
  uint32_t sources;
  uint32_t has_carry;  // The carry is fp32, or the element type if that is the accumulator.
  uint32_t element;
  uint32_t scale;
  uint32_t group_shift;
  uint32_t has_spans;
  uint32_t output;
  uint32_t op;   // Never kAvg: an average is a sum with a factor for each term, and a divisor.
  float factor;  // For kMax it is -1, which negates the terms.
  float divisor;
  float limit;  // Clips finite results that are rotated back or divided.
} Reducing;

// The parameters of an encoding. See EncodeJob in quant/kernels.h.
typedef struct {
  uint64_t count;
  uint64_t key;
  uint32_t first;
  uint32_t input;
  uint32_t element;
  uint32_t scale;
  uint32_t group_shift;  // 0 if only the residual is written.
  uint32_t has_spans;
  uint32_t is_stochastic;
  uint32_t follows_ocp;
  uint32_t has_residual;
  uint32_t is_result;
  uint32_t rounded_to;  // The type whose rounding counts as error.
  float largest;        // The element type's largest value.
  float code_limit;     // Bounds the decoded values.
  float input_limit;    // Bounds the input plus its residual.
  float rotation_limit;
  float weight;
  float factor;  // Multiplies the residual as it is added to the input.
} Quantizing;

// The parameters of one level in the search for an NVFP4 tensor's largest magnitude.
typedef struct {
  uint64_t maxima;
  uint64_t stride;  // In spans.
} Merging;

// The parameters of a strided copy. The operand kRows is a table of (to, from) offsets, sorted by
// `to`. A single row needs no table.
typedef struct {
  uint64_t rows;
  uint64_t row_words;
  uint64_t run;
  uint64_t counts[kMaxAxes];  // Innermost first.
  int64_t to_strides[kMaxAxes];
  int64_t from_strides[kMaxAxes];
  uint32_t axes;
  uint32_t type;
} Striding;

// The parameters of a RowEncodeJob, in quant/row_jobs.h. The operand kRowTable holds its rows, and
// kRowSources is its input.
typedef struct {
  Quantizing each;
  uint64_t row_blocks;
  uint64_t output_stride;
  uint64_t scales_offset;
} QuantizingRows;

// The parameters of a RowSumJob. The operand kRowTable holds `sums` sums, and then their terms.
typedef struct {
  uint64_t width;
  uint64_t row_blocks;
  uint64_t scales_offset;
  uint32_t sums;
  uint32_t first_term;  // The index of the table's first term.
  uint32_t element;
  uint32_t scale;
  uint32_t group_shift;  // 0 for plain rows.
  uint32_t has_spans;
  uint32_t has_weights;
  uint32_t output;
  float limit;
} SummingRows;

// What a rank shows its peers of its collectives on streams. It is in shared host memory. See
// collectives/on_stream/stream_flags.h.
typedef struct {
  uint64_t arrivals[2][kMaxStreamRanks];  // By barrier and by peer.
  // Those of its last two calls, by the parity of the call's number, which is the first word.
  uint64_t signatures[2][kSignatureWords];
  uint64_t completed;  // The number of its last call that succeeded.
  uint32_t is_active;  // It has begun another.
  uint32_t has_failed;
  // The collectives so far that have no number here. Their counts are the signature's last word.
  uint32_t rejections;
  uint32_t calls_by_thread;
  uint64_t padding[3];
} RankFlags;

// The parameters of a copy of several pieces. Operands 2i and 2i + 1 are the destination and the
// source of piece i.
typedef struct {
  uint64_t bytes[kMaxPieces];
  uint64_t blocks[kMaxPieces];
  uint64_t signature[kSignatureWords];  // The kernel supplies the first word and the last.
  uint32_t pieces;
  uint32_t begins_call;
} Copying;

// The parameters of the verdict on a call.
typedef struct {
  uint64_t output_bytes;
  uint32_t rank;
  uint32_t ranks;
} Finishing;

#ifndef __OPENCL_VERSION__
#define XFER_KERNEL_ID(name, parameters, body) name,
enum class Id { XFER_KERNELS(XFER_KERNEL_ID) };
#undef XFER_KERNEL_ID

#define XFER_KERNEL_NAME(name, parameters, body) #name,
inline constexpr std::array kNames = {XFER_KERNELS(XFER_KERNEL_NAME)};
#undef XFER_KERNEL_NAME

using Operands = std::array<const std::byte*, kOperands>;

}  // namespace xfer::impl::kernel
#endif
// NOLINTEND(modernize-*, readability-identifier-naming, *-enum-*, *-c-arrays)

#endif
