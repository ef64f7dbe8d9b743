#include "collectives/experts/row_mover.h"

#include <algorithm>

namespace xfer::impl {
namespace {

using Pair = RouteList::Pair;

/// Each run of streaming stores ends with a fence, which a shorter run does not pay for.
constexpr size_t kShortestStreamed = kKiB;

}  // namespace

RowMover::RowMover(const Topology& ranks, ChannelSet& channels, size_t streaming_size)
    : ranks_(ranks),
      channels_(channels),
      streaming_size_(streaming_size),
      rows_from_(ranks.size()),
      cursors_(ranks.size()) {}

void RowMover::start(const Call& call, const RowLayout& layout) {
  call_ = &call;
  routing_ = call.routed->routing.get();
  layout_ = &layout;
  spare_ = {};
  chunk_of_senders_.reset();
}

template <class Visit>
void RowMover::for_each_field(const RowLayout::Chunk& chunk, bool of_input, Visit visit) const {
  const Encoding& held = call_->desc.reduction.input;
  const uint64_t hidden = layout_->hidden;
  const size_t elements = held.element_bytes(chunk.width);
  visit(Field{0, held.element_bytes(chunk.column), held.element_bytes(hidden), 0, elements});
  if (!held.is_quantized()) return;
  // NVFP4's scales begin with the tensor scales: one for the input, and one for each output row.
  const size_t head = held.is_nvfp4() ? kTensorScaleBytes : 0;
  if (head > 0) visit(Field{1, 0, of_input ? 0 : head, elements, head});
  visit(Field{1, (head * (of_input ? 1 : call_->routed->rows)) + held.scale_offset(chunk.column),
              held.scale_bytes(hidden) - head, elements + head,
              held.scale_bytes(chunk.width) - head});
}

std::pair<size_t, size_t> RowMover::pairs_in(const RowLayout::Chunk& chunk, int rank,
                                             uint32_t Pair::* key) const {
  const std::vector<Pair>& pairs = routing_->incoming.list_from(rank).pairs;
  const auto index_of = [&](uint64_t value) {
    return static_cast<size_t>(std::ranges::lower_bound(pairs, value, {}, key) - pairs.begin());
  };
  return {index_of(chunk.first), index_of(chunk.end)};
}

BufferView RowMover::select_tokens(std::span<const uint32_t> stream, uint64_t index) {
  selected_chunk_ = layout_->chunk(index);
  selected_key_ = random_key(call_->seed, 2UL * ranks_.rank());
  selected_.clear();
  for (size_t i = selected_chunk_.first; i < std::min(selected_chunk_.end, stream.size()); ++i)
    selected_.push_back({stream[i], stream[i]});
  return spare_for_selected();
}

// The random numbers go by the token's rank, so that they do not depend on the placement.
BufferView RowMover::select_rows_for(int rank, uint64_t index) {
  selected_chunk_ = layout_->chunk(index);
  selected_key_ = random_key(call_->seed, (2UL * rank) + 1);
  selected_.clear();
  const std::vector<Pair>& pairs = routing_->incoming.list_from(rank).pairs;
  const std::span<const uint32_t> rows = routing_->incoming.rows_from(rank);
  for (auto [i, end] = pairs_in(selected_chunk_, rank, &Pair::window); i < end; ++i)
    selected_.push_back(
        {rows[i], (uint64_t{pairs[i].token} * routing_->shape.top_k) + pairs[i].slot});
  return spare_for_selected();
}

BufferView RowMover::spare_for_selected() {
  if (selected_.empty()) return {};
  if (spare_.bytes == 0)
    spare_ = channels_.partials(call_->input[0].device(), layout_->message_bytes);
  return spare_.slice(0, selected_.size() * selected_chunk_.stride);
}

void RowMover::gather(const BufferView& to, Stores stores) {
  const RowLayout::Chunk& chunk = selected_chunk_;
  const int where = call_->input[0].device();
  if (!call_->desc.compression.is_on()) {
    for_each_field(chunk, true, [&](const Field& field) {
      copies_.clear();
      for (const auto& [row, index] : selected_) {
        copies_.push_back({static_cast<int64_t>(copies_.size() * chunk.stride),
                           static_cast<int64_t>(row * field.stride)});
      }
      channels_.copier_on(where).copy_strided(
          {to.data + field.in_message,
           call_->input[field.part].data + field.offset,
           field.bytes,
           {},
           copies_,
           {},
           field.bytes < kShortestStreamed ? Stores::kCached : stores,
           true});
    });
    return;
  }
  const xfer_dtype type = call_->desc.reduction.output;
  encoded_.clear();
  for (const auto& [row, index] : selected_) {
    encoded_.push_back({bytes_of(type, (row * layout_->hidden) + chunk.column),
                        (index * layout_->hidden) + chunk.column});
  }
  EncodeJob origin{call_->desc.compression,
                   type,
                   call_->input[0].data,
                   chunk.width,
                   to.data,
                   to.data + layout_->wire.element_bytes(chunk.width),
                   type};
  origin.key = selected_key_;
  channels_.run_kernel(where,
                       [&](Executor& executor) { executor.encode_rows({origin, encoded_}); });
}

BufferView RowMover::gathered(const BufferView& spare) {
  // A device may have yet to read what the host is about to overwrite there.
  if (!spare.on_device() && call_->output.on_device()) channels_.drain();
  if (spare.bytes > 0) gather(spare, Stores::kCached);
  return spare;
}

bool RowMover::reads_input_in_place() const {
  return !call_->desc.compression.is_on() && call_->input[0].device() == call_->output.device();
}

Stores RowMover::output_stores(size_t row_bytes) const {
  const uint64_t rows = call_->desc.operation == Operation::kDispatch ? routing_->incoming.rows()
                                                                      : call_->routed->tokens;
  return row_bytes >= kShortestStreamed && rows * row_bytes * layout_->bands >= streaming_size_
             ? Stores::kStreaming
             : Stores::kCached;
}

size_t RowMover::stream_bytes(int source, uint64_t index) const {
  const auto [first, end, column, width, stride] = layout_->chunk(index);
  const uint64_t streamed = routing_->incoming.list_from(source).header.streamed;
  return (std::min(end, streamed) - std::min(first, streamed)) * stride;
}

void RowMover::pick(int source, uint64_t index, const BufferView& message) {
  const RowLayout::Chunk chunk = layout_->chunk(index);
  const auto [first, end] = pairs_in(chunk, source, &Pair::position);
  if (first == end) return;
  const auto pairs =
      std::span(routing_->incoming.list_from(source).pairs).subspan(first, end - first);
  const auto rows = routing_->incoming.rows_from(source).subspan(first, end - first);
  const auto offset_of = [&](const Pair& pair) {
    return (pair.position - pairs.front().position) * chunk.stride;
  };
  sources_.clear();
  scratch_used_ = 0;
  add_source(message.slice((pairs.front().position - chunk.first) * chunk.stride,
                           offset_of(pairs.back()) + chunk.stride));

  if (call_->desc.compression.is_on()) {
    const xfer_dtype type = call_->desc.reduction.output;
    terms_.clear();
    sums_.clear();
    for (uint32_t i = 0; i < pairs.size(); ++i) {
      terms_.push_back({offset_of(pairs[i])});
      sums_.push_back({bytes_of(type, (rows[i] * layout_->hidden) + chunk.column), i, 1});
    }
    run_sums(chunk, type);
    return;
  }
  for_each_field(chunk, false, [&](const Field& field) {
    copies_.clear();
    for (size_t i = 0; i < pairs.size(); ++i) {
      copies_.push_back({static_cast<int64_t>(rows[i] * field.stride),
                         static_cast<int64_t>(offset_of(pairs[i]))});
    }
    const BufferView& to = field.part == 0 ? call_->output : call_->routed->output_scales;
    channels_.copier_on(to.device())
        .copy_strided({to.data + field.offset,
                       sources_[0] + field.in_message,
                       field.bytes,
                       {},
                       copies_,
                       {},
                       output_stores(field.bytes),
                       true});
  });
}

void RowMover::pick_own(uint64_t index) {
  const int rank = ranks_.rank();
  if (!reads_input_in_place() || call_->desc.reduction.input.is_quantized()) {
    pick(rank, index, gathered(select_tokens(routing_->outgoing.own_stream(), index)));
    return;
  }
  const RowLayout::Chunk chunk = layout_->chunk(index);
  const std::vector<Pair>& pairs = routing_->incoming.list_from(rank).pairs;
  const std::span<const uint32_t> rows = routing_->incoming.rows_from(rank);
  for_each_field(chunk, false, [&](const Field& field) {
    copies_.clear();
    for (auto [i, end] = pairs_in(chunk, rank, &Pair::position); i < end; ++i) {
      copies_.push_back({static_cast<int64_t>(rows[i] * field.stride),
                         static_cast<int64_t>(pairs[i].token * field.stride)});
    }
    if (copies_.empty()) return;
    channels_.copier_on(call_->output.device())
        .copy_strided({call_->output.data + field.offset,
                       call_->input[0].data + field.offset,
                       field.bytes,
                       {},
                       copies_,
                       {},
                       output_stores(field.bytes),
                       true});
  });
}

std::span<const RowMover::Sender> RowMover::senders(uint64_t index) {
  if (std::exchange(chunk_of_senders_, index) == index) return senders_;
  const RowLayout::Chunk chunk = layout_->chunk(index);
  const OutgoingRoutes& routes = routing_->outgoing;
  const size_t top_k = routing_->shape.top_k;
  senders_.clear();
  if (index == 0) {
    for (const int peer : ranks_.others()) senders_.push_back({peer, 0});
  }
  for (size_t pair = routes.first_token_of(chunk.first) * top_k;
       pair < routes.first_token_of(chunk.end) * top_k; ++pair) {
    const int rank = routes.ranks_of_pairs()[pair];
    if (rank == ExpertPlacement::kNowhere || rank == ranks_.rank()) continue;
    if (rows_from_[rank]++ == 0 && index > 0) senders_.push_back({rank, 0});
  }
  for (Sender& sender : senders_) sender.rows = std::exchange(rows_from_[sender.rank], 0);
  return senders_;
}

// A device's kernel takes few arrays, so the messages beyond those share the scratch.
RowMover::Cursor RowMover::add_source(const BufferView& message) {
  const auto index = static_cast<uint32_t>(sources_.size());
  const int where = call_->output.device();
  if (message.device() == where &&
      (where == XFER_HOST || index + 1 < RowSumJob::kMaxSourcesOnDevice)) {
    sources_.push_back(message.data);
    return {index, 0};
  }
  const size_t offset = scratch_used_;
  const std::byte* const copied = channels_.copy_to_scratch(message, where, scratch_used_);
  if (offset == 0) {
    scratch_source_ = index;
    sources_.push_back(copied);
  }
  return {scratch_source_, offset};
}

void RowMover::sum(uint64_t index, std::span<const Parts> messages) {
  const RowLayout::Chunk chunk = layout_->chunk(index);
  const OutgoingRoutes& routes = routing_->outgoing;
  const int own_rank = ranks_.rank();
  const bool is_in_place = reads_input_in_place();
  sources_.clear();
  scratch_used_ = 0;
  if (const BufferView own =
          is_in_place ? call_->input[0] : gathered(select_rows_for(own_rank, index));
      own.bytes > 0) {
    cursors_[own_rank] = add_source(own);
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    if (senders_[i].rows > 0) cursors_[senders_[i].rank] = add_source(messages[i][0]);
  }

  const xfer_dtype type = call_->desc.reduction.output;
  const xfer_dtype output = call_->routed->output_type;
  const auto top_k = static_cast<uint32_t>(routing_->shape.top_k);
  const std::span<const uint32_t> own_rows = routing_->incoming.rows_from(own_rank);
  size_t next_own = pairs_in(chunk, own_rank, &Pair::window).first;
  terms_.clear();
  sums_.clear();
  for (uint64_t token = routes.first_token_of(chunk.first);
       token < routes.first_token_of(chunk.end); ++token) {
    const auto first_term = static_cast<uint32_t>(terms_.size());
    for (uint32_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
      const int rank = routes.ranks_of_pairs()[pair];
      if (rank == ExpertPlacement::kNowhere) continue;
      Cursor& cursor = cursors_[rank];
      if (rank == own_rank && is_in_place)
        cursor.offset = bytes_of(type, (own_rows[next_own++] * layout_->hidden) + chunk.column);
      terms_.push_back({cursor.offset, cursor.source, pair});
      cursor.offset += chunk.stride;
    }
    sums_.push_back({bytes_of(output, (token * layout_->hidden) + chunk.column), first_term,
                     static_cast<uint32_t>(terms_.size()) - first_term});
  }
  if (!sums_.empty()) run_sums(chunk, output);
}

void RowMover::run_sums(const RowLayout::Chunk& chunk, xfer_dtype output) {
  const BufferView& weights = call_->routed->weights;
  const RowSumJob job{layout_->wire,
                      chunk.width,
                      sources_,
                      terms_,
                      sums_,
                      weights.bytes > 0 ? weights.data : nullptr,
                      call_->output.data,
                      output,
                      output_stores(bytes_of(output, chunk.width)),
                      call_->desc.compression.rotates,
                      call_->desc.reduction.output};
  channels_.run_kernel(call_->output.device(), [&](Executor& executor) { executor.sum_rows(job); });
}

}  // namespace xfer::impl
