#include "membership/signature.h"

#include "quant/compression.h"

namespace xfer::impl {
namespace {

std::string describe_arguments(const Signature& signature) {
  if (signature.operation == Operation::kRoute) {
    return fmt::format("{} experts, {}", signature.count,
                       signature.root == kNoRoot ? std::string("no capacity")
                                                 : fmt::format("capacity {}", signature.root));
  }
  const Encoding wire{xfer_dtype{signature.element}, xfer_dtype{signature.scale}, signature.group};
  const auto has = [&](Signature::Flag flag) { return (signature.flags & flag) != 0; };
  const Encoding input =
      has(Signature::kCompressed) ? Encoding::plain(xfer_dtype{signature.output}) : wire;
  std::string text = fmt::format("{} {} elements", signature.count, describe(input));
  if (takes_op(signature.operation)) text += fmt::format(", op {}", name_of(xfer_op{signature.op}));
  if (is_routed(signature.operation)) text = "rows of " + text;
  if (input.is_quantized() && !is_routed(signature.operation))
    text += fmt::format(", output {}", name_of(xfer_dtype{signature.output}));
  if (has(Signature::kCompressed)) {
    text +=
        ", compressed to " + describe(Compression{wire, has(Signature::kStochastic),
                                                  has(Signature::kOcp), has(Signature::kRotated)});
    if (has(Signature::kFedBack)) text += ", with a residual";
  }
  if (is_routed(signature.operation)) {
    text += ", the routing of " + call_name(Operation::kRoute, signature.root);
    if (has(Signature::kRoutedApart)) text += " on another kind of stream";
  } else if (signature.root != kNoRoot) {
    text += fmt::format(", root {}", signature.root);
  }
  return text;
}

std::string difference(int rank, const Signature& mine, int peer, const Signature& theirs) {
  if (theirs.epoch != mine.epoch) {
    return fmt::format("rank {} is in membership epoch {}, rank {} in {}", peer, theirs.epoch, rank,
                       mine.epoch);
  }
  if (theirs.call != mine.call || theirs.operation != mine.operation) {
    return fmt::format("rank {} called {}, rank {} called {}", peer,
                       call_name(theirs.operation, theirs.call), rank,
                       call_name(mine.operation, mine.call));
  }
  return fmt::format("rank {} passed {}; rank {} passed {}", peer, describe_arguments(theirs), rank,
                     describe_arguments(mine));
}

}  // namespace

std::string call_name(Operation operation, uint64_t call) {
  return fmt::format("{} #{}", name_of(operation), call);
}

Error mismatch(int rank, const Signature& mine, int peer, const Signature& theirs) {
  return {XFER_MISMATCH,
          difference(rank, mine, peer, theirs),
          {std::min(rank, peer), std::max(rank, peer)}};
}

}  // namespace xfer::impl
