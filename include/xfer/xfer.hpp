// The C++20 interface of xfer: owners, ranges and exceptions over <xfer/xfer.h>, which documents
// what each call does.
//
// Arrays are contiguous ranges, such as std::vector, std::span or xfer::Buffer. Their sizes are
// checked against each other. A call on a stream needs them until the stream has run it.
#ifndef XFER_XFER_HPP
#define XFER_XFER_HPP

#include <numeric>
#include <optional>
#include <span>
#include <xfer/resources.hpp>

namespace xfer {

/// Two arrays whose elements have the same xfer_dtype.
template <class Send, class Recv>
concept SameType = Array<Send> && Array<Recv> && detail::kDtype<Send> == detail::kDtype<Recv>;

/// A count for each rank. The parts follow one another; the C interface also takes displacements.
using Counts = std::span<const uint64_t>;

/// A send, for Communicator::send_recv_batch().
template <Array R>
xfer_transfer send_to(int peer, const R& array, int tag = 0) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a send only reads its buffer.
  void* const data = const_cast<void*>(static_cast<const void*>(std::ranges::data(array)));
  return {XFER_SEND, data, std::ranges::size(array), detail::kDtype<R>, peer, tag};
}

/// A receive, for Communicator::send_recv_batch().
template <Array R>
xfer_transfer recv_from(int peer, R&& array, int tag = 0) {
  return {XFER_RECV, std::ranges::data(array), std::ranges::size(array), detail::kDtype<R>, peer,
          tag};
}

/// A place to meet, and its secret. This process must live until the ranks have started.
inline xfer_root_info create_root_info(const Config& config = {}) {
  xfer_root_info info;
  check(xfer_root_info_create(&info, config.get()));
  return info;
}

/// What a communicator's ranks were in its predecessor. Empty if it has none.
struct Origin {
  uint32_t epoch = 0;             ///< How many predecessors it has.
  int former_size = 0;            ///< The predecessor's number of ranks.
  std::vector<int> former_ranks;  ///< One for each rank, or XFER_NEWCOMER.
  uint64_t last_common_call = 0;  ///< The last collective that all old ranks completed.
  uint64_t last_own_call = 0;     ///< The last that this one did.
};

/// A group of processes, from init() or one of its like. Its first failure reaches every rank, and
/// is final.
class Communicator {
 public:
  /// Takes over a communicator of the C interface.
  explicit Communicator(xfer_comm* comm) : handle_(comm) {}

  /// For the C interface. This still owns it.
  xfer_comm* get() const { return handle_.get(); }
  /// This process's, from 0.
  int rank() const { return ask(xfer_comm_rank); }
  /// The number of ranks.
  int size() const { return ask(xfer_comm_size); }
  /// This rank's device.
  int device() const { return ask(xfer_comm_device); }

  /// How this rank reaches another.
  xfer_peer peer(int rank) const {
    xfer_peer found = XFER_PEER_INIT;
    check(xfer_comm_peer(get(), rank, &found));
    return found;
  }

  /// The ranks that pass each color, ordered by `key`. Nothing for XFER_NO_COLOR.
  std::optional<Communicator> split(int color, int key = 0, const Config& config = {}) {
    xfer_comm* part = nullptr;
    check(xfer_comm_split(get(), color, key, &part, config.get()));
    return part == nullptr ? std::nullopt : std::optional(Communicator(part));
  }

  /// The listed ranks, in that order. They alone call it.
  Communicator create_group(const std::vector<int>& ranks, const Config& config = {}) {
    xfer_comm* group = nullptr;
    check(xfer_comm_create_group(get(), ranks.data(), ranks.size(), &group, config.get()));
    return Communicator(group);
  }

  /// Names it within this process, for xfer_comm_find().
  void set_name(const std::string& name) { check(xfer_comm_set_name(get(), name.c_str())); }

  /// In seconds.
  double timeout() const {
    double seconds = 0;
    check(xfer_comm_timeout(get(), &seconds));
    return seconds;
  }
  /// For this rank's calls that begin from then on.
  void set_timeout(double seconds) { check(xfer_comm_set_timeout(get(), seconds)); }

  /// Fails it on every rank, and ends the calls that are under way.
  void abort() { check(xfer_comm_abort(get())); }

  /// Why the communicator has failed, if it has.
  std::optional<Error> error() const {
    xfer_error error = XFER_ERROR_INIT;
    check(xfer_comm_error(get(), &error));
    if (error.status == XFER_OK) return std::nullopt;
    return Error(error.status, error.text, {error.ranks, error.ranks + error.rank_count});
  }

