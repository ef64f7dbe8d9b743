#include "workloads/workload.h"

#include <algorithm>
#include <array>

#include "workloads/conversions.h"
#include "workloads/random_data.h"

namespace xfer::bench {

Workload::Workload(Communicator& comm, const Operation& operation, const Variant& variant,
                   uint64_t bytes, BufferLocation input, BufferLocation output)
    : comm_(&comm),
      rank_(comm.rank()),
      ranks_(comm.size()),
      operation_(operation),
      variant_(variant),
      layout_(operation, bytes * 8 / impl::bits_of(variant.input.element), rank_, ranks_,
              variant.root),
      input_placement_(input),
      output_placement_(output),
      elements_(variant.input.element_bytes(layout_.input_count), input),
      scales_(variant.input.scale_bytes(layout_.input_count), {input.device, input.user}),
      output_(impl::bytes_of(variant.output, layout_.output_count), output),
      out_of_place_{elements_.span(), scales_.span(), output_.span()},
      in_place_(out_of_place_) {
  if (!can_run_in_place()) return;
  const size_t offset = impl::bytes_of(variant.output, layout_.own_first);
  if (out_of_place_.input.size() > out_of_place_.output.size()) {
    in_place_.output = out_of_place_.input.subspan(offset, out_of_place_.output.size());
  } else {
    in_place_.input = out_of_place_.output.subspan(offset, out_of_place_.input.size());
  }
}

Workload Workload::on_user_buffers() const {
  return {*comm_,
          operation_,
          variant_,
          bytes(),
          {input_placement_.device, true, input_placement_.offset},
          {output_placement_.device, true, output_placement_.offset}};
}

bool Workload::can_run_in_place() const {
  return operation_.has_in_place_form() && input_placement_.device == output_placement_.device;
}

Workload::Arrays Workload::host_arrays(bool in_place) const {
  Arrays on_host = arrays(in_place);
  if (input_placement_.on_device()) on_host.input = on_host.scales = {};
  if (output_placement_.on_device()) on_host.output = {};
  return on_host;
}

void Workload::fill(uint64_t seed, bool in_place) {
  const impl::Encoding& input = variant_.input;
  const Arrays& to = arrays(in_place);
  output_.poison();
  for (uint64_t first = 0; first < layout_.input_count; first += kBlockElements) {
    const reference::Input block =
        random_block(variant_, seed, rank_, first / kBlockElements,
                     std::min(kBlockElements, layout_.input_count - first));
    xfer::copy(to.input.subspan(input.element_bytes(first), block.elements.size()), block.elements);
    const auto scales = std::span(block.scales)
                            .subspan(first > 0 && input.is_nvfp4() ? impl::kTensorScaleBytes : 0);
    xfer::copy(to.scales.subspan(input.scale_bytes(first), scales.size()), scales);
  }
}

void Workload::fill(const LossyData& data, bool in_place) {
  output_.poison();
  for (uint64_t first = 0; first < layout_.input_count; first += kBlockElements) {
    const auto block =
        data.make(rank_, first, std::min(kBlockElements, layout_.input_count - first));
    xfer::copy(arrays(in_place).input.subspan(variant_.input.element_bytes(first), block.size()),
               block);
  }
}

void Workload::zero_input(bool in_place) {
  const std::span<std::byte> input = arrays(in_place).input;
  xfer::copy(input, std::vector<std::byte>(input.size()));
}

Accuracy Workload::judge(const LossyData& data, bool in_place) const {
  const xfer_dtype type = variant_.output;
  Accuracy accuracy;
  for (const CallLayout::Piece& piece : layout_.pieces) {
    for (uint64_t done = 0; done < piece.count; done += kBlockElements) {
      std::vector<std::byte> found(
          impl::bytes_of(type, std::min(kBlockElements, piece.count - done)));
      xfer::copy(found, arrays(in_place).output.subspan(impl::bytes_of(type, piece.first + done),
                                                        found.size()));
      data.judge(found, piece, done, variant_, ranks_, accuracy);
    }
  }
  return accuracy;
}

void Workload::run_together(bool in_place, int64_t calls) {
  std::vector<Request> requests;
  requests.reserve(calls);
  for (int64_t i = 0; i < calls; ++i) {
    xfer_request* request = nullptr;
    check(call(arrays(in_place), xfer_post(&request)));
    requests.emplace_back(request);
  }
  for (Request& request : requests) request.wait();
}

xfer_status Workload::call(const Arrays& arrays, xfer_stream* stream) const {
  if (variant_.compression.is_on()) return call_compressed(arrays, stream);
  if (operation_.form == Operation::kQuantized) return call_quantized(arrays, stream);
  if (operation_.form == Operation::kVarying) return call_varying(arrays, stream);
  void* const send = arrays.input.data();
  void* const recv = arrays.output.data();
  const uint64_t count = layout_.count;
  const xfer_dtype type = variant_.output;
  const xfer_op op = variant_.op;
  const int root = variant_.root;
  switch (operation_.pattern) {
    case Pattern::kAllReduce:
      return xfer_all_reduce(send, recv, count, type, op, comm_->get(), stream);
    case Pattern::kReduce:
      return xfer_reduce(send, recv, count, type, op, root, comm_->get(), stream);
    case Pattern::kReduceScatter:
      return xfer_reduce_scatter(send, recv, count, type, op, comm_->get(), stream);
    case Pattern::kBroadcast:
      return xfer_broadcast(send, recv, count, type, root, comm_->get(), stream);
    case Pattern::kGather: return xfer_gather(send, recv, count, type, root, comm_->get(), stream);
    case Pattern::kScatter:
      return xfer_scatter(send, recv, count, type, root, comm_->get(), stream);
    case Pattern::kAllGather: return xfer_all_gather(send, recv, count, type, comm_->get(), stream);
    case Pattern::kAllToAll: return xfer_all_to_all(send, recv, count, type, comm_->get(), stream);
    case Pattern::kRing: {
      const std::array<xfer_transfer, 2> ring = {
          {{XFER_SEND, send, count, type, (rank_ + 1) % ranks_, 0},
           {XFER_RECV, recv, count, type, (rank_ + ranks_ - 1) % ranks_, 0}}};
      return xfer_send_recv_batch(ring.data(), ring.size(), comm_->get(), stream);
    }
    default: break;
  }
  return xfer_barrier(comm_->get(), stream);
}

xfer_status Workload::call_compressed(const Arrays& arrays, xfer_stream* stream) const {
  const Compression how = options_of(variant_.compression);
  void* const send = arrays.input.data();
  void* const recv = arrays.output.data();
  const uint64_t count = layout_.count;
  const uint64_t* const counts = layout_.counts.data();
  const xfer_dtype type = variant_.output;
  switch (operation_.pattern) {
    case Pattern::kAllReduce:
      return xfer_compressed_all_reduce(send, recv, count, type, variant_.op, &how, comm_->get(),
                                        stream);
    case Pattern::kReduceScatter:
      return xfer_compressed_reduce_scatter(send, recv, count, type, variant_.op, &how,
                                            comm_->get(), stream);
    case Pattern::kBroadcast:
      return xfer_compressed_broadcast(send, recv, count, type, variant_.root, &how, comm_->get(),
                                       stream);
    case Pattern::kAllGather:
      return xfer_compressed_all_gather(send, recv, count, type, &how, comm_->get(), stream);
    default: break;
  }
  if (operation_.form == Operation::kPlain)
    return xfer_compressed_all_to_all(send, recv, count, type, &how, comm_->get(), stream);
  return xfer_compressed_all_to_allv(send, counts, nullptr, recv, counts, nullptr, type, &how,
                                     comm_->get(), stream);
}

xfer_status Workload::call_quantized(const Arrays& arrays, xfer_stream* stream) const {
  const auto function =
      operation_.pattern == Pattern::kAllReduce ? xfer_quant_all_reduce : xfer_quant_reduce_scatter;
  return function(arrays.input.data(), arrays.scales.data(), arrays.output.data(), layout_.count,
                  format_of(variant_.input), variant_.output, variant_.op, comm_->get(), stream);
}

xfer_status Workload::call_varying(const Arrays& arrays, xfer_stream* stream) const {
  void* const send = arrays.input.data();
  void* const recv = arrays.output.data();
  const uint64_t* const counts = layout_.counts.data();
  const xfer_dtype type = variant_.output;
  if (operation_.pattern == Pattern::kReduceScatter) {
    return xfer_reduce_scatterv(send, counts, nullptr, recv, type, variant_.op, comm_->get(),
                                stream);
  }
  if (operation_.pattern == Pattern::kAllGather) {
    return xfer_all_gatherv(send, recv, counts, nullptr, type, comm_->get(), stream);
  }
  return xfer_all_to_allv(send, counts, nullptr, recv, counts, nullptr, type, comm_->get(), stream);
}

std::vector<std::byte> Workload::expected_block(uint64_t seed, int source, uint64_t block,
                                                uint64_t count) const {
  const impl::Encoding& input = variant_.input;
  if (source != CallLayout::kAllRanks)
    return random_block(variant_, seed, source, block, count).elements;
  std::vector<reference::Input> inputs;
  inputs.reserve(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    inputs.push_back(random_block(variant_, seed, rank, block, count));
  }
  return input.is_quantized() ? reference::quant_all_reduce(inputs, count, format_of(input),
                                                            variant_.output, variant_.op)
                              : reference::all_reduce(inputs, count, variant_.output, variant_.op);
}

uint64_t Workload::count_wrong(uint64_t seed, bool in_place) const {
  const xfer_dtype type = variant_.output;
  uint64_t wrong = 0;
  for (const CallLayout::Piece& piece : layout_.pieces) {
    for (uint64_t done = 0; done < piece.count;) {
      const uint64_t first = piece.source_first + done;
      const uint64_t skip = first % kBlockElements;
      const uint64_t count = std::min(kBlockElements - skip, piece.count - done);
      const auto block = expected_block(seed, piece.source, first / kBlockElements, skip + count);
      const auto expected = std::span(block).subspan(impl::bytes_of(type, skip));
      std::vector<std::byte> found(expected.size());
      xfer::copy(found, arrays(in_place).output.subspan(impl::bytes_of(type, piece.first + done),
                                                        found.size()));
      wrong += count_differences(found, expected, type, count);
      done += count;
    }
  }
  return wrong;
}

}  // namespace xfer::bench
