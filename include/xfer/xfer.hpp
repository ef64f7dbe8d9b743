// The C++20 interface of xfer: owners, ranges and exceptions over <xfer/xfer.h>, which documents
// what each call does.
//
// Arrays are contiguous ranges, such as std::vector, std::span or xfer::Buffer. Their sizes are
// checked against each other. A call on a stream needs them until the stream has run it.
#ifndef XFER_XFER_HPP
#define XFER_XFER_HPP

#include <xfer/xfer.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace xfer {

class Error : public std::runtime_error {
 public:
  Error(xfer_status status, const std::string& text, std::vector<int> ranks = {})
      : std::runtime_error(text), status_(status), ranks_(std::move(ranks)) {}

  xfer_status status() const { return status_; }
  /// The ranks at fault, if a communicator's own call failed it. See also Communicator::error().
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  xfer_status status_;
  std::vector<int> ranks_;
};

/// Throws for a failed call of the C interface.
inline void check(xfer_status status) {
  if (status != XFER_OK) throw Error(status, xfer_last_error());
}

/// The bits of the 16-bit floats, for which C++20 has no type.
struct Fp16 {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};

/// The xfer_dtype of an element type. Specialize it for a framework's own.
template <class T>
struct DtypeOf;
template <>
struct DtypeOf<Fp16> : std::integral_constant<xfer_dtype, XFER_FP16> {};
template <>
struct DtypeOf<Bf16> : std::integral_constant<xfer_dtype, XFER_BF16> {};
template <>
struct DtypeOf<float> : std::integral_constant<xfer_dtype, XFER_FP32> {};
template <>
struct DtypeOf<double> : std::integral_constant<xfer_dtype, XFER_FP64> {};
template <>
struct DtypeOf<std::byte> : std::integral_constant<xfer_dtype, XFER_UINT8> {};
template <std::integral T>
  requires(!std::is_same_v<T, bool> && sizeof(T) <= 8)
struct DtypeOf<T>
    : std::integral_constant<xfer_dtype, xfer_dtype((2 * std::countr_zero(sizeof(T))) +
                                                    (std::is_signed_v<T> ? 0 : 1))> {};

template <class R>
concept Array = std::ranges::contiguous_range<R> && std::ranges::sized_range<R>;

namespace detail {

template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};

template <class T, auto kDestroy>
using Owner = std::unique_ptr<T, Destroy<kDestroy>>;

/// Calls a C function whose first argument receives its result.
template <class T, class... Parameters, class... Args>
T made_by(xfer_status (*make)(T*, Parameters...), Args... args) {
  T result{};
  check(make(&result, args...));
  return result;
}

template <Array R>
inline constexpr xfer_dtype kDtype = DtypeOf<std::ranges::range_value_t<R>>::value;

template <Array R>
size_t bytes_in(const R& array) {
  return std::ranges::size(array) * sizeof(std::ranges::range_value_t<R>);
}

}  // namespace detail

inline int device_count() { return detail::made_by(xfer_device_count); }
inline std::string device_name(int device) { return detail::made_by(xfer_device_name, device); }

/// A named format, such as "int8" or "mxfp4".
inline xfer_quant quant(const std::string& name) {
  return detail::made_by(xfer_quant_from_name, name.c_str());
}

struct QuantBytes {
  size_t elements = 0;
  size_t scales = 0;
};

inline QuantBytes quant_bytes(xfer_quant format, uint64_t count) {
  QuantBytes bytes;
  check(xfer_quant_bytes(format, count, &bytes.elements, &bytes.scales));
  return bytes;
}

class Config {
 public:
  Config() : handle_(detail::made_by(xfer_config_create)) {}
  Config(std::initializer_list<std::pair<std::string, std::string>> values) : Config() {
    for (const auto& [key, value] : values) set(key, value);
  }

  Config& set(const std::string& key, const std::string& value) {
    check(xfer_config_set(get(), key.c_str(), value.c_str()));
    return *this;
  }
  xfer_config* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_config, xfer_config_destroy> handle_;
};

