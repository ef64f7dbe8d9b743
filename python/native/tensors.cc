// Tensors, requests and endpoints.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <xfer/endpoint.h>

#include <cstring>
#include <string_view>

#include "config.h"
#include "owned.h"

namespace xfer::python {
namespace {

using Tensor = OwnedHandle<xfer_tensor>;
using Request = OwnedHandle<xfer_request>;
using Batch = OwnedHandle<xfer_batch>;
using Endpoint = OwnedHandle<xfer_endpoint>;
using Shape = std::vector<uint64_t>;
/// A timeout and a notification.
using Options = std::tuple<double, std::optional<nb::bytes>>;

xfer_request_options convert(const Options& given) {
  const auto& [timeout, notification] = given;
  return {sizeof(xfer_request_options), timeout, notification ? notification->data() : nullptr,
          notification ? notification->size() : 0};
}

xfer_handle convert(const nb::bytes& bytes) {
  // Bytes that are too long leave the handle zeroed, which the library rejects.
  xfer_handle handle{};
  if (bytes.size() <= sizeof handle) std::memcpy(&handle, bytes.data(), bytes.size());
  return handle;
}

/// A dropped request is run to completion, which is what its caller most likely intended.
void finish(xfer_request* request) {
  xfer_request_wait(request);
  xfer_request_destroy(request);
}

/// Runs to completion a call whose last two parameters are options and a request.
template <class Function, class... Args>
void complete(const Tensor& tensor, const Options& given, Function function, Args... args) {
  const xfer_request_options options = convert(given);
  xfer_status status = XFER_OK;
  try {
    tensor.run([&](const xfer_tensor* self) {
      return status = function(self, args..., &options, nullptr);
    });
  } catch (nb::python_error& raised) {
    // An exception from a signal handler must not hide XFER_IN_DOUBT.
    if (status == XFER_IN_DOUBT && !raised.matches(nb::module_::import_("xfer").attr("Error"))) {
      raised.value().attr("__cause__") = make_error(status, xfer_last_error());
    }
    throw;
  }
}

std::vector<const xfer_tensor*> pointers_to(const std::vector<Tensor>& tensors) {
  std::vector<const xfer_tensor*> pointers;
  pointers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) pointers.push_back(tensor.open().get());
  return pointers;
}

template <class Function, class... Args>
Tensor make_tensor(Function function, Args... args) {
  return {[&](xfer_tensor** made) { return function(made, args...); }, xfer_tensor_destroy};
}

void bind_views(nb::module_& module, nb::class_<Tensor>& tensor) {
  module.def("wrap", [](Address data, int type, const Shape& shape,
                        const std::optional<std::vector<int64_t>>& strides) {
    return make_tensor(xfer_tensor_wrap, at(data), xfer_dtype(type), shape.size(), shape.data(),
                       strides ? strides->data() : nullptr);
  });
  tensor.def("describe", [](const Tensor& self) {
    xfer_tensor_info info = XFER_TENSOR_INFO_INIT;
    check(xfer_tensor_describe(self.open().get(), &info));
    return nb::make_tuple(static_cast<int>(info.type), Shape(info.shape, info.shape + info.axes),
                          Shape(info.valid_shape, info.valid_shape + info.axes), info.writable != 0,
                          info.path);
  });
  tensor.def("view", [](const Tensor& self, const Shape& shape, const Shape& offsets,
                        const std::optional<Shape>& valid) {
    return make_tensor(xfer_tensor_view, self.open().get(), shape.size(), shape.data(),
                       offsets.data(), valid ? valid->data() : nullptr);
  });
  tensor.def("reshape", [](const Tensor& self, const Shape& shape) {
    return make_tensor(xfer_tensor_reshape, self.open().get(), shape.size(), shape.data());
  });
}

void bind_moves(nb::class_<Tensor>& tensor) {
  tensor.def("clone", [](const Tensor& self, Address to, size_t bytes, const Options& options) {
    complete(self, options, xfer_tensor_clone, at(to), bytes);
  });
  tensor.def("assemble", [](const Tensor& self, const Tensor& tile, const Shape& offsets,
                            const Options& options) {
    complete(self, options, xfer_tensor_assemble, tile.open().get(), offsets.data());
  });
  tensor.def("index_put", [](const Tensor& self, const std::vector<Tensor>& indices,
                             const Tensor& values, bool accumulate, const Options& options) {
    complete(self, options, xfer_tensor_index_put, pointers_to(indices).data(), indices.size(),
             values.open().get(), accumulate ? 1 : 0);
  });
  tensor.def("index_select", [](const Tensor& self, const std::vector<Tensor>& indices, Address to,
                                size_t bytes, const Options& options) {
    complete(self, options, xfer_tensor_index_select, pointers_to(indices).data(), indices.size(),
             at(to), bytes);
  });
  tensor.def("prepare", [](const Tensor& self, bool writes, Address local, size_t bytes,
                           Address listed, size_t count) {
    const auto opened = self.open();
    const auto* const pieces = static_cast<const xfer_piece*>(at(listed));
    return Batch(
        [&](xfer_batch** made) {
          return writes
                     ? xfer_batch_prepare_write(made, opened.get(), at(local), bytes, pieces, count)
                     : xfer_batch_prepare_read(made, opened.get(), at(local), bytes, pieces, count);
        },
        xfer_batch_destroy);
  });
}

void bind_requests(nb::module_& module) {
  nb::class_<Request>(module, "Request")
      .def("wait", [](const Request& self) { self.run(xfer_request_wait); })
      .def("wait_for",
           [](const Request& self, double seconds) {
             int done = 0;
             self.run([&](xfer_request* request) {
               return xfer_request_wait_for(request, seconds, &done);
             });
             return done != 0;
           })
      .def("on_done", [](const Request& self,
                         nb::handle function) { call_when_done(self.open().get(), function); })
      .def("cancel", [](const Request& self, double seconds) {
        self.run([&](xfer_request* request) { return xfer_request_cancel(request, seconds); });
      });
  nb::class_<Batch>(module, "Batch")
      .def("post", [](const Batch& self, const Options& given, nb::object kept) {
        const auto batch = self.open();
        const xfer_request_options options = convert(given);
        return Request(
            [&](xfer_request** made) { return xfer_batch_post(batch.get(), &options, made); },
            finish, std::move(kept));
      });
}

void bind_endpoint(nb::module_& module) {
  module.def("create_endpoint", [](const std::optional<std::string>& listen, const Config& config,
                                   nb::object kept) {
    return Endpoint(
        [&](xfer_endpoint** made) {
          return xfer_endpoint_create(made, listen ? listen->c_str() : nullptr, config.get());
        },
        xfer_endpoint_destroy, std::move(kept));
  });
  nb::class_<Endpoint>(module, "Endpoint")
      .def("expose",
           [](const Endpoint& self, const Tensor& tensor, bool writable) {
             xfer_handle handle;
             self.run([&, opened = tensor.open().get()](xfer_endpoint* endpoint) {
               return xfer_endpoint_expose(endpoint, opened, writable ? 1 : 0, &handle);
             });
             const std::string_view bytes(handle.bytes, sizeof handle);
             return nb::bytes(handle.bytes, bytes.find_last_not_of('\0') + 1);
           })
      .def("revoke",
           [](const Endpoint& self, const nb::bytes& bytes, double seconds) {
             self.run([&, handle = convert(bytes)](xfer_endpoint* endpoint) {
               return xfer_endpoint_revoke(endpoint, &handle, seconds);
             });
           })
      .def("attach",
           [](const Endpoint& self, const nb::bytes& bytes) {
             const auto endpoint = self.open();
             const xfer_handle handle = convert(bytes);
             return make_tensor([&](xfer_tensor** made) {
               return xfer_endpoint_attach(endpoint.get(), &handle, made);
             });
           })
      .def("notification",
           [](const Endpoint& self, double seconds) -> std::optional<nb::bytes> {
             xfer_notification taken = XFER_NOTIFICATION_INIT;
             int found = 0;
             self.run([&](xfer_endpoint* endpoint) {
               return xfer_endpoint_notification(endpoint, seconds, &taken, &found);
             });
             return found != 0 ? std::optional(nb::bytes(taken.data, taken.bytes)) : std::nullopt;
           })
      .def("close", &Endpoint::close);
}

}  // namespace

void bind_tensors(nb::module_& module) {
  nb::class_<Tensor> tensor(module, "Tensor");
  bind_views(module, tensor);
  bind_requests(module);
  bind_moves(tensor);
  bind_endpoint(module);
}

}  // namespace xfer::python
