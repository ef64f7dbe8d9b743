// The C++20 interface to tensors and endpoints. <xfer/tensor.h> and <xfer/endpoint.h> document what
// each call does.
#ifndef XFER_TENSOR_HPP
#define XFER_TENSOR_HPP

#include <xfer/endpoint.h>

#include <optional>
#include <string_view>
#include <xfer/resources.hpp>

namespace xfer {

/// A length or an offset for each axis.
using Shape = std::vector<uint64_t>;

/// A move of data that is under way. Destroying it cancels it.
class Request {
 public:
  /// An empty one, which has succeeded.
  Request() = default;
  /// Takes over a request of the C interface.
  explicit Request(xfer_request* owned) : handle_(owned) {}

  /// Waits for its end, and throws its failure.
  void wait() {
    if (handle_) check(xfer_request_wait(get()));
  }
  /// As wait() for up to `seconds`. False if it has not ended.
  bool wait_for(double seconds) {
    int done = 1;
    if (handle_) check(xfer_request_wait_for(get(), seconds, &done));
    return done != 0;
  }
  /// Returns once it writes nothing any more, or throws XFER_IN_DOUBT after `seconds`.
  void cancel(double seconds = 10) {
    if (handle_) check(xfer_request_cancel(get(), seconds));
  }
  /// For the C interface. This still owns it.
  xfer_request* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_request, xfer_request_destroy> handle_;
};

/// A call's last argument, such as {.request = &request, .notification = "layer 3"}.
struct RequestOptions {
  /// With none, the call returns when it is done. One that has not ended is XFER_INVALID_ARGUMENT.
  Request* request = nullptr;
  double timeout = 0;  ///< In seconds; 0 for no limit.
  /// What the owner gets once the data has moved.
  std::optional<std::string_view> notification = std::nullopt;
};

namespace detail {

/// Whether it has succeeded or failed.
inline bool has_ended(const Request& request) {
  int done = 1;
  if (request.get() != nullptr) xfer_request_wait_for(request.get(), 0, &done);
  return done != 0;
}

/// Calls a C function that ends in options and a request.
template <class Function, class... Args>
void submit(const RequestOptions& given, Function function, Args... args) {
  if (given.request != nullptr && !has_ended(*given.request)) {
    throw Error(XFER_INVALID_ARGUMENT,
                "the request has not ended; wait for it, cancel it, or pass another");
  }
  xfer_request_options options = XFER_REQUEST_OPTIONS_INIT;
  options.timeout = given.timeout;
  if (given.notification) {
    options.notification = given.notification->empty() ? "" : given.notification->data();
    options.notification_bytes = given.notification->size();
  }
  xfer_request* made = nullptr;
  check(function(args..., &options, given.request != nullptr ? &made : nullptr));
  if (given.request != nullptr) *given.request = Request(made);
}

inline void require_axes(const char* what, size_t given, size_t axes) {
  if (given == axes) return;
  throw Error(XFER_INVALID_ARGUMENT, std::string(what) + " has " + std::to_string(given) +
                                         " entries, for " + std::to_string(axes) + " axes");
}

}  // namespace detail

/// A read or a write that Tensor has prepared.
class Batch {
 public:
  /// Takes over a batch of the C interface.
  explicit Batch(xfer_batch* owned) : handle_(owned) {}

  /// Does it once more.
  void post(const RequestOptions& options = {}) const {
    detail::submit(options, xfer_batch_post, get());
  }
  /// For the C interface. This still owns it.
  xfer_batch* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_batch, xfer_batch_destroy> handle_;
};

/// A view of local or remote memory, which it does not own. Copies of it are the same view.
class Tensor {
 public:
  /// What read() and write() move.
  using Pieces = std::span<const xfer_piece>;

  /// Takes over a tensor of the C interface.
  explicit Tensor(xfer_tensor* owned) : handle_(owned, xfer_tensor_destroy) {}

  /// Over host or device memory. With no strides it is in row-major order.
  Tensor(void* data, xfer_dtype type, const Shape& shape,
         const std::vector<int64_t>& strides = {}) {
    if (!strides.empty()) detail::require_axes("strides", strides.size(), shape.size());
    *this = Tensor(detail::made_by(xfer_tensor_wrap, data, type, shape.size(), shape.data(),
                                   strides.empty() ? nullptr : strides.data()));
  }

  /// Of one axis. It does not own the array, and must not be written if that is const.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  explicit Tensor(R&& array)
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): as said above.
      : Tensor(const_cast<void*>(static_cast<const void*>(std::ranges::data(array))),
               detail::kDtype<R>, {std::ranges::size(array)}) {}

  /// The same array in row-major order, in a shape of as many elements.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  Tensor(R&& array, const Shape& shape) : Tensor(Tensor(array).reshape(shape)) {}

