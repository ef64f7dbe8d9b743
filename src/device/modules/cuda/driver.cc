// The CUDA module. It works in each GPU's primary context, which the runtime and the frameworks
// also use, and retains that context only when the GPU is first needed.

#include <array>
#include <climits>
#include <deque>
#include <mutex>
#include <vector>

#include "device/modules/cuda/memory.h"
#include "device/modules/runtime_library.h"

namespace xfer::impl::cuda {
namespace {

using Functions = std::array<CUfunction, kernel::kNames.size()>;

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  check(api().cuDeviceGetAttribute(&value, attribute, device), "asking about a GPU");
  return value;
}

/// A pool of reusable events, because creating an event costs as much as a launch.
class EventPool {
 public:
  explicit EventPool(CUcontext context) : context_(context) {}

  CUcontext context() const { return context_; }

  CUevent take() {
    const std::scoped_lock lock(mutex_);
    CUevent event = nullptr;
    if (idle_.empty()) {
      check(api().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "making an event");
    } else {
      event = idle_.back();
      idle_.pop_back();
    }
    return event;
  }

  void release(CUevent event) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(event);
  }

 private:
  CUcontext context_;
  std::mutex mutex_;
  std::vector<CUevent> idle_;
};

class Event final : public Fence {
 public:
  /// The pool's context must be current.
  static std::unique_ptr<Fence> record(EventPool& pool, CUstream stream) {
    auto made = std::make_unique<Event>(pool);
    check(api().cuEventRecord(made->event_, stream), "recording an event");
    return made;
  }

  explicit Event(EventPool& pool) : pool_(pool), event_(pool.take()) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override { pool_.release(event_); }

  bool is_reached() override {
    const ScopedContext current(pool_.context());
    const CUresult result = api().cuEventQuery(event_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "the GPU's work");
    return result == CUDA_SUCCESS;
  }

  void wait() override {
    const ScopedContext current(pool_.context());
    check(api().cuEventSynchronize(event_), "the GPU's work");
  }

 private:
  EventPool& pool_;
  CUevent event_;
};

/// The process's state for one GPU. Each part is initialized on first use.
class GpuState {
 public:
  GpuState(CUdevice device, int devices) : devices_(devices) { device_context_.device = device; }

  const DeviceContext& device_context() {
    std::call_once(started_, [this] { start(); });
    return device_context_;
  }

  EventPool& events() {
    device_context();
    return *events_;
  }

  CUfunction function(kernel::Id id) {
    std::call_once(loaded_, [this] { load(); });
    return functions_[static_cast<size_t>(id)];
  }

