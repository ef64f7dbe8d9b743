#include "simulator/pipe.h"

#include <algorithm>

namespace xfer::test {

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

PipeEnd::Result PipeEnd::write(std::span<const iovec> pieces) {
  if (has_ended_) return {0, true};
  std::string bytes;
  for (const iovec& piece : pieces) {
    bytes.append(static_cast<const char*>(piece.iov_base),
                 std::min(piece.iov_len, room_ - bytes.size()));
  }
  bytes.resize(some_of(bytes.size()));
  room_ -= bytes.size();
  if (!bytes.empty()) send([this, bytes] { other_->arrived_ += bytes; });
  return {bytes.size()};
}

PipeEnd::Result PipeEnd::read(std::span<const iovec> pieces) {
  if (arrived_.empty()) return {0, has_ended_};
  const size_t most = some_of(arrived_.size());
  size_t taken = 0;
  for (const iovec& piece : pieces) {
    taken += arrived_.copy(static_cast<char*>(piece.iov_base),
                           std::min(piece.iov_len, most - taken), taken);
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
