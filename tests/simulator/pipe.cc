#include "simulator/pipe.h"

#include <algorithm>

namespace xfer::test {

using namespace impl;

class PipeEnd::AsConnection final : public Connection {
 public:
  explicit AsConnection(PipeEnd& end) : end_(end) {}

  TransportKind kind() const override { return TransportKind::kTcp; }
  IoResult write(Pieces pieces) override { return end_.write(pieces); }
  IoResult read(Pieces pieces) override { return end_.read(pieces); }
  void wake_for(bool reading, bool writing) override { end_.wake_for(reading, writing); }
  bool has_input() override { return end_.has_ended_ || !end_.arrived_.empty(); }
  Completion flush() override { return end_.flush(); }

 private:
  PipeEnd& end_;
};

std::unique_ptr<Connection> PipeEnd::as_connection() {
  return std::make_unique<AsConnection>(*this);
}

Connection::Completion PipeEnd::flush() {
  if (const size_t taken = std::exchange(arrived_, {}).size(); taken > 0) {
    send([this, taken] { other_->room_ += taken; });
  }
  if (undelivered_ == 0) return Connection::Completion::kDone;
  return has_ended_ ? Connection::Completion::kFailed : Connection::Completion::kPending;
}

size_t PipeEnd::some_of(size_t bytes) {
  if (bytes == 0 || dice_.one_in(16)) return 0;
  return dice_.one_in(4) ? 1 + dice_.below(bytes) : bytes;
}

void PipeEnd::send(std::function<void()> arrival) {
  last_arrival_ = std::max(last_arrival_, scheduler_.now() + dice_.delay(latency_));
  scheduler_.at(last_arrival_, [this, arrival = std::move(arrival)] {
    if (other_->has_ended_ || other_->drops_input_) return;
    arrival();
    other_->ring_if_asked();
  });
}

void PipeEnd::close(bool loses_data) {
  if (loses_data) last_arrival_ = {};
  send([this] { other_->has_ended_ = true; });
}

void PipeEnd::reset() {
  has_ended_ = true;
  other_->drop_input();
  ring_if_asked();
}

IoResult PipeEnd::write(Pieces pieces) {
  if (has_ended_) return {0, true};
  std::string bytes;
  for (const BufferView& piece : pieces) {
    bytes.append(reinterpret_cast<const char*>(piece.data),
                 std::min(piece.bytes, room_ - bytes.size()));
  }
  bytes.resize(some_of(bytes.size()));
  room_ -= bytes.size();
  undelivered_ += bytes.size();
  if (bytes.empty()) return {};
  send([this, bytes] {
    other_->arrived_ += bytes;
    undelivered_ -= bytes.size();
  });
  return {bytes.size()};
}

IoResult PipeEnd::read(Pieces pieces) {
  if (arrived_.empty()) return {0, has_ended_};
  const size_t most = some_of(arrived_.size());
  size_t taken = 0;
  for (const BufferView& piece : pieces) {
    taken += arrived_.copy(reinterpret_cast<char*>(piece.data), std::min(piece.bytes, most - taken),
                           taken);
  }
  arrived_.erase(0, taken);
  if (taken > 0) send([this, taken] { other_->room_ += taken; });
  return {taken};
}

void PipeEnd::wake_for(bool reading, bool writing) {
  wakes_reader_ = wakes_reader_ || reading;
  wakes_writer_ = wakes_writer_ || writing;
  ring_if_asked();
}

void PipeEnd::ring_if_asked() {
  if ((wakes_reader_ && (has_ended_ || !arrived_.empty())) ||
      (wakes_writer_ && (has_ended_ || room_ > 0))) {
    wakes_reader_ = wakes_writer_ = false;
    doorbell_.ring();
  }
}

}  // namespace xfer::test
