#include <fmt/core.h>

#include <numeric>
#include <random>
#include <vector>

#include "device/device.h"
#include "timing.h"

namespace xfer::bench {
namespace {

using namespace impl;

constexpr size_t kMostSources = 8;

class KernelBenchmark {
 public:
  explicit KernelBenchmark(size_t count)
      : count_(count),
        batch_(count >= 16 * kMiB ? 10 : 1),
        executor_(device_.make_executor(Kernels())) {
    std::mt19937 random(1);  // NOLINT(*-random-generator-seed): runs should be alike.
    std::normal_distribution<float> normal;
    std::vector<float> values(std::min(count, kMiB + 1));
    for (float& value : values) value = normal(random);
    for (size_t done = 0; done < count; done += values.size()) {
      executor_->copy(floats_ + (4 * done), reinterpret_cast<const std::byte*>(values.data()),
                      4 * std::min(values.size(), count - done), Stores::kCached);
    }
    executor_->synchronize();
    fmt::print("# {}: {} elements; GB/s counts what is read and what is written\n", device_.name(),
               count);
    copy_speed_ = gb_per_second(
        8 * count, time([&] { executor_->copy(output_, floats_, 4 * count, Stores::kCached); }));
    show("device-to-device copy", 8 * count, 8 * static_cast<double>(count) / copy_speed_ / 1e9);
  }

  void fused(const NamedFormat& named) {
    const Encoding format = Encoding::quantized(named.format);
    std::vector<Source> sources;
    for (size_t i = 0; i < kMostSources; ++i) {
      EncodeJob job = encoding(format, i);
      job.how.is_stochastic = true;  // So that the sources differ.
      job.key = random_key(1, i);
      executor_->encode(job);
      sources.push_back({job.elements, job.scales});
    }
    for (const size_t terms : {size_t{2}, kMostSources}) {
      for (const xfer_dtype type : {XFER_FP32, XFER_BF16}) {
        const ReduceJob job{
            {format, type, XFER_SUM}, std::span(sources).first(terms), 0, count_, output_};
        const std::string what =
            fmt::format("sum of {} {} to {}", terms, named.name, name_of(type));
        const size_t bytes = (terms * format.bytes(count_)) + bytes_of(type, count_);
        const double seconds = time([&] { executor_->reduce(job); });
        show(what, bytes, seconds);
        fused_shares_.emplace_back(100 * gb_per_second(bytes, seconds) / copy_speed_, what);
      }
    }
  }

  void plain(xfer_dtype type) {
    const size_t bytes = 2 * count_;
    const std::array<Source, 2> sources = {{{floats_}, {floats_ + bytes}}};
    const ReduceJob job{
        {Encoding::plain(type), type, XFER_SUM}, sources, 0, bytes / bytes_of(type, 1), output_};
    show(fmt::format("sum of 2 {}", name_of(type)), 3 * bytes,
         time([&] { executor_->reduce(job); }));
  }

  void encode(std::string_view name, bool rotates, bool feeds_back) {
    EncodeJob job = encoding(Encoding::quantized(parse_format(name).format), 0);
    job.how.rotates = rotates;
    job.residual = feeds_back ? output_ : nullptr;
    executor_->fill(output_, 4 * count_, {});
    show(fmt::format("fp32 to {}{}", describe(job.how), feeds_back ? ", fed back" : ""),
         job.how.format.bytes(count_) + ((feeds_back ? 12 : 4) * count_),
         time([&] { executor_->encode(job); }));
  }

  void strided() {
    constexpr int64_t kRow = 16 * kKiB;
    const uint64_t rows = 4 * count_ / kRow;
    const StridedJob::Axis axis{rows, kRow / 2, kRow};
    const StridedJob::Row origin;
    show("half of each 16 KiB row", 4 * count_, time([&] {
           executor_->copy_strided({output_, floats_, kRow / 2, {&axis, 1}, {&origin, 1}});
         }));
    std::vector<StridedJob::Row> table(rows);
    for (int64_t i = 0; i < std::ssize(table); ++i) {
      table[i] = {(i * 7919 % std::ssize(table)) * kRow, i * kRow};
    }
    show("index_put of 16 KiB rows, added", 12 * count_,
         time([&] { executor_->copy_strided({output_, floats_, kRow, {}, table, XFER_FP32}); }));
  }

  void summarize() {
    std::ranges::sort(fused_shares_);
    fmt::print(
        "\nSummary: the fused kernel has {:.0f}% of the copy's bandwidth in the median, and "
        "{:.0f}% "
        "at least ({})\n",
        fused_shares_[fused_shares_.size() / 2].first, fused_shares_.front().first,
        fused_shares_.front().second);
  }

 private:
  std::byte* allocate(size_t bytes) {
    memories_.push_back(device_.reserve(bytes));
    memories_.back()->commit(0, bytes);
    return memories_.back()->base();
  }

  EncodeJob encoding(const Encoding& format, size_t source) const {
    std::byte* const elements = codes_ + (source * (count_ + (count_ / 8)));
    return {{format}, XFER_FP32, floats_, count_, elements, elements + count_};
  }

  double time(const std::function<void()>& work) {
    return seconds_for(batch_, work, [&] { executor_->synchronize(); });
  }

  void show(std::string_view what, size_t bytes, double seconds) const {
    const double speed = gb_per_second(bytes, seconds);
    fmt::print("{:<36} {:9.1f} us {:8.1f} GB/s {:5.0f}% of the copy\n", what, seconds * 1e6, speed,
               100 * speed / copy_speed_);
  }

  const Device& device_ = find_device(0);
  size_t count_;
  int batch_;
  std::vector<std::unique_ptr<Memory>> memories_;
  std::byte* floats_ = allocate(4 * count_);
  std::byte* output_ = allocate(4 * count_);
  std::byte* codes_ = allocate(kMostSources * (count_ + (count_ / 8)));
  std::unique_ptr<Executor> executor_;
  double copy_speed_ = 0;
  std::vector<std::pair<double, std::string>> fused_shares_;  ///< In percent, with their names.
};

}  // namespace

void time_kernels(size_t count) {
  KernelBenchmark times(count);
  for (const NamedFormat& format : kNamedFormats) times.fused(format);
  for (const xfer_dtype type : {XFER_FP32, XFER_BF16, XFER_INT32}) times.plain(type);
  for (const char* const name : {"int8", "hif8", "mxfp8", "mxfp4", "nvfp4"})
    times.encode(name, false, false);
  times.encode("int8", false, true);
  times.encode("mxfp4", true, false);
  times.encode("mxfp4", true, true);
  times.strided();
  times.summarize();
}

}  // namespace xfer::bench
