#pragma once

#include "api/entry.h"
#include "core/settings.h"
#include "device/host/host_device.h"

namespace xfer::impl {

/// Runs a call that has no communicator: passes `work` an executor for `device`, at once, on a
/// stream, or on a callback thread.
template <class Work>
void run_on(int device, const Kernels& kernels, StreamArgument how, Work work) {
  auto task = [device, kernels, work] {
    if (device == XFER_HOST) {
      HostExecutor host(kernels);
      work(host);
      return;
    }
    const std::unique_ptr<Executor> executor = find_device(device).make_executor(kernels);
    work(*executor);
    executor->synchronize();
  };
  how.check();
  if (how.is_post() || how.stream() == nullptr) find_device(device).wait_for_default_stream();
  if (how.is_post()) {
    how.hand_over([&] { return post_task(std::move(task)); });
  } else {
    how.stream() == nullptr ? task() : how.stream()->enqueue(std::move(task));
  }
}

/// A snapshot of the process's settings from the first use, for the kernels. Unlike
/// process_settings(), this takes no lock and copies nothing.
inline const Settings& local_settings() {
  static const auto* const settings = new Settings(process_settings());
  return *settings;
}

inline const Kernels& local_kernels() {
  static const Kernels kernels(local_settings());
  return kernels;
}

inline Stores stores_for(size_t bytes) {
  return bytes >= local_settings().streaming_size ? Stores::kStreaming : Stores::kCached;
}

}  // namespace xfer::impl
