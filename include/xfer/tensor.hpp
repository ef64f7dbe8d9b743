// The C++20 interface to tensors and endpoints. <xfer/tensor.h> and <xfer/endpoint.h> document each
// call in full. The target is the process that owns a remote tensor's memory.
#ifndef XFER_TENSOR_HPP
#define XFER_TENSOR_HPP

#include <xfer/endpoint.h>

#include <optional>
#include <string_view>
#include <xfer/resources.hpp>

namespace xfer {

/// A length or an offset for each axis.
using Shape = std::vector<uint64_t>;

/// The last argument of a call that moves data, such as `{.request = &request, .notification =
/// "layer 3"}`.
struct RequestOptions {
  /// Receives the request of a non-blocking call. If it is null, the call blocks. If it points to
  /// an unfinished request, the call throws XFER_INVALID_ARGUMENT.
  Request* request = nullptr;
  double timeout = 0;  ///< The timeout in seconds, or 0 for no limit.
  /// A message that the target receives after the data has moved.
  std::optional<std::string_view> notification = std::nullopt;
};

namespace detail {

/// Calls a C function whose last two arguments are the options and the request.
template <class Function, class... Args>
void submit(const RequestOptions& given, Function function, Args... args) {
  xfer_request_options options = XFER_REQUEST_OPTIONS_INIT;
  options.timeout = given.timeout;
  if (given.notification) {
    options.notification = given.notification->empty() ? "" : given.notification->data();
    options.notification_bytes = given.notification->size();
  }
  check(function(args..., &options, given.request != nullptr ? given.request->renew() : nullptr));
}

inline void require_axes(const char* what, size_t given, size_t axes) {
  if (given == axes) return;
  throw Error(XFER_INVALID_ARGUMENT, std::string(what) + " has " + std::to_string(given) +
                                         " entries, for " + std::to_string(axes) + " axes");
}

}  // namespace detail

/// A read or a write that Tensor::prepare_read() or Tensor::prepare_write() has validated.
class Batch {
 public:
  /// Takes ownership of a C batch.
  explicit Batch(xfer_batch* owned) : handle_(owned) {}

  /// Runs the read or write once. A batch can be posted any number of times.
  void post(const RequestOptions& options = {}) const {
    detail::submit(options, xfer_batch_post, get());
  }
  /// Returns the C handle, which this object still owns.
  xfer_batch* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_batch, xfer_batch_destroy> handle_;
};

/// A strided view of local or remote memory, which it does not own. Copies share the same view.
class Tensor {
 public:
  /// The byte ranges that read() and write() move.
  using Pieces = std::span<const xfer_piece>;

  /// Takes ownership of a C tensor.
  explicit Tensor(xfer_tensor* owned) : handle_(owned, xfer_tensor_destroy) {}

  /// Describes host or device memory. Empty `strides` mean row-major order.
  Tensor(void* data, xfer_dtype type, const Shape& shape,
         const std::vector<int64_t>& strides = {}) {
    if (!strides.empty()) detail::require_axes("strides", strides.size(), shape.size());
    *this = Tensor(detail::made_by(xfer_tensor_wrap, data, type, shape.size(), shape.data(),
                                   strides.empty() ? nullptr : strides.data()));
  }

  /// Describes `array` as a tensor of one axis, without owning it. The tensor must not be written
  /// if `array` is const.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  explicit Tensor(R&& array)
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): as said above.
      : Tensor(const_cast<void*>(static_cast<const void*>(std::ranges::data(array))),
               detail::kDtype<R>, {std::ranges::size(array)}) {}

  /// Describes `array` in row-major order. `shape` must have as many elements as the array.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  Tensor(R&& array, const Shape& shape) : Tensor(Tensor(array).reshape(shape)) {}

  /// Returns the tensor's type, shapes, writability and data path.
  xfer_tensor_info info() const {
    xfer_tensor_info found = XFER_TENSOR_INFO_INIT;
    check(xfer_tensor_describe(get(), &found));
    return found;
  }
  /// Returns the full shape, including any overhang.
  Shape shape() const {
    const xfer_tensor_info found = info();
    return {std::begin(found.shape), std::begin(found.shape) + found.axes};
  }
  /// Returns the shape of the part that is read and written. The rest reads as zeros.
  Shape valid_shape() const {
    const xfer_tensor_info found = info();
    return {std::begin(found.valid_shape), std::begin(found.valid_shape) + found.axes};
  }

  /// Returns a view of the tile at `offsets`. The tile may overhang the edge of the tensor.
  Tensor view(const Shape& shape, const Shape& offsets,
              const std::optional<Shape>& valid_shape = std::nullopt) const {
    detail::require_axes("offsets", offsets.size(), shape.size());
    if (valid_shape) detail::require_axes("valid_shape", valid_shape->size(), shape.size());
    return Tensor(detail::made_by(xfer_tensor_view, get(), shape.size(), shape.data(),
                                  offsets.data(), valid_shape ? valid_shape->data() : nullptr));
  }
  /// Returns a view of the same elements with another shape. Nothing is copied.
  Tensor reshape(const Shape& shape) const {
    return Tensor(detail::made_by(xfer_tensor_reshape, get(), shape.size(), shape.data()));
  }

