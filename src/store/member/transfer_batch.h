#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "store/member/directory_client.h"
#include "tensor/operations.h"

namespace xfer::impl::store {

/// A batch of replica reads or writes. It transfers with all holders in parallel, in as few
/// requests as the kinds of memory allow.
class TransferBatch {
 public:
  struct Location {
    uint64_t segment = 0;
    uint64_t offset = 0;
    uint64_t generation = 0;
  };

  TransferBatch(DirectoryClient& client, DirectoryClient::Term term, bool is_write)
      : client_(client), term_(term), is_write_(is_write) {}

  /// Adds a replica, for the first `bytes` of `spans`. Replicas are numbered in the order added.
  void add(Location location, std::span<const BufferView> spans, uint64_t bytes);

  /// Throws only if the caller interrupts, which leaves the writes in doubt.
  void run();

  /// After run(): why a replica was not written, or not read intact.
  std::optional<Error> failure(size_t copy) const;

 private:
  struct Piece {
    std::byte* local = nullptr;
    uint64_t remote = 0;
    uint64_t bytes = 0;
  };

  /// What moves to or from one segment.
  struct SegmentTransfer {
    std::optional<tensor::Tensor> remote;
    std::map<const Memory*, std::vector<Piece>> pieces;  ///< Null stands for all host memory.
    std::vector<uint64_t> version_tags;
    std::vector<xfer_piece> version_tag_pieces;
    std::vector<tensor::Transfer> requests;
    std::optional<Error> failure;
  };

  struct ReplicaTransfer {
    const SegmentTransfer* transfer = nullptr;
    size_t index = 0;
    uint64_t version_tag = 0;
  };

  void attach_all();
  void post(SegmentTransfer& transfer, tensor::StartMode start) const;

  DirectoryClient& client_;
  DirectoryClient::Term term_;
  bool is_write_;
  std::map<uint64_t, SegmentTransfer> transfers_;
  std::vector<ReplicaTransfer> copies_;
};

}  // namespace xfer::impl::store
