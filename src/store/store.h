#pragma once

#include <xfer/store.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/directory/directory_server.h"
#include "store/member/directory_client.h"
#include "store/member/replicator.h"
#include "store/posted_batches.h"
#include "trace/access_tracer.h"

namespace xfer::impl::store {

/// One object of a batch, and its result.
struct BatchItem {
  std::string_view key;
  std::vector<BufferView> spans;
  uint64_t bytes = 0;
  std::optional<Error> failure;
  /// For a put: the version of the first attempt that may have been committed, or 0.
  uint64_t call = 0;
};

struct PutOptions {
  uint32_t replicas = 1;  ///< 1 to kMaxReplicas.
  bool is_pinned = false;
  bool replaces = false;
};

/// One member of a store, and its operations. Thread-safe. An operation throws only errors that
/// concern the whole batch, and reports the others in the items.
class Store {
 public:
  Store(const Settings& settings, std::string_view address, const xfer_store_options& options);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  const std::string& address() const { return address_; }

  void put(std::span<BatchItem> items, const PutOptions& options);
  /// If given, `allocate` sets the spans of an item that is found, once its size is known.
  void get(std::span<BatchItem> items, const std::function<void(BatchItem&)>& allocate = nullptr);
  void look_up(std::span<BatchItem> items);
  void remove(std::span<BatchItem> items);
  void set_pinned(std::span<BatchItem> items, bool is_pinned);
  /// Visits the readable objects' keys, in no particular order.
  void list(std::string_view prefix, const std::function<void(std::string_view)>& visit);
  /// Returns how many objects it removed.
  uint64_t remove_prefix(std::string_view prefix);
  proto::Stats stats();

  /// Gets have their own queue, so that they do not wait behind large puts.
  PostedBatches& posted_puts() { return puts_; }
  PostedBatches& posted_gets() { return gets_; }

 private:
  template <class Attempt>
  void run(std::string_view name, std::span<BatchItem> items, Attempt attempt);
  void query_each(std::string_view name, std::span<BatchItem> items, const proto::Query& query);
  void scan(proto::Query::Kind kind, std::string_view prefix,
            const std::function<void(const proto::Response&)>& take_page);

  std::shared_ptr<AccessTracer> tracer_;  ///< Null without XFER_TRACE.
  std::unique_ptr<DirectoryServer> directory_;
  Replicator replicator_;  ///< The client calls it, and so is destroyed first.
  std::unique_ptr<DirectoryClient> client_;
  PostedBatches puts_;
  PostedBatches gets_;
  std::string address_;
};

/// Queries a directory's statistics without joining the store.
proto::Stats fetch_stats(std::string_view address, const Settings& settings);

}  // namespace xfer::impl::store
