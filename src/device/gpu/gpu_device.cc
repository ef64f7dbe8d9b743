#include "device/gpu/gpu_device.h"

#include <map>
#include <thread>
#include <tuple>

#include "core/error.h"
#include "core/interrupt.h"
#include "core/os/file_descriptor.h"
#include "core/os/per_thread.h"
#include "core/text.h"
#include "device/gpu/held_streams.h"
#include "device/gpu/launches.h"

namespace xfer::impl {
namespace {

/// GPU memory. It is backed by pages from the start, so commit() does nothing.
class GpuMemory final : public Memory {
 public:
  GpuMemory(std::unique_ptr<Allocation> allocation, size_t bytes, int device)
      : Memory(allocation ? allocation->base() : nullptr, bytes, device),
        allocation_(std::move(allocation)) {}
  ~GpuMemory() override {
    if (fork_guard_.inherited()) std::ignore = allocation_.release();
  }

  void commit(size_t /*offset*/, size_t /*bytes*/) override {}
  void decommit(size_t /*offset*/, size_t /*bytes*/) override {}
  void free_without_waiting() override { allocation_->free_without_waiting(); }
  int handle() const override {
    std::call_once(export_once_, [this] {
      const int made = allocation_ ? allocation_->make_handle() : -1;
      if (made >= 0) handle_ = {made, "exporting device memory"};
    });
    return handle_.get();
  }

 private:
  std::unique_ptr<Allocation> allocation_;
  ForkGuard fork_guard_;
  mutable std::once_flag export_once_;
  mutable FileDescriptor handle_;
};

/// This thread's default stream for each device.
struct DefaultStreams : std::map<int, void*> {};

/// Has a timeout, because the program's stream may be blocked for ever.
std::function<bool()> poller_of(std::shared_ptr<Fence> fence, const std::string& device,
                                std::optional<Duration> given) {
  return [fence = std::move(fence), &device, start = Clock::now(),
          timeout = given ? *given : process_settings().timeout] {
    if (fence->is_reached()) return true;
    if (Clock::now() - start < timeout) return false;
    fail(XFER_TIMED_OUT, "the work before this call on a stream of {} has not ended in {:g} s",
         device, to_seconds(timeout));
  };
}

void await_poller(const std::function<bool()>& is_reached) {
  constexpr Duration kYieldTime = std::chrono::microseconds(300);
  for (const Time start = Clock::now(); !is_reached();) {
    const Duration waited = Clock::now() - start;
    if (waited < kYieldTime) {
      std::this_thread::yield();
    } else {
      caller::check_interrupt();
      std::this_thread::sleep_for(std::min<Duration>(waited / 16, std::chrono::milliseconds(1)));
    }
  }
}

}  // namespace

class GpuDevice::GpuExecutor final : public Executor {
 public:
  /// It gives `space` back to the device, as the reserved workspace if `is_reserved`.
  GpuExecutor(const GpuDevice& device, std::unique_ptr<GpuWorkspace> space, const Kernels& kernels,
              bool is_reserved)
      : device_(device), space_(std::move(space)), kernels_(kernels), is_reserved_(is_reserved) {}

  ~GpuExecutor() override {
    if (device_.fork_guard_.inherited()) {
      std::ignore = space_.release();
      return;
    }
    try {
      synchronize();
    } catch (const std::exception& error) {
      log(LogLevel::kDebug, "a queue of {} has failed: {}", device_.name_, error.what());
      if (!is_reserved_) return;
    }
    const std::scoped_lock lock(device_.mutex_);
    (is_reserved_ ? device_.reserved_ : device_.idle_.emplace_back()) = std::move(space_);
    if (is_reserved_) device_.reserved_returned_.notify_one();
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) override {
    const DriverCall call;
    if (bytes > 0) space_->copy(to, from, bytes, kernels_, stores);
  }
  void reduce(const ReduceJob& job) override {
    const DriverCall call;
    require_arithmetic(job.reduction.output);
    if (job.count == 0) return;
    launch(space_->queue(), job, needs_scratch(job) ? space_->scratch() : nullptr);
  }
  void encode(const EncodeJob& job) override {
    const DriverCall call;
    if (job.count > 0) launch(space_->queue(), job);
  }
  void copy_strided(const StridedJob& job) override {
    const DriverCall call;
    if (job.added_as) require_arithmetic(*job.added_as);
    launch(*space_, job, kernels_);
  }
  void encode_rows(const RowEncodeJob& job) override {
    const DriverCall call;
    launch(*space_, job, kernels_);
  }
  void sum_rows(const RowSumJob& job) override {
    const DriverCall call;
    launch(*space_, job, kernels_);
  }
  void fill(std::byte* to, size_t bytes, std::byte value) override {
    const DriverCall call;
    if (bytes > 0) space_->queue().fill(to, bytes, value);
  }
  void prepare(std::span<const std::byte> host) override { space_->prepare(host); }

