#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "device/host/host_device.h"
#include "trace/phase_timer.h"
#include "transport/channel/channel.h"
#include "transport/channel/staging_ring.h"

namespace xfer::impl {

/// One traffic class's channels to all peers, with the executors that fill and empty them. Only
/// this class needs to know what kind of memory a buffer is. One thread uses it at a time.
///
/// Host work is complete when a call returns. Device work is queued, and settle() or drain()
/// publishes or releases the messages that depend on it, in order. ring() wakes the peers.
class ChannelSet {
 public:
  struct Options {
    Kernels kernels;
    bool zero_copy_device_memory;
    size_t scratch_bytes;  ///< The most that one reduction fetches.
    size_t pooled_bytes;   ///< The size of the staging ring that comes from the pool.
    uint64_t count_from = 0;
    bool has_gpus = false;
    /// The longest message that is sent or read by cross-memory attach (CMA). 0 disables CMA.
    size_t max_cma = 0;
    HostCopy host_copy = HostCopy::kAuto;
    size_t uncached_bytes = 0;  ///< A buffer of this size does not stay in the cache.
  };

  /// Where a send copies the parts that it cannot send zero-copy.
  struct Staging {
    /// The caller's own ring, for a `window` that fits in it. Otherwise the pool's ring is used.
    StagingRing* ring;
    size_t window;
    bool may_stay_on_device = true;  ///< If so, device data always goes through the pool.
  };

  /// Whether peers may read a message's parts in place.
  struct ZeroCopy {
    enum When : uint8_t { kNever, kIfFaster, kIfPossible };

    When when = kNever;
    /// The length of the buffer that the message is a chunk of, or 0 if no length would pay.
    size_t buffer_bytes = 0;
    bool includes_scales = true;
  };

  enum class Sent : uint8_t {
    kNo,      ///< There is no credit for it yet.
    kCopied,  ///< The parts are free again.
    kZcopy,   ///< The parts must not change until the peers have released the message.
  };

  ChannelSet(Transport& transport, StagingPool& pool, int rank, int size, TrafficClass traffic,
             const Options& options);

  Channel& channel(int peer) {
    std::optional<Channel>& channel = channels_[peer];
    return channel ? *channel : open(peer);
  }
  /// Like channel(), but never connects. Null if the peer cannot have sent anything.
  Channel* channel_if_connected(int peer) {
    return channels_[peer] || transport_.is_connected(peer, traffic_) ? &channel(peer) : nullptr;
  }
  /// Safe to call from any thread.
  uint64_t bytes_sent_to(int peer) const {
    return bytes_sent_[peer].load(std::memory_order_relaxed);
  }
  /// The channels to peers that cannot map this rank's memory.
  std::span<Channel* const> streamed() const { return streamed_; }
  DoorbellRef doorbell() const { return doorbell_; }
  /// Accumulates the time spent in kernels and in waiting for a device.
  PhaseTimer& phase_timer() { return phase_timer_; }

  /// Sends one message to all of `peers`, or to none.
  Sent send(std::span<const int> peers, const MessageHeader& header, const Parts& parts,
            ZeroCopy zero_copy, const Staging& staging);

  /// Writes a payload into the memory that it is given.
  using Fill = std::function<void(const BufferView&, Stores)>;
  /// Sends one message of `spare.bytes` to all of `peers`, or to none. `fill` writes it straight
  /// into the staging if that is where `spare` is, and otherwise into `spare`. `is_copy` says that
  /// `fill` heeds the kind of stores.
  bool send_filled(std::span<const int> peers, const MessageHeader& header, const BufferView& spare,
                   const Staging& staging, bool is_copy, const Fill& fill);

  /// Whether `buffer` can be sent zero-copy to a peer that may copy it with a GPU.
  bool can_zero_copy_to_gpu(int peer, const BufferView& buffer) {
    return options_.has_gpus && channel(peer).stream_channel() == nullptr &&
           can_zero_copy({&peer, 1}, buffer, true);
  }

  /// Sends a header-only message. Returns false if the channel has no room.
  bool signal(Channel& channel, const MessageHeader& header);

  void copy(const BufferView& to, const BufferView& from, Stores stores);

