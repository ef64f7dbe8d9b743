// Any bytes from a peer of an endpoint or of the store, for the part that the first byte chooses.
// Anything but a clear error is a finding, and so is a change to memory that is not writable.

#include <algorithm>
#include <numeric>

#include "fuzz/scripted_connection.h"
#include "fuzz/target.h"
#include "net/wire.h"
#include "store/directory/directory_state.h"
#include "store/member/member_state.h"
#include "store/memory_journal.h"
#include "tensor/remote/handle.h"
#include "tensor/remote/rma_initiator.h"
#include "tensor/remote/rma_target.h"
#include "transport/worker/worker.h"

namespace xfer::test {
namespace {

using namespace impl;
using namespace impl::tensor;
using namespace std::chrono_literals;

enum AccessPart : uint8_t { kRequests, kReplies, kHandle, kToDirectory, kToMember, kAccessParts };

constexpr size_t kRegionBytes = 4096;
constexpr uint64_t kSegmentBytes = 1 << 20;

/// Attachment 1 is writable, and 2 is not.
void serve_frames(std::string_view bytes) {
  static const std::shared_ptr<Worker> worker = Worker::of_this_process();
  ScriptedConnection script(bytes);
  FramePool pool(0);
  NotificationQueue notifications;
  std::vector<std::byte> writable(kRegionBytes);
  std::vector<std::byte> constant(kRegionBytes);
  RmaTarget target(*worker, script.connection, pool, notifications);
  target.add(1,
             std::make_shared<MemoryRegion>(MemoryRegion{{writable.data(), kRegionBytes}, true}));
  target.add(2,
             std::make_shared<MemoryRegion>(MemoryRegion{{constant.data(), kRegionBytes}, false}));
  target.cancel(9);
  try {
    for (;;) target.advance();
  } catch (const Error&) {
    if (constant != std::vector<std::byte>(kRegionBytes))
      throw std::logic_error("read-only memory has changed");
    throw;
  }
}

std::shared_ptr<CopyPlan> strided_plan() {
  return std::make_shared<CopyPlan>(4, std::vector<Axis>{{3, 4, 64}},
                                    std::vector<Row>{{0, 8}, {12, 512}});
}

/// Request 1 reads, and 2 writes.
void take_replies(std::string_view bytes) {
  ScriptedConnection script(bytes);
  FramePool pool(0);
  const std::atomic<bool> is_gone{false};
  int ended = 0;
  RmaInitiator initiator(script.connection, is_gone, pool, [&](auto&&...) { ++ended; });
  std::vector<std::byte> local(kRegionBytes);
  for (const uint64_t number : {1, 2}) {
    const auto transfer = std::make_shared<PostedTransfer>(
        TransferDesc{
            .plan = strided_plan(), .local = {local.data(), local.size()}, .is_write = number == 2},
        std::make_shared<RemoteKey>(1));
    transfer->number = number;
    initiator.add(transfer);
  }
  while (!initiator.is_idle()) initiator.advance();
  if (ended != 2) throw std::logic_error("a request has not ended once");
}

/// Its checksum is made right, since a peer can do that too.
void open_handle(std::string_view bytes) {
  tensor::proto::Handle handle;
  if (handle.ParseFromString(std::string(bytes))) read_layout(unseal(seal(handle))).extent();
}

template <class Message>
void for_each_message(std::string_view bytes, const std::function<void(Message&)>& take) {
  for (const std::string& each : unpack(bytes)) {
    if (Message message; message.ParseFromString(each)) take(message);
  }
}

void direct(std::string_view bytes) {
  struct Client final : store::MemberConnection {
    explicit Client(store::MemberSession*& its_session) : session(its_session) {}
    ~Client() override { session = nullptr; }
    void send(const store::proto::ToMember& /*message*/) override {}
    store::MemberSession*& session;
  };
  MemoryJournal journal;
  store::MemberSession* session = nullptr;
  store::DirectoryStateMachine directory({1s}, journal);
  Time now;
  for_each_message<store::proto::ToDirectory>(bytes, [&](auto& message) {
    if (session == nullptr) session = &directory.connect(std::make_unique<Client>(session));
    directory.receive(*session, message);
    directory.tick(now += 150ms);
    while (directory.step()) {
    }
  });
}

void obey(std::string_view bytes) {
  struct Segment final : store::MemberStateMachine::Environment {
    void send(const store::proto::ToDirectory& /*message*/) override {}
    void redial(const std::string& /*why*/) override {}
    void on_hello_reply(const store::proto::ToMember::HelloReply& /*reply*/) override {}
    void on_join_reply() override {}
    void on_response(store::proto::Response& /*response*/) override {}
    void on_segment(const store::proto::ToMember::Segment& /*segment*/) override {}
    void clear_version_tag(uint64_t offset) override {
      if (offset > kSegmentBytes - sizeof offset || offset % sizeof offset != 0) {
        throw std::logic_error("a version tag lies outside the segment");
      }
    }
    void on_replicate() override {}
    void copy_replica(uint64_t from, const store::proto::Record& record) override {
      if (std::max(from, record.offset()) + store::footprint(record.bytes()) > kSegmentBytes) {
        throw std::logic_error("a move leaves the segment");
      }
    }
    std::string rekey() override { return "handle"; }
    bool is_fenced() override { return true; }
  } segment;
  store::MemberStateMachine member({1, kSegmentBytes, false, 1s}, segment);
  member.connect();
  Time now;
  for_each_message<store::proto::ToMember>(bytes, [&](auto& message) {
    member.receive(message, now);
    member.tick(now += 100ms);
  });
}

std::string frame(Header header, std::string_view description, size_t payload_bytes) {
  header.description_bytes = static_cast<uint32_t>(description.size());
  header.payload_bytes = static_cast<uint32_t>(payload_bytes);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header)
      .append(description)
      .append(payload_bytes, '\1');
}

std::string directory_seed() {
  using store::proto::Query;
  std::vector<store::proto::ToDirectory> messages(5);
  messages[0].mutable_hello();
  messages[1].mutable_join()->set_member(1);
  messages[1].mutable_join()->set_capacity(kSegmentBytes);
  store::proto::Record& record = *messages[2].mutable_records()->add_records();
  record.set_key("old");
  record.set_version(1);
  record.set_bytes(100);
  messages[2].mutable_records()->set_are_last(true);
  messages[3].set_rekeyed("handle");
  messages[4].set_fenced(1);
  for (const auto kind : {Query::RESERVE, Query::COMMIT, Query::GET, Query::PIN, Query::REPLICATE,
                          Query::LIST_TO_REMOVE, Query::REMOVE}) {
    Query& query = *messages.emplace_back().mutable_query();
    query.set_number(messages.size());
    query.set_kind(kind);
    query.add_keys(kind == Query::RESERVE ? "new" : "old");
    query.add_sizes(10);
    query.set_replicas(1);
    query.add_versions(2);
    query.add_outcomes(Query::WRITTEN);
    messages.emplace_back().set_applied(1);
  }
  std::string seed(1, kToDirectory);
  for (const auto& message : messages) seed += pack(message.SerializeAsString());
  return seed;
}

std::string member_seed() {
  std::array<store::proto::ToMember, 5> messages;
  messages[0].mutable_hello_reply()->set_lease(1);
  messages[1].mutable_listing()->set_count(4);
  messages[2].set_rekey(1);
  messages[3].set_join_reply(true);
  store::proto::ToMember::Commands& commands = *messages[4].mutable_commands();
  commands.set_series(1);
  commands.add_commands()->mutable_hold()->set_offset(kSegmentBytes - 128);
  store::proto::Command& move = *commands.add_commands();
  move.mutable_hold()->set_offset(64);
  move.set_move_from(kSegmentBytes - 128);
  commands.add_commands()->set_drop(64);
  std::string seed(1, kToMember);
  for (const auto& message : messages) seed += pack(message.SerializeAsString());
  return seed;
}

}  // namespace

