// The C++20 interface of xfer. It wraps <xfer/xfer.h> in RAII classes that take ranges and throw
// xfer::Error. The C header documents each call in full.
//
// An array argument is any contiguous range, such as std::vector, std::span or xfer::Buffer. Counts
// and types come from the arrays, and sizes that do not fit each other throw XFER_INVALID_ARGUMENT.
// A call without a stream blocks. With a stream, the arrays are in use until the stream has run the
// operation.
#ifndef XFER_XFER_HPP
#define XFER_XFER_HPP

#include <numeric>
#include <optional>
#include <span>
#include <xfer/resources.hpp>

namespace xfer {

/// Satisfied by two arrays whose elements have the same xfer_dtype.
template <class Send, class Recv>
concept SameType = Array<Send> && Array<Recv> && detail::kDtype<Send> == detail::kDtype<Recv>;

/// An element count for each rank. The blocks are packed in rank order; only the C interface takes
/// displacements.
using Counts = std::span<const uint64_t>;

/// Describes a send of `array` to `peer`, for Communicator::send_recv_batch().
template <Array R>
xfer_transfer send_to(int peer, const R& array, int tag = 0) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a send only reads its buffer.
  void* const data = const_cast<void*>(static_cast<const void*>(std::ranges::data(array)));
  return {XFER_SEND, data, std::ranges::size(array), detail::kDtype<R>, peer, tag};
}

/// Describes a receive into `array` from `peer`, for Communicator::send_recv_batch().
template <Array R>
xfer_transfer recv_from(int peer, R&& array, int tag = 0) {
  return {XFER_RECV, std::ranges::data(array), std::ranges::size(array), detail::kDtype<R>, peer,
          tag};
}

/// Starts a rendezvous server, and returns its address and secret for init_root_info(). This
/// process must stay alive until all ranks have started.
inline xfer_root_info create_root_info(const Config& config = {}) {
  xfer_root_info info;
  check(xfer_root_info_create(&info, config.get()));
  return info;
}

/// How a communicator relates to the old one that it replaced in a shrink or a grow. All fields are
/// zero or empty if it replaced none.
struct Origin {
  uint32_t epoch = 0;             ///< The number of shrinks and grows that led here.
  int former_size = 0;            ///< The number of ranks in the old communicator.
  std::vector<int> former_ranks;  ///< Each rank's old rank, or XFER_NEWCOMER.
  uint64_t last_common_call = 0;  ///< The last old collective that all survivors completed.
  uint64_t last_own_call = 0;     ///< The last old collective that this rank completed.
};

/// The options for Communicator::route(). They must be the same on all ranks.
struct RoutingOptions {
  /// The rank of each expert, or -1 to leave it out. If it is empty, rank r has the r-th run.
  std::vector<int> placement{};  // NOLINT(readability-redundant-member-init): it may be omitted.
  /// The most tokens on any rank, or 0 for no limit. It fixes the number of rows.
  uint64_t capacity = 0;
};

/// Which experts this rank's tokens go to, and which rows its experts get. It serves any number of
/// calls. No call on it may be pending when experts(), counts(), missing() or sources() is used.
class Routing {
 public:
  /// Returns the C handle, which this object still owns.
  xfer_routing* get() const { return handle_.get(); }
  /// Returns the number of this rank's tokens.
  uint64_t tokens() const { return tokens_; }
  /// Returns the number of ids for each token.
  int top_k() const { return top_k_; }
  /// Returns the number of rows in dispatch's output and in combine's input.
  uint64_t rows() const { return rows_; }
  /// Returns this rank's experts, in ascending order.
  std::span<const int> experts() const {
    const xfer_load found = load();
    return {found.experts, static_cast<size_t>(found.local_experts)};
  }
  /// Returns the rows of each of experts(). With a capacity, it is empty until the first dispatch.
  std::span<const int64_t> counts() const {
    const xfer_load found = load();
    return {found.counts, static_cast<size_t>(found.has_counts != 0 ? found.local_experts : 0)};
  }
  /// Returns how many of this rank's ids name an expert that the placement leaves out.
  uint64_t missing() const { return load().missing; }
  /// Returns the rank, the token and the slot that each row comes from.
  std::vector<xfer_row_source> sources() const {
    std::vector<xfer_row_source> all(rows());
    check(xfer_routing_sources(get(), all.data()));
    return all;
  }

