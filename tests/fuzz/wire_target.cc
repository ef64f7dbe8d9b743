// Any bytes from a peer, for the part of the wire that the first byte chooses. Anything but a clear
// error is a finding. It opens no socket.

#include "bootstrap/bootstrap_group.h"
#include "bootstrap/peer_info.h"
#include "collectives/arguments.h"
#include "comm/communicator.h"
#include "comm/status_report.h"
#include "fuzz/scripted_peers.h"
#include "fuzz/target.h"
#include "membership/agreement/agreement.h"
#include "net/auth/auth_handshake.h"
#include "net/wire.h"

namespace xfer::test {
namespace {

using namespace impl;
using namespace std::chrono_literals;

constexpr int kRanks = ScriptedPeers::kRanks;

enum Part : uint8_t {
  kAdmission,
  kStartUp,
  kNotices,
  kStream,
  kSendQueue,
  kStreamOfTransfers,
  kSendQueueOfTransfers,
  kPartCount
};

std::unique_ptr<impl::Communicator> connect(std::string_view script, bool are_mapped) {
  static Impatience time;
  static const Settings settings = [] {
    Settings small = Config().resolve();
    small.timeout = 1s;
    small.staging_size = ScriptedPeers::kStaging;
    small.chunk_size = kKiB;
    return small;
  }();
  impl::Communicator::Setup setup{
      Topology(0, are_mapped ? std::array{0, 0, 0} : std::array{0, 1, 2}),
      std::vector<std::string>(kRanks),
      0,
      settings,
      StagingLayout(settings, kRanks),
      Kernels(settings.simd)};
  setup.oversubscribed = true;
  setup.pids.resize(kRanks);
  setup.time = &time;
  return std::make_unique<impl::Communicator>(setup, [&](Transport::Listener&) {
    return std::make_unique<ScriptedPeers>(script, are_mapped, setup.layout.largest_payload);
  });
}

void admit(std::string_view bytes) {
  for (const auto role : {AuthHandshake::Role::kDialer, AuthHandshake::Role::kAcceptor}) {
    AuthHandshake admission(role, "secret");
    for (const std::string& message : unpack(bytes)) {
      if (!admission.receive(message).rejection.empty()) break;
      if (admission.is_done()) throw std::logic_error("a stranger was admitted");
    }
  }
}

void start_up(std::string_view bytes) {
  struct Scripted final : OobAllGather {
    std::vector<std::string> all_gather(const std::string& /*item*/,
                                        Duration /*timeout*/) override {
      return items;
    }
    std::vector<std::string> items;
  };
  auto exchange = std::make_unique<Scripted>();
  exchange->items = unpack(bytes);
  exchange->items.resize(2);
  if (wire::RootInfo info; info.ParseFromString(exchange->items[0]))
    addresses_from_wire(info.addresses());
  const auto peer_infos = BootstrapGroup(0, 2, std::move(exchange)).gather<wire::PeerInfo>([] {
    return wire::PeerInfo();
  });
  is_oversubscribed(peer_infos, 0);
  local_rank_of(peer_infos, 1);
  require_same_settings(peer_infos);
}

/// They go to a communicator, and from there to an agreement, as its coordinator and as a follower.
void take_notices(std::string_view bytes) {
  struct Quiet final : Agreement::Environment {
    VoterStatus voter_status_of(int /*rank*/) override { return VoterStatus::kAlive; }
    void send_control(int /*rank*/, const wire::ControlMessage& /*control*/) override {}
    void record_acceptance() override {}
    wire::RankAssignment open_rendezvous(uint64_t /*ballot*/, int /*members*/) override {
      return {};
    }
  } environment;
  const auto comm = connect({}, false);
  std::array<Agreement, 2> agreements = {
      {{0, kRanks, 1s, environment}, {kRanks - 1, kRanks, 1s, environment}}};
  Time now;
  for (Agreement& agreement : agreements) agreement.enter(now);
  int count = 0;
  for (const std::string& control : unpack(bytes)) {
    comm->errors().on_control_message(1 + (count++ % 2), control);
    for (const auto& [from, mail] : comm->errors().mailbox().take()) {
      agreements[0].receive(from.first, mail);
      agreements[1].receive(from.first - 1, mail);
    }
    for (Agreement& agreement : agreements) {
      agreement.advance(now += 50ms);
      agreement.finish_task(true);
    }
  }
  make_status_report(*comm);
  comm->collective({}, nullptr);
}

constexpr std::array<size_t, 3> kCounts = {4, 100, 600};

void make_collectives(impl::Communicator& comm) {
  for (const size_t count : kCounts) {
    std::vector<int> values(count);
    comm.collective(plain_call(Operation::kAllReduce, comm.ranks(),
                               {values.data(), values.data(), count, XFER_INT32}),
                    nullptr);
  }
}

void make_transfers(impl::Communicator& comm) {
  std::vector<std::byte> small(8);
  std::vector<std::byte> large(2000);
  std::vector<std::byte> sent(20000);
  std::array<SendRecvRequest, 3> batch = {
      {{{XFER_RECV, {small.data(), small.size()}, small.size(), XFER_UINT8, 1, 0}},
       {{XFER_RECV, {large.data(), large.size()}, large.size(), XFER_UINT8, 1, 1}},
       {{XFER_SEND, {sent.data(), sent.size()}, sent.size(), XFER_UINT8, 1, 2}}}};
  comm.transfer("a batch", batch, nullptr);
}

template <class T>
std::string bytes_of_object(const T& object) {
  return {reinterpret_cast<const char*>(&object), sizeof object};
}

/// The same messages, as a stream and as cells.
void add_channel_seeds(std::vector<std::string>& seeds, Part stream_part,
                       const std::vector<std::pair<MessageHeader, uint32_t>>& messages) {
  std::string stream(1, static_cast<char>(stream_part));
  std::string cells(1, static_cast<char>(stream_part + 1));
  for (uint64_t number = 1; const auto& [header, bytes] : messages) {
    stream += bytes_of_object(header) + bytes_of_object(uint64_t{bytes}) + std::string(bytes, '\1');
    const Cell cell{number++, header, bytes, 0,
                    bytes > Cell::kInlineBytes ? Protocol::kZcopy : Protocol::kInline};
    cells += bytes_of_object(cell).substr(0, ScriptedPeers::kCellBytes);
  }
  seeds.insert(seeds.end(), {stream, cells});
}

std::string notice_seed() {
  std::array<wire::ControlMessage, 8> notices;
  notices[0].mutable_command()->set_ballot(kMaxRanks);
  notices[0].mutable_command()->mutable_build()->set_size(2);
  notices[1].mutable_vote()->set_promised(kMaxRanks);
  notices[1].mutable_vote()->add_silent_ranks(1);
  notices[2].mutable_vote()->set_promised(kMaxRanks);
  notices[3].mutable_death()->set_rank(1);
  *notices[4].mutable_rejected()->mutable_reason() = to_wire({XFER_INVALID_ARGUMENT, "no", {1}});
  *notices[5].mutable_failed()->mutable_failure() = to_wire({XFER_TIMED_OUT, "late", {2}});
  notices[6].set_leaving(true);
  notices[7].set_decision(kMaxRanks);
  std::string seed(1, kNotices);
  for (const wire::ControlMessage& control : notices) seed += pack(control.SerializeAsString());
  return seed;
}

}  // namespace

std::vector<std::string> fuzz_seeds() {
  std::vector<std::string> seeds = {notice_seed(), {kAdmission}, {kStartUp}};
  wire::AuthHandshake admission;
  admission.set_version(kProtocolVersion);
  admission.set_nonce(std::string(16, 'n'));
  admission.set_proof(std::string(32, 'p'));
  wire::PeerInfo info;
  info.set_cores("\3");
  info.set_job_settings("a is b\n");
  for (const int rank : {0, 1}) {
    wire::StepReport report;
    report.set_version(kProtocolVersion);
    report.set_rank(rank);
    report.set_result(info.SerializeAsString());
    seeds[1] += pack(admission.SerializeAsString());
    seeds[2] += pack(report.SerializeAsString());
  }
  wire::RootInfo root;
  root.add_addresses("[::1]:4000");
  seeds.push_back(static_cast<char>(kStartUp) + pack(root.SerializeAsString()));

  std::vector<std::pair<MessageHeader, uint32_t>> chunks;
  for (const size_t count : kCounts) {
    std::vector<int> values(count);
    const Call call = plain_call(Operation::kAllReduce, Topology(0, std::array{0}),
                                 {values.data(), values.data(), count, XFER_INT32});
    chunks.emplace_back(signature_of(call.desc, chunks.size() + 1, 0).header(),
                        count * sizeof(int));
  }
  add_channel_seeds(seeds, kStream, chunks);
  // An id, a count, the kind and the tag. In order: eager, offer, accept, two chunks and credit.
  const auto envelope = [](uint64_t id, uint64_t count, uint64_t kind, uint64_t tag) {
    return MessageHeader{id, count, kind << 32, tag << 32 | XFER_UINT8};
  };
  add_channel_seeds(seeds, kStreamOfTransfers,
                    {{envelope(0, 8, 0, 0), 8},
                     {envelope(1, 2000, 1, 1), 0},
                     {envelope(1, 20000, 2, 2), 0},
                     {envelope(1, 2000, 3, 1), 1024},
                     {envelope(1, 2000, 3, 1), 976},
                     {envelope(0, 0, 4, 0), 0}});
  return seeds;
}

}  // namespace xfer::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace xfer::test;
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  try {
    switch (const int part = data[0] % kPartCount) {
      case kAdmission: admit(bytes); break;
      case kStartUp: start_up(bytes); break;
      case kNotices: take_notices(bytes); break;
      case kStream:
      case kSendQueue: make_collectives(*connect(bytes, part == kSendQueue)); break;
      default: make_transfers(*connect(bytes, part == kSendQueueOfTransfers));
    }
  } catch (const xfer::impl::Error& error) {
    // A peer may report any failure, but cannot cause one of these here.
    if (data[0] % kPartCount >= kStream &&
        (error.status() == XFER_INTERNAL_ERROR || error.status() == XFER_OUT_OF_MEMORY)) {
      throw;
    }
  }
  return 0;
}
