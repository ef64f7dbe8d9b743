#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <xfer/store.h>

#include "config.h"
#include "owned.h"

namespace xfer::python {
namespace {

using Store = OwnedHandle<xfer_store>;
using Keys = std::vector<nb::bytes>;
/// For each key, the addresses and sizes of its pieces.
using Spans = std::vector<std::vector<std::pair<Address, size_t>>>;

/// The objects of a batch, which the library fills with their results.
class StoreBatch {
 public:
  StoreBatch(const Keys& keys, const Spans& given) : keys_(keys), spans_(keys.size()) {
    for (size_t index = 0; index < keys.size(); ++index) {
      if (index < given.size()) {
        for (const auto& [address, bytes] : given[index])
          spans_[index].push_back({at(address), bytes});
      }
      objects_.push_back({keys[index].c_str(), keys[index].size(), spans_[index].data(),
                          spans_[index].size(), XFER_OK, 0});
    }
  }
  StoreBatch(StoreBatch&&) = default;

  template <class Function, class... Args>
  xfer_status pass_to(Function function, xfer_store* store, Args... args) {
    return function(store, objects_.data(), objects_.size(), args...);
  }

  /// A status and a size for each key.
  nb::list results() const {
    nb::list results;
    for (const xfer_object& object : objects_) {
      results.append(nb::make_tuple(static_cast<int>(object.status), object.bytes));
    }
    return results;
  }

 private:
  Keys keys_;
  std::vector<std::vector<xfer_span>> spans_;
  std::vector<xfer_object> objects_;
};

/// Returns the results, and the first failure among them.
template <class Function, class... Args>
nb::tuple run_batch(const Store& store, const Keys& keys, const Spans& spans, Function function,
                    Args... args) {
  StoreBatch batch(keys, spans);
  std::string text;
  store.run([&](xfer_store* opened) {
    const xfer_status status = batch.pass_to(function, opened, args...);
    text = xfer_last_error();
    return status;
  });
  return nb::make_tuple(batch.results(), nb::bytes(text.data(), text.size()));
}

/// Returns the PostedCall, which keeps `values` alive, and the StoreBatch.
template <class Function, class... Args>
nb::tuple post_batch(const Store& store, const Keys& keys, const Spans& spans, nb::handle values,
                     Function function, Args... args) {
  const nb::object batch = nb::cast(StoreBatch(keys, spans));
  nb::object kept = nb::make_tuple(batch, values);
  xfer_request* request = nullptr;
  check(nb::cast<StoreBatch&>(batch).pass_to(function, store.open().get(), args..., &request));
  return nb::make_tuple(adopt_request(request, std::move(kept)), batch);
}

/// Returns the results, the first failure among them, and the values as bytes.
nb::tuple get_values(const Store& store, const Keys& keys) {
  struct Values {
    BlockingCall call;
    std::vector<nb::object> each;
  } values{BlockingCall(), std::vector<nb::object>(keys.size(), nb::none())};
  const auto allocate = [](size_t index, uint64_t bytes, void* context) {
    auto& into = *static_cast<Values*>(context);
    void* data = nullptr;
    into.call.call_back([&] {
      PyObject* const made = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(bytes));
      if (made == nullptr) throw nb::python_error();
      into.each[index] = nb::steal(made);
      data = PyBytes_AsString(made);
    });
    return data;
  };
  StoreBatch batch(keys, {});
  std::string text;
  const std::shared_ptr<xfer_store> opened = store.open();
  values.call.run([&] {
    const xfer_status status =
        batch.pass_to(xfer_store_batch_get, opened.get(), +allocate, &values);
    text = xfer_last_error();
    return status;
  });
  return nb::make_tuple(batch.results(), nb::bytes(text.data(), text.size()), values.each);
}

nb::list list_keys(const Store& store, const nb::bytes& prefix) {
  std::vector<std::string> found;
  const auto add = [](const char* key, size_t bytes, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(key, bytes);
  };
  const std::string text(prefix.c_str(), prefix.size());
  store.run([&](xfer_store* opened) {
    return xfer_store_list(opened, text.data(), text.size(), add, &found);
  });
  nb::list keys;
  for (const std::string& key : found) keys.append(nb::bytes(key.data(), key.size()));
  return keys;
}

/// The address, the two sizes and `listen`, from the config's file or else the defaults.
nb::tuple store_options_in(const Config& config) {
  const char* address = nullptr;
  xfer_store_options options = XFER_STORE_OPTIONS_INIT;
  check(xfer_config_get_store(config.get(), &address, &options));
  const auto text = [](const char* given) {
    return given == nullptr ? nb::none() : nb::cast(given);
  };
  return nb::make_tuple(text(address), options.segment_size, options.local_buffer,
                        text(options.listen));
}

Store open_store(const std::string& address, uint64_t segment_size, uint64_t local_buffer,
                 bool serve, const std::optional<std::string>& listen, const Config& config) {
  const xfer_store_options options{sizeof options, segment_size, local_buffer, serve ? 1 : 0,
                                   listen ? listen->c_str() : nullptr};
  return {[&](xfer_store** made) {
            return xfer_store_open(made, address.c_str(), &options, config.get());
          },
          xfer_store_close};
}

}  // namespace