 private:
  friend class Communicator;

  Routing(xfer_routing* routing, int top_k) : handle_(routing), top_k_(top_k), rows_(load().rows) {}

  xfer_load load() const {
    xfer_load found = XFER_LOAD_INIT;
    check(xfer_routing_load(get(), &found));
    return found;
  }

  detail::Owner<xfer_routing, xfer_routing_destroy> handle_;
  int top_k_;
  uint64_t rows_;
  uint64_t tokens_ = 0;
};

/// A group of processes, created by init() or one of its variants. The first failure of a
/// communicator is propagated to every rank and is permanent.
class Communicator {
 public:
  /// Takes ownership of a C communicator.
  explicit Communicator(xfer_comm* comm) : handle_(comm) {}

  /// Returns the C handle, which this object still owns.
  xfer_comm* get() const { return handle_.get(); }
  /// Returns the rank of this process, from 0 to size() - 1.
  int rank() const { return ask(xfer_comm_rank); }
  /// Returns the number of ranks.
  int size() const { return ask(xfer_comm_size); }
  /// Returns this rank's device.
  int device() const { return ask(xfer_comm_device); }

  /// Describes the connection from this rank to `rank`.
  xfer_peer peer(int rank) const {
    xfer_peer found = XFER_PEER_INIT;
    check(xfer_comm_peer(get(), rank, &found));
    return found;
  }

  /// Returns a communicator of the ranks that pass the same `color`, ordered by `key`, or
  /// std::nullopt for XFER_NO_COLOR. This is a collective.
  std::optional<Communicator> split(int color, int key = 0, const Config& config = {}) {
    xfer_comm* part = nullptr;
    check(xfer_comm_split(get(), color, key, &part, config.get()));
    return part == nullptr ? std::nullopt : std::optional(Communicator(part));
  }

  /// Returns a communicator of the listed ranks, in that order. Only those ranks call it.
  Communicator create_group(const std::vector<int>& ranks, const Config& config = {}) {
    xfer_comm* group = nullptr;
    check(xfer_comm_create_group(get(), ranks.data(), ranks.size(), &group, config.get()));
    return Communicator(group);
  }

  /// Names the communicator within this process, for xfer_comm_find().
  void set_name(const std::string& name) { check(xfer_comm_set_name(get(), name.c_str())); }

  /// Returns this rank's timeout in seconds.
  double timeout() const {
    double seconds = 0;
    check(xfer_comm_timeout(get(), &seconds));
    return seconds;
  }
  /// Sets the timeout for this rank's calls that start afterwards.
  void set_timeout(double seconds) { check(xfer_comm_set_timeout(get(), seconds)); }

  /// Fails the communicator on every rank, which ends the operations in progress.
  void abort() { check(xfer_comm_abort(get())); }

  /// Returns the communicator's failure, or std::nullopt if there is none.
  std::optional<Error> error() const {
    xfer_error error = XFER_ERROR_INIT;
    check(xfer_comm_error(get(), &error));
    if (error.status == XFER_OK) return std::nullopt;
    return Error(error.status, error.text, {error.ranks, error.ranks + error.rank_count});
  }

  /// Returns a new communicator of the ranks that make this call, and fails this communicator if it
  /// has not failed yet.
  Communicator shrink() {
    xfer_comm* survivors = nullptr;
    check(xfer_comm_shrink(get(), &survivors));
    return Communicator(survivors);
  }

  /// Like shrink(), but excludes ranks that the caller knows to be gone.
  Communicator shrink(const std::vector<int>& exclude) {
    xfer_comm* survivors = nullptr;
    check(xfer_comm_shrink_exclude(get(), exclude.data(), exclude.size(), &survivors));
    return Communicator(survivors);
  }