  /// Copies all elements to `into`, in row-major order.
  template <Array R>
  void clone(R&& into, const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_clone, get(), std::ranges::data(into),
                   detail::bytes_in(into));
  }
  /// Writes `tile` at `offsets`. Only elements that are valid in both tensors are written.
  void assemble(const Tensor& tile, const Shape& offsets,
                const RequestOptions& options = {}) const {
    detail::require_axes("offsets", offsets.size(), info().axes);
    detail::submit(options, xfer_tensor_assemble, get(), tile.get(), offsets.data());
  }
  /// Computes `tensor[indices] = values`, or adds the values if `accumulate` is true.
  void index_put(const std::vector<Tensor>& indices, const Tensor& values, bool accumulate = false,
                 const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_index_put, get(), handles_of(indices).data(),
                   indices.size(), values.get(), accumulate ? 1 : 0);
  }
  /// Computes `into = tensor[indices]`.
  template <Array R>
  void index_select(const std::vector<Tensor>& indices, R&& into,
                    const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_index_select, get(), handles_of(indices).data(),
                   indices.size(), std::ranges::data(into), detail::bytes_in(into));
  }

  /// Copies pieces of a contiguous tensor into `local`.
  template <Array R>
  void read(R&& local, Pieces pieces, const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_read, get(), std::ranges::data(local),
                   detail::bytes_in(local), pieces.data(), pieces.size());
  }
  /// Copies pieces of `local` into a contiguous tensor.
  template <Array R>
  void write(const R& local, Pieces pieces, const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_write, get(), std::ranges::data(local),
                   detail::bytes_in(local), pieces.data(), pieces.size());
  }
  /// Validates a read(), and returns a Batch that can be posted any number of times.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  Batch prepare_read(R&& local, Pieces pieces) const {
    return Batch(detail::made_by(xfer_batch_prepare_read, get(), std::ranges::data(local),
                                 detail::bytes_in(local), pieces.data(), pieces.size()));
  }
  /// Validates a write(), and returns a Batch that can be posted any number of times.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  Batch prepare_write(R&& local, Pieces pieces) const {
    return Batch(detail::made_by(xfer_batch_prepare_write, get(), std::ranges::data(local),
                                 detail::bytes_in(local), pieces.data(), pieces.size()));
  }

  /// Returns the C handle, which this object still owns.
  const xfer_tensor* get() const { return handle_.get(); }

 private:
  static std::vector<const xfer_tensor*> handles_of(const std::vector<Tensor>& tensors) {
    std::vector<const xfer_tensor*> handles;
    handles.reserve(tensors.size());
    for (const Tensor& tensor : tensors) handles.push_back(tensor.get());
    return handles;
  }

  std::shared_ptr<xfer_tensor> handle_;
};

/// Exposes this process's memory, and attaches the memory of others. The destructor revokes all
/// handles but cannot report XFER_IN_DOUBT, so call revoke() first.
class Endpoint {
 public:
  /// Creates an endpoint that other hosts reach at `listen`. If `listen` is empty, its handles work
  /// only on this host.
  explicit Endpoint(const std::string& listen = "", const Config& config = {})
      : handle_(detail::made_by(xfer_endpoint_create, listen.empty() ? nullptr : listen.c_str(),
                                config.get())) {}

  /// Exposes a local tensor and returns its handle. The memory must stay allocated until the handle
  /// is revoked.
  xfer_handle expose(const Tensor& tensor, bool writable = false) {
    xfer_handle handle;
    check(xfer_endpoint_expose(get(), tensor.get(), writable ? 1 : 0, &handle));
    return handle;
  }
  /// Revokes a handle, and returns once no initiator can write the memory. Throws XFER_IN_DOUBT if
  /// that is not certain after `seconds`.
  void revoke(const xfer_handle& handle, double seconds = 10) {
    check(xfer_endpoint_revoke(get(), &handle, seconds));
  }
  /// Attaches a handle and returns its remote tensor.
  Tensor attach(const xfer_handle& handle) {
    xfer_tensor* remote = nullptr;
    check(xfer_endpoint_attach(get(), &handle, &remote));
    return Tensor(remote);
  }
  /// Dequeues the oldest notification. Returns std::nullopt if none arrives within `seconds`.
  std::optional<std::string> notification(double seconds) {
    xfer_notification taken = XFER_NOTIFICATION_INIT;
    int found = 0;
    check(xfer_endpoint_notification(get(), seconds, &taken, &found));
    return found != 0 ? std::optional(std::string(std::data(taken.data), taken.bytes))
                      : std::nullopt;
  }

  /// Returns the C handle, which this object still owns.
  xfer_endpoint* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_endpoint, xfer_endpoint_destroy> handle_;
};

}  // namespace xfer

#endif
