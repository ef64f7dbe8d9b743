// The C++20 interface to the object store. <xfer/store.h> documents each call in full. The
// directory is the store's metadata server.
#ifndef XFER_STORE_HPP
#define XFER_STORE_HPP

#include <xfer/store.h>

#include <algorithm>
#include <optional>
#include <xfer/resources.hpp>

namespace xfer {

/// The options of a store member. See xfer_store_options.
struct StoreOptions {
  uint64_t segment_size = uint64_t{1} << 30;   ///< Bytes of host memory to contribute.
  uint64_t local_buffer = uint64_t{20} << 20;  ///< Bytes of staging buffer.
  bool serve = false;                          ///< Whether to run the directory too.
  /// The address at which other members reach this member's segment. If it is empty, the store
  /// chooses the address.
  // NOLINTNEXTLINE(readability-redundant-member-init): so that it may be left out.
  std::string listen = {};
};

/// The options of a put or an upsert.
struct PutOptions {
  uint32_t replicas = 1;  ///< The number of copies, 1 to 16, each on a different member.
  bool pinned = false;    ///< Whether the object is protected from eviction.
};

/// Describes an array as one span of an Object. An array that a get fills must not be const.
template <Array R>
xfer_span span_of(const R& array) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a put only reads it.
  return {const_cast<void*>(static_cast<const void*>(std::ranges::data(array))),
          detail::bytes_in(array)};
}

/// One entry of a batch. The batch call fills in `status` and `bytes`.
struct Object {
  std::string key;  ///< The key: any 1 to XFER_MAX_KEY bytes.
  /// The buffers whose concatenation is the value, for a put or a get.
  // NOLINTNEXTLINE(readability-redundant-member-init): as above.
  std::vector<xfer_span> spans = {};
  xfer_status status = XFER_OK;  ///< Output: the result for this object.
  uint64_t bytes = 0;            ///< Output: the size of the object.
};

namespace detail {

/// A batch as the C interface takes it.
class ObjectList {
 public:
  explicit ObjectList(std::span<Object> objects) : objects_(objects) {
    listed_.reserve(objects.size());
    for (const Object& object : objects) {
      listed_.push_back({object.key.data(), object.key.size(), object.spans.data(),
                         object.spans.size(), XFER_OK, 0});
    }
  }

  xfer_object* data() { return listed_.data(); }
  void copy_results() const {
    for (size_t at = 0; at < listed_.size(); ++at) {
      objects_[at].status = listed_[at].status;
      objects_[at].bytes = listed_[at].bytes;
    }
  }

 private:
  std::span<Object> objects_;
  std::vector<xfer_object> listed_;
};

}  // namespace detail

/// An asynchronous batch. Its objects and their buffers must outlive it. Destroying an unfinished
/// one cancels it or, if it has begun, waits for it.
class [[nodiscard]] BatchRequest {
 public:
  /// For Store, which starts batches.
  BatchRequest(detail::ObjectList objects, Request request)
      : objects_(std::move(objects)), request_(std::move(request)) {}
  /// Takes over the batch of `other`, which becomes empty.
  BatchRequest(BatchRequest&& other) noexcept = default;
  /// Destroys this batch, and takes over that of `other`.
  BatchRequest& operator=(BatchRequest&& other) noexcept {
    request_ = std::move(other.request_);
    objects_ = std::move(other.objects_);
    return *this;
  }

  /// Blocks until the batch has finished, and fills in the objects' results. Throws if the batch
  /// has failed as a whole.
  void wait() {
    request_.wait();
    objects_.copy_results();
  }
  /// Like wait(), but waits at most `seconds`. Returns false if the batch has not finished.
  bool wait_for(double seconds) {
    const bool is_done = request_.wait_for(seconds);
    if (is_done) objects_.copy_results();
    return is_done;
  }

 private:
  detail::ObjectList objects_;
  Request request_;
};

/// One member of a store. A call on a single key reports an existing or missing key through its
/// return value, and throws on any other failure. A batch call reports each object's result in its
/// `status`, and throws only if the batch fails as a whole.
class Store {
 public:
  /// Joins the store whose directory listens at `address` (HOST:PORT).
  explicit Store(const std::string& address, const StoreOptions& given = {},
                 const Config& config = {}) {
    const xfer_store_options options{sizeof options, given.segment_size, given.local_buffer,
                                     given.serve ? 1 : 0,
                                     given.listen.empty() ? nullptr : given.listen.c_str()};
    handle_.reset(detail::made_by(xfer_store_open, address.c_str(), &options, config.get()));
  }

  /// Returns the directory's HOST:PORT.
  std::string address() const {
    const char* text = nullptr;
    check(xfer_store_address(get(), &text));
    return text;
  }

