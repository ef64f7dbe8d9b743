#include "profile/model/vendor_names.h"

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <charconv>
#include <initializer_list>
#include <locale>

#include "core/text.h"

namespace xfer::impl::profile {
namespace {

using Words = std::initializer_list<std::string_view>;

bool has_any(std::string_view text, Words words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

bool is_any(std::string_view text, Words words) {
  return std::ranges::find(words, text) != words.end();
}

/// What follows the first of the `prefixes` that it has.
std::optional<std::string_view> after_any(std::string_view text, Words prefixes) {
  for (const std::string_view prefix : prefixes) {
    if (text.starts_with(prefix)) return text.substr(prefix.size());
  }
  return std::nullopt;
}

std::optional<std::string_view> after_kernel_prefix(std::string_view name) {
  return after_any(after_any(name, {"void "}).value_or(name),
                   {"ncclKernel", "ncclDevKernel", "ncclSymDevKernel", "ncclSymkDevKernel",
                    "rcclKernel", "rcclGenericKernel", "mscclKernel"});
}

std::string without_underscores(std::string text) {
  std::erase(text, '_');
  return text;
}

/// "AllReduce" from MindSpore's "Default/network/AllReduce-op534_0".
std::optional<std::string_view> mindspore_operator_in(std::string_view name) {
  name.remove_prefix(name.rfind('/') + 1);
  const size_t end = name.rfind("-op");
  return end == std::string_view::npos ? std::nullopt : std::optional(name.substr(0, end));
}

/// "_one_shot_all_reduce" from "oneShotAllReduce" or "one_shot::all_reduce".
std::string snake_case(std::string_view name) {
  std::string words = "_";
  for (char before = '_'; const char letter : name) {
    const auto is_lower = [](char each) { return each >= 'a' && each <= 'z'; };
    const bool is_upper = letter >= 'A' && letter <= 'Z';
    if ((is_upper && is_lower(before)) || (before == ':' && letter != ':')) words += '_';
    if (letter != ':') words += letter;
    before = letter;
  }
  return lower_case(words);
}

/// The collective that a function is named for, anywhere in its name.
std::optional<std::string_view> collective_in(std::string_view function) {
  static constexpr auto kWords = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"_all_reduce", "all_reduce"},
      {"_allreduce", "all_reduce"},
      {"_cross_device_reduce", "all_reduce"},
      {"_all_gather", "all_gather"},
      {"_allgather", "all_gather"},
      {"_reduce_scatter", "reduce_scatter"},
      {"_reducescatter", "reduce_scatter"},
      {"_all_to_all", "all_to_all"},
      {"_allto_all", "all_to_all"},
      {"_alltoall", "all_to_all"},
      {"_all2all", "all_to_all"},
      {"_multimem_one_shot_reduce", "reduce"},
      {"_multimem_barrier", "barrier"},
      {"_symmetric_memory_barrier", "barrier"},
  });
  // Inductor names a kernel after all the operators that feed it. A product that is fused with a
  // collective keeps the device computing, and so does FSDP's packing of a collective's buffer.
  const std::string words = snake_case(function);
  if (function.starts_with("triton_") || has_any(words, {"_copy_in", "_copy_out"}) ||
      category_of(function.substr(function.rfind(':') + 1)) != Category::kOther) {
    return std::nullopt;
  }
  for (const auto& [word, collective] : kWords) {
    if (has_any(words, {word})) return collective;
  }
  if (!function.starts_with("deep_ep::")) return std::nullopt;
  for (const std::string_view collective : {"dispatch", "combine"}) {
    if (function.ends_with(collective)) return collective;
  }
  return std::nullopt;
}

}  // namespace

