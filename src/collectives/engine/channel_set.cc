#include "collectives/engine/channel_set.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/log.h"

namespace xfer::impl {
namespace {

/// Below this size, staging costs less than the receiver's process_vm_readv call.
constexpr size_t kSmallestCma = 16 * kKiB;

BufferView whole_of(const Memory& memory) { return {memory.base(), memory.size(), &memory}; }

std::unique_ptr<Memory> make_committed(int device, size_t bytes) {
  std::unique_ptr<Memory> memory = find_device(device).reserve(bytes);
  memory->commit(0, bytes);
  memory->free_without_waiting();
  return memory;
}

}  // namespace

ChannelSet::ChannelSet(Transport& transport, StagingPool& pool, int rank, int size,
                       TrafficClass traffic, const Options& options)
    : transport_(transport),
      traffic_(traffic),
      options_(options),
      doorbell_(transport.doorbell(rank, traffic)),
      channels_(size),
      bytes_sent_(size),
      will_ring_(size),
      tuner_(options.host_copy, options.uncached_bytes),
      host_staging_(pool),
      device_staging_(pool),
      scratch_(pool),
      partials_(pool),
      host_(options.kernels) {
  to_ring_.reserve(size);
  sources_.reserve(size);
}

Channel& ChannelSet::open(int peer) {
  Channel& opened =
      channels_[peer].emplace(transport_, peer, traffic_, bytes_sent_[peer], options_.count_from);
  if (opened.stream_channel() != nullptr) streamed_.push_back(&opened);
  if (options_.max_cma > 0) opened.offer_cma(options_.max_cma);
  return opened;
}

bool ChannelSet::flush_streams() {
  bool moved = false;
  for (const Channel* const each : streamed_) {
    const uint64_t before = each->stream_channel()->sent();
    each->stream_channel()->flush();
    moved = moved || each->stream_channel()->sent() != before;
  }
  if (moved) doorbell_.ring();  // The message may be another thread's.
  return moved;
}

bool ChannelSet::copy_failed_cma() {
  std::erase_if(cma_sends_, [](const auto& sent) { return sent.first->is_released(sent.second); });
  return std::ranges::count_if(cma_sends_,
                               [](const auto& sent) { return sent.first->copy_failed_cma(); }) > 0;
}

bool ChannelSet::can_zero_copy(std::span<const int> peers, const BufferView& part,
                               bool reads_host) {
  const bool is_worthwhile = part.on_device() ? options_.zero_copy_device_memory : reads_host;
  return std::ranges::all_of(peers, [&](int peer) {
    Channel& to = channel(peer);
    return (is_worthwhile || to.stream_channel() != nullptr) && to.can_reach(part);
  });
}

bool ChannelSet::can_use_cma(std::span<const int> peers, const Parts& parts) {
  const size_t bytes = parts[0].bytes + parts[1].bytes;
  // Several readers share one staged copy, which they read faster than the kernel copies.
  return bytes >= kSmallestCma && bytes <= options_.max_cma && parts[0].memory == nullptr &&
         !parts[1].on_device() && peers.size() == 1 && channel(peers[0]).peer_supports_cma() &&
         tuner_.prefers_cma(channel(peers[0]).peer_reading_cost());
}

ChannelSet::Sent ChannelSet::send(std::span<const int> peers, const MessageHeader& header,
                                  const Parts& parts, ZeroCopy zero_copy, const Staging& staging) {
  for (const int peer : peers) {
    if (!channel(peer).has_room()) return Sent::kNo;
  }
  const size_t bytes = parts[0].bytes + parts[1].bytes;
  const bool on_host = !parts[0].on_device() && !parts[1].on_device();
  if (peers.empty() || bytes == 0 || (bytes <= Cell::kInlineBytes && on_host)) {
    host();  // Copying into the cell is host work too.
    for (const int peer : peers) post(channel(peer), header, parts, Protocol::kInline);
    return Sent::kCopied;
  }
  const bool reads_host =
      zero_copy.when == ZeroCopy::kIfPossible ||
      (zero_copy.when == ZeroCopy::kIfFaster && !would_stage(bytes, zero_copy.buffer_bytes));
  if (reads_host && zero_copy.includes_scales && can_use_cma(peers, parts)) {
    Channel& to = channel(peers[0]);
    std::erase_if(cma_sends_, [&](const auto& sent) { return sent.first == &to; });
    cma_sends_.emplace_back(&to, post(to, header, parts, Protocol::kCma));
    tuner_.note_direct();
    return Sent::kZcopy;
  }
  return send_mapped(peers, header, parts, zero_copy, reads_host, staging);
}

ChannelSet::Sent ChannelSet::send_mapped(std::span<const int> peers, const MessageHeader& header,
                                         Parts parts, ZeroCopy zero_copy, bool reads_host,
                                         const Staging& staging) {
  Protocol protocol = Protocol::kBcopy;
  std::array<size_t, kParts> staged{};
  for (size_t i = 0; i < kParts; ++i) {
    const bool may_zero_copy =
        zero_copy.when != ZeroCopy::kNever && (i == 0 || zero_copy.includes_scales);
    if (parts[i].bytes > 0 && may_zero_copy && can_zero_copy(peers, parts[i], reads_host)) {
      protocol = Protocol::kZcopy;
    } else {
      staged[i] = parts[i].bytes;
    }
  }
  const bool stages = staged[0] + staged[1] > 0;
  StagingRing* const ring = stages ? stage(parts, staged, peers, staging) : nullptr;
  if (stages && ring == nullptr) return Sent::kNo;
  if (reads_host && staged[0] == 0 && is_tuned(peers, parts)) tuner_.note_direct();

  post_to_all(peers, header, parts, protocol, ring, staging);
  if (stages) ring->prepare_next(staged[0] + staged[1]);
  return protocol == Protocol::kZcopy ? Sent::kZcopy : Sent::kCopied;
}

void ChannelSet::post_to_all(std::span<const int> peers, const MessageHeader& header,
                             const Parts& parts, Protocol protocol, StagingRing* ring,
                             const Staging& staging) {
  for (const int peer : peers) {
    Channel& to = channel(peer);
    const uint64_t number = post(to, header, parts, protocol);
    if (ring == nullptr) continue;
    ring->add_reader(to, number);
    if (ring != staging.ring && to.stream_channel() == nullptr) {
      readers_->add(peer, number, [&] { return to.as_reader(); });
    }
  }
}

bool ChannelSet::send_filled(std::span<const int> peers, const MessageHeader& header,
                             const BufferView& spare, const Staging& staging, bool is_copy,
                             const Fill& fill) {
  if (spare.bytes == 0) return send(peers, header, {}, {}, staging) != Sent::kNo;
  if (!std::ranges::all_of(peers, [&](int peer) { return channel(peer).has_room(); })) return false;
  const Slot slot = acquire_slot(spare.bytes, spare.on_device(), 0, peers, staging);
  if (slot.ring == nullptr) return false;
  BufferView payload{slot.data, spare.bytes, slot.ring->memory()};
  if (slot.stays_on_device) payload = slot_for_device(payload, spare.device(), slot.used, peers);
  if (payload.device() != spare.device()) {
    fill(spare, Stores::kCached);
    copier_on(spare.device()).copy(payload.data, spare.data, spare.bytes, Stores::kCached);
  } else if (is_copy && is_tuned(peers, {spare})) {
    tuner_.stage({payload.data, payload.bytes}, slot.used,
                 [&](Stores stores) { fill(payload, stores); });
  } else {
    fill(payload, Stores::kCached);
  }
  post_to_all(peers, header, {payload}, Protocol::kBcopy, slot.ring, staging);
  return true;
}

bool ChannelSet::send_staged(std::span<const int> peers, const MessageHeader& header,
                             const Parts& parts, StagingRing& ring, size_t window) {
  if (peers.empty()) return true;
  const auto& [elements, scales] = parts;
  const size_t bytes = elements.bytes + scales.bytes;
  std::byte* const slot = ring.acquire(bytes, peers.size(), window, tuner_.offset_in_slot(parts));
  if (slot == nullptr) return false;
  tuner_.stage({slot, bytes}, window, [&](Stores stores) {
    // The scales go first, so that fetching their lines overlaps the longer copy.
    copy_on_host(slot + parts[0].bytes, parts[1].data, parts[1].bytes, stores);
    copy_on_host(slot, parts[0].data, parts[0].bytes, stores);
  });
  const Parts staged = {BufferView{slot, elements.bytes, ring.memory()},
                        BufferView{slot + elements.bytes, scales.bytes, ring.memory()}};
  for (const int peer : peers) {
    Channel& to = channel(peer);
    ring.add_reader(to, to.send_staged(header, staged));
    to.ring_unfenced();
  }
  ring.prepare_next(bytes);
  return true;
}

bool ChannelSet::is_tuned(std::span<const int> peers, const Parts& parts) {
  return !parts[0].on_device() && !parts[1].on_device() &&
         std::ranges::all_of(peers,
                             [&](int peer) { return channel(peer).stream_channel() == nullptr; });
}

uint64_t ChannelSet::post(Channel& channel, const MessageHeader& header, const Parts& parts,
                          Protocol protocol) {
  const uint64_t number = channel.reserve(header, parts, protocol);
  after_work(channel, Action::kPublish);
  return number;
}

StagingRing* ChannelSet::pooled_ring(size_t used, std::span<const int> peers) {
  if (!pooled_ring_) {
    readers_ = std::make_shared<StagingReaders>(channels_.size());
    pooled_ring_.emplace(BufferView(), channels_.size() * SendQueue::kCells);
  }
  const BufferView memory = host_staging_.take(XFER_HOST, options_.pooled_bytes, used, readers_);
  pooled_ring_->move_to(memory);
  const bool is_shared =
      std::ranges::all_of(peers, [&](int peer) { return channel(peer).can_reach(memory); });
  return is_shared ? &*pooled_ring_ : nullptr;
}

ChannelSet::Slot ChannelSet::acquire_slot(size_t bytes, bool is_from_device, size_t skew,
                                          std::span<const int> peers, const Staging& staging) {
  const size_t used = std::min(std::max(staging.window, bytes), options_.pooled_bytes);
  const bool stays_on_device = staging.may_stay_on_device && is_from_device;
  StagingRing* const ring =
      staging.ring != nullptr && used <= staging.ring->capacity() && !stays_on_device
          ? staging.ring
          : pooled_ring(used, peers);
  if (ring == nullptr) return {};
  std::byte* const data = ring->acquire(bytes, peers.size(), staging.window, skew);
  if (data == nullptr) return {};
  for (const int peer : ring != staging.ring && !stays_on_device ? peers : std::span<const int>()) {
    if (StreamChannel* const stream = channel(peer).stream_channel())
      stream->register_memory(host_staging_.memory());
  }
  return {ring, data, used, stays_on_device};
}

StagingRing* ChannelSet::stage(Parts& parts, const std::array<size_t, kParts>& bytes,
                               std::span<const int> peers, const Staging& staging) {
  // The parts are contiguous, which saves a small message one cache line.
  const size_t total = bytes[0] + bytes[1];
  const bool is_between_cores = is_tuned(peers, parts);
  auto [ring, slot, used, stays_on_device] =
      acquire_slot(total, parts[0].on_device() || parts[1].on_device(),
                   is_between_cores ? tuner_.offset_in_slot(parts) : 0, peers, staging);
  if (ring == nullptr) return nullptr;

  const Parts sources = parts;
  const std::span<const std::byte> whole_slot(slot, total);
  for (size_t i = 0; i < kParts; slot += bytes[i++]) {
    if (bytes[i] == 0) continue;
    parts[i] = {slot, bytes[i], ring->memory()};
    if (sources[i].on_device() && stays_on_device)
      parts[i] = slot_for_device(parts[i], sources[i].device(), used, peers);
  }
  const auto copy_parts = [&](Stores stores) {
    for (size_t i = 0; i < kParts; ++i) {
      if (bytes[i] > 0)
        copier_on(sources[i].device()).copy(parts[i].data, sources[i].data, bytes[i], stores);
    }
  };
  is_between_cores ? tuner_.stage(whole_slot, used, copy_parts) : copy_parts(Stores::kCached);
  return ring;
}

BufferView ChannelSet::slot_for_device(const BufferView& slot, int device, size_t used,
                                       std::span<const int> peers) {
  const auto may_read = [&](int peer) {
    const StreamChannel* const stream_channel = channel(peer).stream_channel();
    return stream_channel == nullptr ||
           (stream_channel->has_rdma() && device_type() == DeviceType::kCuda);
  };
  if (!options_.zero_copy_device_memory || !std::ranges::all_of(peers, may_read)) return slot;
  if (device_staging_.is_held() && device_staging_.memory()->device() != device) return slot;
  const BufferView device_slot = device_staging_.take(device, options_.pooled_bytes, used, readers_)
                                     .slice(slot.data - slot.memory->base(), slot.bytes);
  const auto reads = [&](int peer) {
    Channel& to = channel(peer);
    if (to.stream_channel() != nullptr)
      to.stream_channel()->register_memory(device_staging_.memory());
    return to.can_reach(device_slot);
  };
  return std::ranges::all_of(peers, reads) ? device_slot : slot;
}

bool ChannelSet::signal(Channel& channel, const MessageHeader& header) {
  if (!channel.has_room()) return false;
  post(channel, header, {}, Protocol::kInline);
  return true;
}

void ChannelSet::copy(const BufferView& to, const BufferView& from, Stores stores) {
  if (from.bytes == 0 || from.data == to.data) return;
  if (to.on_device()) {
    device(to.device()).copy(to.data, from.data, from.bytes, stores);
  } else if (from.on_device()) {
    device(from.device()).copy(to.data, from.data, from.bytes, stores);
    device_writes_host_ = true;
  } else {
    host().copy(to.data, from.data, from.bytes, stores);
  }
}

void ChannelSet::reduce(ReduceJob job, const BufferView& partial, std::span<const Parts> operands,
                        const BufferView& output) {
  if (job.count == 0) return;
  size_t fetched = 0;
  const auto local = [&](const BufferView& part) {
    if (part.bytes == 0 || part.device() == output.device()) return part.data;
    return copy_to_scratch(part, output.device(), fetched);
  };
  sources_.clear();
  for (const Parts& operand : operands) sources_.push_back({local(operand[0]), local(operand[1])});
  job.sources = sources_;
  job.partial = local(partial);
  job.output = output.data;
  run_kernel(output.device(), [&](Executor& executor) { executor.reduce(job); });
}

std::byte* ChannelSet::copy_to_scratch(const BufferView& operand, int device, size_t& used) {
  const size_t offset = std::exchange(used, used + round_up(operand.bytes, kCacheLine));
  if (used > options_.scratch_bytes) fail(XFER_INTERNAL_ERROR, "a chunk outgrew the scratch");
  const BufferView copied = (reserved_scratch_ && reserved_scratch_->device() == device
                                 ? whole_of(*reserved_scratch_)
                                 : take_scratch(scratch_, device, options_.scratch_bytes, used))
                                .slice(offset, operand.bytes);
  copy(copied, operand, Stores::kCached);
  return copied.data;
}

bool ChannelSet::fetch(Channel& channel, const BufferView& destination) {
  if (!channel.must_fetch()) return true;
  if (!destination.on_device()) {
    host();  // Writing there is host work too.
    return channel.fetch(destination);
  }
  StreamChannel* const stream_channel = channel.stream_channel();
  if (stream_channel == nullptr || !options_.zero_copy_device_memory ||
      !stream_channel->moves_in_place(destination)) {
    return channel.fetch();
  }
  drain();  // Earlier work may still use the destination.
  return channel.fetch(destination);
}

void ChannelSet::consume(Channel& channel) {
  const bool is_zero_copy = channel.peek()->is_zero_copy;
  channel.pop();
  after_work(channel, is_zero_copy ? Action::kReleaseZeroCopy : Action::kRelease);
}

HostExecutor& ChannelSet::host() {
  if (device_writes_host_) drain();
  return host_;
}

Executor& ChannelSet::device(int id) {
  if (id != device_id_) {
    drain();
    device_ = find_device(id).make_executor(options_.kernels);
    device_id_ = id;
  }
  device_busy_ = true;
  return *device_;
}

Executor& ChannelSet::executor_on(int where) {
  if (where == XFER_HOST) return host();
  Executor& executor = device(where);
  device_work_ = PhaseTimer::Work::kKernel;
  return executor;
}

void ChannelSet::prepare(int id) {
  const size_t bytes = options_.pooled_bytes;
  pooled_ring(bytes, {});
  device(id).prepare({host_staging_.memory()->base(), bytes});
  drain();
  if (options_.zero_copy_device_memory && !device_staging_.is_held()) {
    device_staging_.take(id, bytes, bytes, readers_);
  }
  if (traffic_ == TrafficClass::kCollective) {
    reserved_scratch_ = make_committed(id, options_.scratch_bytes);
  }
  is_prepared_ = true;
}

void ChannelSet::reserve_partials(int device, size_t bytes) {
  // Not under the lock: the device may be waiting for a call that needs it.
  std::unique_ptr<Memory> memory = make_committed(device, bytes);
  const std::scoped_lock lock(reserved_partials_mutex_);
  reserved_partials_.push_back(std::move(memory));
}

BufferView ChannelSet::partials(int device, size_t bytes) {
  if (reserved_scratch_ && reserved_scratch_->device() == device) {
    const std::scoped_lock lock(reserved_partials_mutex_);
    return whole_of(*reserved_partials_.back());
  }
  // A few sizes serve all calls.
  return take_scratch(partials_, device, std::bit_ceil(bytes), bytes);
}

BufferView ChannelSet::take_scratch(StagingPool::Lease& lease, int device, size_t capacity,
                                    size_t used) {
  if (lease.is_held() && lease.memory()->device() != device) {
    drain();
    lease.give_back();
  }
  return lease.take(device, capacity, used);
}

void ChannelSet::after_work(Channel& channel, Action action) {
  if (device_busy_) {
    deferred_.push_back({device_->record(), &channel, action});
  } else {
    act(channel, action);
  }
}

void ChannelSet::act(Channel& channel, Action action) {
  const int peer = channel.peer();
  if (action == Action::kReleaseZeroCopy && !channel.is_zero_copy_valid())
    throw zero_copy_revoked(peer);
  if (action == Action::kPublish) {
    channel.publish();
  } else {
    channel.release();
  }
  if (std::exchange(will_ring_[peer], 1) == 0) to_ring_.push_back(&channel);
}

void ChannelSet::settle() {
  auto next = deferred_.begin();
  for (; next != deferred_.end() && device_->reached(next->event); ++next) {
    act(*next->channel, next->action);
  }
  deferred_.erase(deferred_.begin(), next);
}

void ChannelSet::drain() {
  if (!device_busy_) return;
  const PhaseTimer::Lap lap(phase_timer_, std::exchange(device_work_, PhaseTimer::Work::kTransfer));
  device_->synchronize();
  device_busy_ = device_writes_host_ = false;
  settle();
}

void ChannelSet::ring() {
  for (const Channel* const channel : to_ring_) {
    channel->ring_unfenced();
    will_ring_[channel->peer()] = 0;
  }
  to_ring_.clear();
}

void ChannelSet::abandon() {
  deferred_.clear();
  cma_sends_.clear();
  for (const Channel* const each : streamed_) each->stream_channel()->cancel();
  try {
    drain();
  } catch (const Error& error) {
    log(LogLevel::kInfo, "a device failed while a call was being ended: {}", error.what());
    device_busy_ = device_writes_host_ = false;
  }
  give_back();
}

}  // namespace xfer::impl