  /// Returns a new communicator with up to `count` more processes, which must call join() within
  /// `wait` seconds. Returns std::nullopt if none arrives. This is a collective.
  std::optional<Communicator> grow(int count, double wait = 0, const Config& config = {}) {
    xfer_comm* grown = nullptr;
    check(xfer_comm_grow(get(), count, wait, &grown, config.get()));
    return grown == nullptr ? std::nullopt : std::optional(Communicator(grown));
  }

  /// Returns how this communicator relates to the one that it replaced in a shrink or a grow.
  Origin origin() const {
    xfer_origin found = XFER_ORIGIN_INIT;
    check(xfer_comm_origin(get(), &found));
    const int* const end = found.former_ranks + (found.epoch == 0 ? 0 : size());
    return {found.epoch,
            found.former_size,
            {found.former_ranks, end},
            found.last_common_call,
            found.last_own_call};
  }

  /// Returns the sequence number of the last collective that this rank has completed, or 0.
  uint64_t last_call() const { return ask(xfer_comm_last_call); }

  /// Completes once every rank has called it.
  void barrier(StreamRef stream = {}) { check(xfer_barrier(get(), stream.get())); }

  /// Reduces `send` over all ranks into every rank's `recv`.
  template <Array Send, SameType<Send> Recv>
  void all_reduce(const Send& send, Recv&& recv, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("all_reduce", "send", send, length(recv));
    check(xfer_all_reduce(start(send), start(recv), length(recv), detail::kDtype<Send>, op, get(),
                          stream.get()));
  }

  /// Reduces `data` over all ranks, in place.
  template <Array Data>
  void all_reduce(Data&& data, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    all_reduce(data, data, op, stream);
  }

  /// Reduces `send` over all ranks into the root's `recv`. Other ranks' `recv` is ignored.
  template <Array Send, SameType<Send> Recv>
  void reduce(const Send& send, Recv&& recv, int root, xfer_op op = XFER_SUM,
              StreamRef stream = {}) {
    if (rank() == root) require_count("reduce", "recv", recv, length(send));
    check(xfer_reduce(start(send), start(recv), length(send), detail::kDtype<Send>, op, root, get(),
                      stream.get()));
  }

  /// Reduces `send` over all ranks, and gives rank r the r-th of size() equal blocks.
  template <Array Send, SameType<Send> Recv>
  void reduce_scatter(const Send& send, Recv&& recv, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("reduce_scatter", "send", send, for_all(length(recv)));
    check(xfer_reduce_scatter(start(send), start(recv), length(recv), detail::kDtype<Send>, op,
                              get(), stream.get()));
  }

  /// Reduces `send` over all ranks, and gives rank r the r-th block, of `counts[r]` elements.
  template <Array Send, SameType<Send> Recv>
  void reduce_scatterv(const Send& send, Counts counts, Recv&& recv, xfer_op op = XFER_SUM,
                       StreamRef stream = {}) {
    require_parts("reduce_scatterv", "send", send, counts);
    require_count("reduce_scatterv", "recv", recv, counts[static_cast<size_t>(rank())]);
    check(xfer_reduce_scatterv(start(send), counts.data(), nullptr, start(recv),
                               detail::kDtype<Send>, op, get(), stream.get()));
  }

  /// Copies the root's `send` to every rank's `recv`. Other ranks' `send` is ignored.
  template <Array Send, SameType<Send> Recv>
  void broadcast(const Send& send, Recv&& recv, int root, StreamRef stream = {}) {
    if (rank() == root) require_count("broadcast", "send", send, length(recv));
    check(xfer_broadcast(start(send), start(recv), length(recv), detail::kDtype<Send>, root, get(),
                         stream.get()));
  }

  /// Copies the root's `data` to every other rank's `data`.
  template <Array Data>
  void broadcast(Data&& data, int root, StreamRef stream = {}) {
    broadcast(data, data, root, stream);
  }

  /// Gathers rank r's `send` into block r of every rank's `recv`.
  template <Array Send, SameType<Send> Recv>
  void all_gather(const Send& send, Recv&& recv, StreamRef stream = {}) {
    require_count("all_gather", "recv", recv, for_all(length(send)));
    check(xfer_all_gather(start(send), start(recv), length(send), detail::kDtype<Send>, get(),
                          stream.get()));
  }

