#include "device/emulated/emulated_device.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/os/fork.h"
#include "core/os/free_memory.h"
#include "device/file_memory.h"

namespace xfer::impl {
namespace {

/// The emulated devices' page table: it maps the addresses that users see to the backing pages.
class AddressSpace {
 public:
  static AddressSpace& get() {
    static auto* const instance = new AddressSpace;
    return *instance;
  }

  void add(const FileMemory& memory) {
    const std::scoped_lock lock(mutex_);
    by_end_.emplace(memory.base() + memory.size(), &memory);
  }

  void remove(const FileMemory& memory) {
    const std::scoped_lock lock(mutex_);
    by_end_.erase(memory.base() + memory.size());
  }

  /// Returns null for a host address.
  std::byte* translate(const std::byte* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_end_.upper_bound(address);
    if (found == by_end_.end() || std::less()(address, found->second->base())) return nullptr;
    return found->second->file().base() + (address - found->second->base());
  }

 private:
  std::mutex& mutex_ = make_fork_safe_mutex();
  std::map<const std::byte*, const FileMemory*> by_end_;
};

class EmulatedMemory final : public FileMemory {
 public:
  static std::unique_ptr<Memory> make(SharedFile file, int device) {
    Mapping addresses(file.size());
    return std::make_unique<EmulatedMemory>(std::move(file), std::move(addresses), device);
  }

  EmulatedMemory(SharedFile file, Mapping addresses, int device)
      : FileMemory(std::move(file), addresses.base(), device), addresses_(std::move(addresses)) {
    AddressSpace::get().add(*this);
  }
  ~EmulatedMemory() override { AddressSpace::get().remove(*this); }

 private:
  Mapping addresses_;
};

/// An executor that queues work and runs it only on the thread that polls or waits for it. A caller
/// that forgets to wait thus always sees stale data, and no thread competes with the ranks for a
/// core.
class EmulatedExecutor final : public Executor {
 public:
  explicit EmulatedExecutor(const Kernels& kernels) : kernels_(kernels) {}

  void copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) override {
    if (bytes == 0) return;
    std::byte* const to_pages = space_.translate(to);
    const std::byte* const from_pages = space_.translate(from);
    if (to_pages == nullptr && from_pages == nullptr) {
      fail(XFER_INTERNAL_ERROR, "a device was asked to copy from host memory to host memory");
    }
    Work& work = append();
    work.kind = Work::kCopy;
    work.sources.push_back({from_pages != nullptr ? from_pages : from});
    work.job = {{}, {}, 0, bytes, to_pages != nullptr ? to_pages : to, stores};
    ++queued_;
  }

  void reduce(const ReduceJob& job) override {
    if (job.count == 0) return;
    Work& work = append();
    work.kind = Work::kReduce;
    for (const Source& source : job.sources) {
      work.sources.push_back({operand(source.elements), job.reduction.input.is_quantized()
                                                            ? operand(source.scales)
                                                            : nullptr});
    }
    work.job = job;
    work.job.output = operand(job.output);
    if (job.partial != nullptr) work.job.partial = operand(job.partial);
    ++queued_;
  }

  void encode(const EncodeJob& job) override {
    if (job.count == 0) return;
    Work& work = append();
    work.kind = Work::kEncode;
    work.encoding = translated(job);
    ++queued_;
  }

  void encode_rows(const RowEncodeJob& job) override {
    Work& work = append();
    work.kind = Work::kEncodeRows;
    work.encoding = translated(job.origin);
    work.encoded_rows.assign(job.rows.begin(), job.rows.end());
    ++queued_;
  }

  void sum_rows(const RowSumJob& job) override {
    if (job.sources.size() > RowSumJob::kMaxSourcesOnDevice)
      fail(XFER_INTERNAL_ERROR, "a device kernel was given {} arrays of rows", job.sources.size());
    Work& work = append();
    work.kind = Work::kSumRows;
    work.summing = job;
    work.summing.output = operand(job.output);
    if (job.weights != nullptr) work.summing.weights = operand(job.weights);
    work.row_sources.clear();
    for (const std::byte* const source : job.sources) work.row_sources.push_back(operand(source));
    work.terms.assign(job.terms.begin(), job.terms.end());
    work.sums.assign(job.sums.begin(), job.sums.end());
    ++queued_;
  }

