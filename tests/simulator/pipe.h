#pragma once

#include <string>

#include "simulator/scheduler.h"
#include "transport/connection.h"

namespace xfer::test {

/// One end of a simulated stream between two ranks. It has a small buffer, makes partial reads and
/// writes, sometimes moves nothing, and rings the doorbell only after wake_for().
class PipeEnd {
 public:
  PipeEnd(Scheduler& scheduler, Dice& dice, Duration latency, impl::Doorbell& doorbell)
      : scheduler_(scheduler),
        dice_(dice),
        latency_(latency),
        doorbell_(doorbell),
        room_(size_t{512} << dice.below(8)) {}

  void join(PipeEnd& other) { other_ = &other; }
  /// Ends the stream after the data already written, which `loses_data` allows to be lost.
  void close(bool loses_data);
  /// From now on nothing arrives at this end: no data, acknowledgements or end of stream.
  void drop_input() { drops_input_ = true; }
  /// Ends the stream at this end only.
  void reset();

  /// The connection does not keep this end alive.
  std::unique_ptr<impl::Connection> as_connection();

 private:
  class AsConnection;

  impl::IoResult write(impl::Pieces pieces);
  impl::IoResult read(impl::Pieces pieces);
  void wake_for(bool reading, bool writing);
  impl::Connection::Completion flush();
  size_t some_of(size_t bytes);
  void send(std::function<void()> arrival);
  void ring_if_asked();

  Scheduler& scheduler_;
  Dice& dice_;
  Duration latency_;
  impl::Doorbell& doorbell_;
  PipeEnd* other_ = nullptr;
  size_t room_;
  Time last_arrival_;
  std::string arrived_;
  size_t undelivered_ = 0;
  bool has_ended_ = false;
  bool drops_input_ = false;
  bool wakes_reader_ = false;
  bool wakes_writer_ = false;
};

}  // namespace xfer::test
