#include "transport/fabric/rdma_window.h"

#include <algorithm>

#include "memory/copy.h"

namespace xfer::impl {
namespace {

constexpr size_t kMaxOperations = 64;
/// A cancellation waits for these.
constexpr size_t kMaxBytesInFlight = 4 * kMiB;
constexpr size_t kMaxOperationBytes = kMiB;

}  // namespace

bool RdmaWindow::overlaps_write(const RemoteAccess& access) const {
  return access.is_write && std::ranges::any_of(entries_, [&](const Entry& entry) {
           return entry.access.address < access.address + access.local.bytes &&
                  access.address < entry.access.address + entry.access.local.bytes;
         });
}

size_t RdmaWindow::start(uint64_t client, fi_addr_t peer, const RemoteAccess& access) {
  if (entries_.size() == kMaxOperations || bytes_ >= kMaxBytesInFlight) return 0;
  const auto operation = std::make_shared<FabricEndpoint::Operation>();
  operation->client = client;
  operation->registration = endpoint_.domain().find(access.local);
  const size_t most = operation->registration ? kMaxOperationBytes : FabricDomain::kStagingBytes;
  RemoteAccess part = access;
  part.local.bytes = std::min({access.local.bytes, most, endpoint_.max_access()});
  if (operation->registration) part.local = operation->registration->clip(part.local);
  if (overlaps_write(part)) return 0;

  RemoteAccess posted = part;
  if (!operation->registration) {
    operation->buffer = endpoint_.domain().take_buffer(part.local.bytes);
    posted.local = {operation->buffer->data, part.local.bytes};
    if (part.is_write) copy_and_wait(posted.local, part.local);
  }
  if (!endpoint_.start_access(peer, posted, operation)) return 0;
  entries_.push_back({part, operation});
  bytes_ += part.local.bytes;
  return part.local.bytes;
}

size_t RdmaWindow::retire() {
  FabricCounters& counters = FabricCounters::of_this_process();
  size_t retired = 0;
  for (; !entries_.empty() && entries_.front().state() == Connection::Completion::kDone;
       entries_.pop_front()) {
    const auto& [access, operation] = entries_.front();
    const size_t bytes = access.local.bytes;
    if (operation->buffer) {
      if (!access.is_write) copy_and_wait(access.local, {operation->buffer->data, bytes});
      counters.copied += bytes;
    } else if (operation->registration->is_callers_memory) {
      counters.in_place += bytes;
    }
    retired += bytes;
    bytes_ -= bytes;
  }
  return retired;
}

bool RdmaWindow::has_failed() const {
  return std::ranges::count(entries_, Connection::Completion::kFailed, &Entry::state) > 0;
}

bool RdmaWindow::is_busy() const {
  return std::ranges::count(entries_, Connection::Completion::kPending, &Entry::state) > 0;
}

bool RdmaWindow::try_clear() {
  for (const Entry& entry : entries_) {
    const bool matters = entry.access.is_write || entry.operation->registration;
    if (matters && entry.state() == Connection::Completion::kPending) return false;
  }
  for (const Entry& entry : std::exchange(entries_, {})) {
    if (entry.access.is_write && entry.state() == Connection::Completion::kFailed)
      has_lost_writes_ = true;
  }
  bytes_ = 0;
  return true;
}

}  // namespace xfer::impl