void bind_store(nb::module_& module) {
  nb::class_<Store>(module, "Store")
      .def("address",
           [](const Store& self) {
             const char* address = nullptr;
             check(xfer_store_address(self.open().get(), &address));
             return address;
           })
      .def("put",
           [](const Store& self, const Keys& keys, const Spans& spans, uint32_t replicas,
              bool pinned, bool replaces) {
             const xfer_put_options options{sizeof options, replicas, pinned ? 1 : 0};
             return run_batch(self, keys, spans,
                              replaces ? xfer_store_batch_upsert_from : xfer_store_batch_put_from,
                              &options);
           })
      .def("get",
           [](const Store& self, const Keys& keys, const Spans& spans) {
             return run_batch(self, keys, spans, xfer_store_batch_get_into);
           })
      .def("post_put",
           [](const Store& self, const Keys& keys, const Spans& spans, nb::handle values,
              uint32_t replicas, bool pinned, bool replaces) {
             const xfer_put_options options{sizeof options, replicas, pinned ? 1 : 0};
             return post_batch(
                 self, keys, spans, values,
                 replaces ? xfer_store_batch_upsert_from_async : xfer_store_batch_put_from_async,
                 &options);
           })
      .def("post_get",
           [](const Store& self, const Keys& keys, const Spans& spans, nb::handle values) {
             return post_batch(self, keys, spans, values, xfer_store_batch_get_into_async);
           })
      .def("get_values", get_values)
      .def("keys", list_keys)
      .def("remove_prefix",
           [](const Store& self, const nb::bytes& prefix) {
             const std::string text(prefix.c_str(), prefix.size());
             uint64_t removed = 0;
             self.run([&](xfer_store* store) {
               return xfer_store_remove_prefix(store, text.data(), text.size(), &removed);
             });
             return removed;
           })
      .def("clear",
           [](const Store& self) {
             uint64_t removed = 0;
             self.run([&](xfer_store* store) { return xfer_store_clear(store, &removed); });
             return removed;
           })
      .def("object_size",
           [](const Store& self, const Keys& keys) {
             return run_batch(self, keys, {}, xfer_store_batch_object_size);
           })
      .def("remove",
           [](const Store& self, const Keys& keys) {
             return run_batch(self, keys, {}, xfer_store_batch_remove);
           })
      .def("set_pinned",
           [](const Store& self, const Keys& keys, bool pinned) {
             return run_batch(self, keys, {}, xfer_store_batch_set_pinned, pinned ? 1 : 0);
           })
      .def("stats",
           [](const Store& self) {
             xfer_store_stats got = XFER_STORE_STATS_INIT;
             self.run([&](xfer_store* store) { return xfer_store_get_stats(store, &got); });
             return std::vector{
                 got.members,      got.objects, got.capacity_bytes,   got.used_bytes,
                 got.pinned_bytes, got.hits,    got.misses,           got.puts,
                 got.evictions,    got.losses,  got.under_replicated, got.replications};
           })
      .def("close", &Store::close);
  nb::class_<StoreBatch>(module, "StoreBatch").def("results", &StoreBatch::results);
  module.def("open_store", open_store);
  module.def("store_options_in", store_options_in);
  module.def("register_memory", [](Address address, size_t bytes) {
    BlockingCall().run([&] { return xfer_register(at(address), bytes); });
  });
  module.def("deregister_memory", [](Address address) {
    BlockingCall().run([&] { return xfer_deregister(at(address)); });
  });
  module.def("parse_size", [](const char* text) {
    uint64_t bytes = 0;
    check(xfer_parse_size(text, &bytes));
    return bytes;
  });
}

}  // namespace xfer::python
