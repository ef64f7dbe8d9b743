// The collectives and the transfers. A `how` that is not None selects the compressed form.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "calling.h"

namespace xfer::python {
namespace {

using Self = const Communicator&;
using How = const std::optional<xfer_compression>&;
/// The Python side passes one count for each rank.
using Counts = const std::vector<uint64_t>&;

template <auto plain, auto compressed, class Option>
void with_option(Self self, Address send, Address recv, uint64_t count, int type, int option,
                 How how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return how ? compressed(at(send), at(recv), count, xfer_dtype(type), Option(option), &*how,
                            comm, stream)
               : plain(at(send), at(recv), count, xfer_dtype(type), Option(option), comm, stream);
  });
}

template <auto plain, auto compressed>
void moving(Self self, Address send, Address recv, uint64_t count, int type, How how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return how ? compressed(at(send), at(recv), count, xfer_dtype(type), &*how, comm, stream)
               : plain(at(send), at(recv), count, xfer_dtype(type), comm, stream);
  });
}

template <auto call>
void rooted(Self self, Address send, Address recv, uint64_t count, int type, int root) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return call(at(send), at(recv), count, xfer_dtype(type), root, comm, stream);
  });
}

template <auto call>
void quantized(Self self, Address x, Address scales, Address recv, uint64_t count, int output,
               int op, const xfer_compression& how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return call(at(x), at(scales), at(recv), count, how.format, xfer_dtype(output), xfer_op(op),
                comm, stream);
  });
}

void barrier(Self self) {
  self.run([](xfer_comm* comm, xfer_stream* stream) { return xfer_barrier(comm, stream); });
}

void reduce(Self self, Address send, Address recv, uint64_t count, int type, int op, int root) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_reduce(at(send), at(recv), count, xfer_dtype(type), xfer_op(op), root, comm,
                       stream);
  });
}

void reduce_scatterv(Self self, Address send, Counts counts, Address recv, int type, int op) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_reduce_scatterv(at(send), counts.data(), nullptr, at(recv), xfer_dtype(type),
                                xfer_op(op), comm, stream);
  });
}

void all_gatherv(Self self, Address send, Address recv, Counts counts, int type) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_all_gatherv(at(send), at(recv), counts.data(), nullptr, xfer_dtype(type), comm,
                            stream);
  });
}

void all_to_allv(Self self, Address send, Counts sent, Address recv, Counts received, int type,
                 How how) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return how ? xfer_compressed_all_to_allv(at(send), sent.data(), nullptr, at(recv),
                                             received.data(), nullptr, xfer_dtype(type), &*how,
                                             comm, stream)
               : xfer_all_to_allv(at(send), sent.data(), nullptr, at(recv), received.data(),
                                  nullptr, xfer_dtype(type), comm, stream);
  });
}

void transfer(Self self,
              const std::vector<std::tuple<bool, Address, uint64_t, int, int, int>>& batch) {
  std::vector<xfer_transfer> all;
  all.reserve(batch.size());
  for (const auto& [receives, buffer, count, type, peer, tag] : batch) {
    all.push_back(
        {receives ? XFER_RECV : XFER_SEND, at(buffer), count, xfer_dtype(type), peer, tag});
  }
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    if (all.size() != 1) return xfer_send_recv_batch(all.data(), all.size(), comm, stream);
    // So that an error names the call that the user made.
    const auto& [direction, buffer, count, type, peer, tag] = all.front();
    return direction == XFER_SEND ? xfer_send(buffer, count, type, peer, tag, comm, stream)
                                  : xfer_recv(buffer, count, type, peer, tag, comm, stream);
  });
}

/// `sender` is the address of an int.
void recv_any(Self self, Address buffer, uint64_t count, int type, int tag, Address sender) {
  self.run([&](xfer_comm* comm, xfer_stream* stream) {
    return xfer_recv_any(at(buffer), count, xfer_dtype(type), static_cast<int*>(at(sender)), tag,
                         comm, stream);
  });
}

void refuse(Self self, const nb::bytes& reason) {
  xfer_comm_refuse(self.open().get(), reason.c_str());
}

}  // namespace

void bind_collectives(nb::class_<Communicator>& communicator) {
  communicator.def("barrier", barrier)
      .def("all_reduce", with_option<xfer_all_reduce, xfer_compressed_all_reduce, xfer_op>)
      .def("reduce_scatter",
           with_option<xfer_reduce_scatter, xfer_compressed_reduce_scatter, xfer_op>)
      .def("broadcast", with_option<xfer_broadcast, xfer_compressed_broadcast, int>)
      .def("all_gather", moving<xfer_all_gather, xfer_compressed_all_gather>)
      .def("all_to_all", moving<xfer_all_to_all, xfer_compressed_all_to_all>)
      .def("gather", rooted<xfer_gather>)
      .def("scatter", rooted<xfer_scatter>)
      .def("quant_all_reduce", quantized<xfer_quant_all_reduce>)
      .def("quant_reduce_scatter", quantized<xfer_quant_reduce_scatter>)
      .def("reduce", reduce)
      .def("reduce_scatterv", reduce_scatterv)
      .def("all_gatherv", all_gatherv)
      .def("all_to_allv", all_to_allv)
      .def("transfer", transfer)
      .def("recv_any", recv_any)
      .def("refuse", refuse);
}

}  // namespace xfer::python
