#include "tensor/remote/rma_server.h"

#include <algorithm>

#include "core/crypto.h"
#include "memory/heap.h"

namespace xfer::impl::tensor {

RmaServer::RmaServer(EventLoop& loop, const Settings& settings, const std::string& secret,
                     FramePool& pool, NotificationQueue& notifications)
    : context_{settings, pool, notifications, regions_},
      timer_(loop),
      acceptor_(loop, {secret}, std::bind_front(&RmaServer::on_connection, this)) {}

void RmaServer::quarantine_writes_in_doubt() {
  static std::mutex& mutex = make_fork_safe_mutex();
  static auto* const quarantine = new std::list<WriteInDoubt>;
  const std::scoped_lock lock(mutex);
  quarantine->splice(quarantine->end(), writes_in_doubt_);
}

void RmaServer::on_connection(std::unique_ptr<Connection> connection, const std::string& message) {
  proto::Hello hello;
  if (!hello.ParseFromString(message)) return;
  if (hello.has_open()) {
    const uint64_t number = ++sessions_made_;
    sessions_.try_emplace(number, context_, number, std::move(connection), hello.open(),
                          [this, number] { sessions_.erase(number); });
  } else if (const auto found = sessions_.find(hello.join().session()); found != sessions_.end()) {
    found->second.join(hello.join().index(), std::move(connection));
  }
}

std::string RmaServer::expose(const BufferView& buffer, bool is_writable) {
  std::string key = random_bytes(16);
  regions_[key] = std::make_shared<MemoryRegion>(MemoryRegion{buffer, is_writable, hold(buffer)});
  return key;
}

void RmaServer::revoke(const std::string& key) {
  const auto node = regions_.extract(key);
  if (!node) return;
  for (auto& [number, session] : sessions_) {
    if (const auto attachment = session.withdraw(*node.mapped())) {
      writes_in_doubt_.push_back({node.key(), node.mapped(), number, *attachment});
    }
  }
  poll_writes_in_doubt();
}

void RmaServer::poll_writes_in_doubt() {
  writes_in_doubt_.remove_if([this](const WriteInDoubt& write) {
    const auto found = sessions_.find(write.session);
    return found == sessions_.end() || !found->second.may_be_writing(write.attachment);
  });
  if (!writes_in_doubt_.empty())
    timer_.set(std::chrono::milliseconds(100), [this] { poll_writes_in_doubt(); });
}

bool RmaServer::is_in_doubt(const std::string& key) {
  poll_writes_in_doubt();
  return std::ranges::find(writes_in_doubt_, key, &WriteInDoubt::key) != writes_in_doubt_.end();
}

void RmaServer::close() {
  while (!regions_.empty()) revoke(std::string(regions_.begin()->first));
  // Close last: initiators on this host take the closed socket as proof that nothing is written.
  acceptor_.close();
}

bool RmaServer::finish() {
  poll_writes_in_doubt();
  bool is_done = writes_in_doubt_.empty();
  for (auto& [number, session] : sessions_) is_done = session.finish() && is_done;
  return is_done;
}

}  // namespace xfer::impl::tensor
