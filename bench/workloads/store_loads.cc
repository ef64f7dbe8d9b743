#include <fmt/core.h>

#include <random>
#include <xfer/store.hpp>

#include "command/round_timer.h"
#include "core/crypto.h"
#include "core/sizes.h"
#include "reports/table.h"
#include "store/protocol.h"
#include "workloads/one_sided.h"

namespace xfer::bench {
namespace {

using impl::kKiB;

// One block of a KV cache: two pieces for each layer.
constexpr size_t kLayers = 61;
constexpr size_t kLongPiece = 128 * kKiB;
constexpr size_t kShortPiece = 16 * kKiB;
constexpr size_t kLayerBytes = kLongPiece + kShortPiece;
constexpr size_t kBlockBytes = kLayers * kLayerBytes;
/// An upper bound on the store's overhead for each object.
constexpr size_t kOverhead = 128;

Store join_store(const OneSidedContext& context, uint64_t segment_size) {
  Job& job = context.job;
  Config config = context.config();
  StoreOptions options{.segment_size = segment_size};
  const std::string outside = context.outside_address();
  std::string address = impl::HostPort{outside.empty() ? "127.0.0.1" : outside, 0}.text();
  const auto section = context.file != nullptr ? context.file->mooncake : std::nullopt;
  if (section && !section->store_ip.empty()) {
    const int port = section->port_start ? *section->port_start + job.rank() : 0;
    options.listen = impl::HostPort{section->store_ip, static_cast<uint16_t>(port)}.text();
  }
  if (section && !section->grpc_url.empty()) {
    address = section->grpc_url;
  } else {
    config.set("token", job.gather(impl::random_name()).front());
  }

  std::unique_ptr<Store> store;
  if (job.rank() == 0) {
    try {
      StoreOptions serving = options;
      serving.serve = true;
      store = std::make_unique<Store>(address, serving, config);
      address = store->address();
    } catch (const Error& error) {
      // The file may name a directory server that is already running.
      if (!section || error.status() != XFER_SYSTEM_ERROR) throw;
    }
  }
  address = job.gather(address).front();
  if (!store) store = std::make_unique<Store>(address, options, config);
  job.barrier();
  return std::move(*store);
}

/// The store's workloads: KV-cache puts and gets, and key look-ups.
class StoreBenchmark {
 public:
  explicit StoreBenchmark(const OneSidedContext& context)
      : context_(context),
        job_(context.job),
        count_(context.options.timing.iterations.value_or(32)),
        run_(job_.gather(impl::random_name().substr(0, 8)).front()),
        store_(
            join_store(context, std::max(count_ * kLayers * (kLayerBytes + kOverhead),
                                         (context.options.keys / job_.size() + 1) * kOverhead))) {}

  /// In each round, each rank puts a key for each layer, and gets the next rank's.
  std::array<TransferResult, 2> run_layers(const Schema& schema) {
    Buffers buffers(context_, schema, kBlockBytes);
    const auto objects = [&](int rank, size_t round, BenchBuffer& storage) {
      std::vector<Object> listed;
      listed.reserve(kLayers);
      for (size_t layer = 0; layer < kLayers; ++layer) {
        listed.push_back({key(rank, (round * kLayers) + layer),
                          {span_of(storage.span().subspan(layer * kLayerBytes, kLayerBytes))}});
      }
      return listed;
    };
    Rounds rounds;
    for (size_t round = 0; round < count_; ++round) {
      run_round(objects(job_.rank(), round, buffers.input),
                objects(context_.next_rank(), round, buffers.output), buffers, rounds);
    }
    clear(count_ * kLayers);
    return rounds.results("layers", kBlockBytes, kLayers);
  }

