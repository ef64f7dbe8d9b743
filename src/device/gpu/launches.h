#pragma once

// Turns jobs into launches of the kernels in device/kernels/.

#include <bit>

#include "device/gpu/workspace.h"

namespace xfer::impl {

inline uint32_t group_shift_of(const Encoding& encoding) {
  return encoding.is_quantized() ? std::countr_zero(encoding.group) : 0;
}

inline bool needs_scratch(const ReduceJob& job) { return job.sources.size() > kernel::kMaxSources; }
/// `scratch` has kGpuScratchBytes if the job needs it.
void launch(Queue& queue, const ReduceJob& job, std::byte* scratch);
kernel::Quantizing parameters_of(const EncodeJob& job);
void launch(Queue& queue, const EncodeJob& job);
/// `kernels` are used to upload the row table to the GPU.
void launch(GpuWorkspace& space, const StridedJob& job, const Kernels& kernels);
void launch(GpuWorkspace& space, const RowEncodeJob& job, const Kernels& kernels);
void launch(GpuWorkspace& space, const RowSumJob& job, const Kernels& kernels);

/// Launches a kernel with at least `items` work items.
template <class Parameters>
void launch(Queue& queue, kernel::Id id, uint64_t items, const Parameters& parameters,
            const kernel::Operands& operands) {
  queue.launch(id, divide_up(items, kernel::kBlockItems), std::as_bytes(std::span(&parameters, 1)),
               operands);
}

}  // namespace xfer::impl
