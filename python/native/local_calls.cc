// Memory and quantizing: the calls that need no communicator.

#include <nanobind/stl/tuple.h>
#include <sys/mman.h>

#include <tuple>

#include "calling.h"

namespace xfer::python {
namespace {

using Format = std::tuple<int, int, uint32_t>;

class Memory {
 public:
  Memory(size_t bytes, int device) {
    constexpr size_t kAlignment = 4096;
    BlockingCall().run([&] { return xfer_alloc_aligned(&data_, bytes, kAlignment, device); });
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    // On a GPU, freeing waits for queued work.
    const WithoutGil released;
    xfer_free(data_);
  }

  Address address() const { return reinterpret_cast<Address>(data_); }

 private:
  void* data_ = nullptr;
};

Address address_of(nb::handle array) {
  // Does not request the format, which NumPy cannot give for ml_dtypes' types.
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const auto address = reinterpret_cast<Address>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

/// Only the huge pages that lie wholly within the range are asked for.
void advise_huge_pages(Address address, size_t bytes) {
  constexpr Address kHugePage = Address{1} << 21;
  const Address first = (address + kHugePage - 1) & -kHugePage;
  const Address end = (address + bytes) & -kHugePage;
  if (first < end) ::madvise(at(first), end - first, MADV_HUGEPAGE);
}

void make_compression(xfer_compression* self, const Format& format, int rounding, int scale_rule,
                      int rotation, uint64_t seed, Address residual, uint64_t residual_count) {
  const auto [element, scale, group_size] = format;
  *self = {sizeof *self,
           {xfer_dtype(element), xfer_dtype(scale), group_size},
           xfer_rounding(rounding),
           xfer_scale_rule(scale_rule),
           xfer_rotation(rotation),
           seed,
           static_cast<float*>(at(residual)),
           residual_count};
}

}  // namespace

void bind_local_calls(nb::module_& module) {
  nb::class_<Memory>(module, "Memory")
      .def(nb::init<size_t, int>())
      .def_prop_ro("address", &Memory::address);
  nb::class_<xfer_compression>(module, "Compression").def("__init__", make_compression);

  module.def("address_of", address_of);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("device_count", [] {
    int count = 0;
    check(xfer_device_count(&count));
    return count;
  });
  module.def("device_name", [](int device) {
    const char* name = nullptr;
    check(xfer_device_name(&name, device));
    return name;
  });
  module.def("memcpy", [](Address to, Address from, size_t bytes) {
    BlockingCall().run([&] { return xfer_memcpy(at(to), at(from), bytes, queue_stream()); });
  });
  module.def("format_from_name", [](const char* name) {
    xfer_quant format{};
    check(xfer_quant_from_name(&format, name));
    return Format(format.element, format.scale, format.group_size);
  });
  module.def("quantize", [](Address source, Address x, Address scales, uint64_t count, int type,
                            const xfer_compression& how) {
    BlockingCall().run([&] {
      return xfer_quantize(at(source), at(x), at(scales), count, xfer_dtype(type), &how,
                           queue_stream());
    });
  });
  module.def("dequantize", [](Address x, Address scales, Address to, uint64_t count, int type,
                              const xfer_compression& how) {
    BlockingCall().run([&] {
      return xfer_dequantize(at(x), at(scales), at(to), count, xfer_dtype(type), &how,
                             queue_stream());
    });
  });
}

}  // namespace xfer::python
