#include "tensor/operations.h"

#include <algorithm>

#include "memory/heap.h"
#include "tensor/index_selection.h"

namespace xfer::impl::tensor {
namespace {

/// The grid formed by the last `counts.size()` axes of two layouts.
std::vector<Axis> trailing_axes(std::span<const uint64_t> counts, const Layout& to,
                                const Layout& from) {
  std::vector<Axis> axes;
  for (size_t back = counts.size(); back > 0; --back) {
    axes.push_back({counts[counts.size() - back], to.strides[to.axes() - back],
                    from.strides[from.axes() - back]});
  }
  return axes;
}

std::shared_ptr<const CopyPlan> plan_of(std::span<const uint64_t> counts, const Layout& to,
                                        const Layout& from, std::vector<Row> rows) {
  return std::make_shared<CopyPlan>(to.element_bytes(), trailing_axes(counts, to, from),
                                    std::move(rows));
}

void zero(const BufferView& buffer) {
  wait_for_default_stream(buffer);
  CopyEngine::of_this_thread().zero(buffer);
}

void require_writable(const Tensor& tensor) {
  if (tensor.attachment() && !tensor.attachment()->is_writable()) {
    fail(XFER_READ_ONLY, "the handle is read-only; its owner must expose the memory as writable");
  }
  if (!tensor.layout().is_contiguous() && tensor.layout().may_overlap_itself()) {
    fail(XFER_INVALID_ARGUMENT, "the tensor's elements share memory, so it cannot be written");
  }
}

void require_same_type(std::string_view name, const Tensor& given, const Tensor& tensor) {
  if (given.type() == tensor.type()) return;
  fail(XFER_INVALID_ARGUMENT, "the tensor is of {}, and {} of {}", name_of(tensor.type()), name,
       name_of(given.type()));
}

void require_output(const Tensor& tensor, const Shape& shape, const BufferView& to) {
  if (const uint64_t bytes = bytes_of(tensor.type(), count_elements(shape)); bytes != to.bytes) {
    fail(bytes > to.bytes ? XFER_BUFFER_TOO_SMALL : XFER_INVALID_ARGUMENT,
         "the result has the shape {} and {} bytes, and its buffer has {}", describe(shape), bytes,
         to.bytes);
  }
  if (!tensor.attachment() && tensor.local_extent().overlaps(to)) {
    fail(XFER_INVALID_ARGUMENT, "the result's buffer overlaps the tensor");
  }
}

/// `source` itself if it can be read in place while `destination` is written, and otherwise a copy.
Tensor as_source(const Tensor& source, const Tensor& destination) {
  const bool is_apart = destination.attachment() || source.attachment() ||
                        !destination.local_extent().overlaps(source.local_extent());
  if (!source.attachment() && source.is_strided() && is_apart) return source;
  const Tensor copy = copy_of(source, source.memory().device());
  const Shape origin(copy.shape().size());
  return source.is_strided() ? copy.view(copy.shape(), origin, source.layout().valid) : copy;
}

TransferDesc writing(const Tensor& source, std::shared_ptr<const CopyPlan> plan) {
  return {.plan = std::move(plan),
          .local = source.memory(),
          .is_write = true,
          .keep_alive = source.storage()};
}

}  // namespace

Batch::Batch(const Tensor& tensor, TransferDesc desc)
    : attachment_(tensor.attachment()),
      memory_(tensor.memory()),
      storage_(tensor.storage()),
      desc_(std::move(desc)) {}

Batch::Batch(const Tensor& tensor, bool is_write, const BufferView& local,
             std::span<const xfer_piece> pieces, bool is_cold)
    : Batch(tensor, {.local = local, .is_write = is_write}) {
  const Layout& layout = tensor.layout();
  if (!layout.is_contiguous()) {
    fail(XFER_INVALID_ARGUMENT,
         "offsets in bytes need a contiguous tensor; use clone or assemble on this one");
  }
  if (is_write) require_writable(tensor);
  if (!tensor.attachment() && tensor.local_extent().overlaps(local)) {
    fail(XFER_INVALID_ARGUMENT, "the local buffer overlaps the tensor");
  }
  const uint64_t size = layout.extent().bytes;
  auto plan = std::make_shared<CopyPlan>();
  plan->reserve(pieces.size());
  if (is_cold) plan->set_cold();
  for (const xfer_piece& piece : pieces) {
    const auto require_within = [&](const char* side, uint64_t offset, uint64_t bytes) {
      if (offset <= bytes && piece.bytes <= bytes - offset) return;
      fail(XFER_OUT_OF_RANGE, "piece {} has {} bytes at {} offset {}, where there are {} in all",
           &piece - pieces.data(), piece.bytes, side, offset, bytes);
    };
    require_within("local", piece.local_offset, local.bytes);
    require_within("remote", piece.remote_offset, size);
    const auto near = static_cast<int64_t>(piece.local_offset);
    const int64_t far = layout.offset + static_cast<int64_t>(piece.remote_offset);
    plan->add(is_write ? Row{far, near} : Row{near, far}, piece.bytes);
  }
  desc_.plan = std::move(plan);
}

Transfer Batch::post(const RequestOptions& request_options) const {
  wait_for_default_stream(desc_.local);
  wait_for_default_stream(memory_);
  if (attachment_) {
    const bool is_plain = request_options.start == StartMode::kOnWait &&
                          !request_options.notification && !request_options.timeout;
    if (is_plain && attachment_->target().queue().try_to_copy(*attachment_->rkey(), desc_))
      return {};
    TransferDesc desc = desc_;
    desc.notification = request_options.notification;
    desc.timeout = request_options.timeout;
    if (!desc.keep_alive && request_options.start == StartMode::kAtOnce)
      desc.keep_alive = hold(desc.local);
    return {attachment_, std::move(desc), request_options.start};
  }
  if (request_options.notification) {
    fail(XFER_INVALID_ARGUMENT, "a local tensor has no owner to notify");
  }
  const BufferView& to = desc_.is_write ? memory_ : desc_.local;
  const BufferView& from = desc_.is_write ? desc_.local : memory_;
  for (PlanCursor cursor(*desc_.plan); !cursor.is_at_end();) {
    CopyEngine::of_this_thread().advance(*desc_.plan, cursor, to, from, desc_.added_as);
  }
  return {};
}

Transfer clone(const Tensor& tensor, const BufferView& to, const RequestOptions& request_options) {
  require_output(tensor, tensor.shape(), to);
  const Layout& from = tensor.layout();
  if (from.overhangs()) zero(to);
  auto plan = plan_of(from.valid, Layout::of(from.type, from.shape), from, {{0, from.offset}});
  return Batch(tensor, {.plan = std::move(plan), .local = to}).post(request_options);
}

Tensor copy_of(const Tensor& tensor, int device) {
  Tensor copy = Tensor::make(tensor.type(), tensor.shape(), device);
  clone(tensor, copy.memory(), {}).wait();
  return copy;
}

Transfer assemble(const Tensor& tensor, const Tensor& tile, std::span<const uint64_t> offsets,
                  const RequestOptions& request_options) {
  require_same_type("the tile", tile, tensor);
  const Tensor destination = tensor.view(tile.shape(), offsets, std::nullopt);
  require_writable(destination);
  const Tensor source = as_source(tile, destination);
  const Layout& to = destination.layout();
  const Layout& from = source.layout();
  Shape counts = to.valid;
  for (size_t axis = 0; axis < counts.size(); ++axis) {
    counts[axis] = std::min(counts[axis], from.valid[axis]);
  }
  return Batch(tensor, writing(source, plan_of(counts, to, from, {{to.offset, from.offset}})))
      .post(request_options);
}

Transfer index_select(const Tensor& tensor, std::span<const Tensor> indices, const BufferView& to,
                      const RequestOptions& request_options) {
  const Layout& from = tensor.strided_layout();
  const IndexSelection selection(from, indices);
  require_output(tensor, selection.shape(), to);
  if (from.overhangs()) zero(to);
  const Layout packed = Layout::of(from.type, selection.shape());
  auto plan = plan_of(selection.row_counts(), packed, from, selection.rows(packed, Side::kTo));
  return Batch(tensor, {.plan = std::move(plan), .local = to}).post(request_options);
}

Transfer index_put(const Tensor& tensor, std::span<const Tensor> indices, const Tensor& values,
                   bool accumulates, const RequestOptions& request_options) {
  require_same_type("the values", values, tensor);
  if (accumulates) require_one_of("type to accumulate in", tensor.type(), kPlainTypes);
  require_writable(tensor);
  const Layout& to = tensor.strided_layout();
  const IndexSelection selection(to, indices);
  // The overhang of the values counts as zeros.
  const Tensor source = values.layout().overhangs() ? copy_of(values) : as_source(values, tensor);
  const Layout from = source.layout().stretched(selection.shape());
  TransferDesc desc =
      writing(source, plan_of(selection.row_counts(), to, from, selection.rows(from, Side::kFrom)));
  if (accumulates) desc.added_as = tensor.type();
  return Batch(tensor, std::move(desc)).post(request_options);
}

}  // namespace xfer::impl::tensor
