// Times the CPU kernels on one core, on data that stays in its L2 cache. It then times a large
// encoding on one thread and on all.

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <random>

#include "core/clock.h"
#include "quant/kernels.h"

namespace {

using namespace xfer::impl;

constexpr size_t kCount = 1 << 15;
constexpr size_t kLargeCount = 1 << 24;
constexpr size_t kMostSources = 8;
constexpr int kRounds = 21;

struct alignas(kCacheLine) Line : std::array<std::byte, kCacheLine> {};

class Array {
 public:
  explicit Array(size_t bytes) : lines_(divide_up(bytes, kCacheLine)) {}
  std::byte* data() { return reinterpret_cast<std::byte*>(lines_.data()); }

 private:
  std::vector<Line> lines_;
};

/// Normally distributed values, and room for all that is made from them.
struct Arrays {
  explicit Arrays(size_t its_count) : count(its_count) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs are to be alike.
    std::normal_distribution<float> normal;
    std::generate_n(reinterpret_cast<float*>(floats.data()), count, [&] { return normal(random); });
    const Source source{floats.data()};
    Kernels().reduce(
        {{Encoding::plain(XFER_FP32), XFER_BF16, XFER_SUM}, {&source, 1}, 0, count, halves.data()});
  }

  EncodeJob encoding(const Compression& how, xfer_dtype type = XFER_FP32, bool feeds_back = false) {
    EncodeJob job{how,   type,         (type == XFER_FP32 ? floats : halves).data(),
                  count, codes.data(), codes.data() + count,
                  type};
    if (feeds_back) job.residual = output.data();
    return job;
  }

  size_t count;
  Array floats{4 * count}, halves{2 * count}, output{4 * count}, codes{2 * count};
};

struct Case {
  std::function<void()> run;
  size_t elements;
};

/// Prints each case's G elements/s, from rounds that interleave all cases.
void print_table(std::string_view title, std::span<const char* const> columns,
                 std::span<const std::string> rows, std::span<const Case> cases) {
  std::vector<std::vector<double>> rates(cases.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < cases.size(); ++i) {
      const size_t calls = divide_up(100 * kCount, cases[i].elements);
      cases[i].run();
      const Time start = Clock::now();
      for (size_t call = 0; call < calls; ++call) cases[i].run();
      rates[i].push_back(static_cast<double>(cases[i].elements * calls) /
                         to_seconds(Clock::now() - start) / 1e9);
    }
  }
  fmt::print("{:22}", fmt::format("# {}", title));
  for (const char* const column : columns) fmt::print("{:>12}", column);
  for (size_t i = 0; i < cases.size(); ++i) {
    if (i % columns.size() == 0) fmt::print("\n{:22}", rows[i / columns.size()]);
    std::ranges::sort(rates[i]);
    fmt::print("{:12.2f}", rates[i][kRounds / 2]);
  }
  fmt::print("\n\n");
}

/// A row for each format at each level, without the portable one unless it is alone.
template <class AddCases>
void print_formats(std::string_view title, std::span<const char* const> columns,
                   AddCases add_cases) {
  std::vector<Simd> levels = Kernels::supported();
  if (levels.size() > 1) levels.pop_back();
  std::vector<std::string> rows;
  std::vector<Case> cases;
  for (const Simd level : levels) {
    for (const auto& [name, format] : kNamedFormats) {
      rows.push_back(fmt::format("{} {}", name, name_of(level)));
      add_cases(Kernels(level), Encoding::quantized(format), cases);
    }
  }
  print_table(title, columns, rows, cases);
}

void print_encoders() {
  Arrays arrays(kCount);
  print_formats(
      "encoding", std::array{"fp32", "bf16", "stochastic", "rotated", "residual"},
      [&](const Kernels& kernels, const Encoding& format, std::vector<Case>& cases) {
        for (const EncodeJob& job :
             {arrays.encoding({format}), arrays.encoding({format}, XFER_BF16),
              arrays.encoding({format, true}), arrays.encoding({format, false, false, true}),
              arrays.encoding({format}, XFER_FP32, true)}) {
          cases.push_back({[=] { kernels.encode(job); }, kCount});
        }
      });
}

/// The rates count the elements of all sources.
void print_reductions() {
  struct Variant {
    size_t sources;
    xfer_op op = XFER_SUM;
    xfer_dtype output = XFER_FP32;
  };
  Arrays arrays(kCount);
  std::vector<Array> codes;
  print_formats("reduction",
                std::array{"decode", "sum of 2", "max", "min", "to bf16", "sum of 4", "sum of 8"},
                [&](const Kernels& kernels, const Encoding& format, std::vector<Case>& cases) {
                  std::vector<Source> sources;
                  for (EncodeJob job = arrays.encoding({format, true});
                       sources.size() < kMostSources; ++job.key) {
                    job.elements = codes.emplace_back(format.element_bytes(kCount)).data();
                    job.scales = codes.emplace_back(format.scale_bytes(kCount)).data();
                    kernels.encode(job);
                    sources.push_back({job.elements, job.scales});
                  }
                  for (const Variant& variant : {Variant{1},
                                                 {2},
                                                 {2, XFER_MAX},
                                                 {2, XFER_MIN},
                                                 {2, XFER_SUM, XFER_BF16},
                                                 {4},
                                                 {kMostSources}}) {
                    cases.push_back({[=, output = arrays.output.data()] {
                                       kernels.reduce({{format, variant.output, variant.op},
                                                       std::span(sources).first(variant.sources),
                                                       0,
                                                       kCount,
                                                       output});
                                     },
                                     variant.sources * kCount});
                  }
                });
}

void print_threads() {
  Arrays arrays(kLargeCount);
  const Encoding format = Encoding::quantized(kNamedFormats.front().format);
  std::vector<std::string> rows;
  std::vector<Case> cases;
  for (const Kernels& kernels : {Kernels(process_settings().simd), Kernels(process_settings())}) {
    rows.push_back(fmt::format("threads: {}", kernels.threads()));
    for (const bool feeds_back : {false, true}) {
      cases.push_back(
          {[=, job = arrays.encoding({format}, XFER_FP32, feeds_back)] { kernels.encode(job); },
           kLargeCount});
    }
    cases.push_back({[=, &arrays] {
                       kernels.copy(arrays.output.data(), arrays.floats.data(), 4 * kLargeCount,
                                    Stores::kStreaming);
                     },
                     kLargeCount});
  }
  print_table("16 Mi to int8", std::array{"fp32", "residual", "fp32 copy"}, rows, cases);
}

}  // namespace

int main() {
  try {
    fmt::print("# G elements/s, the median of {} interleaved rounds\n\n", kRounds);
    print_encoders();
    print_reductions();
    print_threads();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "xfer-bench-codecs: %s\n", error.what());
    return 1;
  }
}
