// Part of <xfer/xfer.hpp>: errors, types, settings, memory and streams.
#ifndef XFER_RESOURCES_HPP
#define XFER_RESOURCES_HPP

#include <xfer/xfer.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace xfer {

/// What every failed call throws. what() has the cause in words.
class Error : public std::runtime_error {
 public:
  /// For a program's own failures too.
  Error(xfer_status status, const std::string& text, std::vector<int> ranks = {})
      : std::runtime_error(text), status_(status), ranks_(std::move(ranks)) {}

  /// The kind of failure.
  xfer_status status() const { return status_; }
  /// The ranks at fault, if a communicator's own call failed it. See also Communicator::error().
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  xfer_status status_;
  std::vector<int> ranks_;
};

/// Throws for a failed call of the C interface.
inline void check(xfer_status status) {
  if (status == XFER_OK) return;
  const int* ranks = nullptr;
  const int count = xfer_last_error_ranks(&ranks);
  throw Error(status, xfer_last_error(), {ranks, ranks + count});
}

/// An XFER_FP16 element, for which C++20 has no type.
struct Fp16 {
  uint16_t bits;  ///< Its encoding.
};

/// An XFER_BF16 element, for which C++20 has no type.
struct Bf16 {
  uint16_t bits;  ///< Its encoding.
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

/// What calls take as an array, such as std::vector, std::span or Buffer.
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

/// How many devices this process has.
inline int device_count() { return detail::made_by(xfer_device_count); }

/// Such as "emulated device 3".
inline std::string device_name(int device) { return detail::made_by(xfer_device_name, device); }

/// A named format, such as "int8" or "mxfp4".
inline xfer_quant quant(const std::string& name) {
  return detail::made_by(xfer_quant_from_name, name.c_str());
}

/// The sizes of the two arrays of quantized data, in bytes.
struct QuantBytes {
  size_t elements = 0;  ///< Of `x`.
  size_t scales = 0;    ///< Of `scales`.
};

/// What `count` elements take in `format`.
inline QuantBytes quant_bytes(xfer_quant format, uint64_t count) {
  QuantBytes bytes;
  check(xfer_quant_bytes(format, count, &bytes.elements, &bytes.scales));
  return bytes;
}

/// How floats are quantized, such as Compression("mxfp4").stochastic(step).with_residual(residual).
struct Compression : xfer_compression {
  /// Rounds to nearest, with neither rotation nor residual.
  explicit Compression(xfer_quant chosen) : xfer_compression XFER_COMPRESSION_INIT {
    format = chosen;
  }
  /// The same for a named format.
  explicit Compression(const std::string& name) : Compression(quant(name)) {}

  /// A copy that rounds at random. Change the seed with each step.
  [[nodiscard]] Compression stochastic(uint64_t from_seed) const {
    Compression changed = *this;
    changed.rounding = XFER_STOCHASTIC;
    changed.seed = from_seed;
    return changed;
  }
  /// A copy with XFER_HADAMARD.
  [[nodiscard]] Compression rotated() const {
    Compression changed = *this;
    changed.rotation = XFER_HADAMARD;
    return changed;
  }
  /// A copy with error feedback through `array`, which starts as zeros.
  [[nodiscard]] Compression with_residual(std::span<float> array) const {
    Compression changed = *this;
    changed.residual = array.data();
    changed.residual_count = array.size();
    return changed;
  }
};

/// Settings that override the environment.
class Config {
 public:
  /// Sets nothing.
  Config() : handle_(detail::made_by(xfer_config_create)) {}
  /// From keys and values, such as {{"timeout", "60"}}.
  Config(std::initializer_list<std::pair<std::string, std::string>> values) : Config() {
    for (const auto& [key, value] : values) set(key, value);
  }

  /// Throws on an unknown key or a malformed value.
  Config& set(const std::string& key, const std::string& value) {
    check(xfer_config_set(get(), key.c_str(), value.c_str()));
    return *this;
  }
  /// A config file or a rank table.
  Config& load(const std::string& path) {
    check(xfer_config_load(get(), path.c_str()));
    return *this;
  }
  /// For the C interface. This still owns it.
  xfer_config* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_config, xfer_config_destroy> handle_;
};

/// Uninitialized memory from xfer_alloc(). The host cannot touch a device's: use xfer::copy().
template <class T>
  requires std::is_trivially_copyable_v<T>
class Buffer {
 public:
  /// An empty one.
  Buffer() = default;
  /// Of `count` elements, on a device or on XFER_HOST.
  explicit Buffer(size_t count, int device = XFER_HOST)
      : data_(static_cast<T*>(detail::made_by(xfer_alloc, bytes_for(count), device))),
        count_(count) {}