 private:
  void start() {
    const CUdevice device = device_context_.device;
    device_context_.has_virtual_memory =
        attribute_of(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0 &&
        attribute_of(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0;
    device_context_.has_rdma =
        attribute_of(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
    check(api().cuDevicePrimaryCtxRetain(&device_context_.context, device), "starting the GPU");
    events_ = std::make_unique<EventPool>(device_context_.context);
    device_context_.readers = {device};
    for (int index = 0; index < devices_; ++index) {
      CUdevice other = 0;
      int reaches = 0;
      if (api().cuDeviceGet(&other, index) == CUDA_SUCCESS && other != device &&
          api().cuDeviceCanAccessPeer(&reaches, other, device) == CUDA_SUCCESS && reaches != 0) {
        device_context_.readers.push_back(other);
      }
    }
  }

  void load() {
    const ScopedContext current(device_context().context);
    CUmodule module = nullptr;
    if (const CUresult result = api().cuModuleLoadData(&module, xfer_kernels);
        result != CUDA_SUCCESS) {
      fail(XFER_UNSUPPORTED,
           "the kernels cannot be loaded ({}); they need sm_80 or later, and a driver for CUDA {}",
           name_of(result), CUDA_VERSION / 1000);
    }
    for (size_t i = 0; i < functions_.size(); ++i) {
      check(api().cuModuleGetFunction(&functions_[i], module, kernel::kNames[i]),
            "loading a kernel");
    }
  }

  int devices_;
  DeviceContext device_context_;
  std::unique_ptr<EventPool> events_;
  Functions functions_{};
  std::once_flag started_;
  std::once_flag loaded_;
};

class Stream final : public Queue {
 public:
  explicit Stream(GpuState& gpu) : gpu_(gpu), context_(gpu.device_context().context) {
    const ScopedContext current(context_);
    // Peers wait for this work, so it gets the highest priority. CUDA clamps the value.
    check(api().cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, INT_MIN),
          "making a stream");
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override {
    const ScopedContext current(context_);
    api().cuStreamDestroy(stream_);
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    const ScopedContext current(context_);
    check(api().cuMemcpyAsync(address_of(to), address_of(from), bytes, stream_), "a copy");
  }

  void zero(std::byte* to, size_t bytes) override {
    const ScopedContext current(context_);
    check(api().cuMemsetD8Async(address_of(to), 0, bytes, stream_), "zeroing memory");
  }

  void launch(kernel::Id id, uint64_t blocks, std::span<const std::byte> parameters,
              const kernel::Operands& operands) override {
    if (blocks > INT32_MAX) fail(XFER_UNSUPPORTED, "a job of {} blocks is too large", blocks);
    CUfunction function = gpu_.function(id);
    const ScopedContext current(context_);
    // NOLINTBEGIN(cppcoreguidelines-pro-type-const-cast): they are only read.
    std::array<void*, 2> arguments = {const_cast<std::byte*>(parameters.data()),
                                      const_cast<kernel::Operands*>(&operands)};
    // NOLINTEND(cppcoreguidelines-pro-type-const-cast)
    check(api().cuLaunchKernel(function, static_cast<unsigned>(blocks), 1, 1, kernel::kBlockItems,
                               1, 1, 0, stream_, arguments.data(), nullptr),
          "launching a kernel");
  }

  std::unique_ptr<Fence> fence() override {
    const ScopedContext current(context_);
    return Event::record(gpu_.events(), stream_);
  }

 private:
  GpuState& gpu_;
  CUcontext context_;
  CUstream stream_ = nullptr;
};

class CudaDriver final : public Driver {
 public:
  CudaDriver() {
    int count = 0;
    CUresult result = api().cuInit(0);
    if (result == CUDA_SUCCESS) result = api().cuDeviceGetCount(&count);
    if (result != CUDA_SUCCESS || count == 0) {
      fail(XFER_UNSUPPORTED, "NVIDIA's driver has found no card ({})", name_of(result));
    }
    bool has_new_gpu = false;
    int version = 0;
    check(api().cuDriverGetVersion(&version), "asking for the driver's version");
    if (version / 1000 < CUDA_VERSION / 1000) {
      fail(XFER_UNSUPPORTED, "NVIDIA's driver is for CUDA {}, and this build needs {}",
           version / 1000, CUDA_VERSION / 1000);
    }
    for (int index = 0; index < count; ++index) {
      CUdevice device = 0;
      std::array<char, 256> model{};
      check(api().cuDeviceGet(&device, index), "asking for a GPU");
      check(api().cuDeviceGetName(model.data(), model.size(), device), "asking about a GPU");
      const int generation = attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
      has_new_gpu = has_new_gpu || generation >= 8;
      devices_.push_back(
          {.model = model.data(),
           .pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0",
                                      attribute_of(device, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                                      attribute_of(device, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                                      attribute_of(device, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID))});
      gpus_.emplace_back(device, count);
    }
    if (!has_new_gpu) fail(XFER_UNSUPPORTED, "{} is older than sm_80", devices_.front().model);
  }

  std::span<const DeviceInfo> devices() const override { return devices_; }

  uint64_t free_bytes(int device) override {
    const ScopedContext current(device_context(device).context);
    size_t free = 0;
    size_t total = 0;
    check(api().cuMemGetInfo(&free, &total), "asking for the free memory");
    return free;
  }

  Address classify(const void* address) override { return cuda::classify(address); }

  std::unique_ptr<Allocation> allocate(int device, size_t bytes) override {
    return cuda::allocate(device_context(device), bytes);
  }
  std::unique_ptr<Allocation> adopt(int device, std::byte* data) override {
    return cuda::adopt(device_context(device), data);
  }
  std::unique_ptr<Allocation> open(int device, int handle, size_t bytes, Access access) override {
    return cuda::open(device_context(device), handle, bytes, access);
  }
  std::unique_ptr<Allocation> allocate_pinned(int device, size_t bytes) override {
    return cuda::allocate_pinned(device_context(device), bytes);
  }
  std::unique_ptr<Allocation> pin(int device, std::byte* data, size_t bytes,
                                  Access access) override {
    return cuda::pin(device_context(device), data, bytes, access);
  }

  std::unique_ptr<Queue> make_queue(int device) override {
    return std::make_unique<Stream>(gpus_[device]);
  }

  std::unique_ptr<Fence> fence(int device, void* native) override {
    const ScopedContext current(device_context(device).context);
    auto* const stream = static_cast<CUstream>(native);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    check(api().cuStreamIsCapturing(stream, &capture), "asking about the program's stream");
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      fail(XFER_UNSUPPORTED, "the stream is capturing a graph, in which xfer's calls cannot be");
    }
    const CUresult state = api().cuStreamQuery(stream);
    if (state == CUDA_SUCCESS) return nullptr;
    if (state != CUDA_ERROR_NOT_READY) check(state, "the program's own work");
    return Event::record(gpus_[device].events(), stream);
  }

 private:
  const DeviceContext& device_context(int device) { return gpus_[device].device_context(); }

  std::vector<DeviceInfo> devices_;
  std::deque<GpuState> gpus_;
};

}  // namespace
}  // namespace xfer::impl::cuda

xfer::impl::Driver* xfer_open_driver(int version) {
  return version == xfer::impl::Driver::kVersion ? new xfer::impl::cuda::CudaDriver : nullptr;
}
