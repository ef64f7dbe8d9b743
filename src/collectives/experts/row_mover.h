#pragma once

#include <span>
#include <vector>

#include "collectives/engine/channel_set.h"
#include "collectives/experts/row_layout.h"

namespace xfer::impl {

/// Moves the rows of a dispatch or a combine between the caller's arrays and messages, one chunk at
/// a time. It gathers, encodes, decodes and sums wherever the arrays are. It sends and receives
/// nothing itself.
class RowMover {
 public:
  /// A rank that has rows for a chunk of combine.
  struct Sender {
    int rank;
    size_t rows;
  };

  RowMover(const Topology& ranks, ChannelSet& channels, size_t streaming_size);

  /// The arguments must last until the call ends.
  void start(const Call& call, const RowLayout& layout);

  // An `index` is that of a chunk.

  // These choose the rows for gather(), and return the memory in which it can be done outside the
  // staging. That has the size of the message.
  BufferView select_tokens(std::span<const uint32_t> stream, uint64_t index);
  BufferView select_rows_for(int rank, uint64_t index);
  void gather(const BufferView& to, Stores stores);

  size_t stream_bytes(int source, uint64_t index) const;
  /// Writes the rows that this rank needs from a chunk of `source`'s stream.
  void pick(int source, uint64_t index, const BufferView& message);
  void pick_own(uint64_t index);

  /// The other ranks that send a message for a chunk of combine. For the first chunk, all do.
  std::span<const Sender> senders(uint64_t index);
  /// `messages` are those of senders().
  void sum(uint64_t index, std::span<const Parts> messages);

 private:
  /// A run of bytes in each row, which is copied as it is.
  struct Field {
    size_t part;
    size_t offset;  ///< In the caller's array.
    size_t stride;
    size_t in_message;
    size_t bytes;
  };

  /// Where a kernel finds the next row of one rank.
  struct Cursor {
    uint32_t source = 0;
    uint64_t offset = 0;
  };

  template <class Visit>
  void for_each_field(const RowLayout::Chunk& chunk, bool of_input, Visit visit) const;
  /// The indices in `rank`'s list of the pairs whose `key` is within the chunk.
  std::pair<size_t, size_t> pairs_in(const RowLayout::Chunk& chunk, int rank,
                                     uint32_t RouteList::Pair::* key) const;
  BufferView spare_for_selected();
  /// Gathers into the spare memory, for this rank itself.
  BufferView gathered(const BufferView& spare);
  /// Whether this rank's own rows need neither encoding nor a copy to another kind of memory.
  bool reads_input_in_place() const;
  Cursor add_source(const BufferView& message);
  void run_sums(const RowLayout::Chunk& chunk, xfer_dtype output);
  Stores output_stores(size_t row_bytes) const;

  const Topology& ranks_;
  ChannelSet& channels_;
  size_t streaming_size_;

  const Call* call_ = nullptr;
  const Routing* routing_ = nullptr;
  const RowLayout* layout_ = nullptr;
  BufferView spare_;

  // What was selected: rows of the input, each with its index for stochastic rounding.
  RowLayout::Chunk selected_chunk_;
  std::vector<RowEncodeJob::Row> selected_;
  uint64_t selected_key_ = 0;

  std::optional<uint64_t> chunk_of_senders_;
  std::vector<Sender> senders_;
  std::vector<size_t> rows_from_;  ///< By rank. All are 0 between calls of senders().
  std::vector<Cursor> cursors_;    ///< By rank.

  // The tables of the current job.
  std::vector<RowOffsets> copies_;
  std::vector<RowEncodeJob::Row> encoded_;
  std::vector<const std::byte*> sources_;
  std::vector<RowSumJob::Term> terms_;
  std::vector<RowSumJob::Sum> sums_;
  size_t scratch_used_ = 0;
  uint32_t scratch_source_ = 0;
};

}  // namespace xfer::impl