  /// Like all_gather(), but rank r's block has `counts[r]` elements.
  template <Array Send, SameType<Send> Recv>
  void all_gatherv(const Send& send, Recv&& recv, Counts counts, StreamRef stream = {}) {
    require_parts("all_gatherv", "recv", recv, counts);
    require_count("all_gatherv", "send", send, counts[static_cast<size_t>(rank())]);
    check(xfer_all_gatherv(start(send), start(recv), counts.data(), nullptr, detail::kDtype<Send>,
                           get(), stream.get()));
  }

  /// Like all_gather(), but only `root` receives the result. Other ranks' `recv` is ignored.
  template <Array Send, SameType<Send> Recv>
  void gather(const Send& send, Recv&& recv, int root, StreamRef stream = {}) {
    if (rank() == root) require_count("gather", "recv", recv, for_all(length(send)));
    check(xfer_gather(start(send), start(recv), length(send), detail::kDtype<Send>, root, get(),
                      stream.get()));
  }

  /// Sends block r of the root's `send` to rank r. Other ranks' `send` is ignored.
  template <Array Send, SameType<Send> Recv>
  void scatter(const Send& send, Recv&& recv, int root, StreamRef stream = {}) {
    if (rank() == root) require_count("scatter", "send", send, for_all(length(recv)));
    check(xfer_scatter(start(send), start(recv), length(recv), detail::kDtype<Send>, root, get(),
                       stream.get()));
  }

  /// Sends block r of `send` to rank r, and receives block r of `recv` from rank r.
  template <Array Send, SameType<Send> Recv>
  void all_to_all(const Send& send, Recv&& recv, StreamRef stream = {}) {
    const uint64_t part = length(send) / for_all(1);
    require_count("all_to_all", "send", send, for_all(part));
    require_count("all_to_all", "recv", recv, for_all(part));
    check(
        xfer_all_to_all(start(send), start(recv), part, detail::kDtype<Send>, get(), stream.get()));
  }

  /// Like all_to_all(), but the blocks may differ in length.
  template <Array Send, SameType<Send> Recv>
  void all_to_allv(const Send& send, Counts send_counts, Recv&& recv, Counts recv_counts,
                   StreamRef stream = {}) {
    require_parts("all_to_allv", "send", send, send_counts);
    require_parts("all_to_allv", "recv", recv, recv_counts);
    check(xfer_all_to_allv(start(send), send_counts.data(), nullptr, start(recv),
                           recv_counts.data(), nullptr, detail::kDtype<Send>, get(), stream.get()));
  }

  /// Decodes and reduces the quantized `x` of all ranks. The count and the output type come from
  /// `recv`. `x` and `scales` may have any element type.
  template <Array X, Array Scales, Array Recv>
  void quant_all_reduce(const X& x, const Scales& scales, Recv&& recv, xfer_quant format,
                        xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_quantized("quant_all_reduce", x, scales, recv, 1, format);
    check(xfer_quant_all_reduce(start(x), start(scales), start(recv), length(recv), format,
                                detail::kDtype<Recv>, op, get(), stream.get()));
  }

  /// Reduces like quant_all_reduce(), and gives rank r the r-th block of the result.
  template <Array X, Array Scales, Array Recv>
  void quant_reduce_scatter(const X& x, const Scales& scales, Recv&& recv, xfer_quant format,
                            xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_quantized("quant_reduce_scatter", x, scales, recv, size(), format);
    check(xfer_quant_reduce_scatter(start(x), start(scales), start(recv), length(recv), format,
                                    detail::kDtype<Recv>, op, get(), stream.get()));
  }

