#include <algorithm>

#include "api/tensor_entry.h"

using namespace xfer::impl;
using namespace xfer::impl::tensor;

namespace {

template <class T>
std::span<const T> array_of(std::string_view name, const T* first, size_t count) {
  return {count == 0 ? first : require(name, first), count};
}

template <class T>
std::span<const T> for_each_axis(std::string_view name, const T* first, size_t axes) {
  if (axes > XFER_MAX_AXES) {
    fail(XFER_INVALID_ARGUMENT, "a tensor has at most {} axes, not {}", XFER_MAX_AXES, axes);
  }
  return array_of(name, first, axes);
}

template <class Object, class Make>
xfer_status create(std::string_view context, Object** result, Make make) {
  return enter(context, [&] {
    *require("the result's address", result) = nullptr;
    *result = new Object{{make(), {}}};
  });
}

RequestOptions request_options_for(const xfer_request_options* given, StartMode start) {
  RequestOptions request_options{.start = start};
  if (given == nullptr) return request_options;
  const xfer_request_options options = read_sized("options", given, "XFER_REQUEST_OPTIONS_INIT");
  if (options.timeout != 0) request_options.timeout = require_seconds(options.timeout, 0);
  if (options.notification_bytes > XFER_MAX_NOTIFICATION) {
    fail(XFER_INVALID_ARGUMENT, "the notification has {} bytes, and the limit is {}",
         options.notification_bytes, XFER_MAX_NOTIFICATION);
  }
  if (options.notification != nullptr || options.notification_bytes > 0) {
    request_options.notification.emplace(
        static_cast<const char*>(require("options->notification", options.notification)),
        options.notification_bytes);
  }
  return request_options;
}

/// Returns the request that `post` makes to the caller, or waits for it if `request` is null.
template <class Post>
xfer_status submit(std::string_view context, const xfer_request_options* options,
                   xfer_request** request, Post post) {
  if (request == nullptr) {
    return enter(context,
                 [&] { post(request_options_for(options, StartMode::kOnWait)).complete(); });
  }
  return enter(context, [&] {
    StreamArgument(xfer_post(request)).hand_over([&] {
      return std::make_shared<RmaRequest>(post(request_options_for(options, StartMode::kAtOnce)));
    });
  });
}

std::vector<Tensor> open_indices(const xfer_tensor* const* indices, size_t count) {
  std::vector<Tensor> tensors;
  for (const xfer_tensor* const index : for_each_axis("indices", indices, count)) {
    tensors.push_back(open_own("index", index));
  }
  return tensors;
}

Batch prepare(const xfer_tensor* tensor, bool is_write, const void* local, size_t local_bytes,
              const xfer_piece* pieces, size_t count) {
  if (local_bytes > kMaxCount) fail(XFER_INVALID_ARGUMENT, "local has over 2^56 bytes");
  return {open_own("tensor", tensor), is_write, locate_to_keep("local", local, local_bytes),
          array_of("pieces", pieces, count)};
}

const char* path_of(const Tensor& tensor) {
  const auto& attachment = tensor.attachment();
  if (!attachment) return "local";
  if (attachment->rkey()->is_mapped()) return "mapped";
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): of a literal.
  return name_of(attachment->target().kind()).data();
}

}  // namespace

xfer_status xfer_tensor_wrap(xfer_tensor** tensor, void* data, xfer_dtype type, size_t axes,
                             const uint64_t* shape, const int64_t* strides) {
  return create(__func__, tensor, [&] {
    const auto lengths = for_each_axis("shape", shape, axes);
    return Tensor::wrap("data", data,
                        Layout::of(type, lengths, {strides, strides == nullptr ? 0 : axes}));
  });
}

void xfer_tensor_destroy(xfer_tensor* tensor) { destroy_own(tensor); }

xfer_status xfer_tensor_describe(const xfer_tensor* tensor, xfer_tensor_info* info) {
  return enter(__func__, [&] {
    const SizedOutput output("info", info, "XFER_TENSOR_INFO_INIT");
    const Tensor& opened = open_own("tensor", tensor);
    xfer_tensor_info found{};
    found.type = opened.type();
    found.axes = opened.shape().size();
    std::ranges::copy(opened.shape(), std::begin(found.shape));
    std::ranges::copy(opened.is_strided() ? opened.layout().valid : opened.shape(),
                      std::begin(found.valid_shape));
    found.writable = !opened.attachment() || opened.attachment()->is_writable() ? 1 : 0;
    found.path = path_of(opened);
    output.fill(found);
  });
}

