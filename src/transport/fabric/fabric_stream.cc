#include "transport/fabric/fabric_stream.h"

#include <algorithm>
#include <cstring>

#include "core/log.h"

namespace xfer::impl {
namespace {

/// Walks a list of pieces.
class Cursor {
 public:
  explicit Cursor(std::span<const iovec> pieces) : pieces_(pieces) {}

  bool at_end() const { return pieces_.empty(); }

  /// Calls `copy(piece, done, length)` on up to `bytes` of the pieces, and returns how many.
  template <class Copy>
  size_t advance(size_t bytes, Copy copy) {
    size_t done = 0;
    while (!at_end() && done < bytes) {
      const size_t length = std::min(bytes - done, pieces_[0].iov_len - offset_);
      copy(static_cast<std::byte*>(pieces_[0].iov_base) + offset_, done, length);
      done += length;
      offset_ += length;
      if (offset_ == pieces_[0].iov_len) {
        pieces_ = pieces_.subspan(1);
        offset_ = 0;
      }
    }
    return done;
  }

 private:
  std::span<const iovec> pieces_;
  size_t offset_ = 0;
};

}  // namespace

FabricStream::FabricStream(FabricEndpoint& endpoint, DoorbellRef doorbell)
    : endpoint_(endpoint), doorbell_(doorbell) {
  for (Write& write : writes_) write.operation.client = this;
  const std::scoped_lock lock(endpoint.mutex());
  out_ = endpoint.add_region(kRing + kUnit, false);
  in_ = endpoint.add_region(kRing + kUnit, true);
  id_ = endpoint.add_client(*this);
}

wire::Ring FabricStream::ring() const {
  wire::Ring ring;
  ring.set_stream(id_);
  ring.set_address(in_.remote_address);
  ring.set_key(in_.key);
  return ring;
}

void FabricStream::connect(const std::string& peer_address, const wire::Ring& peer_ring) {
  const std::scoped_lock lock(endpoint_.mutex());
  target_ = {endpoint_.add_peer(peer_address), peer_ring.stream(), peer_ring.address(),
             peer_ring.key()};
}

size_t FabricStream::room() const {
  if (next_write_ - oldest_write_ == writes_.size()) return 0;
  const uint64_t in_flight =
      oldest_write_ == next_write_ ? written_ : writes_[oldest_write_ % writes_.size()].position;
  return std::min({std::min(credited_, in_flight) + kRing - written_, kRing - (written_ % kRing),
                   kMaxPacket, round_down(endpoint_.max_write(), kUnit)});
}

template <class Start>
bool FabricStream::track(const Start& start) {
  if (next_write_ - oldest_write_ == writes_.size()) return false;
  Write& write = writes_[next_write_ % writes_.size()];
  write.position = written_;
  try {
    if (start(write.operation)) {
      ++next_write_;
      return true;
    }
    endpoint_.need_retry(*this);
  } catch (const Error& error) {
    log(LogLevel::kInfo, "{}", error.what());
    broken_ = true;
  }
  return false;
}

bool FabricStream::post(size_t offset, size_t bytes, uint32_t signal) {
  return track([&](FabricEndpoint::Operation& operation) {
    return endpoint_.write(out_, offset, bytes, target_, signal, operation);
  });
}

// Writes a packet's length, and so many `bytes` of its payload.
bool FabricStream::announce(size_t offset, Length length, size_t bytes) {
  std::memcpy(out_.data + offset, &length, sizeof length);
  return post(offset, sizeof length + bytes, static_cast<uint32_t>(offset / kUnit));
}

bool FabricStream::register_memory(const std::shared_ptr<Memory>& memory) {
  const std::scoped_lock lock(endpoint_.mutex());
  return endpoint_.add_gpu_memory(memory);
}

ByteStream::Result FabricStream::write(std::span<const iovec> pieces) {
  const std::scoped_lock lock(endpoint_.mutex());
  endpoint_.poll();
  size_t total = 0;
  if (broken_ || gone_) return {0, true};
  if (const auto region = endpoint_.gpu_region_at(pieces[0].iov_base)) {
    total = write_from_gpu(*region, pieces[0].iov_len);
  } else {
    const auto on_gpu = std::ranges::find_if(pieces, [&](const iovec& piece) {
      return endpoint_.gpu_region_at(piece.iov_base).has_value();
    });
    total = write_from_host({pieces.begin(), on_gpu});
  }
  return {total, total == 0 && (broken_ || gone_)};
}

size_t FabricStream::write_from_host(std::span<const iovec> pieces) {
  size_t total = 0;
  for (Cursor cursor(pieces); !broken_ && !gone_ && !cursor.at_end() && room() > 0;) {
    const size_t offset = written_ % kRing;
    std::byte* const payload = out_.data + offset + sizeof(Length);
    const Length length = cursor.advance(room() - sizeof(Length),
                                         [&](const std::byte* piece, size_t at, size_t bytes) {
                                           std::memcpy(payload + at, piece, bytes);
                                         });
    if (!announce(offset, length, length)) break;
    written_ += round_up(sizeof length + length, kUnit);
    total += length;
  }
  return total;
}

size_t FabricStream::write_from_gpu(FabricEndpoint::Region from, size_t bytes) {
  size_t total = 0;
  for (; !unannounced_.empty() && unannounced_.front().write < oldest_write_;
       unannounced_.pop_front()) {
    if (!announce(unannounced_.front().offset, unannounced_.front().length, 0)) break;
    total += unannounced_.front().length;
  }
  while (!broken_ && unannounced_bytes_ < bytes && room() > 0) {
    const size_t offset = written_ % kRing;
    const Length length = std::min(room() - sizeof(Length), bytes - unannounced_bytes_);
    const FabricEndpoint::Region rest{from.data + unannounced_bytes_, from.descriptor};
    const bool is_posted = track([&](FabricEndpoint::Operation& operation) {
      return endpoint_.write_unannounced(rest, length, target_, offset + sizeof length, operation);
    });
    if (!is_posted) break;
    unannounced_.push_back({offset, length, next_write_ - 1});
    unannounced_bytes_ += length;
    written_ += round_up(sizeof length + length, kUnit);
  }
  unannounced_bytes_ -= total;
  return total;
}

ByteStream::Result FabricStream::read(std::span<const iovec> pieces) {
  // Read first: a peer that closes waits until its writes have landed.
  const bool was_gone = gone_;
  const std::scoped_lock lock(endpoint_.mutex());
  endpoint_.poll();
  size_t total = 0;
  for (Cursor cursor(pieces); !cursor.at_end() && arrived_[read_ % kRing / kUnit];) {
    const size_t offset = read_ % kRing;
    Length length = 0;
    std::memcpy(&length, in_.data + offset, sizeof length);
    if (length <= taken_ || length > kRing - offset - sizeof length) return {total, total == 0};
    const std::byte* const rest = in_.data + offset + sizeof length + taken_;
    const size_t copied = cursor.advance(
        length - taken_,
        [&](std::byte* piece, size_t at, size_t bytes) { std::memcpy(piece, rest + at, bytes); });
    total += copied;
    taken_ += copied;
    if (taken_ < length) break;
    arrived_[offset / kUnit] = false;
    read_ += round_up(sizeof length + length, kUnit);
    taken_ = 0;
  }
  give_credit();
  return {total, total == 0 && (was_gone || broken_)};
}

void FabricStream::give_credit() {
  while (!broken_ && !gone_ && read_ - returned_ >= kCreditBytes &&
         post(kRing, sizeof(Length), kCredit)) {
    returned_ += kCreditBytes;
  }
}

void FabricStream::wake_for(bool /*reading*/, bool /*writing*/) {
  const std::scoped_lock lock(endpoint_.mutex());
  endpoint_.hand_over();
}

bool FabricStream::finish() {
  const std::scoped_lock lock(endpoint_.mutex());
  endpoint_.poll();
  return oldest_write_ == next_write_ || broken_ || gone_;
}

void FabricStream::on_signal(uint32_t signal) {
  if (signal < kCredit) {
    arrived_[signal] = true;
  } else if (credited_ + kCreditBytes <= written_) {
    credited_ += kCreditBytes;
  }
  doorbell_.ring();
}

void FabricStream::on_done(bool failed) {
  broken_ = broken_ || failed;
  while (oldest_write_ < next_write_ && writes_[oldest_write_ % writes_.size()].operation.done) {
    ++oldest_write_;
  }
  if (read_ - returned_ >= kCreditBytes) endpoint_.need_retry(*this);
  doorbell_.ring();
}

void FabricStream::on_retry() {
  give_credit();
  doorbell_.ring();
}

}  // namespace xfer::impl
