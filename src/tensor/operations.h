#pragma once

// The operations on a local or remote tensor. <xfer/tensor.h> documents each call.

#include <xfer/tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tensor/tensor.h"

namespace xfer::impl::tensor {

struct RequestOptions {
  StartMode start = StartMode::kOnWait;
  std::optional<Duration> timeout;
  std::optional<std::string> notification;
};

/// A prepared transfer between a tensor and local memory. It is validated once, and can be posted
/// any number of times. The plan's offsets count from the start of each side's memory.
class Batch {
 public:
  Batch(const Tensor& tensor, TransferDesc desc);

  /// Transfers `pieces`, whose remote offsets count from the tensor's first element. For `is_cold`,
  /// see CopyPlan::set_cold().
  Batch(const Tensor& tensor, bool is_write, const BufferView& local,
        std::span<const xfer_piece> pieces, bool is_cold = false);

  /// With a local tensor, the transfer is complete when this returns.
  Transfer post(const RequestOptions& request_options) const;

 private:
  // From the tensor.
  std::shared_ptr<const Attachment> attachment_;
  BufferView memory_;
  std::shared_ptr<const void> storage_;

  TransferDesc desc_;
};

/// In these two, `to` must be exactly as large as the result.
Transfer clone(const Tensor& tensor, const BufferView& to, const RequestOptions& request_options);
Transfer index_select(const Tensor& tensor, std::span<const Tensor> indices, const BufferView& to,
                      const RequestOptions& request_options);

Transfer assemble(const Tensor& tensor, const Tensor& tile, std::span<const uint64_t> offsets,
                  const RequestOptions& request_options);
Transfer index_put(const Tensor& tensor, std::span<const Tensor> indices, const Tensor& values,
                   bool accumulates, const RequestOptions& request_options);

/// Makes a contiguous copy, and waits until it is complete.
Tensor copy_of(const Tensor& tensor, int device = XFER_HOST);

}  // namespace xfer::impl::tensor
