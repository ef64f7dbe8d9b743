#include "command/options.h"

#include <algorithm>
#include <array>
#include <climits>

#include "command/flag_values.h"
#include "command/nccl_flags.h"
#include "core/error.h"
#include "core/text.h"
#include "device/device.h"

namespace xfer::bench {
namespace {

using impl::fail;

constexpr std::array<Schema, 4> kSchemas = {
    {{"h2h", false, false}, {"h2d", false, true}, {"d2h", true, false}, {"d2d", true, true}}};

/// The names that nccl-tests, hccl_test and PyTorch have for types.
constexpr std::array<std::pair<std::string_view, std::string_view>, 14> kTypeAliases = {{
    {"float", "fp32"},
    {"float32", "fp32"},
    {"half", "fp16"},
    {"float16", "fp16"},
    {"bfp16", "bf16"},
    {"bfloat16", "bf16"},
    {"double", "fp64"},
    {"float64", "fp64"},
    {"int", "int32"},
    {"f8e4m3", "e4m3"},
    {"fp8e4m3", "e4m3"},
    {"f8e5m2", "e5m2"},
    {"fp8e5m2", "e5m2"},
    {"hifloat8", "hif8"},
}};

constexpr size_t kMaxSizes = 100'000;

uint64_t size(std::string_view flag, const std::string& text, uint64_t otherwise) {
  return text.empty() ? otherwise : in_flag(flag, [&] { return impl::parse_size(text); });
}

std::string_view unalias(std::string_view name) {
  const auto* const alias = std::ranges::find(kTypeAliases, name, [](auto& a) { return a.first; });
  return alias == kTypeAliases.end() ? name : alias->second;
}

std::string_view name_in_flags(const Schema& schema) { return schema.name; }
std::string_view name_in_flags(const impl::NamedFormat& format) { return format.name; }
std::string_view name_in_flags(std::string_view name) { return name; }
std::string_view name_in_flags(xfer_dtype type) { return impl::name_of(type); }
std::string_view name_in_flags(xfer_op op) { return impl::name_of(op); }

/// The choices that a comma-separated list names, or all of them for "all".
template <class Choices>
auto choose(std::string_view flag, std::string_view what, const std::string& list,
            const Choices& choices) {
  std::vector<std::string_view> names;
  names.reserve(choices.size() + 1);
  for (const auto& choice : choices) names.push_back(name_in_flags(choice));
  names.emplace_back("all");
  std::vector<std::ranges::range_value_t<Choices>> chosen;
  for (const std::string_view item : impl::split(list, ',')) {
    const bool known = std::ranges::find(names, unalias(item)) != names.end();
    const size_t index = in_flag(
        flag, [&] { return impl::parse_choice(what, known ? unalias(item) : item, names); });
    if (index == choices.size()) return decltype(chosen)(choices.begin(), choices.end());
    chosen.push_back(choices[index]);
  }
  return chosen;
}

std::vector<impl::Reduction> quantized_variants(Flags flags) {
  if (!flags.datatype.empty()) {
    // Standard argument lists have -d. It stands for --format or --output_dtype, whichever can take
    // its value.
    std::vector<std::string_view> names;
    names.reserve(impl::kQuantOutputs.size() + impl::kNamedFormats.size());
    for (const xfer_dtype type : impl::kQuantOutputs) names.push_back(impl::name_of(type));
    for (const impl::NamedFormat& format : impl::kNamedFormats) names.push_back(format.name);
    const std::string_view first = choose("-d", "type", flags.datatype, names).front();
    const bool is_output =
        flags.datatype != "all" &&
        std::ranges::find(names, first) < names.begin() + impl::kQuantOutputs.size();
    std::string& meant = is_output ? flags.output_dtype : flags.format;
    if (!meant.empty() && unalias(meant) != unalias(flags.datatype)) {
      fail(XFER_INVALID_ARGUMENT, "-d {} contradicts {} {}; give one of them", flags.datatype,
           is_output ? "--output_dtype" : "--format", meant);
    }
    meant = flags.datatype;
  }
  if (flags.format.empty()) flags.format = "int8";
  if (flags.output_dtype.empty()) flags.output_dtype = "fp32";

  std::vector<impl::Reduction> variants;
  for (const auto& named : choose("--format", "format", flags.format, impl::kNamedFormats)) {
    for (const xfer_dtype output :
         choose("--output_dtype", "output type", flags.output_dtype, impl::kQuantOutputs)) {
      for (const xfer_op op : choose("-o", "op", flags.op, impl::kQuantOps)) {
        variants.push_back({impl::Encoding::quantized(named.format), output, op});
      }
    }
  }
  return variants;
}

std::vector<impl::Reduction> plain_variants(const Flags& flags, const Operation& operation) {
  if (!flags.format.empty() || !flags.output_dtype.empty()) {
    fail(XFER_INVALID_ARGUMENT,
         "--format and --output_dtype are for the quantized operations; {} takes -d",
         operation.name);
  }
  const bool reduces = operation.reduces();
  std::vector<xfer_dtype> types(impl::kAllTypes.begin(), impl::kAllTypes.end());
  if (reduces) types.resize(impl::kPlainTypes.size());
  if (operation.pattern != Pattern::kRing) {
    std::erase_if(types, [](xfer_dtype type) { return impl::bits_of(type) < 8; });
  }
  const bool compresses = !flags.compress.empty();
  if (compresses || operation.is_routed())
    types.assign(impl::kQuantOutputs.begin(), impl::kQuantOutputs.end());
  std::vector<impl::Reduction> variants;
  const std::string usual = operation.is_routed() ? "bf16" : "fp32";
  for (const xfer_dtype type :
       choose("-d", "type", flags.datatype.empty() ? usual : flags.datatype, types)) {
    constexpr std::array kCompressedOps = {XFER_SUM, XFER_AVG, XFER_MAX, XFER_MIN};
    const std::span valid = compresses
                                ? std::span(kCompressedOps).first(flags.rotation == "none" ? 4 : 2)
                                : impl::ops_for(type);
    auto ops = choose(
        "-o", fmt::format("op for {}{}", compresses ? "compressed " : "", impl::name_of(type)),
        flags.op, reduces ? valid : impl::kAllOps);
    if (!reduces) ops = {XFER_SUM};
    for (const xfer_op op : ops) variants.push_back({impl::Encoding::plain(type), type, op});
  }
  if (operation.pattern == Pattern::kBarrier) variants.resize(1);
  return variants;
}

size_t one_of(std::string_view flag, std::string_view what, const std::string& text,
              std::initializer_list<std::string_view> choices) {
  return in_flag(flag, [&] { return impl::parse_choice(what, text, choices); });
}

/// Without --compress, returns one Compression that is off.
std::vector<impl::Compression> compressions(const Flags& flags, const Operation& operation) {
  const bool is_stochastic =
      one_of("--rounding", "rounding", flags.rounding, {"nearest", "stochastic"}) == 1;
  const bool rotates = one_of("--rotation", "rotation", flags.rotation, {"none", "hadamard"}) == 1;
  if (flags.compress.empty()) {
    if (is_stochastic || rotates)
      fail(XFER_INVALID_ARGUMENT, "--rounding and --rotation need --compress");
    return {{}};
  }
  if (!operation.can_compress()) {
    fail(XFER_INVALID_ARGUMENT,
         "--compress is for all_reduce, reduce_scatter, broadcast, all_gather, all_to_all, "
         "all_to_allv, dispatch and combine");
  }
  std::vector<impl::Compression> all;
  for (const auto& named : choose("--compress", "format", flags.compress, impl::kNamedFormats)) {
    all.push_back({impl::Encoding::quantized(named.format), is_stochastic, false, rotates});
  }
  return all;
}

std::vector<Variant> variants(const Flags& flags, const Operation& operation, int ranks) {
  int first = flags.root == "all" ? 0 : static_cast<int>(integer("-r", flags.root, 0, ranks - 1));
  int last = flags.root == "all" ? ranks - 1 : first;
  if (!operation.has_root()) first = last = -1;
  std::vector<Variant> all;
  for (const impl::Reduction& reduction :
       operation.is_quantized() ? quantized_variants(flags) : plain_variants(flags, operation)) {
    for (const impl::Compression& compression : compressions(flags, operation)) {
      for (int root = first; root <= last; ++root)
        all.push_back({reduction, root, false, compression});
    }
  }
  return all;
}

std::vector<uint64_t> sizes(const Flags& flags, Pattern pattern) {
  uint64_t first = size("-b", flags.min_bytes, pattern == Pattern::kRing ? 8 : impl::kKiB);
  const uint64_t last =
      size("-e", flags.max_bytes, std::max<uint64_t>(first, (flags.pairs ? 4 : 64) * impl::kMiB));
  if (flags.min_bytes.empty()) first = std::min(first, last);
  if (first > last) {
    fail(XFER_INVALID_ARGUMENT, "-b {} is more than -e {}", flags.min_bytes, flags.max_bytes);
  }
  const uint64_t step = size("-i", flags.step_bytes, 0);
  double factor = flags.step_bytes.empty() ? 2 : 1;
  if (!flags.step_factor.empty()) {
    factor = in_flag("-f", [&] { return impl::parse_real(flags.step_factor, 1, 1024); });
  }
  if (pattern == Pattern::kBarrier) return {0};

  std::vector<uint64_t> all;
  for (uint64_t bytes = first; bytes <= last;) {
    if (all.size() == kMaxSizes) {
      fail(XFER_INVALID_ARGUMENT, "these flags give over {} sizes; take larger steps", kMaxSizes);
    }
    all.push_back(bytes);
    if (factor == 1 && step == 0) break;
    bytes = factor == 1
                ? bytes + step
                : std::max(bytes + 1, static_cast<uint64_t>(static_cast<double>(bytes) * factor));
  }
  return all;
}

std::vector<int> device_ids(const Flags& flags, int local_ranks) {
  const int devices = impl::device_count();
  const auto used = static_cast<int>(integer("-p", flags.devices_per_host, 0, devices));
  std::vector<int> ids;
  if (flags.device_id.empty()) {
    for (int rank = 0; used > 0 && rank < local_ranks; ++rank) ids.push_back(rank % used);
    return ids;
  }
  for (const std::string_view item : impl::split(flags.device_id, ',')) {
    const int64_t id = integer("--device_id", item, INT_MIN, INT_MAX);
    if (id < 0 || id >= devices) {
      fail(XFER_INVALID_ARGUMENT, "--device_id: there is no device {}; choose 0 to {}", id,
           devices - 1);
    }
    ids.push_back(static_cast<int>(id));
  }
  if (ids.size() == 1) ids.resize(local_ranks, ids.front());
  if (std::ssize(ids) < local_ranks) {
    fail(XFER_INVALID_ARGUMENT, "--device_id: {} names {} devices, and a host has {} ranks",
         flags.device_id, ids.size(), local_ranks);
  }
  return ids;
}

void require_one_link(const Options& options, int ranks) {
  if (options.operation.pattern != Pattern::kRing || ranks < 2) {
    fail(XFER_INVALID_ARGUMENT, "--pairs is for sendrecv, on 2 ranks or more");
  }
  if (options.has_peer() || options.schemas.size() > 1 || options.variants.size() > 1) {
    fail(XFER_INVALID_ARGUMENT, "--pairs takes one schema and one type, and no --vs");
  }
}

void check_one_sided(const Flags& flags, Options& options) {
  const Pattern pattern = options.operation.pattern;
  if (options.operation.is_one_sided() && options.has_peer()) {
    fail(XFER_INVALID_ARGUMENT, "{} is timed beside memcpy, and takes no --vs", flags.operation);
  }
  if (options.operation.is_one_sided() && options.shapes > 1) {
    fail(XFER_INVALID_ARGUMENT, "--shapes is for the collectives and sendrecv");
  }
  if ((flags.one_way || !flags.pieces.empty()) && pattern != Pattern::kPut &&
      pattern != Pattern::kGet) {
    fail(XFER_INVALID_ARGUMENT, "{} is for put and get", flags.one_way ? "--one-way" : "--pieces");
  }
  options.one_way = flags.one_way;
  if (!flags.pieces.empty()) options.pieces = integer("--pieces", flags.pieces, 1, 100'000'000);
  if (!flags.keys.empty()) {
    if (pattern != Pattern::kStore) fail(XFER_INVALID_ARGUMENT, "--keys is for store");
    options.keys = integer("--keys", flags.keys, 1000, 100'000'000);
  }
}

void check_mixture(const Flags& flags, Options& options) {
  if (!options.operation.is_routed()) {
    if (flags.capacity ||
        !(flags.tokens + flags.hidden + flags.top_k + flags.experts + flags.skew).empty()) {
      fail(XFER_INVALID_ARGUMENT,
           "--tokens, --hidden, --top_k, --experts, --skew and --capacity are for dispatch and "
           "combine");
    }
    return;
  }
  if (!(flags.min_bytes + flags.max_bytes + flags.step_bytes + flags.step_factor).empty() ||
      options.shapes > 1) {
    fail(XFER_INVALID_ARGUMENT, "{} takes its sizes from --tokens and --hidden", flags.operation);
  }
  if (options.has_peer() && options.versus != BaselineKind::kMpi)
    fail(XFER_INVALID_ARGUMENT, "--vs: the only peer for {} is mpi", flags.operation);
  auto& [tokens, hidden, top_k, experts, skew, has_capacity] = options.mixture;
  if (!flags.tokens.empty()) {
    tokens.clear();
    for (const std::string_view item : impl::split(flags.tokens, ','))
      tokens.push_back(integer("--tokens", item, 1, 1 << 22));
  }
  if (!flags.hidden.empty()) hidden = integer("--hidden", flags.hidden, 1, 1 << 24);
  if (!flags.experts.empty())
    experts = static_cast<int>(integer("--experts", flags.experts, 1, 1 << 16));
  top_k = flags.top_k.empty()
              ? std::min(top_k, experts)
              : static_cast<int>(integer("--top_k", flags.top_k, 1, std::min(experts, 256)));
  if (!flags.skew.empty())
    skew = in_flag("--skew", [&] { return impl::parse_real(flags.skew, 0, 16); });
  has_capacity = flags.capacity;
}

}  // namespace

Options check_flags(const Flags& flags, int ranks, int local_ranks) {
  std::array<std::string_view, kOperations.size()> names;
  std::ranges::transform(kOperations, names.begin(), &Operation::name);
  if (flags.operation.empty()) {
    fail(XFER_INVALID_ARGUMENT, "name an operation: {}", impl::list_choices(names));
  }
  // In hccl_test, -t is a switch that is off by default.
  if (flags.devices_per_rank != "1" || (flags.threads != "1" && flags.threads != "0")) {
    fail(XFER_INVALID_ARGUMENT,
         "-g {} -t {}: a rank is a process with one device, so only 1 is valid; start more ranks "
         "with mpirun -n",
         flags.devices_per_rank, flags.threads);
  }

  Options options;
  options.operation = kOperations[impl::parse_choice("operation", flags.operation, names)];
  options.schemas = choose("--schema", "schema", flags.schema, kSchemas);
  options.variants = variants(flags, options.operation, ranks);
  options.sizes = sizes(flags, options.operation.pattern);
  options.user_buffers = one_of("--buffers", "kind", flags.buffers, {"xfer", "user"}) == 1;
  options.fresh_input = one_of("--input", "kind", flags.input, {"fresh", "unchanged"}) == 0;
  options.shapes = integer("--shapes", flags.shapes, 1, 1024);
  options.device_ids = device_ids(flags, local_ranks);
  if (!flags.versus.empty())
    options.versus =
        static_cast<BaselineKind>(one_of("--vs", "peer", flags.versus, {"mpi", "memcpy", "user"}));
  if (!flags.iterations.empty()) {
    options.timing.iterations = integer("-n", flags.iterations, 1, INT_MAX);
  }
  options.timing.warmup = integer("-w", flags.warmup, 0, INT_MAX);
  options.timing.rounds = integer("--rounds", flags.rounds, 1, 10'000);
  options.checks = integer("-c", flags.checks, 0, INT_MAX);
  options.pairs = flags.pairs;
  if (options.pairs) require_one_link(options, ranks);
  check_one_sided(flags, options);
  check_mixture(flags, options);
  check_nccl_flags(flags, options);
  return options;
}

std::vector<std::string> flags_of_case(const impl::Node& each) {
  std::vector<std::string> flags;
  for (const impl::Node& entry : each.entries()) {
    if (entry.key == "name" || entry.key == "operation") continue;
    flags.push_back(fmt::format("--{}={}", entry.key, entry.text()));
  }
  return flags;
}

Options check_case(const impl::JobFile& file, const impl::Node& each,
                   const std::vector<std::string>& arguments, int ranks, int local_ranks) {
  // The last value of a repeated flag wins.
  std::vector<std::string> all = flags_of_case(each);
  all.insert(all.end(), arguments.begin(), arguments.end());
  try {
    Flags flags = read_flags(all).value_or(Flags());
    flags.operation = each.at("operation").text();
    Options options = check_flags(flags, ranks, local_ranks);
    if (const impl::Node* const name = each.find("name")) options.name = name->text();
    return options;
  } catch (const std::exception& error) {
    throw each.error(error.what()).within(file.path);
  }
}

}  // namespace xfer::bench
