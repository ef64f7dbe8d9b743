#include "peers/mpi_baseline.h"

#include "command/round_timer.h"

namespace xfer::bench {
namespace {

xfer_dtype wire_type_of(const Workload& workload) {
  const xfer_dtype type = workload.variant().output;
  const bool is_half = type == XFER_FP16 || type == XFER_BF16;
  return is_half && workload.operation().reduces() ? XFER_FP32 : type;
}

std::span<std::byte> fetched(std::span<std::byte> array, std::span<std::byte> copy) {
  xfer::copy(copy, array);
  return copy;
}

}  // namespace

MpiBaseline::MpiBaseline(const Workload& workload, BufferLocation placement)
    : workload_(workload),
      kernels_(impl::process_settings()),
      streaming_size_(impl::process_settings().streaming_size),
      wire_type_(wire_type_of(workload)),
      widens_(workload.variant().input != impl::Encoding::plain(wire_type_)),
      is_all_reduce_(workload.operation().pattern == Pattern::kAllReduce),
      widens_in_place_(is_all_reduce_),
      call_(workload.operation(), workload.variant(), workload.layout(), wire_type_) {
  const Workload::Arrays& arrays = workload.arrays(false);
  const CallLayout& layout = workload.layout();
  if (workload.input_placement().on_device()) {
    elements_ = BenchBuffer(arrays.input.size(), placement);
    scales_ = BenchBuffer(arrays.scales.size(), placement);
  }
  if (workload.output_placement().on_device())
    output_ = BenchBuffer(arrays.output.size(), placement);
  if (widens_) {
    widened_input_ = BenchBuffer(impl::bytes_of(wire_type_, layout.input_count), placement);
  }
  if (wire_type_ != workload.variant().output) {
    widened_output_ = BenchBuffer(impl::bytes_of(wire_type_, layout.output_count), placement);
  }
}

void MpiBaseline::choose_method(Job& job) {
  if (!widens_ || !is_all_reduce_) return;
  const auto time_of = [&](bool widens_in_place) {
    widens_in_place_ = widens_in_place;
    RoundTimer stopwatch([this] { run(false); }, {}, job);
    return std::min(stopwatch.round(), stopwatch.round());
  };
  const double apart = time_of(false);
  widens_in_place_ = time_of(true) <= apart;
}

void MpiBaseline::run(bool in_place) {
  const Variant& variant = workload_.variant();
  const Workload::Arrays& arrays = workload_.arrays(in_place);
  const bool to_device = workload_.output_placement().on_device();
  const bool narrows = wire_type_ != variant.output;
  std::byte* const result = (to_device ? output_.span() : arrays.output).data();
  std::byte* const recv = narrows ? widened_output_.span().data() : result;

  std::byte* send = arrays.input.data();
  std::byte* scales = arrays.scales.data();
  if (workload_.input_placement().on_device()) {
    send = fetched(arrays.input, (in_place && is_all_reduce_ ? output_ : elements_).span()).data();
    if (variant.input.is_quantized()) scales = fetched(arrays.scales, scales_.span()).data();
  }
  if (widens_) {
    std::byte* const widened = widens_in_place_ ? recv : widened_input_.span().data();
    convert(variant.input, wire_type_, {send, scales}, widened, workload_.layout().input_count);
    send = widened;
  }
  call_(send, recv, is_all_reduce_ ? send == recv : in_place && !to_device && !widens_);
  if (narrows) {
    convert(impl::Encoding::plain(wire_type_), variant.output, {recv}, result,
            workload_.layout().output_count);
  }
  if (to_device) xfer::copy(arrays.output, output_.span());
}

void MpiBaseline::convert(const impl::Encoding& from, xfer_dtype to, impl::Source source,
                          std::byte* output, uint64_t count) const {
  const bool stream = impl::bytes_of(to, count) >= streaming_size_;
  kernels_.reduce({{from, to, XFER_SUM},
                   {&source, 1},
                   0,
                   count,
                   output,
                   stream ? impl::Stores::kStreaming : impl::Stores::kCached});
}

}  // namespace xfer::bench
