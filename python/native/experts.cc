// Route, dispatch and combine.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "calling.h"

namespace xfer::python {
namespace {

using Self = const Communicator&;
using How = const std::optional<xfer_compression>&;

class Routing {
 public:
  Routing(Self comm, int num_experts, int top_k, const std::vector<int>& placement,
          uint64_t capacity, Address counts) {
    const xfer_routing_options options{sizeof options, num_experts,
                                       top_k,          placement.data(),
                                       capacity,       static_cast<int64_t*>(at(counts))};
    // Not an xfer.Error, so that the Python side rejects the route that was to follow.
    if (xfer_routing_create(&routing_, &options, comm.open().get()) != XFER_OK)
      throw nb::value_error(xfer_last_error() + sizeof "xfer_routing_create:");
  }
  Routing(const Routing&) = delete;
  Routing& operator=(const Routing&) = delete;
  ~Routing() { xfer_routing_destroy(routing_); }

  xfer_routing* get() const { return routing_; }
  xfer_load load() const {
    xfer_load found = XFER_LOAD_INIT;
    check(xfer_routing_load(routing_, &found));
    return found;
  }

 private:
  xfer_routing* routing_ = nullptr;
};

void route(Self self, Address ids, uint64_t tokens, int type, const Routing& routing) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_route(at(ids), tokens, xfer_dtype(type), routing.get(), comm, stream);
  });
}

void dispatch(Self self, Address send, Address recv, uint64_t hidden, int type,
              const Routing& routing, How how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_dispatch(at(send), at(recv), hidden, xfer_dtype(type), how ? &*how : nullptr,
                         routing.get(), comm, stream);
  });
}

void quant_dispatch(Self self, Address x, Address scales, Address recv, Address recv_scales,
                    uint64_t hidden, const Routing& routing, const xfer_compression& how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_quant_dispatch(at(x), at(scales), at(recv), at(recv_scales), hidden, how.format,
                               routing.get(), comm, stream);
  });
}

void combine(Self self, Address send, Address weights, Address recv, uint64_t hidden, int type,
             int output, const Routing& routing, How how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_combine(at(send), static_cast<const float*>(at(weights)), at(recv), hidden,
                        xfer_dtype(type), xfer_dtype(output), how ? &*how : nullptr, routing.get(),
                        comm, stream);
  });
}

}  // namespace

void bind_experts(nb::module_& module, nb::class_<Communicator>& communicator) {
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<Self, int, int, const std::vector<int>&, uint64_t, Address>())
      .def("rows", [](const Routing& self) { return self.load().rows; })
      .def("missing", [](const Routing& self) { return self.load().missing; })
      .def("sources", [](const Routing& self, Address to) {
        check(xfer_routing_sources(self.get(), static_cast<xfer_row_source*>(at(to))));
      });
  communicator.def("route", route)
      .def("dispatch", dispatch)
      .def("quant_dispatch", quant_dispatch)
      .def("combine", combine);
}

}  // namespace xfer::python