  /// Fails it if it has not failed, and makes its successor of the ranks that call this.
  Communicator shrink() {
    xfer_comm* survivors = nullptr;
    check(xfer_comm_shrink(get(), &survivors));
    return Communicator(survivors);
  }

  /// The same without the ranks in `exclude`, which the caller knows to be gone.
  Communicator shrink(const std::vector<int>& exclude) {
    xfer_comm* survivors = nullptr;
    check(xfer_comm_shrink_exclude(get(), exclude.data(), exclude.size(), &survivors));
    return Communicator(survivors);
  }

  /// Its successor, with up to `count` processes that come to join() within `wait` seconds. Nothing
  /// if none has come.
  std::optional<Communicator> grow(int count, double wait = 0, const Config& config = {}) {
    xfer_comm* grown = nullptr;
    check(xfer_comm_grow(get(), count, wait, &grown, config.get()));
    return grown == nullptr ? std::nullopt : std::optional(Communicator(grown));
  }

  /// What its ranks were before a shrink or a grow.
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

  /// The number of the last collective that this rank has completed, or 0.
  uint64_t last_call() const { return ask(xfer_comm_last_call); }

  /// Completes once every rank has called it.
  void barrier(StreamRef stream = {}) { check(xfer_barrier(get(), stream.get())); }

  /// Every rank gets the reduction of all ranks' `send`.
  template <Array Send, SameType<Send> Recv>
  void all_reduce(const Send& send, Recv&& recv, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("all_reduce", "send", send, length(recv));
    check(xfer_all_reduce(start(send), start(recv), length(recv), detail::kDtype<Send>, op, get(),
                          stream.get()));
  }

  /// The same in place.
  template <Array Data>
  void all_reduce(Data&& data, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    all_reduce(data, data, op, stream);
  }

  /// The reduction, on `root` alone. The others' `recv` is ignored.
  template <Array Send, SameType<Send> Recv>
  void reduce(const Send& send, Recv&& recv, int root, xfer_op op = XFER_SUM,
              StreamRef stream = {}) {
    if (rank() == root) require_count("reduce", "recv", recv, length(send));
    check(xfer_reduce(start(send), start(recv), length(send), detail::kDtype<Send>, op, root, get(),
                      stream.get()));
  }

  /// Rank r gets the r-th of equal parts of the reduction.
  template <Array Send, SameType<Send> Recv>
  void reduce_scatter(const Send& send, Recv&& recv, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("reduce_scatter", "send", send, for_all(length(recv)));
    check(xfer_reduce_scatter(start(send), start(recv), length(recv), detail::kDtype<Send>, op,
                              get(), stream.get()));
  }

  /// Rank r gets the r-th part of the reduction, of counts[r] elements.
  template <Array Send, SameType<Send> Recv>
  void reduce_scatterv(const Send& send, Counts counts, Recv&& recv, xfer_op op = XFER_SUM,
                       StreamRef stream = {}) {
    require_parts("reduce_scatterv", "send", send, counts);
    require_count("reduce_scatterv", "recv", recv, counts[static_cast<size_t>(rank())]);
    check(xfer_reduce_scatterv(start(send), counts.data(), nullptr, start(recv),
                               detail::kDtype<Send>, op, get(), stream.get()));
  }

  /// Every rank gets the root's `send`. The others' is ignored.
  template <Array Send, SameType<Send> Recv>
  void broadcast(const Send& send, Recv&& recv, int root, StreamRef stream = {}) {
    if (rank() == root) require_count("broadcast", "send", send, length(recv));
    check(xfer_broadcast(start(send), start(recv), length(recv), detail::kDtype<Send>, root, get(),
                         stream.get()));
  }

  /// The same in place.
  template <Array Data>
  void broadcast(Data&& data, int root, StreamRef stream = {}) {
    broadcast(data, data, root, stream);
  }

  /// Part r of `recv` is rank r's `send`.
  template <Array Send, SameType<Send> Recv>
  void all_gather(const Send& send, Recv&& recv, StreamRef stream = {}) {
    require_count("all_gather", "recv", recv, for_all(length(send)));
    check(xfer_all_gather(start(send), start(recv), length(send), detail::kDtype<Send>, get(),
                          stream.get()));
  }

