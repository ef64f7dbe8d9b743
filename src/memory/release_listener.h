#pragma once

#include <memory>

#include "memory/buffer_view.h"

namespace xfer::impl {

/// Is told before an xfer_alloc buffer loses its pages, or a registration ends. It can therefore
/// cache what it knows about such memory.
class ReleaseListener {
 public:
  ReleaseListener() = default;
  ReleaseListener(const ReleaseListener&) = delete;
  ReleaseListener& operator=(const ReleaseListener&) = delete;
  virtual ~ReleaseListener() = default;

  /// A forked child does not call its parent's listeners.
  static void add(std::weak_ptr<ReleaseListener> listener);
  static void notify_all(const BufferView& range);

  virtual void on_release(const BufferView& range) = 0;
};

}  // namespace xfer::impl