  /// The first element, or null if it is empty.
  T* data() { return data_.get(); }
  const T* data() const { return data_.get(); }
  /// The number of elements.
  size_t size() const { return data_ ? count_ : 0; }
  /// Its iterators, which are pointers.
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size(); }
  const T* end() const { return data() + size(); }
  /// An element in host memory. The index is not checked.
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

/// Keeps a program's own array registered: see xfer_register().
class Registration {
 public:
  /// The array must outlive this.
  template <Array R>
    requires std::ranges::borrowed_range<R>
  explicit Registration(R&& array) {
    check(xfer_register(std::ranges::data(array), detail::bytes_in(array)));
    data_.reset(std::ranges::data(array));
  }

 private:
  detail::Owner<void, xfer_deregister> data_;
};

class Event;

/// Runs calls one after another, in the background. Its destructor waits, but cannot report a
/// failure: call synchronize() first.
class Stream {
 public:
  /// Of a device, or of XFER_HOST. Either takes arrays of every kind.
  explicit Stream(int device = XFER_HOST) : handle_(detail::made_by(xfer_stream_create, device)) {}
  /// Around a cudaStream_t or a cl_command_queue: see xfer_stream_wrap().
  Stream(int device, void* native) : handle_(detail::made_by(xfer_stream_wrap, device, native)) {}

  /// Whether all queued calls have run. Throws if one has failed.
  bool query() {
    int done = 0;
    check(xfer_stream_query(get(), &done));
    return done != 0;
  }
  /// Waits for all queued calls, and throws the first failure among them.
  void synchronize() { check(xfer_stream_synchronize(get())); }
  /// Holds back later calls until the event is reached.
  void wait_event(const Event& event);
  /// For the C interface. This still owns it.
  xfer_stream* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_stream, xfer_stream_destroy> handle_;
};

/// A call's last argument: a Stream, or nothing to return when done.
class StreamRef {
 public:
  /// No stream.
  StreamRef() = default;
  /// Does not own the stream.
  StreamRef(Stream& stream) : handle_(stream.get()) {}  // NOLINT(*-explicit-constructor)
  /// For the C interface. Null for no stream.
  xfer_stream* get() const { return handle_; }

 private:
  xfer_stream* handle_ = nullptr;
};

/// A point in a stream.
class Event {
 public:
  /// It counts as reached until it is recorded.
  Event() : handle_(detail::made_by(xfer_event_create)) {}

  /// Moves it to the present end of the stream.
  void record(Stream& stream) { check(xfer_event_record(get(), stream.get())); }
  /// Whether it is reached. Throws if a call before it has failed.
  bool query() {
    int done = 0;
    check(xfer_event_query(get(), &done));
    return done != 0;
  }
  /// As query(), after waiting up to `seconds`.
  bool wait_for(double seconds) {
    int done = 0;
    check(xfer_event_wait_for(get(), seconds, &done));
    return done != 0;
  }
  /// Waits until it is reached. Throws if a call before it has failed.
  void synchronize() { check(xfer_event_synchronize(get())); }
  /// For the C interface. This still owns it.
  xfer_event* get() const { return handle_.get(); }

 private:
  detail::Owner<xfer_event, xfer_event_destroy> handle_;
};

inline void Stream::wait_event(const Event& event) {
  check(xfer_stream_wait_event(get(), event.get()));
}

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

namespace detail {

inline void require_quant_bytes(const char* call, size_t x, size_t scales, xfer_quant format,
                                uint64_t count) {
  const QuantBytes needed = quant_bytes(format, count);
  if (x == needed.elements && scales == needed.scales) return;
  throw Error(XFER_INVALID_ARGUMENT, std::string(call) + ": x and scales have " +
                                         std::to_string(x) + " and " + std::to_string(scales) +
                                         " bytes, and " + std::to_string(count) +
                                         " elements need " + std::to_string(needed.elements) +
                                         " and " + std::to_string(needed.scales));
}

}  // namespace detail

/// Encodes floats into `x` and `scales`, which may have any element type.
template <Array From, Array X, Array Scales>
void quantize(const From& from, X&& x, Scales&& scales, const Compression& how,
              StreamRef stream = {}) {
  const uint64_t count = std::ranges::size(from);
  detail::require_quant_bytes("quantize", detail::bytes_in(x), detail::bytes_in(scales), how.format,
                              count);
  check(xfer_quantize(std::ranges::data(from), std::ranges::data(x), std::ranges::data(scales),
                      count, detail::kDtype<From>, &how, stream.get()));
}

/// The inverse of quantize(). `to` gives the count and the type.
template <Array X, Array Scales, Array To>
void dequantize(const X& x, const Scales& scales, To&& to, const Compression& how,
                StreamRef stream = {}) {
  const uint64_t count = std::ranges::size(to);
  detail::require_quant_bytes("dequantize", detail::bytes_in(x), detail::bytes_in(scales),
                              how.format, count);
  check(xfer_dequantize(std::ranges::data(x), std::ranges::data(scales), std::ranges::data(to),
                        count, detail::kDtype<To>, &how, stream.get()));
}

}  // namespace xfer

#endif
