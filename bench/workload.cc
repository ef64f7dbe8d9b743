#include "workload.h"

#include <algorithm>
#include <array>

#include "random_data.h"

namespace xfer::bench {
namespace {

int parts_of(Operation operation, int ranks) {
  return operation == Operation::kQuantReduceScatter ? ranks : 1;
}

xfer_quant format_of(const impl::Encoding& input) {
  return {input.element, input.scale, input.group};
}

}  // namespace

Workload::Workload(Communicator& comm, Operation operation, const impl::Reduction& reduction,
                   uint64_t bytes, Placement input, Placement output)
    : comm_(comm),
      rank_(comm.rank()),
      ranks_(comm.size()),
      operation_(operation),
      reduction_(reduction),
      output_count_(bytes * 8 / impl::bits_of(reduction.input.element) /
                    parts_of(operation, ranks_)),
      input_count_(output_count_ * parts_of(operation, ranks_)),
      elements_(reduction.input.element_bytes(input_count_), input),
      scales_(reduction.input.scale_bytes(input_count_), input),
      output_(impl::bytes_of(reduction.output, output_count_), output) {}

double Workload::bus_factor() const {
  const double others = (ranks_ - 1.0) / ranks_;
  if (operation_ == Operation::kSendRecv) return 1;
  return operation_ == Operation::kQuantReduceScatter ? others : 2 * others;
}

bool Workload::can_run_in_place() const {
  return operation_ == Operation::kAllReduce && elements_.on_device() == output_.on_device();
}

void Workload::fill(uint64_t seed, bool in_place) {
  const impl::Encoding& input = reduction_.input;
  output_.poison();
  for (uint64_t first = 0; first < input_count_; first += kBlockElements) {
    const reference::Input block = random_block(input, seed, rank_, first / kBlockElements,
                                                std::min(kBlockElements, input_count_ - first));
    (in_place ? output_ : elements_).write(input.element_bytes(first), block.elements);
    scales_.write(input.scale_bytes(first), block.scales);
  }
}

void Workload::run(bool in_place) {
  const auto& [input, type, op] = reduction_;
  xfer_comm* const comm = comm_.get();
  switch (operation_) {
    case Operation::kQuantAllReduce:
      check(xfer_quant_all_reduce(elements_.data(), scales_.data(), output_.data(), output_count_,
                                  format_of(input), type, op, comm, nullptr));
      break;
    case Operation::kQuantReduceScatter:
      check(xfer_quant_reduce_scatter(elements_.data(), scales_.data(), output_.data(),
                                      output_count_, format_of(input), type, op, comm, nullptr));
      break;
    case Operation::kAllReduce:
      check(xfer_all_reduce((in_place ? output_ : elements_).data(), output_.data(), output_count_,
                            type, op, comm, nullptr));
      break;
    case Operation::kSendRecv: {
      const std::array<xfer_transfer, 2> ring = {
          {{XFER_SEND, elements_.data(), input_count_, type, (rank_ + 1) % ranks_, 0},
           {XFER_RECV, output_.data(), input_count_, type, (rank_ + ranks_ - 1) % ranks_, 0}}};
      comm_.send_recv_batch(ring);
      break;
    }
    case Operation::kBarrier: comm_.barrier(); break;
  }
}

std::vector<std::byte> Workload::expected_block(uint64_t seed, uint64_t block,
                                                uint64_t count) const {
  const auto& [input, type, op] = reduction_;
  if (operation_ == Operation::kSendRecv) {
    return random_block(input, seed, (rank_ + ranks_ - 1) % ranks_, block, count).elements;
  }
  std::vector<reference::Input> inputs;
  inputs.reserve(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    inputs.push_back(random_block(input, seed, rank, block, count));
  }
  return input.is_quantized()
             ? reference::quant_all_reduce(inputs, count, format_of(input), type, op)
             : reference::all_reduce(inputs, count, type, op);
}

uint64_t Workload::count_wrong(uint64_t seed) {
  const xfer_dtype type = reduction_.output;
  const uint64_t begin = operation_ == Operation::kQuantReduceScatter ? rank_ * output_count_ : 0;
  const uint64_t end = begin + output_count_;
  uint64_t wrong = 0;
  for (uint64_t first = begin; first < end;) {
    const uint64_t skip = first % kBlockElements;
    const uint64_t count = std::min(kBlockElements - skip, end - first);
    const auto block = expected_block(seed, first / kBlockElements, skip + count);
    const auto expected = std::span(block).subspan(impl::bytes_of(type, skip));
    const auto found = output_.read(impl::bytes_of(type, first - begin), expected.size());
    if (!std::ranges::equal(found, expected)) {
      for (uint64_t i = 0; i < count; ++i) {
        if (reference::code_at(found, type, i) != reference::code_at(expected, type, i)) ++wrong;
      }
    }
    first += count;
  }
  return wrong;
}

}  // namespace xfer::bench