  /// Stores an object. Returns false if the key already exists, and keeps the old value.
  template <Array R>
  bool put(const std::string& key, const R& data, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    return run_one(xfer_store_batch_put_from, key, span_of(data), XFER_EXISTS, &options)
        .has_value();
  }
  /// Stores an object, replacing the key's value if it has one.
  template <Array R>
  void upsert(const std::string& key, const R& data, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    run_one(xfer_store_batch_upsert_from, key, span_of(data), XFER_OK, &options);
  }
  /// Reads an object into the start of `into`. Returns the size of the object, or std::nullopt if
  /// the key does not exist.
  template <Array R>
  std::optional<uint64_t> get_into(const std::string& key, R&& into) {
    return run_one(xfer_store_batch_get_into, key,
                   {std::ranges::data(into), detail::bytes_in(into)}, XFER_NOT_FOUND);
  }
  /// Returns the size of the object, or std::nullopt if the key does not exist.
  std::optional<uint64_t> object_size(const std::string& key) {
    return run_one(xfer_store_batch_object_size, key, {}, XFER_NOT_FOUND);
  }
  /// Returns whether the key exists.
  bool exists(const std::string& key) { return object_size(key).has_value(); }
  /// Removes an object. Returns false if the key did not exist.
  bool remove(const std::string& key) {
    return run_one(xfer_store_batch_remove, key, {}, XFER_NOT_FOUND).has_value();
  }
  /// Pins an object, which protects it from eviction, or unpins it. Returns false if the key does
  /// not exist.
  bool set_pinned(const std::string& key, bool pinned) {
    return run_one(xfer_store_batch_set_pinned, key, {}, XFER_NOT_FOUND, pinned ? 1 : 0)
        .has_value();
  }

  /// Returns the keys that start with `prefix`, sorted. See xfer_store_list().
  std::vector<std::string> keys(std::string_view prefix = {}) {
    std::vector<std::string> found;
    const auto add = [](const char* key, size_t bytes, void* list) {
      static_cast<std::vector<std::string>*>(list)->emplace_back(key, bytes);
    };
    check(xfer_store_list(get(), prefix.data(), prefix.size(), add, &found));
    std::ranges::sort(found);
    return found;
  }
  /// Removes the objects whose keys start with `prefix`, and returns their number.
  uint64_t remove_prefix(std::string_view prefix) {
    uint64_t removed = 0;
    check(xfer_store_remove_prefix(get(), prefix.data(), prefix.size(), &removed));
    return removed;
  }
  /// Removes all objects, and returns their number.
  uint64_t clear() {
    uint64_t removed = 0;
    check(xfer_store_clear(get(), &removed));
    return removed;
  }

  /// Runs put() for each object.
  void batch_put_from(std::span<Object> objects, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    run(xfer_store_batch_put_from, objects, &options);
  }
  /// Runs upsert() for each object.
  void batch_upsert_from(std::span<Object> objects, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    run(xfer_store_batch_upsert_from, objects, &options);
  }
  /// Runs get_into() for each object.
  void batch_get_into(std::span<Object> objects) { run(xfer_store_batch_get_into, objects); }
  /// Runs object_size() for each object.
  void batch_object_size(std::span<Object> objects) { run(xfer_store_batch_object_size, objects); }
  /// Runs remove() for each object.
  void batch_remove(std::span<Object> objects) { run(xfer_store_batch_remove, objects); }
  /// Runs set_pinned() for each object.
  void batch_set_pinned(std::span<Object> objects, bool pinned) {
    run(xfer_store_batch_set_pinned, objects, pinned ? 1 : 0);
  }

  /// Starts batch_put_from(). See xfer_store_batch_put_from_async().
  BatchRequest batch_put_from_async(std::span<Object> objects, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    return start(xfer_store_batch_put_from_async, objects, &options);
  }
  /// Starts batch_upsert_from().
  BatchRequest batch_upsert_from_async(std::span<Object> objects, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    return start(xfer_store_batch_upsert_from_async, objects, &options);
  }
  /// Starts batch_get_into().
  BatchRequest batch_get_into_async(std::span<Object> objects) {
    return start(xfer_store_batch_get_into_async, objects);
  }

  /// Returns the statistics of the whole store.
  xfer_store_stats stats() {
    xfer_store_stats found = XFER_STORE_STATS_INIT;
    check(xfer_store_get_stats(get(), &found));
    return found;
  }

  /// Returns the C handle, which this object still owns.
  xfer_store* get() const { return handle_.get(); }

 private:
  static xfer_put_options convert(const PutOptions& given) {
    return {sizeof(xfer_put_options), given.replicas, given.pinned ? 1 : 0};
  }

  /// Returns the object's size, or std::nullopt if the call failed with the status `allowed`.
  template <class Function, class... Args>
  std::optional<uint64_t> run_one(Function function, const std::string& key, xfer_span span,
                                  xfer_status allowed, Args... args) {
    xfer_object object{key.data(), key.size(), &span, 1, XFER_OK, 0};
    check(function(get(), &object, 1, args...));
    if (object.status != allowed) check(object.status);
    return object.status == XFER_OK ? std::optional(object.bytes) : std::nullopt;
  }

  template <class Function, class... Args>
  void run(Function function, std::span<Object> objects, Args... args) {
    detail::ObjectList list(objects);
    const xfer_status status = function(get(), list.data(), objects.size(), args...);
    list.copy_results();
    check(status);
  }

  template <class Function, class... Args>
  BatchRequest start(Function function, std::span<Object> objects, Args... args) {
    detail::ObjectList list(objects);
    Request request;
    check(function(get(), list.data(), objects.size(), args..., request.renew()));
    return {std::move(list), std::move(request)};
  }

  detail::Owner<xfer_store, xfer_store_close> handle_;
};

}  // namespace xfer

#endif
