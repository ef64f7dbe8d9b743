#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "comm/calls/collective_queue.h"
#include "comm/calls/transfer_queue.h"
#include "comm/setup.h"
#include "comm/streams/stream_calls.h"
#include "core/os/fork.h"
#include "device/stream.h"
#include "membership/error_state.h"

namespace xfer::impl {

/// One rank's communicator. It owns the transport, the error state and the two queues, and passes
/// each call to its queue: at once, through a stream, or as a posted request. Calls on asynchronous
/// streams go to its StreamCalls. Thread-safe.
class Communicator {
 public:
  using Origin = CommunicatorOrigin;
  using Setup = CommunicatorSetup;
  using MakeTransport = std::function<std::unique_ptr<Transport>(Transport::Listener&)>;

  Communicator(const Setup& setup, const MakeTransport& make_transport);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Waits for the calls that are queued or posted, and for what they sent to leave this host.
  /// Posted receives that have no message by then are cancelled.
  ~Communicator();

  const Setup& setup() const { return setup_; }
  const Topology& ranks() const { return setup_.ranks; }
  int rank() const { return ranks().rank(); }
  int size() const { return ranks().size(); }
  int device() const { return setup_.device; }
  /// An identifier that is the same on all ranks, and is not secret.
  std::string id() const;
  /// No other communicator of this process has it.
  uint64_t serial() const { return serial_; }
  /// Null unless its calls are traced.
  std::shared_ptr<TraceWriter> trace() const { return tracer_ ? tracer_->trace() : nullptr; }
  const ForkGuard& fork_guard() const { return fork_guard_; }
  const Error* failure() const {
    poll_streams();
    return errors_.failure_or_death();
  }
  TransportKind path_to(int peer) const { return transport_->path_to(peer); }
  uint64_t bytes_sent_to(int peer) const {
    return collectives_.driver().bytes_sent_to(peer) + transfers_.bytes_sent_to(peer) +
           stream_calls_->bytes_sent_to(peer);
  }

  Duration timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Duration timeout) { timeout_ = timeout; }

  uint64_t last_completed_call() const { return errors_.peer_table().state_of(rank()).completed; }

  // For recovery and status reports, which run concurrently with calls.
  ErrorState& errors() { return errors_; }
  Transport& transport() { return *transport_; }
  uint64_t aborts() const { return aborts_; }

  /// With a null stream these return when done.
  void collective(const Call& call, Stream* stream);
  void transfer(std::string_view name, std::span<SendRecvRequest> batch, Stream* stream);

  std::shared_ptr<Request> post(const Call& call);
  std::shared_ptr<Request> post(std::string_view name, std::span<const SendRecvRequest> batch);
  CollectiveQueue& collectives() { return collectives_; }
  TransferQueue& transfers() { return transfers_; }
  StreamCalls& stream_calls() { return *stream_calls_; }

  /// Records a collective with invalid arguments as rejected. It still uses up a call number.
  void reject_collective(const Error& reason) {
    collectives_.reject(reason);
    stream_calls_->note_rejection();
  }
  /// Fails the communicator because a transfer had invalid arguments.
  void reject_transfer(const Error& reason) { errors_.raise(reason); }

  void abort();

 private:
  /// Waits for the work on a wrapped stream or, if `stream` is null, on the device's default
  /// stream.
  void wait_for_native_stream(Stream* stream, int device, TrafficClass traffic);
  void wait_for_native(Stream* stream, const auto& devices, TrafficClass traffic);
  NativeWork native_work_on(const auto& devices);
  void enqueue(Stream& stream, std::function<void()> task);
  /// Makes a failure that a stream has met the communicator's, without waiting for the watchdog.
  void poll_streams() const {
    if (errors_.calls_on_streams() > 0) [[unlikely]] {
      stream_calls_->poll_if_failed();
    }
  }
  static uint64_t take_serial();
  void finish_posted();
  CallContext call_context() { return {setup_, errors_, *transport_, tracer_, timeout_}; }

  ForkGuard fork_guard_;
  uint64_t serial_ = take_serial();
  Setup setup_;
  ErrorState errors_;
  std::unique_ptr<Transport> transport_;
  std::atomic<uint64_t> aborts_{0};
  std::atomic<Duration> timeout_{setup_.settings.timeout};
  std::optional<Tracer> tracer_;
  CollectiveQueue collectives_;
  TransferQueue transfers_;
  std::shared_ptr<StreamCalls> stream_calls_ = std::make_shared<StreamCalls>(*this);

  std::mutex enqueue_mutex_;  ///< Keeps tickets in the order in which streams queue them.
  std::mutex queued_mutex_;
  std::condition_variable none_queued_;
  size_t queued_ = 0;
};

}  // namespace xfer::impl
