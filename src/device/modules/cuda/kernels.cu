// The device kernels, as CUDA.

#include "device/kernels/parameters.h"

namespace xfer::impl::kernel::cuda {

// clang-format off
#include "device/kernels/dialect.h"
#include "device/kernels/words.h"
#include "device/kernels/floats.h"
#include "device/kernels/codes.h"
#include "device/kernels/rotation.h"
#include "device/kernels/reduce.h"
#include "device/kernels/encode.h"
#include "device/kernels/tensor_scale.h"
#include "device/kernels/rows.h"
#include "device/kernels/experts.h"
#include "device/kernels/calls.h"
// clang-format on

XFER_KERNELS(DEFINE_KERNEL)

}  // namespace xfer::impl::kernel::cuda
