#pragma once

#include <cstring>
#include <deque>
#include <string_view>

#include "core/clock_source.h"
#include "fuzz/scripted_connection.h"
#include "support/plain_memory.h"
#include "transport/transport.h"

namespace xfer::test {

/// The transport of rank 0, to which every peer says the same given bytes on each channel: as its
/// stream, or as the cells of its send queue.
class ScriptedPeers final : public impl::Transport {
 public:
  static constexpr int kRanks = 3;
  static constexpr size_t kStaging = 64 * impl::kKiB;
  /// What a script holds of each cell.
  static constexpr size_t kCellBytes = 64;

  ScriptedPeers(std::string_view script, bool are_mapped, size_t max_payload)
      : script_(script), are_mapped_(are_mapped), max_payload_(max_payload) {}

  void start() override {}
  void expect_heartbeats() override {}
  void close(impl::Duration /*linger*/) override {}
  impl::TransportKind path_to(int peer) const override {
    return are_mapped_ || peer == 0 ? impl::TransportKind::kShm : impl::TransportKind::kTcp;
  }

  ChannelEnds open(int peer, impl::TrafficClass /*traffic*/) override {
    Way& way = ways_.emplace_back(script_);
    if (!is_mapped(peer)) {
      auto stream_channel =
          std::make_unique<impl::StreamChannel>(way.connection, peer, max_payload_);
      impl::SendQueue* const out = &stream_channel->send_queue();
      return {out, nullptr, std::move(stream_channel)};
    }
    for (size_t i = 0; i < impl::SendQueue::kCells && (i + 1) * kCellBytes <= script_.size(); ++i) {
      std::memcpy(static_cast<void*>(&way.in.cells[(i + 1) % impl::SendQueue::kCells]),
                  &script_[i * kCellBytes], kCellBytes);
    }
    way.in.released = script_.size();
    return {&way.out, peer == 0 ? &way.out : &way.in, nullptr};
  }
  bool is_connected(int /*peer*/, impl::TrafficClass /*traffic*/) const override { return true; }

  std::optional<uint32_t> share(int /*peer*/, const impl::Memory& /*memory*/) override {
    return kControlBlock;
  }
  const impl::Memory& attach(int peer, uint32_t index) override {
    if (index != kControlBlock) throw impl::Error(XFER_PEER_FAILED, "it is not shared", {peer});
    return memory_;
  }
  impl::BufferView staging() override { return {memory_.base(), kStaging, &memory_}; }
  impl::PublishedRankState& state(int peer) override { return states_.at(peer); }
  const impl::HeartbeatMonitor& heartbeat_monitor(int peer) const override {
    return heartbeat_monitors_.at(peer);
  }
  impl::DoorbellRef doorbell(int /*peer*/, impl::TrafficClass traffic) override {
    return {&doorbells_[traffic]};
  }
  void broadcast_control(std::string_view /*control*/, Recipients /*recipients*/) override {}
  void send_control(int /*peer*/, std::string_view /*control*/) override {}
  void progress() override {}
  std::vector<int> query(std::span<const int> /*peers*/) override { return {}; }

 private:
  struct Way : ScriptedConnection {
    using ScriptedConnection::ScriptedConnection;

    impl::SendQueue out{};
    impl::SendQueue in{};
  };

  std::array<impl::PublishedRankState, kRanks> states_{};
  impl::Doorbells doorbells_{};
  std::string_view script_;
  bool are_mapped_;
  size_t max_payload_;
  std::deque<Way> ways_;
  std::vector<std::byte> block_{kStaging};
  PlainMemory memory_{block_};
  std::array<impl::HeartbeatMonitor, kRanks> heartbeat_monitors_;
};

/// Time in which every wait is over at once.
class Impatience final : public impl::ClockSource {
 public:
  impl::Time now() override { return now_ += std::chrono::milliseconds(200); }
  void yield() override {}
  void sleep(impl::Doorbell& /*doorbell*/, uint32_t /*ticket*/, impl::Duration limit) override {
    now_ += limit;
  }

 private:
  impl::Time now_;
};

}  // namespace xfer::test