  /// Part r of `recv` is rank r's `send`, of counts[r] elements.
  template <Array Send, SameType<Send> Recv>
  void all_gatherv(const Send& send, Recv&& recv, Counts counts, StreamRef stream = {}) {
    require_parts("all_gatherv", "recv", recv, counts);
    require_count("all_gatherv", "send", send, counts[static_cast<size_t>(rank())]);
    check(xfer_all_gatherv(start(send), start(recv), counts.data(), nullptr, detail::kDtype<Send>,
                           get(), stream.get()));
  }

  /// As all_gather(), on `root` alone. The others' `recv` is ignored.
  template <Array Send, SameType<Send> Recv>
  void gather(const Send& send, Recv&& recv, int root, StreamRef stream = {}) {
    if (rank() == root) require_count("gather", "recv", recv, for_all(length(send)));
    check(xfer_gather(start(send), start(recv), length(send), detail::kDtype<Send>, root, get(),
                      stream.get()));
  }

  /// Rank r gets part r of the root's `send`. The others' is ignored.
  template <Array Send, SameType<Send> Recv>
  void scatter(const Send& send, Recv&& recv, int root, StreamRef stream = {}) {
    if (rank() == root) require_count("scatter", "send", send, for_all(length(recv)));
    check(xfer_scatter(start(send), start(recv), length(recv), detail::kDtype<Send>, root, get(),
                       stream.get()));
  }

  /// Part r of `send` goes to rank r, and part r of `recv` comes from it.
  template <Array Send, SameType<Send> Recv>
  void all_to_all(const Send& send, Recv&& recv, StreamRef stream = {}) {
    const uint64_t part = length(send) / for_all(1);
    require_count("all_to_all", "send", send, for_all(part));
    require_count("all_to_all", "recv", recv, for_all(part));
    check(
        xfer_all_to_all(start(send), start(recv), part, detail::kDtype<Send>, get(), stream.get()));
  }

  /// As all_to_all(), for parts of any lengths.
  template <Array Send, SameType<Send> Recv>
  void all_to_allv(const Send& send, Counts send_counts, Recv&& recv, Counts recv_counts,
                   StreamRef stream = {}) {
    require_parts("all_to_allv", "send", send, send_counts);
    require_parts("all_to_allv", "recv", recv, recv_counts);
    check(xfer_all_to_allv(start(send), send_counts.data(), nullptr, start(recv),
                           recv_counts.data(), nullptr, detail::kDtype<Send>, get(), stream.get()));
  }

  /// Decodes and reduces all ranks' `x`. `recv` gives the count and the output type. `x` and
  /// `scales` may have any element type.
  template <Array X, Array Scales, Array Recv>
  void quant_all_reduce(const X& x, const Scales& scales, Recv&& recv, xfer_quant format,
                        xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_quantized("quant_all_reduce", x, scales, recv, 1, format);
    check(xfer_quant_all_reduce(start(x), start(scales), start(recv), length(recv), format,
                                detail::kDtype<Recv>, op, get(), stream.get()));
  }

  /// Rank r gets the r-th part of quant_all_reduce()'s result.
  template <Array X, Array Scales, Array Recv>
  void quant_reduce_scatter(const X& x, const Scales& scales, Recv&& recv, xfer_quant format,
                            xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_quantized("quant_reduce_scatter", x, scales, recv, size(), format);
    check(xfer_quant_reduce_scatter(start(x), start(scales), start(recv), length(recv), format,
                                    detail::kDtype<Recv>, op, get(), stream.get()));
  }