xfer_status xfer_tensor_view(xfer_tensor** view, const xfer_tensor* tensor, size_t axes,
                             const uint64_t* shape, const uint64_t* offsets,
                             const uint64_t* valid_shape) {
  return create(__func__, view, [&] {
    return open_own("tensor", tensor)
        .view(for_each_axis("shape", shape, axes), for_each_axis("offsets", offsets, axes),
              valid_shape == nullptr ? std::nullopt : std::optional(std::span(valid_shape, axes)));
  });
}

xfer_status xfer_tensor_reshape(xfer_tensor** reshaped, const xfer_tensor* tensor, size_t axes,
                                const uint64_t* shape) {
  return create(__func__, reshaped, [&] {
    const auto lengths = for_each_axis("shape", shape, axes);
    return open_own("tensor", tensor).reshape({lengths.begin(), lengths.end()});
  });
}

xfer_status xfer_tensor_clone(const xfer_tensor* tensor, void* dst, size_t bytes,
                              const xfer_request_options* options, xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    return clone(open_own("tensor", tensor), locate_to_keep("dst", dst, bytes), request_options);
  });
}

xfer_status xfer_tensor_assemble(const xfer_tensor* tensor, const xfer_tensor* tile,
                                 const uint64_t* offsets, const xfer_request_options* options,
                                 xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    const Tensor& whole = open_own("tensor", tensor);
    return assemble(whole, open_own("tile", tile),
                    array_of("offsets", offsets, whole.shape().size()), request_options);
  });
}

xfer_status xfer_tensor_index_put(const xfer_tensor* tensor, const xfer_tensor* const* indices,
                                  size_t count, const xfer_tensor* values, int accumulate,
                                  const xfer_request_options* options, xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    return index_put(open_own("tensor", tensor), open_indices(indices, count),
                     open_own("values", values), accumulate != 0, request_options);
  });
}

xfer_status xfer_tensor_index_select(const xfer_tensor* tensor, const xfer_tensor* const* indices,
                                     size_t count, void* dst, size_t bytes,
                                     const xfer_request_options* options, xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    return index_select(open_own("tensor", tensor), open_indices(indices, count),
                        locate_to_keep("dst", dst, bytes), request_options);
  });
}

xfer_status xfer_tensor_read(const xfer_tensor* tensor, void* local, size_t local_bytes,
                             const xfer_piece* pieces, size_t count,
                             const xfer_request_options* options, xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    return prepare(tensor, false, local, local_bytes, pieces, count).post(request_options);
  });
}

xfer_status xfer_tensor_write(const xfer_tensor* tensor, const void* local, size_t local_bytes,
                              const xfer_piece* pieces, size_t count,
                              const xfer_request_options* options, xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    return prepare(tensor, true, local, local_bytes, pieces, count).post(request_options);
  });
}

xfer_status xfer_batch_prepare_read(xfer_batch** batch, const xfer_tensor* tensor, void* local,
                                    size_t local_bytes, const xfer_piece* pieces, size_t count) {
  return create(__func__, batch,
                [&] { return prepare(tensor, false, local, local_bytes, pieces, count); });
}

xfer_status xfer_batch_prepare_write(xfer_batch** batch, const xfer_tensor* tensor,
                                     const void* local, size_t local_bytes,
                                     const xfer_piece* pieces, size_t count) {
  return create(__func__, batch,
                [&] { return prepare(tensor, true, local, local_bytes, pieces, count); });
}

xfer_status xfer_batch_post(const xfer_batch* batch, const xfer_request_options* options,
                            xfer_request** request) {
  return submit(__func__, options, request, [&](const RequestOptions& request_options) {
    return open_own("batch", batch).post(request_options);
  });
}

void xfer_batch_destroy(xfer_batch* batch) { destroy_own(batch); }