/// Uninitialized memory from xfer_alloc(). The host cannot touch a device's: use xfer::copy().
template <class T>
  requires std::is_trivially_copyable_v<T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t count, int device = XFER_HOST)
      : data_(static_cast<T*>(detail::made_by(xfer_alloc, bytes_for(count), device))),
        count_(count) {}

  T* data() { return data_.get(); }
  const T* data() const { return data_.get(); }
  size_t size() const { return data_ ? count_ : 0; }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size(); }
  const T* end() const { return data() + size(); }
  T& operator[](size_t index) { return data()[index]; }
  const T& operator[](size_t index) const { return data()[index]; }

 private:
  static size_t bytes_for(size_t count) {
    constexpr size_t kMost = std::numeric_limits<size_t>::max();
    return count > kMost / sizeof(T) ? kMost : count * sizeof(T);
  }

  detail::Owner<T, xfer_free> data_;
  size_t count_ = 0;
};

class Event;

/// Its destructor waits, but cannot report a failure: call synchronize() first.
class Stream {
 public:
  explicit Stream(int device = XFER_HOST) : handle_(detail::made_by(xfer_stream_create, device)) {}

  bool query() {
    int done = 0;
    check(xfer_stream_query(get(), &done));
    return done != 0;
  }
  void synchronize() { check(xfer_stream_synchronize(get())); }
  void wait(const Event& event);
  xfer_stream* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_stream, xfer_stream_destroy> handle_;
};

/// A call's last argument: a Stream, or nothing to return when done.
class StreamRef {
 public:
  StreamRef() = default;
  StreamRef(Stream& stream) : handle_(stream.get()) {}  // NOLINT(*-explicit-constructor)
  xfer_stream* get() const { return handle_; }

 private:
  xfer_stream* handle_ = nullptr;
};

class Event {
 public:
  Event() : handle_(detail::made_by(xfer_event_create)) {}

  void record(Stream& stream) { check(xfer_event_record(get(), stream.get())); }
  bool query() {
    int done = 0;
    check(xfer_event_query(get(), &done));
    return done != 0;
  }
  void synchronize() { check(xfer_event_synchronize(get())); }
  xfer_event* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_event, xfer_event_destroy> handle_;
};

inline void Stream::wait(const Event& event) { check(xfer_stream_wait_event(get(), event.get())); }

/// Copies between arrays of the same size in bytes, in any kinds of memory.
template <Array To, Array From>
void copy(To&& to, const From& from, StreamRef stream = {}) {
  if (detail::bytes_in(to) != detail::bytes_in(from)) {
    throw Error(XFER_INVALID_ARGUMENT, "copy: to has " + std::to_string(detail::bytes_in(to)) +
                                           " bytes, and from " +
                                           std::to_string(detail::bytes_in(from)));
  }
  check(xfer_memcpy(std::ranges::data(to), std::ranges::data(from), detail::bytes_in(to),
                    stream.get()));
}

/// The entries of Communicator::send_recv_batch().
template <Array R>
xfer_transfer send_to(int peer, const R& array, int tag = 0) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a send only reads its buffer.
  void* const data = const_cast<void*>(static_cast<const void*>(std::ranges::data(array)));
  return {XFER_SEND, data, std::ranges::size(array), detail::kDtype<R>, peer, tag};
}

template <Array R>
xfer_transfer recv_from(int peer, R&& array, int tag = 0) {
  return {XFER_RECV, std::ranges::data(array), std::ranges::size(array), detail::kDtype<R>, peer,
          tag};
}

class Communicator {
 public:
  /// Takes over a communicator of the C interface. <xfer/mpi.h> has init_mpi().
  explicit Communicator(xfer_comm* comm) : handle_(comm) {}
  Communicator(int rank, int size, xfer_all_gather_fn all_gather, void* context,
               const Config& config = {})
      : handle_(detail::made_by(xfer_comm_init_all_gather, rank, size, all_gather, context,
                                config.get())) {}

  xfer_comm* get() const { return handle_.get(); }
  int rank() const { return ask(xfer_comm_rank); }
  int size() const { return ask(xfer_comm_size); }
  int device() const { return ask(xfer_comm_device); }

  void abort() { check(xfer_comm_abort(get())); }

  /// Why the communicator has failed, if it has.
  std::optional<Error> error() const {
    xfer_error error = XFER_ERROR_INIT;
    check(xfer_comm_error(get(), &error));
    if (error.status == XFER_OK) return std::nullopt;
    return Error(error.status, error.text, {error.ranks, error.ranks + error.rank_count});
  }

  void barrier(StreamRef stream = {}) { finish(xfer_barrier(get(), stream.get())); }