  Event record() override {
    const DriverCall call;
    return space_->record();
  }
  bool reached(Event event) override {
    const DriverCall call;
    return space_->reached(event);
  }
  void synchronize() override {
    const DriverCall call;
    space_->wait(space_->record());
  }

 private:
  void require_arithmetic(xfer_dtype type) const {
    if (type == XFER_FP64 && !device_.driver_.devices()[device_.id_].has_fp64) {
      fail(XFER_UNSUPPORTED, "{} has no fp64 arithmetic; reduce into host memory", device_.name_);
    }
  }

  const GpuDevice& device_;
  std::unique_ptr<GpuWorkspace> space_;
  Kernels kernels_;
  bool is_reserved_;
};

GpuDevice::GpuDevice(Driver& driver, int id, std::string_view kind)
    : driver_(driver),
      id_(id),
      name_(fmt::format("{} device {} ({})", kind, id, driver.devices()[id].model)),
      foreign_(std::make_unique<GpuMemory>(nullptr, SIZE_MAX, id)) {}

Driver& GpuDevice::driver() const {
  if (fork_guard_.inherited()) {
    fail(XFER_UNSUPPORTED,
         "{} cannot be used after a fork; start this process anew, or fork before the first use "
         "of a device",
         name_);
  }
  return driver_;
}

std::unique_ptr<Memory> GpuDevice::reserve(size_t bytes) const {
  const DriverCall call;
  const size_t size = round_up(bytes, kHugePage);
  return std::make_unique<GpuMemory>(driver().allocate(id_, size), size, id_);
}

std::unique_ptr<Memory> GpuDevice::open(int handle, size_t bytes, Access access) const {
  const DriverCall call;
  try {
    return std::make_unique<GpuMemory>(driver().open(id_, handle, bytes, access), bytes, id_);
  } catch (const Error& error) {
    fail(XFER_PEER_FAILED, "{} cannot open {} of a peer's memory ({})", name_, format_size(bytes),
         error.what());
  }
}

std::unique_ptr<Executor> GpuDevice::make_executor(const Kernels& kernels) const {
  Driver& own = driver();
  std::unique_ptr<GpuWorkspace> space;
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    space = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!space) space = std::make_unique<GpuWorkspace>(own, id_);
  return std::make_unique<GpuExecutor>(*this, std::move(space), kernels, false);
}

std::unique_ptr<NativeStream> GpuDevice::wrap_stream(void* stream) const {
  std::unique_ptr<NativeStream> wrapped = driver().wrap(id_, stream);
  std::call_once(reserved_once_, [this] {
    auto space = std::make_unique<GpuWorkspace>(driver_, id_);
    space->prepare({});
    const std::scoped_lock lock(mutex_);
    reserved_ = std::move(space);
  });
  return wrapped;
}

std::unique_ptr<Executor> GpuDevice::borrow_executor(const Kernels& kernels) const {
  std::unique_lock lock(mutex_);
  reserved_returned_.wait(lock, [this] { return reserved_ != nullptr; });
  return std::make_unique<GpuExecutor>(*this, std::move(reserved_), kernels, true);
}

std::unique_ptr<Memory> GpuDevice::adopt(std::byte* data, size_t bytes) const {
  return std::make_unique<GpuMemory>(driver().adopt(id_, data), bytes, id_);
}

void GpuDevice::wait_for_default_stream(std::optional<Duration> timeout) const {
  mark_native_stream(per_thread<DefaultStreams>()[id_], timeout)();
}

std::function<bool()> GpuDevice::mark_default_stream(std::optional<Duration> timeout) const {
  std::shared_ptr<Fence> fence = driver().fence(id_, per_thread<DefaultStreams>()[id_]);
  return fence ? poller_of(std::move(fence), name_, timeout) : nullptr;
}

void GpuDevice::set_default_stream(void* stream) const {
  per_thread<DefaultStreams>()[id_] = stream;
}

std::function<void()> GpuDevice::mark_native_stream(void* stream,
                                                    std::optional<Duration> timeout) const {
  std::shared_ptr<Fence> fence = driver().fence(id_, stream);
  if (!fence) return [] {};
  return
      [this, fence = std::move(fence), timeout] { await_poller(poller_of(fence, name_, timeout)); };
}

}  // namespace xfer::impl