std::vector<std::string> fuzz_seeds() {
  const std::shared_ptr<CopyPlan> plan = strided_plan();
  PlanCursor cursor(*plan);
  const PlanChunk chunk(cursor);
  const std::string_view pattern = chunk.from.encoded();
  const size_t bytes = chunk.from.bytes();
  tensor::proto::Handle handle;
  handle.set_version(kProtocolVersion);
  write_layout(Layout::of(XFER_FP32, Shape{3, 5}), handle);
  return {char{kRequests} + frame({Header::kWrite, 0, 1, 1}, pattern, bytes) +
              frame({Header::kRead, 0, 2, 2}, pattern, 0),
          char{kRequests} + frame({Header::kAdd, XFER_FP32, 1, 1}, pattern, bytes) +
              frame({Header::kNotify, 0, 1, 1}, "done", 0),
          char{kRequests} + frame({Header::kWrite, 0, 9, 1}, pattern, bytes) +
              frame({Header::kWrite, 0, 10, 2}, pattern, bytes),
          char{kReplies} + frame({Header::kReply, XFER_OK, 1}, "", bytes) +
              frame({Header::kReply, XFER_REVOKED, 2}, "no", 0),
          char{kHandle} + handle.SerializeAsString(),
          directory_seed(),
          member_seed()};
}

}  // namespace xfer::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace xfer::test;
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  try {
    constexpr std::array kReaders = {serve_frames, take_replies, open_handle, direct, obey};
    kReaders.at(data[0] % kAccessParts)(bytes);
  } catch (const xfer::impl::Error& error) {
    if (error.status() == XFER_INTERNAL_ERROR || error.status() == XFER_OUT_OF_MEMORY) throw;
  }
  return 0;
}