  template <Array Send, Array Recv>
    requires(detail::kDtype<Send> == detail::kDtype<Recv>)
  void all_reduce(const Send& send, Recv&& recv, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_bytes("all_reduce", "send", send, detail::bytes_in(recv), recv);
    finish(xfer_all_reduce(std::ranges::data(send), std::ranges::data(recv),
                           std::ranges::size(recv), detail::kDtype<Recv>, op, get(), stream.get()));
  }

  /// In place.
  template <Array Data>
  void all_reduce(Data&& data, xfer_op op = XFER_SUM, StreamRef stream = {}) {
    all_reduce(data, data, op, stream);
  }

  /// `recv` gives the count and the output type. `x` and `scales` may have any element type.
  template <Array X, Array Scales, Array Recv>
  void quant_all_reduce(const X& x, const Scales& scales, Recv&& recv, xfer_quant format,
                        xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_quantized("quant_all_reduce", x, scales, recv, 1, format);
    finish(xfer_quant_all_reduce(std::ranges::data(x), std::ranges::data(scales),
                                 std::ranges::data(recv), std::ranges::size(recv), format,
                                 detail::kDtype<Recv>, op, get(), stream.get()));
  }

  template <Array X, Array Scales, Array Recv>
  void quant_reduce_scatter(const X& x, const Scales& scales, Recv&& recv, xfer_quant format,
                            xfer_op op = XFER_SUM, StreamRef stream = {}) {
    require_quantized("quant_reduce_scatter", x, scales, recv, size(), format);
    finish(xfer_quant_reduce_scatter(std::ranges::data(x), std::ranges::data(scales),
                                     std::ranges::data(recv), std::ranges::size(recv), format,
                                     detail::kDtype<Recv>, op, get(), stream.get()));
  }

  template <Array R>
  void send(const R& array, int peer, int tag = 0, StreamRef stream = {}) {
    finish(xfer_send(std::ranges::data(array), std::ranges::size(array), detail::kDtype<R>, peer,
                     tag, get(), stream.get()));
  }

  template <Array R>
  void recv(R&& array, int peer, int tag = 0, StreamRef stream = {}) {
    finish(xfer_recv(std::ranges::data(array), std::ranges::size(array), detail::kDtype<R>, peer,
                     tag, get(), stream.get()));
  }

  void send_recv_batch(std::span<const xfer_transfer> transfers, StreamRef stream = {}) {
    finish(xfer_send_recv_batch(transfers.data(), transfers.size(), get(), stream.get()));
  }
  void send_recv_batch(std::initializer_list<xfer_transfer> transfers, StreamRef stream = {}) {
    send_recv_batch(std::span(transfers.begin(), transfers.size()), stream);
  }

 private:
  int ask(xfer_status (*question)(const xfer_comm*, int*)) const {
    int answer = 0;
    check(question(get(), &answer));
    return answer;
  }

  void finish(xfer_status status) const {
    if (status == XFER_OK) return;
    const std::string text = xfer_last_error();
    const std::optional<Error> failure = error();
    const bool same = failure && failure->status() == status;
    throw Error(status, text, same ? failure->ranks() : std::vector<int>());
  }

  /// Refuses the call through the library, so that the other ranks do not wait for it.
  template <Array R, Array Recv>
  void require_bytes(const char* call, const char* name, const R& array, size_t needed,
                     const Recv& recv) const {
    if (detail::bytes_in(array) == needed) return;
    const std::string reason = std::string(call) + ": " + name + " has " +
                               std::to_string(detail::bytes_in(array)) + " bytes, and a recv of " +
                               std::to_string(std::ranges::size(recv)) + " elements needs " +
                               std::to_string(needed);
    finish(xfer_comm_refuse(get(), reason.c_str()));
  }

  template <Array X, Array Scales, Array Recv>
  void require_quantized(const char* call, const X& x, const Scales& scales, const Recv& recv,
                         int parts, xfer_quant format) const {
    QuantBytes needed;
    const uint64_t count = std::ranges::size(recv) * static_cast<uint64_t>(parts);
    // A wrong format is for the call itself to refuse.
    if (xfer_quant_bytes(format, count, &needed.elements, &needed.scales) != XFER_OK) return;
    require_bytes(call, "x", x, needed.elements, recv);
    require_bytes(call, "scales", scales, needed.scales, recv);
  }

  detail::Owner<xfer_comm, xfer_comm_destroy> handle_;
};

}  // namespace xfer

#endif