  /// Like all_reduce(), but quantizes the floats for transfer as `how` specifies.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_reduce(const Send& send, Recv&& recv, const Compression& how,
                             xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("all_reduce", "send", send, length(recv));
    check(xfer_compressed_all_reduce(start(send), start(recv), length(recv), detail::kDtype<Send>,
                                     op, &how, get(), stream.get()));
  }

  /// Like reduce_scatter(), but quantizes the floats for transfer as `how` specifies.
  template <Array Send, SameType<Send> Recv>
  void compressed_reduce_scatter(const Send& send, Recv&& recv, const Compression& how,
                                 xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("reduce_scatter", "send", send, for_all(length(recv)));
    check(xfer_compressed_reduce_scatter(start(send), start(recv), length(recv),
                                         detail::kDtype<Send>, op, &how, get(), stream.get()));
  }

  /// Like broadcast(), but quantizes the floats for transfer as `how` specifies.
  template <Array Send, SameType<Send> Recv>
  void compressed_broadcast(const Send& send, Recv&& recv, int root, const Compression& how,
                            StreamRef stream = {}) {
    if (rank() == root) require_count("broadcast", "send", send, length(recv));
    check(xfer_compressed_broadcast(start(send), start(recv), length(recv), detail::kDtype<Send>,
                                    root, &how, get(), stream.get()));
  }

  /// Like all_gather(), but quantizes the floats for transfer as `how` specifies.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_gather(const Send& send, Recv&& recv, const Compression& how,
                             StreamRef stream = {}) {
    require_count("all_gather", "recv", recv, for_all(length(send)));
    check(xfer_compressed_all_gather(start(send), start(recv), length(send), detail::kDtype<Send>,
                                     &how, get(), stream.get()));
  }

  /// Like all_to_all(), but quantizes the floats for transfer as `how` specifies.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_to_all(const Send& send, Recv&& recv, const Compression& how,
                             StreamRef stream = {}) {
    const uint64_t part = length(send) / for_all(1);
    require_count("all_to_all", "send", send, for_all(part));
    require_count("all_to_all", "recv", recv, for_all(part));
    check(xfer_compressed_all_to_all(start(send), start(recv), part, detail::kDtype<Send>, &how,
                                     get(), stream.get()));
  }

  /// Like all_to_allv(), but quantizes the floats for transfer as `how` specifies.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_to_allv(const Send& send, Counts send_counts, Recv&& recv, Counts recv_counts,
                              const Compression& how, StreamRef stream = {}) {
    require_parts("all_to_allv", "send", send, send_counts);
    require_parts("all_to_allv", "recv", recv, recv_counts);
    check(xfer_compressed_all_to_allv(start(send), send_counts.data(), nullptr, start(recv),
                                      recv_counts.data(), nullptr, detail::kDtype<Send>, &how,
                                      get(), stream.get()));
  }

  /// Routes this rank's tokens. `expert_ids` has `top_k` ids of 32 or 64 bits for each token, with
  /// -1 for none. Without a capacity, the call blocks and takes no `stream`, because the number of
  /// rows is its result.
  template <Array Ids>
  Routing route(const Ids& expert_ids, int top_k, int num_experts, const RoutingOptions& with = {},
                StreamRef stream = {}) {
    xfer_routing_options options = XFER_ROUTING_OPTIONS_INIT;
    options.num_experts = num_experts;
    options.top_k = top_k;
    options.capacity = with.capacity;
    if (!with.placement.empty()) {
      require("route", "the placement", with.placement.size(), "ranks",
              static_cast<uint64_t>(num_experts));
      options.placement = with.placement.data();
    }
    if (with.capacity == 0 && stream.get() != nullptr)
      check(xfer_comm_refuse(get(), "route: only a routing with a capacity takes a stream"));
    xfer_routing* made = nullptr;
    if (xfer_routing_create(&made, &options, get()) != XFER_OK)
      check(xfer_comm_refuse(get(), xfer_last_error()));
    Routing routing(made, top_k);
    routing.tokens_ = length(expert_ids) / static_cast<uint64_t>(top_k);
    require_count("route", "expert_ids", expert_ids,
                  routing.tokens_ * static_cast<uint64_t>(top_k));
    check(xfer_route(start(expert_ids), routing.tokens_, detail::kDtype<Ids>, made, get(),
                     stream.get()));
    if (with.capacity == 0) routing.rows_ = routing.load().rows;
    return routing;
  }

  /// Sends each token's row of `hidden` elements to its experts. `recv` has `routing.rows()` rows,
  /// ordered by expert, then by the token's rank, then by token.
  template <Array Send, SameType<Send> Recv>
  void dispatch(const Send& send, Recv&& recv, uint64_t hidden, const Routing& routing,
                const std::optional<Compression>& how = {}, StreamRef stream = {}) {
    require_count("dispatch", "send", send, routing.tokens() * hidden);
    require_count("dispatch", "recv", recv, routing.rows() * hidden);
    check(xfer_dispatch(start(send), start(recv), hidden, detail::kDtype<Send>,
                        how ? &*how : nullptr, routing.get(), get(), stream.get()));
  }

  /// Like dispatch(), for rows that are quantized already and stay so. See xfer_quant_dispatch().
  template <Array X, Array Scales, Array Recv, Array RecvScales>
  void quant_dispatch(const X& x, const Scales& scales, Recv&& recv, RecvScales&& recv_scales,
                      uint64_t hidden, xfer_quant format, const Routing& routing,
                      StreamRef stream = {}) {
    // The collective itself rejects an invalid format.
    if (QuantBytes row; xfer_quant_bytes(format, hidden, &row.elements, &row.scales) == XFER_OK) {
      const uint64_t tokens = routing.tokens();
      const uint64_t shared = format.scale == XFER_E4M3 && tokens > 0 ? sizeof(float) : 0;
      require("dispatch", "x", detail::bytes_in(x), "bytes", tokens * row.elements);
      require("dispatch", "scales", detail::bytes_in(scales), "bytes",
              shared + (tokens * (row.scales - shared)));
      require("dispatch", "recv", detail::bytes_in(recv), "bytes", routing.rows() * row.elements);
      require("dispatch", "recv_scales", detail::bytes_in(recv_scales), "bytes",
              routing.rows() * row.scales);
    }
    check(xfer_quant_dispatch(start(x), start(scales), start(recv), start(recv_scales), hidden,
                              format, routing.get(), get(), stream.get()));
  }

  /// Brings the experts' rows in `send` back to their tokens, and sums them into `recv`. `weights`
  /// has a float for each expert id, or is empty for a plain sum.
  template <Array Send, Array Recv>
  void combine(const Send& send, Recv&& recv, uint64_t hidden, const Routing& routing,
               std::span<const float> weights = {}, const std::optional<Compression>& how = {},
               StreamRef stream = {}) {
    require_count("combine", "send", send, routing.rows() * hidden);
    require_count("combine", "recv", recv, routing.tokens() * hidden);
    if (!weights.empty()) {
      require_count("combine", "weights", weights,
                    routing.tokens() * static_cast<uint64_t>(routing.top_k()));
    }
    check(xfer_combine(start(send), weights.empty() ? nullptr : weights.data(), start(recv), hidden,
                       detail::kDtype<Send>, detail::kDtype<Recv>, how ? &*how : nullptr,
                       routing.get(), get(), stream.get()));
  }

  /// Sends `array` to `peer`. A small send may complete before the receive is posted; every other
  /// send waits for its receive.
  template <Array R>
  void send(const R& array, int peer, int tag = 0, StreamRef stream = {}) {
    check(
        xfer_send(start(array), length(array), detail::kDtype<R>, peer, tag, get(), stream.get()));
  }

  /// Receives the oldest message from `peer` that has `tag`. The count and type of the message must
  /// equal those of `array`.
  template <Array R>
  void recv(R&& array, int peer, int tag = 0, StreamRef stream = {}) {
    check(
        xfer_recv(start(array), length(array), detail::kDtype<R>, peer, tag, get(), stream.get()));
  }

  /// Posts a send. See xfer_isend().
  template <Array R>
  [[nodiscard]] Request isend(const R& array, int peer, int tag = 0) {
    Request request;
    send(array, peer, tag, request);
    return request;
  }

  /// Posts a receive. See xfer_irecv().
  template <Array R>
  [[nodiscard]] Request irecv(R&& array, int peer, int tag = 0) {
    Request request;
    recv(array, peer, tag, request);
    return request;
  }

  /// Receives a message that has `tag` from any rank, and returns the sender. It always blocks.
  template <Array R>
  int recv_any(R&& array, int tag = 0) {
    int peer = 0;
    check(
        xfer_recv_any(start(array), length(array), detail::kDtype<R>, &peer, tag, get(), nullptr));
    return peer;
  }

  /// Runs transfers from send_to() and recv_from() concurrently, so their order cannot deadlock.
  void send_recv_batch(std::span<const xfer_transfer> transfers, StreamRef stream = {}) {
    check(xfer_send_recv_batch(transfers.data(), transfers.size(), get(), stream.get()));
  }
  /// Runs a braced list of transfers concurrently.
  void send_recv_batch(std::initializer_list<xfer_transfer> transfers, StreamRef stream = {}) {
    send_recv_batch(std::span(transfers.begin(), transfers.size()), stream);
  }

 private:
  static constexpr auto start = std::ranges::data;   // NOLINT(readability-identifier-naming)
  static constexpr auto length = std::ranges::size;  // NOLINT(readability-identifier-naming)

  uint64_t for_all(uint64_t each) const { return each * static_cast<uint64_t>(size()); }

  template <class Answer>
  Answer ask(xfer_status (*question)(const xfer_comm*, Answer*)) const {
    Answer answer = 0;
    check(question(get(), &answer));
    return answer;
  }

  /// Rejects the call through the library, so that the other ranks do not wait for it.
  void require(const char* call, const char* name, uint64_t found, const char* unit,
               uint64_t needed) const {
    if (found == needed) return;
    const std::string reason = std::string(call) + ": " + name + " has " + std::to_string(found) +
                               " " + unit + ", and the other arguments need " +
                               std::to_string(needed);
    check(xfer_comm_refuse(get(), reason.c_str()));
  }

  template <Array R>
  void require_count(const char* call, const char* name, const R& array, uint64_t needed) const {
    require(call, name, length(array), "elements", needed);
  }

  template <Array R>
  void require_parts(const char* call, const char* name, const R& array, Counts counts) const {
    require(call, name, counts.size(), "counts", for_all(1));
    require_count(call, name, array, std::accumulate(counts.begin(), counts.end(), uint64_t{0}));
  }

  template <Array X, Array Scales, Array Recv>
  void require_quantized(const char* call, const X& x, const Scales& scales, const Recv& recv,
                         int parts, xfer_quant format) const {
    QuantBytes needed;
    const uint64_t count = length(recv) * static_cast<uint64_t>(parts);
    // The collective itself rejects an invalid format.
    if (xfer_quant_bytes(format, count, &needed.elements, &needed.scales) != XFER_OK) return;
    require(call, "x", detail::bytes_in(x), "bytes", needed.elements);
    require(call, "scales", detail::bytes_in(scales), "bytes", needed.scales);
  }

  detail::Owner<xfer_comm, xfer_comm_destroy> handle_;
};

/// Creates a communicator from `config`, or from the environment of torchrun, mpirun or Slurm.
inline Communicator init(const Config& config = {}) {
  return Communicator(detail::made_by(xfer_comm_init, config.get()));
}

/// Creates a communicator from the `info` that one process got from create_root_info().
inline Communicator init_root_info(int rank, int size, const xfer_root_info& info,
                                   const Config& config = {}) {
  return Communicator(detail::made_by(xfer_comm_init_root_info, rank, size, &info, config.get()));
}

/// Creates a communicator, bootstrapping through the caller's own all-gather.
inline Communicator init_all_gather(int rank, int size, xfer_all_gather_fn all_gather,
                                    void* context, const Config& config = {}) {
  return Communicator(
      detail::made_by(xfer_comm_init_all_gather, rank, size, all_gather, context, config.get()));
}

/// Joins a running job, and blocks until the job's Communicator::grow() has added this process.
inline Communicator join(const Config& config = {}) {
  return Communicator(detail::made_by(xfer_comm_join, config.get()));
}

}  // namespace xfer

#endif
