#include "device/modules/opencl/api.h"

#include "device/modules/runtime_library.h"

namespace xfer::impl::opencl {

const Api& api() {
  static const Api functions = [] {
    const RuntimeLibrary library("libOpenCL.so.1", "the OpenCL ICD loader");
    Api bound{};
#define XFER_BIND(function) library.bind(bound.function, XFER_SYMBOL(function));
    XFER_OPENCL_FUNCTIONS(XFER_BIND)
#undef XFER_BIND
    return bound;
  }();
  return functions;
}

void check(cl_int result, std::string_view doing) {
  if (result == CL_SUCCESS) return;
  const bool lacks_memory = result == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                            result == CL_OUT_OF_HOST_MEMORY || result == CL_INVALID_BUFFER_SIZE;
  fail(lacks_memory ? XFER_OUT_OF_MEMORY : XFER_SYSTEM_ERROR, "OpenCL failed in {}: error {}",
       doing, result);
}

std::string text_of(cl_device_id device, cl_device_info property) {
  size_t bytes = 0;
  check(api().clGetDeviceInfo(device, property, 0, nullptr, &bytes), "asking about a device");
  std::string text(bytes, '\0');
  check(api().clGetDeviceInfo(device, property, bytes, text.data(), nullptr),
        "asking about a device");
  return text.substr(0, text.find('\0'));
}

}  // namespace xfer::impl::opencl