  /// Runs `job` on `partial`, which may be empty, and `operands`. It runs where `output` lives, and
  /// first fetches what lives elsewhere.
  void reduce(ReduceJob job, const BufferView& partial, std::span<const Parts> operands,
              const BufferView& output);

  /// Passes `kernel` the executor of `where`, which must hold all its operands.
  template <class Kernel>
  void run_kernel(int where, Kernel kernel) {
    Executor& executor = executor_on(where);
    const PhaseTimer::Lap lap(phase_timer_, PhaseTimer::Work::kKernel);
    kernel(executor);
  }
  /// Like run_kernel(), for work that only moves data.
  Executor& copier_on(int where) { return where == XFER_HOST ? host() : device(where); }

  /// Copies an operand to the scratch on `device`, after the `used` bytes that the same kernel's
  /// other operands take there. Adds to `used`.
  std::byte* copy_to_scratch(const BufferView& operand, int device, size_t& used);

  /// Whether the channel's oldest message can be read. A message that must first be fetched may be
  /// placed directly in `destination`, in which case copy() has nothing left to do.
  bool fetch(Channel& channel, const BufferView& destination);

  /// Pops the channel's oldest message, and releases it once the work queued so far is done.
  void consume(Channel& channel);

  // For the straight paths: the memory is the host's, the peers are mapped, and no device has work.
  /// Whether send() would stage a message of `bytes` from a buffer of `buffer_bytes`.
  bool would_stage(size_t bytes, size_t buffer_bytes) const {
    return bytes < CopyTuner::kSmallestMessage || !tuner_.prefers_direct(buffer_bytes);
  }
  /// Copies a message into the peers' cells or into `ring`, and wakes the peers. Requires room in
  /// each channel. Returns false if `ring` has none yet.
  bool send_copied(std::span<const int> peers, const MessageHeader& header, const Parts& parts,
                   StagingRing& ring, size_t window) {
    if (parts[0].bytes + parts[1].bytes > Cell::kInlineBytes)
      return send_staged(peers, header, parts, ring, window);
    for (const int peer : peers) {
      Channel& to = channel(peer);
      to.send_inline(header, parts);
      to.ring_unfenced();
    }
    return true;
  }
  void copy_on_host(std::byte* to, const std::byte* from, size_t bytes,
                    Stores stores = Stores::kCached) {
    bytes <= Cell::kInlineBytes ? copy_short(to, from, bytes) : host_.copy(to, from, bytes, stores);
  }
  void reduce_on_host(const ReduceJob& job) {
    const PhaseTimer::Lap lap(phase_timer_, PhaseTimer::Work::kKernel);
    host_.reduce(job);
  }

  /// Returns `bytes` for partial results, until give_back().
  BufferView partials(int device, size_t bytes);

  /// Takes for good what calls on device `id` may need, apart from partials(), so that they
  /// allocate nothing there.
  void prepare(int id);
  /// Likewise for partials() of up to `bytes`, which only grows. Any thread may call it.
  void reserve_partials(int device, size_t bytes);

  /// Advances the messages that wait in stream channels or for a copy. Returns whether any moved.
  bool flush() {
    const bool has_copied = !cma_sends_.empty() && copy_failed_cma();
    return (!streamed_.empty() && flush_streams()) || has_copied;
  }
  /// Whether the stream channels have no message pending. Until then they need the sent memory.
  bool is_flushed() const {
    return std::ranges::all_of(
        streamed_, [](Channel* each) { return each->is_released(each->last_reserved()); });
  }
  /// Call before sleeping. Makes the doorbell ring when a blocked stream channel can continue.
  void wake_on_progress() {
    for (const Channel* const each : streamed_) each->stream_channel()->wake_on_progress();
  }

  void settle();
  void drain();
  void ring();

  /// Returns what was taken from the pool. Requires drain(), and that no stream
  /// channel has a staged message left to send.
  void give_back() {
    scratch_.give_back();
    partials_.give_back();
    if (is_prepared_) return;
    host_staging_.give_back();
    device_staging_.give_back();
  }

  /// After a failure: waits for the device and the NIC, publishes nothing more, and gives
  /// everything back.
  void abandon();

 private:
  enum class Action : uint8_t { kPublish, kRelease, kReleaseZeroCopy };

  struct Deferred {
    Executor::Event event;
    Channel* channel;
    Action action;
  };