  /// Each rank puts whole blocks at once, gathered from a cache that is laid out by layer.
  std::array<TransferResult, 2> run_blocks(const Schema& schema) {
    Buffers buffers(context_, schema, count_ * kBlockBytes);
    const auto objects = [&](int rank, BenchBuffer& storage) {
      std::vector<Object> listed;
      for (size_t block = 0; block < count_; ++block) {
        Object& object = listed.emplace_back(Object{key(rank, block)});
        for (size_t layer = 0; layer < kLayers; ++layer) {
          const auto longs = storage.span().subspan(layer * count_ * kLayerBytes);
          const auto shorts = longs.subspan(count_ * kLongPiece);
          object.spans.push_back(span_of(longs.subspan(block * kLongPiece, kLongPiece)));
          object.spans.push_back(span_of(shorts.subspan(block * kShortPiece, kShortPiece)));
        }
      }
      return listed;
    };
    Rounds rounds;
    for (int64_t round = 0; round < context_.options.timing.rounds; ++round) {
      run_round(objects(job_.rank(), buffers.input), objects(context_.next_rank(), buffers.output),
                buffers, rounds);
      clear(count_);
    }
    return rounds.results("blocks", count_ * kBlockBytes, count_ * kLayers * 2);
  }

  /// Fills the store up to `keys`, keeping what an earlier call put, and times look-ups.
  LookUpResult run_look_ups(uint64_t keys) {
    constexpr size_t kBatch = 1000;
    const uint64_t share = impl::divide_up(keys, job_.size());
    LookUpResult result{.keys = keys};
    std::vector<Object> batch;
    while (filled_ < share) {
      batch.clear();
      for (; batch.size() < kBatch && filled_ < share; ++filled_) {
        batch.push_back({key(job_.rank(), filled_), {span_of(std::span(&keys, 1))}});
      }
      store_.batch_put_from(batch);
    }
    std::mt19937_64 random(job_.rank() + keys);
    std::vector<double> alone;
    std::vector<double> together;
    for (int64_t round = 0; round < context_.options.timing.rounds; ++round) {
      const auto draw = [&] {
        batch.clear();
        while (batch.size() < kBatch)
          batch.push_back({key(context_.next_rank(), random() % share)});
      };
      draw();
      alone.push_back(time_everywhere(job_, context_.options.timing.average, [&] {
        for (const Object& object : batch) result.wrong += store_.exists(object.key) ? 0 : 1;
      }));
      draw();
      together.push_back(time_everywhere(job_, context_.options.timing.average,
                                         [&] { store_.batch_object_size(batch); }));
      result.wrong += kBatch - std::ranges::count(batch, sizeof keys, &Object::bytes);
    }
    result.alone = median(alone) / kBatch;
    result.in_batch = median(together) / kBatch;
    result.wrong = job_.sum(result.wrong);
    return result;
  }

 private:
  struct Buffers {
    Buffers(const OneSidedContext& context, const Schema& schema, size_t bytes)
        : input(bytes, context.placement(schema.input_on_device)),
          output(bytes, context.placement(schema.output_on_device)),
          from(bytes, {}),
          to(bytes, {}) {}

    BenchBuffer input;
    BenchBuffer output;
    // For the memcpy baseline.
    BenchBuffer from;
    BenchBuffer to;
  };

  struct Rounds {
    std::array<TransferResult, 2> results(const std::string& load, uint64_t bytes,
                                          uint64_t pieces) const {
      std::array<TransferResult, 2> both;
      both.fill({.path = "store", .bytes = bytes, .pieces = pieces});
      both[0].load = load + " put";
      both[1].load = load + " get";
      puts.fill_in(both[0]);
      gets.fill_in(both[1]);
      both[1].wrong = wrong;
      return both;
    }

    TimingPair puts;
    TimingPair gets;
    std::optional<uint64_t> wrong;
  };

  std::string key(int rank, size_t index) const {
    return fmt::format("{}/{}/{}", run_, rank, index);
  }

  static void require_done(const std::vector<Object>& objects) {
    for (const Object& object : objects) check(object.status);
  }

