#pragma once

#include <array>
#include <mutex>

#include "device/kernels/parameters.h"
#include "device/modules/opencl/api.h"

namespace xfer::impl::opencl {

/// One device's kernels. Each is a program of its own, built when it is first needed, and kept in
/// xfer/opencl under the user's cache folder if that can be written. It is thread-safe.
class Programs {
 public:
  Programs(cl_context context, cl_device_id device) : context_(context), device_(device) {}

  /// A kernel holds its arguments, so each queue needs its own.
  Owner<cl_kernel> make_kernel(kernel::Id id);

 private:
  Owner<cl_program> build(size_t index) const;
  Owner<cl_program> from_binary(const std::string& binary) const;
  Owner<cl_program> from_source(const std::string& source) const;
  std::string binary_of(cl_program program) const;

  cl_context context_;
  cl_device_id device_;
  std::mutex mutex_;
  std::array<Owner<cl_program>, kernel::kNames.size()> built_;
};

}  // namespace xfer::impl::opencl