  /// all_reduce() of floats, which travel as `how` says.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_reduce(const Send& send, Recv&& recv, const Compression& how,
                             xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("all_reduce", "send", send, length(recv));
    check(xfer_compressed_all_reduce(start(send), start(recv), length(recv), detail::kDtype<Send>,
                                     op, &how, get(), stream.get()));
  }

  /// reduce_scatter() of floats, which travel as `how` says.
  template <Array Send, SameType<Send> Recv>
  void compressed_reduce_scatter(const Send& send, Recv&& recv, const Compression& how,
                                 xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_count("reduce_scatter", "send", send, for_all(length(recv)));
    check(xfer_compressed_reduce_scatter(start(send), start(recv), length(recv),
                                         detail::kDtype<Send>, op, &how, get(), stream.get()));
  }

  /// broadcast() of floats, which travel as `how` says.
  template <Array Send, SameType<Send> Recv>
  void compressed_broadcast(const Send& send, Recv&& recv, int root, const Compression& how,
                            StreamRef stream = {}) {
    if (rank() == root) require_count("broadcast", "send", send, length(recv));
    check(xfer_compressed_broadcast(start(send), start(recv), length(recv), detail::kDtype<Send>,
                                    root, &how, get(), stream.get()));
  }

  /// all_gather() of floats, which travel as `how` says.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_gather(const Send& send, Recv&& recv, const Compression& how,
                             StreamRef stream = {}) {
    require_count("all_gather", "recv", recv, for_all(length(send)));
    check(xfer_compressed_all_gather(start(send), start(recv), length(send), detail::kDtype<Send>,
                                     &how, get(), stream.get()));
  }

  /// all_to_all() of floats, which travel as `how` says.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_to_all(const Send& send, Recv&& recv, const Compression& how,
                             StreamRef stream = {}) {
    const uint64_t part = length(send) / for_all(1);
    require_count("all_to_all", "send", send, for_all(part));
    require_count("all_to_all", "recv", recv, for_all(part));
    check(xfer_compressed_all_to_all(start(send), start(recv), part, detail::kDtype<Send>, &how,
                                     get(), stream.get()));
  }

  /// all_to_allv() of floats, which travel as `how` says.
  template <Array Send, SameType<Send> Recv>
  void compressed_all_to_allv(const Send& send, Counts send_counts, Recv&& recv, Counts recv_counts,
                              const Compression& how, StreamRef stream = {}) {
    require_parts("all_to_allv", "send", send, send_counts);
    require_parts("all_to_allv", "recv", recv, recv_counts);
    check(xfer_compressed_all_to_allv(start(send), send_counts.data(), nullptr, start(recv),
                                      recv_counts.data(), nullptr, detail::kDtype<Send>, &how,
                                      get(), stream.get()));
  }

  /// A small send may complete before its receive is made. Any other waits for it.
  template <Array R>
  void send(const R& array, int peer, int tag = 0, StreamRef stream = {}) {
    check(
        xfer_send(start(array), length(array), detail::kDtype<R>, peer, tag, get(), stream.get()));
  }

  /// Takes the oldest message from `peer` with `tag`, which must have the array's count and type.
  template <Array R>
  void recv(R&& array, int peer, int tag = 0, StreamRef stream = {}) {
    check(
        xfer_recv(start(array), length(array), detail::kDtype<R>, peer, tag, get(), stream.get()));
  }

  /// Receives from any rank, and returns the one that sent it.
  template <Array R>
  int recv_any(R&& array, int tag = 0) {
    int peer = 0;
    check(
        xfer_recv_any(start(array), length(array), detail::kDtype<R>, &peer, tag, get(), nullptr));
    return peer;
  }

  /// Runs transfers from send_to() and recv_from() side by side.
  void send_recv_batch(std::span<const xfer_transfer> transfers, StreamRef stream = {}) {
    check(xfer_send_recv_batch(transfers.data(), transfers.size(), get(), stream.get()));
  }
  /// The same for a list in braces.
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

  /// Refuses the call through the library, so that the other ranks do not wait for it.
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
    // A wrong format is for the call itself to refuse.
    if (xfer_quant_bytes(format, count, &needed.elements, &needed.scales) != XFER_OK) return;
    require(call, "x", detail::bytes_in(x), "bytes", needed.elements);
    require(call, "scales", detail::bytes_in(scales), "bytes", needed.scales);
  }

  detail::Owner<xfer_comm, xfer_comm_destroy> handle_;
};

/// Starts from `config`, or from the environment of torchrun, mpirun or Slurm.
inline Communicator init(const Config& config = {}) {
  return Communicator(detail::made_by(xfer_comm_init, config.get()));
}

/// Starts with what one process has got from create_root_info().
inline Communicator init_root_info(int rank, int size, const xfer_root_info& info,
                                   const Config& config = {}) {
  return Communicator(detail::made_by(xfer_comm_init_root_info, rank, size, &info, config.get()));
}

/// Starts through the caller's own all-gather.
inline Communicator init_all_gather(int rank, int size, xfer_all_gather_fn all_gather,
                                    void* context, const Config& config = {}) {
  return Communicator(
      detail::made_by(xfer_comm_init_all_gather, rank, size, all_gather, context, config.get()));
}

/// Finds a running job, and waits for its grow().
inline Communicator join(const Config& config = {}) {
  return Communicator(detail::made_by(xfer_comm_join, config.get()));
}

}  // namespace xfer

#endif
