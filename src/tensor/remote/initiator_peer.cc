#include "tensor/remote/initiator_peer.h"

#include <algorithm>

#include "core/log.h"
#include "net/wire.h"

namespace xfer::impl::tensor {

InitiatorPeer::InitiatorPeer(const Target& target, int64_t id, std::function<void()> on_gone)
    : shared_(target),
      connections_(target.context.link_setup(loop_, target.secret, id, true, target.fabric),
                   std::array{PeerConnections::Lane{
                       "one-sided access", {&doorbell_, target.context.worker->event()->get()}}},
                   {.addresses = [] { return std::vector<Address>(); },
                    .on_message = [this](const std::string& bytes,
                                         const Descriptors&) { on_message(bytes); },
                    .on_down = [on_gone = std::move(on_gone)](const Error&,
                                                              ControlLink::Loss) { on_gone(); },
                    .on_lane_change = [this] { on_lane_change(); }}) {
  loop_.post([this] { beat(); });
  loop_.start();
}

InitiatorPeer::~InitiatorPeer() {
  target_.reset();
  for (const auto& [number, attachment] : attachments_) {
    if (attachment.has_rdma_key) attachment.region->has_stray_key = true;
  }
  // Last, since it says that serving has stopped.
  connections_.link().say_goodbye();
  loop_.stop();
}

void InitiatorPeer::beat() {
  if (connections_.link().is_local()) return;
  timer_.set(shared_.context.settings.heartbeat_timeout / kBeatsPerTimeout, [this] { beat(); });
  connections_.beat();
}

void InitiatorPeer::on_lane_change() {
  ResumableConnection& connection = connections_.connection();
  if (connection.failure() || has_stopped_) return;
  if (!target_) {
    try {
      target_
          .emplace(*shared_.context.worker, connection, shared_.context.pool, shared_.notifications)
          .start([this](const Error& error) {
            loop_.post([this, error] { connections_.lanes().front().give_up(error); });
          });
    } catch (...) {
      log(LogLevel::kWarn, "not serving a guest: {}", Error::current().what());
      target_.reset();
    }
  }
  for (auto& [number, attachment] : attachments_) {
    proto::Response response;
    give_rdma_key(number, attachment, response);
    if (response.has_rdma_key()) connections_.send(response.SerializeAsString());
  }
  for (const proto::Query& query : std::exchange(early_, {})) answer(query);
}

void InitiatorPeer::on_message(const std::string& message) {
  constexpr size_t kMaxEarly = 4096;
  proto::Query query;
  if (!query.ParseFromString(message)) return;
  if (query.has_detach()) {
    std::erase_if(early_,
                  [&](const proto::Query& each) { return each.number() == query.detach(); });
    revoked_keys_.erase(query.detach());
    detach(query.detach(), RmaTarget::Removal::kDetached);
  } else if (query.has_attach() && connections_.connection().kind() == TransportKind::kAuto &&
             early_.size() < kMaxEarly) {
    early_.push_back(query);
  } else {
    answer(query);
  }
}

void InitiatorPeer::answer(const proto::Query& query) {
  proto::Response response;
  Descriptors descriptors;
  response.set_number(query.number());
  try {
    if (query.has_cancel()) {
      if (target_) target_->cancel(query.cancel());
      response.set_cancelled(query.cancel());
    } else {
      attach(query, response, descriptors);
    }
  } catch (...) {
    *response.mutable_failure() = to_wire(Error::current());
  }
  connections_.send(response.SerializeAsString(), std::move(descriptors));
}

void InitiatorPeer::attach(const proto::Query& query, proto::Response& response,
                           Descriptors& descriptors) {
  const auto found = shared_.regions.find(query.attach());
  if (found == shared_.regions.end()) throw revoked();
  if (!target_ || query.number() == 0 || attachments_.contains(query.number())) {
    fail(XFER_PEER_FAILED, "the owner does not serve this connection");
  }
  const MemoryRegion& region = *found->second;
  target_->add(query.number(), found->second);
  Attachment& attachment = attachments_[query.number()] = {&region, std::nullopt};
  response.set_bytes(region.buffer.bytes);
  give_rdma_key(query.number(), attachment, response);
  try {
    attachment.slot = export_segment(query.number(), region.buffer, response, descriptors);
  } catch (const Error& error) {
    log(LogLevel::kInfo, "copying for a guest that cannot be given a mapping: {}", error.what());
  }
}

std::optional<uint32_t> InitiatorPeer::export_segment(uint64_t attachment, const BufferView& buffer,
                                                      proto::Response& response,
                                                      Descriptors& descriptors) {
  if (!connections_.link().is_local() || buffer.memory == nullptr || buffer.memory->handle() < 0 ||
      (buffer.on_device() && !shared_.context.settings.device_ipc)) {
    return std::nullopt;
  }
  if (!control_file_) {
    auto file = std::make_unique<SharedFile>(sizeof(RmaControlBlock));
    file->commit(0, sizeof(RmaControlBlock));
    control_file_ = std::move(file);
  }
  auto& grants = control_block().grants;
  auto* const slot = std::ranges::find_if(grants, [](const auto& grant) { return grant == 0; });
  if (slot == grants.end()) return std::nullopt;
  descriptors.push_back(FileDescriptor::copy_of(buffer.memory->handle()));
  descriptors.push_back(FileDescriptor::copy_of(control_file_->descriptor()));
  *slot = attachment;
  proto::Response::Exported& exported = *response.mutable_exported();
  exported.set_slot(static_cast<uint32_t>(slot - grants.begin()));
  exported.set_device(buffer.device());
  exported.set_device_name(find_device(buffer.device()).name());
  exported.set_segment_bytes(buffer.memory->size());
  exported.set_offset(buffer.data - buffer.memory->base());
  return exported.slot();
}

void InitiatorPeer::give_rdma_key(uint64_t number, Attachment& attachment,
                                  proto::Response& response) {
  const ResumableConnection& connection = connections_.connection();
  if (connection.kind() != TransportKind::kFabric || !attachment.region->exposure) return;
  const auto [address, key] = attachment.region->exposure->address_and_key();
  proto::Response::RdmaKey& given = *response.mutable_rdma_key();
  given.set_attachment(number);
  given.set_generation(connection.generation());
  given.set_address(address);
  given.set_key(key);
  attachment.has_rdma_key = true;
}

void InitiatorPeer::detach(uint64_t attachment, RmaTarget::Removal cause) {
  const auto node = attachments_.extract(attachment);
  if (!node) return;
  if (const auto slot = node.mapped().slot) control_block().grants[*slot] = 0;
  if (target_) target_->remove(attachment, cause);
}

std::vector<InitiatorPeer::Withdrawn> InitiatorPeer::withdraw(const MemoryRegion& region) {
  std::vector<Withdrawn> all;
  for (const auto& [number, attachment] : attachments_) {
    if (attachment.region == &region) all.push_back({number, attachment.has_rdma_key});
  }
  for (const Withdrawn& each : all) {
    detach(each.attachment, RmaTarget::Removal::kRevoked);
    if (!each.is_rdma) continue;
    revoked_keys_.insert(each.attachment);
    proto::Response notice;
    notice.set_revoked(each.attachment);
    connections_.send(notice.SerializeAsString());
  }
  return all;
}

bool InitiatorPeer::may_be_using(const Withdrawn& withdrawn) const {
  if (withdrawn.is_rdma) return revoked_keys_.contains(withdrawn.attachment);
  return control_file_ && control_block().writing == withdrawn.attachment;
}

bool InitiatorPeer::finish() {
  if (!std::exchange(has_stopped_, true)) {
    target_.reset();
    proto::Response disconnect;
    disconnect.set_has_stopped(true);
    connections_.send(disconnect.SerializeAsString());
  }
  return connections_.flush(false);
}

}  // namespace xfer::impl::tensor
