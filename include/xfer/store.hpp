// The C++20 interface to the object store. <xfer/store.h> documents what each call does.
#ifndef XFER_STORE_HPP
#define XFER_STORE_HPP

#include <xfer/store.h>

#include <optional>
#include <xfer/resources.hpp>

namespace xfer {

/// What a member brings to the store: see xfer_store_options.
struct StoreOptions {
  uint64_t segment_size = uint64_t{1} << 30;   ///< The host memory that it lends.
  uint64_t local_buffer = uint64_t{20} << 20;  ///< The staging that it keeps.
  bool serve = false;                          ///< Whether it also runs the directory.
  /// Where other members reach its segment. If it is empty, the store chooses.
  // NOLINTNEXTLINE(readability-redundant-member-init): so that it may be left out.
  std::string listen = {};
};

/// How an object is kept.
struct PutOptions {
  uint32_t replicas = 1;  ///< 1 to 16, each on another member.
  bool pinned = false;    ///< It is never evicted.
};

/// An array as part of an Object. That of a get must not be const.
template <Array R>
xfer_span span_of(const R& array) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a put only reads it.
  return {const_cast<void*>(static_cast<const void*>(std::ranges::data(array))),
          detail::bytes_in(array)};
}

/// One of a batch, which fills in the last two.
struct Object {
  std::string key;  ///< Any 1 to XFER_MAX_KEY bytes.
  /// Its bytes, one span after another, for a put or a get.
  // NOLINTNEXTLINE(readability-redundant-member-init): as above.
  std::vector<xfer_span> spans = {};
  xfer_status status = XFER_OK;  ///< What became of it.
  uint64_t bytes = 0;            ///< Its size.
};

/// One member of a store. That a key exists, or does not, is a result. All other failures of single
/// objects throw.
class Store {
 public:
  /// Joins the store whose directory is at HOST:PORT.
  explicit Store(const std::string& address, const StoreOptions& given = {},
                 const Config& config = {}) {
    const xfer_store_options options{sizeof options, given.segment_size, given.local_buffer,
                                     given.serve ? 1 : 0,
                                     given.listen.empty() ? nullptr : given.listen.c_str()};
    handle_.reset(detail::made_by(xfer_store_open, address.c_str(), &options, config.get()));
  }

  /// The directory's HOST:PORT.
  std::string address() const {
    const char* text = nullptr;
    check(xfer_store_address(get(), &text));
    return text;
  }

  /// Stores an object. False if the key exists, and has kept its value.
  template <Array R>
  bool put(const std::string& key, const R& data, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    return run_one(xfer_store_batch_put_from, key, span_of(data), XFER_EXISTS, &options)
        .has_value();
  }
  /// Stores an object in place of any that the key has.
  template <Array R>
  void upsert(const std::string& key, const R& data, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    run_one(xfer_store_batch_upsert_from, key, span_of(data), XFER_OK, &options);
  }
  /// Fills `into` from its start. Gives the object's size, or nothing if there is none.
  template <Array R>
  std::optional<uint64_t> get_into(const std::string& key, R&& into) {
    return run_one(xfer_store_batch_get_into, key,
                   {std::ranges::data(into), detail::bytes_in(into)}, XFER_NOT_FOUND);
  }
  /// The object's size, or nothing if there is none.
  std::optional<uint64_t> object_size(const std::string& key) {
    return run_one(xfer_store_batch_object_size, key, {}, XFER_NOT_FOUND);
  }
  /// Whether an object has the key.
  bool exists(const std::string& key) { return object_size(key).has_value(); }
  /// False if there was no such object.
  bool remove(const std::string& key) {
    return run_one(xfer_store_batch_remove, key, {}, XFER_NOT_FOUND).has_value();
  }
  /// A pinned object is never evicted. False if there is none.
  bool set_pinned(const std::string& key, bool pinned) {
    return run_one(xfer_store_batch_set_pinned, key, {}, XFER_NOT_FOUND, pinned ? 1 : 0)
        .has_value();
  }

  /// put() for each object. A batch throws only if it fails as a whole.
  void batch_put_from(std::span<Object> objects, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    run(xfer_store_batch_put_from, objects, &options);
  }
  /// upsert() for each object.
  void batch_upsert_from(std::span<Object> objects, const PutOptions& given = {}) {
    const xfer_put_options options = convert(given);
    run(xfer_store_batch_upsert_from, objects, &options);
  }
  /// get_into() for each object.
  void batch_get_into(std::span<Object> objects) { run(xfer_store_batch_get_into, objects); }
  /// object_size() for each object.
  void batch_object_size(std::span<Object> objects) { run(xfer_store_batch_object_size, objects); }
  /// remove() for each object.
  void batch_remove(std::span<Object> objects) { run(xfer_store_batch_remove, objects); }
  /// set_pinned() for each object.
  void batch_set_pinned(std::span<Object> objects, bool pinned) {
    run(xfer_store_batch_set_pinned, objects, pinned ? 1 : 0);
  }

  /// Of the whole store.
  xfer_store_stats stats() {
    xfer_store_stats found = XFER_STORE_STATS_INIT;
    check(xfer_store_get_stats(get(), &found));
    return found;
  }

  /// For the C interface. This still owns it.
  xfer_store* get() const { return handle_.get(); }

 private:
  static xfer_put_options convert(const PutOptions& given) {
    return {sizeof(xfer_put_options), given.replicas, given.pinned ? 1 : 0};
  }

  /// Nothing if it has failed with `allowed`.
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
    std::vector<xfer_object> listed;
    listed.reserve(objects.size());
    for (const Object& object : objects) {
      listed.push_back({object.key.data(), object.key.size(), object.spans.data(),
                        object.spans.size(), XFER_OK, 0});
    }
    const xfer_status status = function(get(), listed.data(), listed.size(), args...);
    for (size_t at = 0; at < objects.size(); ++at) {
      objects[at].status = listed[at].status;
      objects[at].bytes = listed[at].bytes;
    }
    check(status);
  }

  detail::Owner<xfer_store, xfer_store_close> handle_;
};

}  // namespace xfer

#endif
