#pragma once

#include <functional>
#include <thread>

#include "core/descriptor.h"

namespace xfer::impl {

/// Calls `progress` whenever `descriptor` is readable, and sleeps otherwise.
class ProgressThread {
 public:
  ProgressThread(int descriptor, const std::function<void()>& progress);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

 private:
  void serve(int descriptor, const std::function<void()>& progress) const;

  Descriptor stop_;
  std::thread thread_;
};

}  // namespace xfer::impl