  void copy_strided(const StridedJob& job) override {
    if (job.run == 0 || job.rows.empty()) return;
    Work& work = append();
    work.kind = Work::kStrided;
    work.strided = job;
    work.strided.to = operand(job.to);
    work.strided.from = operand(job.from);
    work.axes.assign(job.axes.begin(), job.axes.end());
    work.rows.assign(job.rows.begin(), job.rows.end());
    ++queued_;
  }

  void fill(std::byte* to, size_t bytes, std::byte value) override {
    if (bytes == 0) return;
    Work& work = append();
    work.kind = Work::kFill;
    work.job.output = operand(to);
    work.job.count = bytes;
    work.value = value;
    ++queued_;
  }

  Event record() override { return finished_ + (queued_ - next_); }

  bool reached(Event event) override {
    if (finished_ < event) run_next();
    return finished_ >= event;
  }

  void synchronize() override {
    while (next_ < queued_) run_next();
  }

 private:
  struct Work {
    enum Kind : uint8_t { kCopy, kReduce, kEncode, kStrided, kEncodeRows, kSumRows, kFill };

    Kind kind = kCopy;
    ReduceJob job;  ///< A copy is of job.count bytes from the one source.
    std::byte value{};
    EncodeJob encoding;
    StridedJob strided;
    RowSumJob summing;
    std::vector<Source> sources;
    std::vector<StridedJob::Axis> axes;
    std::vector<StridedJob::Row> rows;
    std::vector<RowEncodeJob::Row> encoded_rows;
    std::vector<const std::byte*> row_sources;
    std::vector<RowSumJob::Term> terms;
    std::vector<RowSumJob::Sum> sums;
  };

  EncodeJob translated(EncodeJob job) {
    job.input = operand(job.input);
    for (std::byte** each : {&job.elements, &job.scales, &job.residual}) {
      if (*each != nullptr) *each = operand(*each);
    }
    return job;
  }

  std::byte* operand(const std::byte* address) {
    std::byte* const pages = space_.translate(address);
    if (pages == nullptr) fail(XFER_INTERNAL_ERROR, "a device kernel was given host memory");
    return pages;
  }

  /// Reuses entries, so that a steady load allocates nothing. The queue is bounded, as a GPU's is.
  Work& append() {
    constexpr size_t kQueueLength = 1024;
    if (queued_ == kQueueLength) synchronize();
    if (next_ == queued_) next_ = queued_ = 0;
    if (queued_ == queue_.size()) queue_.emplace_back();
    queue_[queued_].sources.clear();
    return queue_[queued_];
  }

  void run_next() {
    Work& work = queue_[next_++];
    ++finished_;
    work.job.sources = work.sources;
    work.strided.axes = work.axes;
    work.strided.rows = work.rows;
    work.summing.sources = work.row_sources;
    work.summing.terms = work.terms;
    work.summing.sums = work.sums;
    switch (work.kind) {
      case Work::kCopy:
        kernels_.copy(work.job.output, work.sources[0].elements, work.job.count, work.job.stores);
        break;
      case Work::kReduce: kernels_.reduce(work.job); break;
      case Work::kEncode: kernels_.encode(work.encoding); break;
      case Work::kStrided: run_strided(kernels_, work.strided); break;
      case Work::kEncodeRows: kernels_.encode_rows({work.encoding, work.encoded_rows}); break;
      case Work::kSumRows: kernels_.sum_rows(work.summing); break;
      case Work::kFill: std::fill_n(work.job.output, work.job.count, work.value); break;
    }
  }

  Kernels kernels_;
  AddressSpace& space_ = AddressSpace::get();
  std::vector<Work> queue_;
  size_t next_ = 0;
  size_t queued_ = 0;
  Event finished_ = 0;
};

}  // namespace

uint64_t EmulatedDevice::free_bytes() const { return free_memory(); }

std::unique_ptr<Memory> EmulatedDevice::reserve(size_t bytes) const {
  return EmulatedMemory::make(SharedFile(bytes), id_);
}

std::unique_ptr<Memory> EmulatedDevice::open(int handle, size_t bytes, Access access) const {
  return EmulatedMemory::make(SharedFile(handle, bytes, access), id_);
}

std::unique_ptr<Executor> EmulatedDevice::make_executor(const Kernels& kernels) const {
  return std::make_unique<EmulatedExecutor>(kernels);
}

}  // namespace xfer::impl