  void run_round(std::vector<Object> puts, std::vector<Object> gets, Buffers& buffers,
                 Rounds& rounds) {
    const uint64_t seed = ++rounds_run_ * job_.size();
    fill_bytes(buffers.from.span(), seed);
    buffers.to.poison();
    const double of_memcpy = time_everywhere(job_, context_.options.timing.average, [&] {
      copy_plainly(buffers.to.span(), buffers.from.span());
    });

    fill_bytes(buffers.input.span(), seed + job_.rank());
    rounds.puts.add(time_everywhere(job_, context_.options.timing.average,
                                    [&] { store_.batch_put_from(puts); }),
                    of_memcpy);
    require_done(puts);
    buffers.output.poison();
    rounds.gets.add(time_everywhere(job_, context_.options.timing.average,
                                    [&] { store_.batch_get_into(gets); }),
                    of_memcpy);
    require_done(gets);
    if (context_.options.checks == 0) return;
    rounds.wrong = rounds.wrong.value_or(0) +
                   job_.sum(count_wrong_bytes(buffers.output.span(), seed + context_.next_rank()));
  }

  void clear(size_t keys) {
    std::vector<Object> own;
    own.reserve(keys);
    for (size_t index = 0; index < keys; ++index) own.push_back({key(job_.rank(), index)});
    store_.batch_remove(own);
    require_done(own);
    job_.barrier();
  }

  const OneSidedContext& context_;
  Job& job_;
  size_t count_;
  std::string run_;  ///< A prefix that separates this run's keys from others in the store.
  Store store_;
  uint64_t rounds_run_ = 0;
  uint64_t filled_ = 0;
};

/// Times eviction. A store private to this process is filled with small objects, and a third of
/// them are read at random. One large put then displaces a third: 64 MiB for a million objects.
void run_eviction(const OneSidedContext& context) {
  constexpr size_t kSmall = 100;
  constexpr size_t kBatch = 1000;
  const uint64_t keys = context.options.keys;
  const uint64_t footprint = impl::store::footprint(kSmall);
  Store store("127.0.0.1:0", {.segment_size = keys * footprint, .serve = true}, context.config());
  std::array<std::byte, kSmall> small{};
  const auto in_batches = [&](uint64_t count, auto call, auto key_of) {
    for (uint64_t done = 0; done < count;) {
      std::vector<Object> batch;
      for (; batch.size() < kBatch && done < count; ++done) {
        batch.push_back({std::to_string(key_of(done)), {span_of(small)}});
      }
      call(batch);
      for (const Object& object : batch) check(object.status);
    }
  };
  in_batches(keys, [&](auto& batch) { store.batch_put_from(batch); }, std::identity());
  std::mt19937_64 random(keys);
  in_batches(
      keys / 3, [&](auto& batch) { store.batch_get_into(batch); },
      [&](uint64_t /*index*/) { return random() % keys; });

  const std::vector<std::byte> large(keys * 64 * impl::kMiB / 1'000'000);
  const impl::Time start = impl::Clock::now();
  store.put("large", large);
  const double seconds = impl::to_seconds(impl::Clock::now() - start);
  fmt::print(
      "#\n# a put of {} bytes among {} objects of {}: {:.3f} s, and {} evictions where {} are the "
      "least\n",
      large.size(), keys, kSmall, seconds, store.stats().evictions,
      impl::divide_up(impl::store::footprint(large.size()), footprint));
}

}  // namespace

void run_store(const OneSidedContext& context, CaseResults& report) {
  const bool prints = context.job.rank() == 0;
  StoreBenchmark benchmark(context);
  for (const Schema& schema : context.options.schemas) {
    if (prints) print_transfers_heading(report, schema);
    for (const auto load : {&StoreBenchmark::run_layers, &StoreBenchmark::run_blocks}) {
      for (TransferResult& result : (benchmark.*load)(schema)) {
        result.schema = schema.name;
        if (prints) print_transfer(report.options, result);
        report.transfers.push_back(std::move(result));
      }
    }
  }
  if (context.options.keys == 0) return;
  for (const uint64_t keys : {uint64_t{1000}, context.options.keys}) {
    report.look_ups.push_back(benchmark.run_look_ups(keys));
  }
  if (prints) {
    print_look_ups(report.look_ups);
    run_eviction(context);
  }
  context.job.barrier();
}

}  // namespace xfer::bench
