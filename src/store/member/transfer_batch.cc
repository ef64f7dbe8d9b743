#include "store/member/transfer_batch.h"

#include <algorithm>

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

void TransferBatch::add(Location location, std::span<const BufferView> spans, uint64_t bytes) {
  SegmentTransfer& transfer = transfers_[location.segment];
  uint64_t done = 0;
  for (const BufferView& span : spans) {
    const uint64_t length = std::min<uint64_t>(span.bytes, bytes - done);
    if (length == 0) continue;
    transfer.pieces[span.on_device() ? span.memory : nullptr].push_back(
        {span.data, location.offset + kHeaderBytes + done, length});
    done += length;
  }
  const size_t index = transfer.version_tags.size();
  copies_.push_back({&transfer, index, version_tag_of(location.generation)});
  transfer.version_tags.push_back(is_write_ ? version_tag_of(location.generation) : 0);
  transfer.version_tag_pieces.push_back(
      {index * sizeof(uint64_t), location.offset, sizeof(uint64_t)});
}

void TransferBatch::attach_all() {
  // All at once, so that the timeouts of silent holders do not add up.
  std::map<uint64_t, tensor::PendingAttachment> pending;
  for (auto& entry : transfers_) {
    entry.second.remote = client_.find_attached(term_, entry.first);
    if (entry.second.remote) continue;
    noting_failure(entry.second.failure,
                   [&] { pending.emplace(entry.first, client_.start_attach(term_, entry.first)); });
  }
  for (auto& entry : pending) {
    SegmentTransfer& transfer = transfers_.at(entry.first);
    noting_failure(transfer.failure, [&] {
      transfer.remote = client_.finish_attach(term_, entry.first, std::move(entry.second));
    });
  }
}

void TransferBatch::post(SegmentTransfer& transfer, tensor::StartMode start) const {
  if (!transfer.remote) return;
  const tensor::Tensor& remote = *transfer.remote;
  const tensor::RequestOptions request_options{.start = start};
  for (const auto& [memory, pieces] : transfer.pieces) {
    // One range spans all the pieces. Only the pieces themselves are touched.
    const auto address = [](const Piece& piece) {
      return reinterpret_cast<uintptr_t>(piece.local);
    };
    const Piece& lowest = *std::ranges::min_element(pieces, {}, address);
    BufferView range{lowest.local, 0, memory};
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
    transfer.requests.push_back(
        tensor::Batch(remote, is_write_, range, listed, is_cold).post(request_options));
  }
  // Requests take effect in order, so a reader reads the version tags after the data.
  const auto version_tags = std::as_writable_bytes(std::span(transfer.version_tags));
  transfer.requests.push_back(tensor::Batch(remote, is_write_,
                                            {version_tags.data(), version_tags.size()},
                                            transfer.version_tag_pieces)
                                  .post(request_options));
}

void TransferBatch::run() {
  attach_all();
  // This thread drives the first segment's transfer itself, and so posts it last.
  for (auto entry = transfers_.rbegin(); entry != transfers_.rend(); ++entry) {
    const auto start = std::next(entry) == transfers_.rend() ? tensor::StartMode::kOnWait
                                                             : tensor::StartMode::kAtOnce;
    noting_failure(entry->second.failure, [&] { post(entry->second, start); });
  }
  for (auto& entry : transfers_) {
    SegmentTransfer& transfer = entry.second;
    // Waiting for the last request first avoids handing the others to the Worker.
    for (auto request = transfer.requests.rbegin(); request != transfer.requests.rend();
         ++request) {
      noting_failure(transfer.failure, [&] { request->wait(); });
    }
  }
}

std::optional<Error> TransferBatch::failure(size_t copy) const {
  const auto& [transfer, index, version_tag] = copies_[copy];
  if (transfer->failure) return transfer->failure->within("the member that holds it");
  if (transfer->version_tags[index] == version_tag) return std::nullopt;
  return Error(XFER_REVOKED, "it was replaced, evicted or moved while it was being read");
}

}  // namespace xfer::impl::store
