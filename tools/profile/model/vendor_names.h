#pragma once

// Interprets the names that vendors give their kernels, operators, collectives and data types.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace xfer::impl::profile {

/// Where two categories overlap in time, the time counts for the one that is listed first.
enum class Category : uint8_t { kAttention, kConvolution, kMatmul, kOther };

/// `name` is the name of a kernel or an operator.
Category category_of(std::string_view name);

/// A kernel of NCCL or RCCL, or one of the collectives that vLLM, SGLang, PyTorch and others have.
bool is_communication_kernel(std::string_view name);

/// xfer's name for the collective that a communication kernel runs.
std::string collective_of_kernel(std::string_view name);

/// xfer's name for the collective whose kernels this operator launches, if it is such an operator.
std::optional<std::string> collective_launched_by(std::string_view name, bool is_annotation);

/// "hcom_allReduce__586_0_1", or MindSpore's "Default/AllReduce-op534_0".
bool is_hccl_collective(std::string_view name);

/// Whether an operator or annotation stands for fetching a batch.
bool is_data_loader(std::string_view name);

bool is_garbage_collection(std::string_view name);

/// "all_reduce" from "gloo:all_reduce", if the annotation comes from a CPU backend.
std::optional<std::string_view> host_collective_in(std::string_view annotation);

/// Whether it is such an annotation that lasts until an asynchronous call is done.
bool is_background_collective(std::string_view annotation);

/// Whether the operator only starts a collective or waits for one.
bool is_communication_operator(std::string_view name);

/// xfer's name for what others call "allreduce", "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
/// "hcom_allReduce__586_0_1" or "Default/AllReduce-op534_0".
std::string collective_name(std::string_view name);

/// Whether a collective of this name moves another number of bytes in nearly every call.
bool has_varying_size(std::string_view collective);

/// A kernel's name without its return type, template arguments and parameters.
std::string kernel_type(std::string_view name);

/// The size of a data type as PyTorch, C++ or HCCL names it, or 0 for an unknown name.
int element_bytes(std::string_view type);

/// "[[8,3],[]]" from PyTorch's "[[8, 3], []]" or Ascend's "8,3;".
std::string plain_shapes(std::string_view shapes);

/// The size of the first input in "[[8,3],[]]", or 0 if there is none.
double first_input_elements(std::string_view shapes);

std::string lower_case(std::string_view text);

}  // namespace xfer::impl::profile