  struct Slot {
    StagingRing* ring = nullptr;  ///< Null if there is no room yet.
    std::byte* data = nullptr;
    size_t used = 0;  ///< How much of the ring is in use.
    bool stays_on_device = false;
  };

  Channel& open(int peer);
  bool flush_streams();
  bool copy_failed_cma();
  bool can_zero_copy(std::span<const int> peers, const BufferView& part, bool reads_host);
  bool can_use_cma(std::span<const int> peers, const Parts& parts);
  /// Sends zero-copy the parts that the peers can map, and stages the others. Mapped peers read
  /// host memory in place only with `reads_host`.
  Sent send_mapped(std::span<const int> peers, const MessageHeader& header, Parts parts,
                   ZeroCopy zero_copy, bool reads_host, const Staging& staging);
  bool send_staged(std::span<const int> peers, const MessageHeader& header, const Parts& parts,
                   StagingRing& ring, size_t window);
  /// Whether the CopyTuner applies: the parts are host memory, and the peers are mapped.
  bool is_tuned(std::span<const int> peers, const Parts& parts);
  uint64_t post(Channel& channel, const MessageHeader& header, const Parts& parts,
                Protocol protocol);
  /// Copies the parts whose `bytes` are not 0 into one staging slot. Returns the slot's ring, or
  /// null if there is no room yet.
  StagingRing* stage(Parts& parts, const std::array<size_t, kParts>& bytes,
                     std::span<const int> peers, const Staging& staging);
  /// The slot begins `skew` bytes into a cache line.
  Slot acquire_slot(size_t bytes, bool is_from_device, size_t skew, std::span<const int> peers,
                    const Staging& staging);
  /// `ring` holds some of the parts, unless it is null.
  void post_to_all(std::span<const int> peers, const MessageHeader& header, const Parts& parts,
                   Protocol protocol, StagingRing* ring, const Staging& staging);
  /// Null while a peer cannot be given the ring's memory.
  StagingRing* pooled_ring(size_t used, std::span<const int> peers);
  /// Returns the matching slot of the device staging buffer on `device`, if the peers or the
  /// network to them can read it. Otherwise returns `slot`.
  BufferView slot_for_device(const BufferView& slot, int device, size_t used,
                             std::span<const int> peers);
  HostExecutor& host();
  Executor& device(int id);
  /// The executor that runs a kernel on `where`.
  Executor& executor_on(int where);
  BufferView take_scratch(StagingPool::Lease& lease, int device, size_t capacity, size_t used);
  void after_work(Channel& channel, Action action);
  void act(Channel& channel, Action action);

  Transport& transport_;
  TrafficClass traffic_;
  Options options_;
  DoorbellRef doorbell_;
  std::vector<std::optional<Channel>> channels_;
  std::vector<Channel*> streamed_;  ///< The channels that have a StreamChannel.
  std::vector<std::pair<Channel*, uint64_t>> cma_sends_;  ///< Each channel's last CMA send.
  std::vector<std::atomic<uint64_t>> bytes_sent_;
  std::vector<Channel*> to_ring_;
  std::vector<uint8_t> will_ring_;  ///< By peer: whether it is in to_ring_.
  std::vector<Source> sources_;

  CopyTuner tuner_;
  std::optional<StagingRing> pooled_ring_;
  std::shared_ptr<StagingReaders> readers_;
  StagingPool::Lease host_staging_;
  /// On the first device whose memory the call stages. It mirrors the layout of `host_staging_`.
  StagingPool::Lease device_staging_;
  StagingPool::Lease scratch_;
  StagingPool::Lease partials_;
  bool is_prepared_ = false;
  std::unique_ptr<Memory> reserved_scratch_;
  std::mutex reserved_partials_mutex_;
  std::vector<std::unique_ptr<Memory>> reserved_partials_;  ///< A call may still use a smaller one.

  HostExecutor host_;
  int device_id_ = XFER_HOST;
  std::unique_ptr<Executor> device_;
  bool device_busy_ = false;
  bool device_writes_host_ = false;  ///< Device work is writing memory that host work may read.
  PhaseTimer::Work device_work_ = PhaseTimer::Work::kTransfer;
  std::vector<Deferred> deferred_;
  PhaseTimer phase_timer_;
};

}  // namespace xfer::impl
