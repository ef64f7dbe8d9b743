#include "store/haul.h"

#include <algorithm>
#include <thread>

#include "core/thread.h"

namespace xfer::impl::store {
namespace {

template <class Work>
void noting_failure(std::optional<Error>& failure, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.status() == XFER_ABORTED) throw;
    if (!failure || error.status() == XFER_IN_DOUBT) failure = error;
  }
}

}  // namespace

void Haul::add(Place place, uint64_t version, std::span<const Buffer> spans, uint64_t bytes) {
  Load& load = loads_[place.segment];
  uint64_t done = 0;
  for (const Buffer& span : spans) {
    const uint64_t length = std::min<uint64_t>(span.bytes, bytes - done);
    if (length == 0) continue;
    load.pieces[span.on_device() ? span.memory : nullptr].push_back(
        {span.data, place.offset + kLead + done, length});
    done += length;
  }
  const size_t index = load.stamps.size();
  copies_.push_back({&load, index, stamp_of(version)});
  load.stamps.push_back(is_write_ ? stamp_of(version) : 0);
  load.stamp_pieces.push_back({index * sizeof(uint64_t), place.offset, sizeof(uint64_t)});
}

void Haul::attach(uint64_t segment, Load& load) {
  noting_failure(load.failure, [&] { load.remote = membership_.attach(term_, segment); });
}

void Haul::attach_all(bool suspects_silence) {
  std::vector<std::pair<uint64_t, Load*>> together;
  for (auto& [segment, load] : loads_) {
    load.remote = membership_.find_attached(term_, segment);
    if (load.remote) continue;
    if (suspects_silence && loads_.size() > 1) {
      together.emplace_back(segment, &load);
      continue;
    }
    attach(segment, load);
    suspects_silence = load.failure && load.failure->status() == XFER_TIMED_OUT;
  }
  // Once one holder is silent others may be too, and those waits must not add up.
  std::vector<std::thread> threads;
  threads.reserve(together.size());
  for (const auto& each : together) {
    const auto attempt = [this, each] {
      try {
        attach(each.first, *each.second);
      } catch (...) {
        each.second->failure = Error::current();
      }
    };
    try {
      threads.push_back(start_thread("xfer-attach", attempt));
    } catch (...) {
      each.second->failure = Error::current();
    }
  }
  for (std::thread& thread : threads) thread.join();
}

void Haul::post(Load& load, tensor::Start start) const {
  if (!load.remote) return;
  const tensor::Tensor& remote = *load.remote;
  const tensor::Posting posting{.start = start};
  for (const auto& [memory, pieces] : load.pieces) {
    // One range that spans them all, of which only they are touched.
    const auto address = [](const Piece& piece) {
      return reinterpret_cast<uintptr_t>(piece.local);
    };
    const Piece& lowest = *std::ranges::min_element(pieces, {}, address);
    Buffer range{lowest.local, 0, memory};
    std::vector<xfer_piece> listed;
    listed.reserve(pieces.size());
    uint64_t bytes = 0;
    for (const Piece& piece : pieces) {
      listed.push_back({address(piece) - address(lowest), piece.remote, piece.bytes});
      range.bytes = std::max(range.bytes, listed.back().local_offset + piece.bytes);
      bytes += piece.bytes;
    }
    // A put goes to a range that was free, and a large get would push itself out of the cache.
    const bool is_cold = bytes >= (is_write_ ? 256 * kKiB : 4 * kMiB);
    load.requests.push_back(tensor::Batch(remote, is_write_, range, listed, is_cold).post(posting));
  }
  // Requests take effect in order, so a reader sees the stamps as they are after the bytes.
  const auto stamps = std::as_writable_bytes(std::span(load.stamps));
  load.requests.push_back(
      tensor::Batch(remote, is_write_, {stamps.data(), stamps.size()}, load.stamp_pieces)
          .post(posting));
}

void Haul::run(bool is_retry) {
  attach_all(is_retry);
  // This thread moves the first load itself, and so posts that last.
  for (auto entry = loads_.rbegin(); entry != loads_.rend(); ++entry) {
    const auto start =
        std::next(entry) == loads_.rend() ? tensor::Start::kOnWait : tensor::Start::kAtOnce;
    noting_failure(entry->second.failure, [&] { post(entry->second, start); });
  }
  for (auto& entry : loads_) {
    Load& load = entry.second;
    // The last first, which spares this thread handing the others to the link's.
    for (auto request = load.requests.rbegin(); request != load.requests.rend(); ++request) {
      noting_failure(load.failure, [&] { request->wait(); });
    }
  }
}

std::optional<Error> Haul::failure(size_t copy) const {
  const auto& [load, index, stamp] = copies_[copy];
  if (load->failure) return load->failure->within("the member that holds it");
  if (load->stamps[index] == stamp) return std::nullopt;
  return Error(XFER_REVOKED, "it was replaced or evicted while it was being read");
}

}  // namespace xfer::impl::store
