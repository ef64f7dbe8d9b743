#pragma once

#include <thread>

#include "core/descriptor.h"
#include "transport/transport.h"

namespace xfer::impl {

/// Calls a transport's progress() whenever it has work, and sleeps otherwise.
class ProgressThread {
 public:
  explicit ProgressThread(Transport& transport);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

 private:
  void serve(Transport& transport) const;

  Descriptor stop_;
  std::thread thread_;
};

}  // namespace xfer::impl