  /// Its type, shapes, access and path.
  xfer_tensor_info info() const {
    xfer_tensor_info found = XFER_TENSOR_INFO_INIT;
    check(xfer_tensor_describe(get(), &found));
    return found;
  }
  /// With any overhang.
  Shape shape() const {
    const xfer_tensor_info found = info();
    return {std::begin(found.shape), std::begin(found.shape) + found.axes};
  }
  /// The part that is read and written. The rest reads as zeros.
  Shape valid_shape() const {
    const xfer_tensor_info found = info();
    return {std::begin(found.valid_shape), std::begin(found.valid_shape) + found.axes};
  }

  /// The tile at `offsets`, which may overhang the edge.
  Tensor view(const Shape& shape, const Shape& offsets,
              const std::optional<Shape>& valid_shape = std::nullopt) const {
    detail::require_axes("offsets", offsets.size(), shape.size());
    if (valid_shape) detail::require_axes("valid_shape", valid_shape->size(), shape.size());
    return Tensor(detail::made_by(xfer_tensor_view, get(), shape.size(), shape.data(),
                                  offsets.data(), valid_shape ? valid_shape->data() : nullptr));
  }
  /// The same elements in another shape. Nothing is copied.
  Tensor reshape(const Shape& shape) const {
    return Tensor(detail::made_by(xfer_tensor_reshape, get(), shape.size(), shape.data()));
  }

  /// Fetches all elements, in row-major order.
  template <Array R>
  void clone(R&& into, const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_clone, get(), std::ranges::data(into),
                   detail::bytes_in(into));
  }
  /// Writes `tile` at `offsets`, as far as both are valid.
  void assemble(const Tensor& tile, const Shape& offsets,
                const RequestOptions& options = {}) const {
    detail::require_axes("offsets", offsets.size(), info().axes);
    detail::submit(options, xfer_tensor_assemble, get(), tile.get(), offsets.data());
  }
  /// tensor[indices] = values, or adds them.
  void index_put(const std::vector<Tensor>& indices, const Tensor& values, bool accumulate = false,
                 const RequestOptions& options = {}) const {
    detail::submit(options, xfer_tensor_index_put, get(), handles_of(indices).data(),
                   indices.size(), values.get(), accumulate ? 1 : 0);
  }
  /// into = tensor[indices].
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
  /// Checks a read(), to be posted any number of times.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  Batch prepare_read(R&& local, Pieces pieces) const {
    return Batch(detail::made_by(xfer_batch_prepare_read, get(), std::ranges::data(local),
                                 detail::bytes_in(local), pieces.data(), pieces.size()));
  }
  /// Checks a write(), to be posted any number of times.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  Batch prepare_write(R&& local, Pieces pieces) const {
    return Batch(detail::made_by(xfer_batch_prepare_write, get(), std::ranges::data(local),
                                 detail::bytes_in(local), pieces.data(), pieces.size()));
  }

  /// For the C interface. This still owns it.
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

/// Exposes memory, and attaches that of others. Its destructor cannot report a doubt: revoke()
/// first.
class Endpoint {
 public:
  /// An empty `listen` is for this host alone.
  explicit Endpoint(const std::string& listen = "", const Config& config = {})
      : handle_(detail::made_by(xfer_endpoint_create, listen.empty() ? nullptr : listen.c_str(),
                                config.get())) {}

  /// The tensor's memory must last until the handle is revoked.
  xfer_handle expose(const Tensor& tensor, bool writable = false) {
    xfer_handle handle;
    check(xfer_endpoint_expose(get(), tensor.get(), writable ? 1 : 0, &handle));
    return handle;
  }
  /// Returns once nobody writes the memory any more, or throws XFER_IN_DOUBT after `seconds`.
  void revoke(const xfer_handle& handle, double seconds = 10) {
    check(xfer_endpoint_revoke(get(), &handle, seconds));
  }
  /// The remote tensor of a handle.
  Tensor attach(const xfer_handle& handle) {
    xfer_tensor* remote = nullptr;
    check(xfer_endpoint_attach(get(), &handle, &remote));
    return Tensor(remote);
  }
  /// Takes the oldest. Nothing if none comes within `seconds`.
  std::optional<std::string> notification(double seconds) {
    xfer_notification taken = XFER_NOTIFICATION_INIT;
    int found = 0;
    check(xfer_endpoint_notification(get(), seconds, &taken, &found));
    return found != 0 ? std::optional(std::string(std::data(taken.data), taken.bytes))
                      : std::nullopt;
  }

  /// For the C interface. This still owns it.
  xfer_endpoint* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_endpoint, xfer_endpoint_destroy> handle_;
};

}  // namespace xfer

#endif