std::string lower_case(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

Category category_of(std::string_view name) {
  const std::string text = lower_case(name);
  if (has_any(text, {"attention", "attn", "flash_fwd", "flash_bwd", "fmha", "sdpa"})) {
    return Category::kAttention;
  }
  // Not "conv" alone, which conversions have too, and not "ThresholdGrad".
  if (has_any(text, {"convol", "conv1d", "conv2d", "conv3d", "conv_", "asmconv", "fprop",
                     "winograd", "igemm_fwd", "igemm_bwd", "igemm_wrw"}) ||
      has_any(name, {"dgrad", "wgrad", "Dgrad", "Wgrad"})) {
    return Category::kConvolution;
  }
  if (has_any(text, {"gemm", "gemv", "matmul", "cijk_", "nvjet", "addmm", "addbmm", "aten::mm",
                     "aten::bmm", "aten::mv", "aten::addmv", "_scaled_mm", "aclnnmm"})) {
    return Category::kMatmul;
  }
  return Category::kOther;
}

bool is_communication_kernel(std::string_view name) {
  return after_kernel_prefix(name) || collective_in(kernel_type(name));
}

std::string collective_of_kernel(std::string_view name) {
  const auto named = after_kernel_prefix(name) ? std::nullopt : collective_in(kernel_type(name));
  return named ? std::string(*named) : collective_name(name);
}

std::optional<std::string> collective_launched_by(std::string_view name, bool is_annotation) {
  if (const auto own = host_collective_in(name)) return collective_name(*own);
  const size_t scope = name.rfind("::");
  if (scope == std::string_view::npos) {
    const bool is_nccl = after_any(name, {"nccl:", "rccl:", "xccl:"}) && name != "nccl:coalesced";
    return is_nccl ? std::optional(collective_name(name.substr(name.find(':') + 1))) : std::nullopt;
  }
  // What a user or autograd has named for a collective may do anything.
  if (is_annotation || name.starts_with("autograd::")) return std::nullopt;
  const std::string_view function = name.substr(scope + 2);
  if (const auto named = collective_in(function)) return std::string(*named);
  if (name.starts_with("c10d::")) return collective_name(function);
  return std::nullopt;
}

bool is_hccl_collective(std::string_view name) {
  const auto op = mindspore_operator_in(name);
  return name.starts_with("hcom_") ||
         (op && (collective_in(*op) || is_any(*op, {"Broadcast", "Send", "Receive", "Barrier"})));
}

bool is_data_loader(std::string_view name) {
  return has_any(without_underscores(lower_case(name)), {"dataload", "data load", "(datapipe)"});
}

bool is_garbage_collection(std::string_view name) {
  return name == "Python GC" || name == "<built-in function collect>";
}

std::optional<std::string_view> host_collective_in(std::string_view annotation) {
  const auto rest = after_any(annotation, {"gloo:", "xfer:", "mpi:", "ucc:"});
  return rest && rest->starts_with(':') ? std::nullopt : rest;
}

bool is_background_collective(std::string_view annotation) {
  return annotation.ends_with("_async") && host_collective_in(annotation);
}

bool is_communication_operator(std::string_view name) {
  return after_any(name, {"c10d::", "_c10d_functional::", "record_param_comms"}) ||
         host_collective_in(name);
}

std::string collective_name(std::string_view name) {
  name = mindspore_operator_in(name).value_or(name);
  name = after_kernel_prefix(name).value_or(
      after_any(name, {"hcom_", "Hccl", "nccl:", "rccl:"}).value_or(name));
  name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
  const std::string squeezed = without_underscores(lower_case(name));
  for (const char* known :
       {"all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce", "broadcast", "gather",
        "scatter", "barrier", "send_recv", "send", "recv"}) {
    if (squeezed.starts_with(without_underscores(known))) return known;
  }
  if (squeezed.starts_with("receive")) return "recv";
  if (squeezed.starts_with("batchsendrecv")) return "send_recv";
  name = name.substr(0, std::min(name.find("__"), name.find_first_of("(<")));
  return name.empty() ? "unnamed" : lower_case(name);
}

bool has_varying_size(std::string_view collective) {
  return is_any(collective,
                {"dispatch", "combine", "all_to_allv", "all_gatherv", "reduce_scatterv"});
}

std::string kernel_type(std::string_view name) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  const std::string_view whole = after_any(name, {"void "}).value_or(name);
  // "Memcpy DtoH (Device -> Pageable)" is no function.
  const size_t bracket = whole.find_first_of("(<");
  if (bracket == std::string_view::npos) return std::string(whole);
  if (bracket > 0 && whole[bracket - 1] == ' ') return std::string(whole.substr(0, bracket - 1));
  std::string type;
  int depth = 0;
  for (std::string_view rest = whole; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with(kAnonymous)) {
      rest.remove_prefix(kAnonymous.size() - 1);
    } else if (rest[0] == '<' || rest[0] == '>') {
      depth += rest[0] == '<' ? 1 : -1;
    } else if (depth == 0 && rest[0] == '(') {
      break;
    } else if (depth == 0 && rest[0] == ' ' && rest.size() > 1 && rest[1] != '(') {
      type.clear();  // That was the return type.
    } else if (depth == 0 && rest[0] != ' ') {
      type += rest[0];
    }
  }
  return type.empty() ? std::string(whole) : type;
}

int element_bytes(std::string_view type) {
  const std::string text = lower_case(after_any(type, {"c10::"}).value_or(type));
  if (is_any(text, {"double", "fp64", "long", "long int", "int64", "uint64"})) return 8;
  if (is_any(text, {"float", "fp32", "int", "int32", "uint32"})) return 4;
  if (is_any(text, {"half", "fp16", "bfloat16", "bfp16", "bf16", "short", "short int", "int16",
                    "uint16"})) {
    return 2;
  }
  const bool is_byte =
      is_any(text, {"byte", "char", "signed char", "unsigned char", "bool", "int8", "uint8"});
  return is_byte || text.starts_with("float8") ? 1 : 0;
}

std::string plain_shapes(std::string_view shapes) {
  const bool is_list = shapes.empty() || shapes.starts_with('[');
  std::string plain = is_list ? "" : "[[";
  for (const char letter : shapes) {
    if (letter == ';' && !is_list) {
      plain += "],[";
    } else if (static_cast<uint8_t>(letter) > ' ') {
      plain += letter;
    }
  }
  return is_list ? plain : plain + "]]";
}

double first_input_elements(std::string_view shapes) {
  if (!shapes.starts_with("[[")) return 0;
  shapes.remove_prefix(std::min(shapes.find_first_not_of('['), shapes.size()));
  double elements = 1;
  for (const std::string_view text : split(shapes.substr(0, shapes.find(']')), ',')) {
    uint64_t extent = 0;
    std::from_chars(text.begin(), text.end(), extent);
    if (!text.empty()) elements = std::min(elements * static_cast<double>(extent), 1e18);
  }
  return elements;
}

}  // namespace xfer::impl::profile
